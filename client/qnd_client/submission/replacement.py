"""What a job that replaces another takes over from it: all that is not said again."""

from typing import Any

from qnd_api import fit, names, records
from qnd_api.errors import Error
from qnd_api.merging import merge
from qnd_api.model import Json
from qnd_api.spec import JobSpec
from qnd_client.submission import fit_jobs

# The spec that the script or the manifest gave before any option, so that its edits can be told.
AS_WRITTEN = f"{names.GROUP}/as-written"
_KEYS = {"env": "name", "data": "mountPath"}


def kept(old: Json, written: Json, template: Json) -> Json:
    """The old job's spec, with what has been edited in the script's or the manifest's since."""
    try:
        spec = JobSpec.model_validate(old["spec"]).to_short_json()
    except ValueError:
        name = old["metadata"]["name"]
        raise Error(f"this qnd cannot read the options of {name}: delete it, and submit") from None
    before = records.parse(old["metadata"].get("annotations", {}).get(AS_WRITTEN, "")) or {}
    was_asked_to_fit = fit.runs_fit(spec) and not fit.runs_fit(before)
    spec = _rebased(
        {k: v for k, v in spec.items() if k not in ("code", "suspend")}, before, written
    )
    spec = merge(spec, template, written) if template else spec
    spec |= {key: written[key] for key in ("code", "suspend") if key in written}
    return fit_jobs.with_fit(spec) if was_asked_to_fit else spec


def _rebased(live: Json, before: Json, now: Json) -> Json:
    result = dict(live)
    for field in before.keys() | now.keys():
        old: Any = before.get(field)
        new: Any = now.get(field)
        if old == new:
            continue
        if key := _KEYS.get(field):
            theirs = {each.get(key) for each in (*(old or ()), *(new or ()))}
            own = (each for each in live.get(field, ()) if each.get(key) not in theirs)
            result[field] = [*(new or ()), *own]
        elif isinstance(new, dict) and field != "output":
            result[field] = _rebased(live.get(field, {}), old or {}, new)
        elif new is None:
            result.pop(field, None)
        else:
            result[field] = new
    return result
