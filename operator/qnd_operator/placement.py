"""Says on which nodes a pod may run. Each function adds to what the user's template has."""

import hashlib
from collections.abc import Iterable
from typing import Any

from qnd_api import names
from qnd_api.merging import merge
from qnd_api.model import Json
from qnd_operator import volumes

UNREACHABLE_TAINT = "node.kubernetes.io/unreachable"
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


def on_node(pod: Json, node: str) -> Json:
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    affinity = {"nodeAffinity": {_REQUIRED: {"nodeSelectorTerms": [term]}}}
    return merge(pod, {"spec": {"affinity": affinity}})


def node_of(pod: Json) -> str | None:
    """The node that `on_node` gave it."""
    terms = _dig(pod, "spec", "affinity", "nodeAffinity", _REQUIRED, "nodeSelectorTerms")
    return terms[0]["matchFields"][0]["values"][0] if terms and "matchFields" in terms[0] else None


def beside_users_of(pod: Json, claim: Json) -> Json:
    """On the node of the other pods, of any job, that mount this ReadWriteOnce claim."""
    digest = hashlib.sha256(claim["metadata"]["name"].encode()).hexdigest()[:12]
    labels = {f"{names.GROUP}/claim-{digest}": "true"}
    term: Json = {"labelSelector": {"matchLabels": labels}, "topologyKey": "kubernetes.io/hostname"}
    # Other volumes may work on many nodes in spite of their mode, and jobs may rely on that.
    if volumes.is_attached_disk(claim):
        kind = _REQUIRED
    else:
        kind, term = _PREFERRED, {"weight": 100, "podAffinityTerm": term}
    pod = merge(pod, {"metadata": {"labels": labels}})
    return _append(pod, ("spec", "affinity", "podAffinity", kind), [term])


def tolerations(pod: Json) -> list[Json]:
    found = _dig(pod, "spec", "tolerations")
    return [each for each in found if isinstance(each, dict)] if isinstance(found, list) else []


def tolerating(pod: Json, more: Iterable[Json]) -> Json:
    present = tolerations(pod)
    return _append(pod, ("spec", "tolerations"), [each for each in more if each not in present])


def tolerating_gpus(pod: Json, resources: Iterable[str]) -> Json:
    each = {"operator": "Exists", "effect": "NoSchedule"}
    return tolerating(pod, ({"key": key, **each} for key in dict.fromkeys(resources)))


def leaving_lost_node(pod: Json, seconds: int) -> Json:
    """Kubernetes itself would evict it after 300 s, however long the job wants to wait."""
    if any(each.get("key") == UNREACHABLE_TAINT for each in tolerations(pod)):
        return pod
    each = {"key": UNREACHABLE_TAINT, "operator": "Exists", "effect": "NoExecute"}
    return tolerating(pod, [each | {"tolerationSeconds": seconds}])


def _append(pod: Json, path: tuple[str, ...], items: list[Json]) -> Json:
    present = _dig(pod, *path) or []
    # The API server will say what is wrong with such a template.
    if not (items and isinstance(present, list)):
        return pod
    overlay: Any = [*present, *items]
    for field in reversed(path):
        overlay = {field: overlay}
    return merge(pod, overlay)


def _dig(value: Any, *path: str) -> Any:
    for field in path:
        value = value.get(field) if isinstance(value, dict) else None
    return value
