"""Checks what jobs need of a cluster, and says what to do about each lack."""

import platform
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import metadata
from typing import Literal

from qnd_api import names, records, versions
from qnd_api.errors import Error
from qnd_api.gpus import DEFAULT_RESOURCE
from qnd_api.kube.resources import JOBS, NODES, STORAGE_CLASSES
from qnd_api.quantities import parse_quantity
from qnd_client.cluster import storage_classes
from qnd_client.cluster.api import Api
from qnd_client.cluster.installation import Installation, find_installation
from qnd_client.submission import preflight
from qnd_client.transfer import helper_pods

Level = Literal["ok", "note", "problem"]
Verdict = tuple[Level, str]

_OLDEST = (1, 29)
_UPGRADE = (
    "`helm upgrade` the chart with this release's images, or install that release of qnd here"
)
_UNSEEN: Verdict = ("note", "you may not look at that: ask an administrator to run `qnd doctor`")
# The second line is missing in an image of another release.
_VERSIONS = """python -c 'import importlib.metadata as m, json; print(m.version("tfqnd"))
from qnd_api import versions; print(json.dumps(versions.installed()))' 2>/dev/null"""


@dataclass(frozen=True)
class Finding:
    topic: str
    level: Level
    text: str


def examine(connect: Callable[[], Api]) -> Iterator[Finding]:
    yield Finding("here", *_here())
    try:
        api = connect()
        yield Finding("cluster", *_cluster(api))
        installation = find_installation(api)
    except Error as error:
        yield Finding("cluster", "problem", error.message)
        return
    for topic, check in (
        ("permissions", _permissions),
        ("operator", _operator),
        ("image", _image),
        ("storage", _storage),
        ("GPUs", _gpus),
    ):
        try:
            yield Finding(topic, *check(api, installation))
        except Error as error:
            yield Finding(topic, "problem", error.message)


def _here() -> Verdict:
    """Only `qnd run` needs TensorFlow on this machine."""
    found = versions.installed()
    text = f"Python {platform.python_version()}, {versions.describe(found)}"
    if versions.is_tested(found):
        return "ok", text
    use = "`qnd run` needs" if versions.refusal(found) else "qnd runs, but is tested only with"
    return "note", f"{text}: {use} {versions.SUPPORTED}"


def _cluster(api: Api) -> Verdict:
    version = api.client.read("/version")
    text = (
        f"Kubernetes {version['gitVersion']} at {api.credentials.server}, namespace {api.namespace}"
    )
    if (int(version["major"]), int(version["minor"].rstrip("+"))) < _OLDEST:
        return "problem", f"{text}: upgrade it to {'.'.join(map(str, _OLDEST))} or later"
    return "ok", text


def _permissions(api: Api, _: Installation | None) -> Verdict:
    preflight.check_permissions(api, ships_code=True, follows=True)
    return "ok", f"you may submit and follow a {names.KIND}"


def _operator(api: Api, installation: Installation | None) -> Verdict:
    api.items(JOBS, limit="1")
    if installation is None:
        return _UNSEEN
    if trouble := installation.trouble_in(api.namespace):
        return "problem", f"{trouble}: see docs/tasks/install.md, and `kubectl describe` its pods"
    return _same_release("running", installation.version)


def _same_release(what: str, version: str | None) -> Verdict:
    own = metadata.version("tfqnd")
    if version == own:
        return "ok", f"{what}, version {own}"
    return (
        "problem",
        f"{what}, version {version or 'unknown'}, but this command is {own}: {_UPGRADE}",
    )


def _image(api: Api, installation: Installation | None) -> Verdict:
    if not (installation and (images := installation.setting("trainer-image"))):
        return _UNSEEN if installation is None else ("note", "not checked without an operator")
    try:
        with helper_pods.helper_pod(api, None, image=images[0]) as pod, pod.start("sh") as shell:
            said, _ = shell.run(_VERSIONS)
    except Error as error:
        cause = error.message.rpartition("): ")[0] or error.message
        advice = (
            "push it with scripts/images.py, and set the chart's images.registry and pull secrets"
        )
        return "problem", f"{images[0]} cannot be run: {cause.partition('(')[2] or cause}: {advice}"
    version, _, frameworks = said.strip().partition("\n")
    found = records.parse(frameworks)
    holding = f" with {versions.describe(found)}" if found else ""
    return _same_release(f"{images[0]} starts{holding}", version)


def _storage(api: Api, _: Installation | None) -> Verdict:
    if (classes := api.items_if_allowed(STORAGE_CLASSES)) is None:
        return _UNSEEN
    if not (default := storage_classes.default_class(classes)):
        return "problem", "there is no default StorageClass: mark one, or give --output s3://..."
    name = default["metadata"]["name"]
    shared, is_shared = storage_classes.choose(storage_classes.NewClaim(), classes)
    if is_shared:
        return (
            "ok",
            f"outputs go to {name}, and data to {shared or name}, which many nodes can read",
        )
    return "note", (
        f"{name} gives disks for one node, where all tasks that read one must run: "
        "add a ReadWriteMany class, or keep data in S3"
    )


def _gpus(api: Api, installation: Installation | None) -> Verdict:
    if (nodes := api.items_if_allowed(NODES)) is None:
        return _UNSEEN
    resource = (installation and installation.gpu_resource) or DEFAULT_RESOURCE
    offers = [node["status"].get("allocatable", {}) for node in nodes]
    if counts := [n for each in offers if (n := parse_quantity(each.get(resource, "0")))]:
        return "ok", f"{sum(counts)} of {resource} on {len(counts)} of {len(nodes)} nodes"
    if others := sorted({name for each in offers for name in each if "gpu" in name} - {resource}):
        return (
            "note",
            f"no node has {resource}, but some have {others[0]}: set the chart's gpuResource",
        )
    return "note", f"no node has {resource}: for --gpus, add such nodes and their device plugin"
