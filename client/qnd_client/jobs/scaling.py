"""`qnd scale` as a change to a spec."""

from qnd_api.errors import Error
from qnd_api.merging import merge
from qnd_api.model import Json
from qnd_api.spec import JobSpec
from qnd_client.submission.fit_jobs import check_fit


def scaled(spec: Json, *, workers: int | None, ps: int | None) -> Json:
    counts = (("worker", workers), ("ps", ps))
    if not (change := {role: {"replicas": n} for role, n in counts if n is not None}):
        raise Error("say what to scale to: --workers N, --ps N or both")
    try:
        resized = JobSpec.model_validate(merge(spec, change))
    except ValueError:
        pass  # Whoever stores the spec says what is wrong.
    else:
        check_fit(resized)
    return change
