"""Lays the options over a job's spec."""

import math
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from pydantic import ValidationError

from qnd_api import names, stores
from qnd_api.errors import Error
from qnd_api.launch import escape, gpu_counts
from qnd_api.merging import merge
from qnd_api.model import Json
from qnd_api.quantities import parse_quantity
from qnd_api.spec import MAX_SECONDS, JobSpec
from qnd_api.supervision import is_python
from qnd_client.durations import parse_duration
from qnd_client.manifests.documents import read_documents
from qnd_client.manifests.jobs import is_job
from qnd_client.submission import node_choice
from qnd_client.submission.request import JobRequest


def read_template(path: Path | None) -> tuple[Json, Json]:
    """A job to start from, and a pod template. One of them is empty."""
    if path is None:
        return {}, {}
    documents = read_documents(path)
    if len(documents) != 1:
        raise Error(f"--template {path} must hold one pod template or one {names.KIND}")
    value = documents[0].value
    if is_job(documents[0]):
        return {key: field for key, field in value.items() if key != "status"}, {}
    pod = value.get("template", value)
    if not isinstance(pod, dict) or not pod.keys() & {"metadata", "spec"}:
        raise Error(f"--template {path} must have the fields of a pod: metadata, spec or both")
    return {}, {key: field for key, field in pod.items() if key not in ("apiVersion", "kind")}


def apply(spec: Json, request: JobRequest, pod_template: Json) -> Json:
    if request.image:
        # The image of any other program may have no Python.
        injection = {"injectRuntime": True} if is_python(spec.get("command", [""])[0]) else {}
        spec = merge(injection, spec, {"image": request.image})
    for role, replicas in (("ps", request.ps), ("worker", request.workers)):
        if replicas is not None:
            spec = merge(spec, {role: {"replicas": replicas}})
    if request.min_workers is not None:
        if request.restart_in_place is False:
            raise Error("--min-workers needs restarts in place: drop --no-restart-in-place")
        spec = merge(spec, {"worker": {"minReplicas": request.min_workers}})
    if request.restart_in_place is not None:
        spec = merge(spec, {"runPolicy": {"restartInPlace": request.restart_in_place}})
    resources: Json = {}
    for kind, name in (("requests", "cpu"), ("requests", "memory"), ("limits", "memory")):
        if amount := getattr(request, name):
            resources.setdefault(kind, {})[name] = _quantity(f"--{name}", amount)
    for role in ("master", "worker", "ps", "evaluator"):
        # Workers too, so that those that a later `qnd scale` adds are like the master.
        trains = role in ("master", "worker")
        if resources and (trains or role in spec):
            spec = merge(spec, {role: {"resources": resources}})
        if trains and request.gpus is not None:
            spec = merge(spec, {role: {"gpus": request.gpus}})
    if request.output:
        spec = spec | {"output": {"url": _without_keys("--output", request.output)}}
    if pod_template:
        spec = merge(spec, {"template": pod_template})
    spec = node_choice.with_selectors(spec, request.node_selector)
    if request.gpu_type is not None:
        spec = node_choice.with_gpu_type(_with_a_gpu(spec, request), request.gpu_type)
    if request.time_limit is not None:
        spec = merge(spec, {"runPolicy": {"activeDeadlineSeconds": _seconds(request.time_limit)}})
    if request.output_size is not None:
        spec = _with_output_size(spec, request.output_size)
    if request.env:
        spec = merge(
            spec, {"env": list({v["name"]: v for v in map(_variable, request.env)}.values())}
        )
    secrets = [{"secretRef": {"name": name}} for name in request.env_from_secret]
    return extended(spec, {"envFrom": secrets, "data": list(map(_mount, request.data))})


def extended(spec: Json, more: Json) -> Json:
    """These variables, sources and mounts come last, in place of any that they repeat."""

    def identity(item: Json) -> object:
        return item.get("mountPath") or item.get("name") or item

    def joined(old: Sequence[Json], new: Sequence[Json]) -> list[Json]:
        return [*(item for item in old if identity(item) not in map(identity, new)), *new]

    return spec | {field: joined(spec.get(field, ()), new) for field, new in more.items() if new}


def _with_a_gpu(spec: Json, request: JobRequest) -> Json:
    """Who names a type wants a GPU of it."""
    if request.gpus == 0:
        raise Error("--gpu-type needs a GPU: drop it, or --gpus 0")
    with suppress(ValidationError):  # The whole job is checked later.
        if not any(gpu_counts(JobSpec.model_validate(spec)).values()):
            return merge(spec, {"master": {"gpus": 1}, "worker": {"gpus": 1}})
    return spec


def _seconds(limit: str | timedelta) -> int:
    if isinstance(limit, timedelta):
        seconds = limit.total_seconds()
    elif limit[-1:].isdigit():  # To Slurm that is minutes, and to Kubernetes seconds.
        raise Error(f"--time-limit {limit}: give each number a unit, as in 90m, 1h30m or 2d")
    else:
        try:
            seconds = parse_duration(limit)
        except ValueError as error:
            raise Error(f"--time-limit: {error}") from None
    if not 0 < seconds <= MAX_SECONDS:
        raise Error(f"--time-limit {limit}: give a time between a second and 68 years")
    return math.ceil(seconds)


def _with_output_size(spec: Json, size: str) -> Json:
    if any(spec.get("output", {}).get(field) for field in ("url", "claimName", "ephemeral")):
        raise Error("--output-size is for a new claim, and the output goes elsewhere")
    return merge(spec, {"output": {"storage": _quantity("--output-size", size)}})


def _quantity(option: str, text: str) -> str:
    try:
        amount = parse_quantity(text)
    except ValueError as error:
        raise Error(f"{option}: {error}") from None
    if option != "--cpu" and amount < 1024 * 1024:
        raise Error(f"{option} {text} is {amount:f} bytes: write a size such as 512Mi or 4Gi")
    return text


def _variable(text: str) -> Json:
    name, has_value, value = text.partition("=")
    if not has_value and name not in os.environ:
        raise Error(f"--env {text}: give NAME=VALUE, or the name of a variable that is set here")
    return {"name": name, "value": escape(value if has_value else os.environ[name])}


def _without_keys(option: str, url: str) -> str:
    if stores.is_url(url) and re.match(r"[^/]*@|[^/:]*:[^/].*@", url.partition("://")[2]):
        raise Error(f"{option} seems to hold keys: put them in a Secret, for --env-from-secret")
    return url


def _mount(text: str) -> Json:
    if stores.is_url(text):
        url, _, path = _without_keys("--data", text).rpartition(":")
        if not (stores.is_url(url) and path.startswith("/")):
            raise Error(f"--data {text}: expected URL:PATH, such as s3://data/mnist:/data")
        return {"url": url, "mountPath": path}
    claim, _, path = text.partition(":")
    if not path.startswith("/") or "/" in claim or not claim:
        raise Error(
            f"--data {text}: expected CLAIM:PATH, such as mnist:/data; `qnd push` fills a claim"
        )
    return {"claimName": claim, "mountPath": path}
