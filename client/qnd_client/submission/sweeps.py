"""A sweep's jobs: one for each combination of some values, or the trials of a search."""

import copy
import itertools
import json
import re
from collections.abc import Sequence

from qnd_api import assignments, names
from qnd_api.assignments import Assignment
from qnd_api.axes import Axis
from qnd_api.errors import Error
from qnd_api.job import MAX_NAME_LENGTH
from qnd_api.merging import merge
from qnd_api.model import Json
from qnd_client.submission.request import JobRequest, LocalRequest
from qnd_client.submission.targets import Targets

MAX_JOBS = 100
# A search learns only from the trials that have ended.
PARALLEL_TRIALS = 2


def check(request: JobRequest) -> None:
    options = {"--max-parallel": request.max_parallel, "--trials": request.trials}
    options |= {"--goal": bool(request.goal), "--prune": request.prune}
    if not request.sweep and (given := [name for name, value in options.items() if value]):
        raise Error(f"{given[0]} is for a sweep: give --sweep NAME=A,B,C")
    if request.goal and not re.fullmatch(r"(min|max):\S{1,63}", request.goal):
        raise Error(f"--goal {request.goal}: expected min:METRIC or max:METRIC, such as min:loss")
    ranges = [axis.name for axis in request.sweep if not axis.values]
    if ranges and not request.trials:
        raise Error(f"{ranges[0]} is drawn from a range: say how often with --trials N")
    if (request.trials or request.prune) and not request.goal:
        raise Error("say what the sweep is after with --goal, such as max:accuracy or min:loss")
    if (request.trials or 0) > MAX_JOBS:
        raise Error(f"a sweep may have at most {MAX_JOBS} jobs: give fewer --trials")


def slugs(name: str, request: JobRequest) -> dict[str, tuple[str, ...]]:
    """By what each job's name ends in, its value on each axis. A search draws them later."""
    if request.trials:
        return {f"{number:02}": () for number in range(request.trials)}
    grid = itertools.product(*(axis.values for axis in request.sweep))
    if len(found := list(itertools.islice(grid, MAX_JOBS + 1))) > MAX_JOBS:
        raise Error(f"a sweep may have at most {MAX_JOBS} jobs: give fewer values, or --trials N")
    ends = [re.sub("[^a-z0-9]+", "-", "-".join(each).lower()).strip("-") for each in found]
    fits = all(0 < len(slug) < MAX_NAME_LENGTH - len(name) for slug in ends)
    if len(set(ends)) < len(ends) or not fits:
        ends = [str(number) for number in range(len(found))]
    return dict(zip(ends, found, strict=True))


def with_values(spec: Json, given: Sequence[Assignment]) -> Json:
    texts = [*spec.get("set", ()), *map(str, given)]
    return spec | {"set": list(map(str, assignments.parse_all(texts)))} if texts else spec


def variants(manifest: Json, request: JobRequest, targets: Targets) -> list[Json]:
    given = list(map(targets.of_set, request.set))
    manifest = manifest | {"spec": with_values(manifest["spec"], given)}
    if not request.sweep:
        return [manifest]
    name, keys = manifest["metadata"]["name"], [_key(axis, targets) for axis in request.sweep]
    taken = [*keys, *dict.fromkeys(each.key for each in given)]
    if twice := [key for key in keys if taken.count(key) > 1]:
        raise Error(f"{twice[0]} is given twice: keep one --sweep or --set for it")
    spec = _without(manifest["spec"], keys)
    if request.max_parallel or request.goal:
        spec["sweep"] = _sweep_spec(name, request, keys)
    found = []
    for slug, values in slugs(name, request).items():
        own = [Assignment.parse(f"{key}={x}") for key, x in zip(keys, values, strict=False)]
        origin = {"sweep": {each.label: each.value for each in own}}
        metadata = {
            "name": f"{name}-{slug}",
            "labels": {names.SWEEP_LABEL: name},
            "annotations": {names.ORIGIN_ANNOTATION: json.dumps(origin)},
        }
        variant = copy.deepcopy(manifest | {"spec": with_values(spec, own)})
        # Each needs an output of its own, or it would resume from another's checkpoint.
        output = variant["spec"].get("output", {})
        if "url" in output:
            output["url"] = f"{output['url'].rstrip('/')}/{slug}"
        elif "claimName" in output:
            output["subPath"] = f"{output.get('subPath', name)}/{slug}"
        found.append(merge(variant, {"metadata": metadata}))
    return found


def _key(axis: Axis, targets: Targets) -> str:
    """Each value is checked, or both ends of a range."""
    values = axis.values or (str(axis.low), str(axis.high))
    (key,) = {targets.of_sweep(axis.name, value).key for value in values}
    return key


def _without(spec: Json, keys: Sequence[str]) -> Json:
    kept = [text for text in spec.get("set", ()) if Assignment.parse(text).key not in keys]
    return {k: v for k, v in spec.items() if k != "set"} | ({"set": kept} if kept else {})


def _sweep_spec(name: str, request: JobRequest, keys: Sequence[str]) -> Json:
    usual = PARALLEL_TRIALS if request.trials or request.prune else MAX_JOBS
    usual = 1 if isinstance(request, LocalRequest) else usual
    search = [_search_axis(key, axis) for key, axis in zip(keys, request.sweep, strict=True)]
    fields = {"goal": request.goal, "prune": request.prune, "search": request.trials and search}
    own = {"name": name, "maxParallel": request.max_parallel or usual}
    return own | {field: value for field, value in fields.items() if value}


def _search_axis(key: str, axis: Axis) -> Json:
    if axis.values:
        return {"name": key, "values": list(dict.fromkeys(axis.values))}
    kind = {"log": axis.log, "integer": isinstance(axis.low, int)}
    return {"name": key, "low": axis.low, "high": axis.high} | {k: v for k, v in kind.items() if v}


def shared_part(job: Json) -> Json:
    """One of a sweep's jobs, without the output that `variants` has given it."""
    job = copy.deepcopy(job)
    job["spec"].get("sweep", {}).pop("search", None)
    output = job["spec"].get("output", {})
    for field in output.keys() & {"url", "subPath"}:
        output[field] = output[field].rpartition("/")[0]
    return job


def keep_drawn(variant: Json, old: Json | None) -> Json:
    """A trial that goes on from an earlier one's output must have that one's values."""
    keys = {axis["name"] for axis in variant["spec"].get("sweep", {}).get("search", ())}
    if not (old and keys):
        return variant
    drawn = old.get("status", {}).get("trial", {}).get("values", ())
    before = assignments.parse_all([*drawn, *old["spec"].get("set", ())])
    return variant | {"spec": with_values(variant["spec"], [x for x in before if x.key in keys])}
