"""A job for each combination of some flags' values."""

import copy
import itertools
import json
import re
from collections.abc import Sequence

from qnd_api import names
from qnd_api.errors import Error
from qnd_api.job import MAX_NAME_LENGTH
from qnd_api.launch import escape
from qnd_api.merging import merge
from qnd_api.model import Json
from qnd_client.submission import arguments

MAX_JOBS = 100


def settings(name: str, sweeps: Sequence[str]) -> dict[str, dict[str, str]]:
    """Each job's flags, by what its name ends in."""
    axes = []
    for sweep in sweeps:
        flag, _, values = sweep.partition("=")
        if not (flag.strip("-") and all(values.split(","))):
            raise Error(f"--sweep {sweep}: expected FLAG=A,B,C, such as batch_size=32,64")
        axes.append([(flag.lstrip("-"), value) for value in values.split(",")])
    found = list(itertools.islice(itertools.product(*axes), MAX_JOBS + 1))
    if len(found) > MAX_JOBS:
        raise Error(f"a sweep may have at most {MAX_JOBS} jobs: give fewer values")
    slugs = [
        re.sub("[^a-z0-9]+", "-", "-".join(v for _, v in each).lower()).strip("-") for each in found
    ]
    fits = all(0 < len(slug) < MAX_NAME_LENGTH - len(name) for slug in slugs)
    if len(set(slugs)) < len(slugs) or not fits:
        slugs = [str(number) for number in range(len(found))]
    return {slug: dict(each) for slug, each in zip(slugs, found, strict=True)}


def variants(manifest: Json, sweeps: Sequence[str], max_parallel: int | None) -> list[Json]:
    name = manifest["metadata"]["name"]
    if not sweeps:
        if max_parallel:
            raise Error("--max-parallel is for a sweep: give --sweep FLAG=A,B,C")
        return [manifest]
    found = []
    for slug, setting in settings(name, sweeps).items():
        metadata = {
            "name": f"{name}-{slug}",
            "labels": {names.SWEEP_LABEL: name},
            "annotations": {names.ORIGIN_ANNOTATION: json.dumps({"sweep": setting})},
        }
        variant = merge(copy.deepcopy(manifest), {"metadata": metadata})
        spec, own = variant["spec"], [escape(f"--{f}={value}") for f, value in setting.items()]
        spec["args"] = [*spec.get("args", ()), *own]
        if max_parallel:
            spec["sweep"] = {"name": name, "maxParallel": max_parallel}
        # Each needs an output of its own, or it would resume from another's checkpoint.
        output = spec.get("output", {})
        if "url" in output:
            output["url"] = f"{output['url'].rstrip('/')}/{slug}"
        elif "claimName" in output:
            output["subPath"] = f"{output.get('subPath', name)}/{slug}"
        found.append(variant)
    return found


def shared_part(job: Json, sweeps: Sequence[str]) -> Json:
    """One of a sweep's jobs, without what `variants` has given it."""
    job = copy.deepcopy(job)
    spec = job["spec"]
    marks = [f"--{sweep.partition('=')[0].lstrip('-')}" for sweep in sweeps]
    spec["args"] = [w for w in arguments.updated(spec.get("args", ()), marks) if w not in marks]
    for field in spec.get("output", {}).keys() & {"url", "subPath"}:
        spec["output"][field] = spec["output"][field].rpartition("/")[0]
    return job
