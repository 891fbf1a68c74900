"""What the helper pod is, and where it runs."""

from collections.abc import Sequence
from dataclasses import dataclass

from qnd_api import names
from qnd_api.errors import Error
from qnd_api.model import Json

LABEL = f"{names.GROUP}/helper"
CONTAINER = "files"
MOUNT_PATH = "/volume"
# With the pod's name, the folder in the claim that holds files until they are whole.
STAGE_PREFIX = ".qnd-push-"
STAY_ALIVE = "kill -USR1 1"
# As in the trainer image.
IDS = {"runAsUser": 1000, "runAsGroup": 1000, "fsGroup": 1000}

# It ends $1 seconds after the last STAY_ALIVE, and takes the folder $2 with it.
_PROGRAM = """
trap 'rm -rf "$2"' EXIT; trap exit TERM; trap 'left=$1' USR1
left=$1
while [ $left -gt 0 ]; do left=$((left - 1)); sleep 1 & wait; done
"""


@dataclass(frozen=True, kw_only=True)
class Mount:
    claim: Json
    read_only: bool
    sub_path: str | None = None
    # For the taints of the nodes that can reach the disk.
    tolerations: Sequence[Json] = ()


def pod_of(
    name: str, mount: Mount | None, *, image: str, pull_secrets: Sequence[str], idle_seconds: int
) -> Json:
    stage = f"{MOUNT_PATH}/{STAGE_PREFIX}{name}"
    container = {
        "name": CONTAINER,
        "image": image,
        "command": ["sh", "-c", _PROGRAM.replace("$", "$$"), "sh", str(idle_seconds), stage],
        "volumeMounts": [
            {"name": "volume", "mountPath": MOUNT_PATH, "subPath": (mount and mount.sub_path) or ""}
        ],
        "resources": {
            "requests": {"cpu": "10m", "memory": "32Mi"},
            "limits": {"cpu": 1, "memory": "256Mi"},
        },
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    volume: Json = {"emptyDir": {}}
    if mount:
        source = {"claimName": mount.claim["metadata"]["name"], "readOnly": mount.read_only}
        volume = {"persistentVolumeClaim": source}
    metadata = {
        "name": name,
        # A sidecar would keep the pod running.
        "labels": {LABEL: "true", "sidecar.istio.io/inject": "false"},
        "annotations": {
            "karpenter.sh/do-not-disrupt": "true",
            # Or an administrator's pod would run as another user than the job's did.
            "openshift.io/required-scc": "restricted-v2",
        },
    }
    spec = {
        "containers": [container],
        "volumes": [{"name": "volume", **volume}],
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 30,
        "automountServiceAccountToken": False,
        "imagePullSecrets": [{"name": secret} for secret in pull_secrets],
        "securityContext": {
            "runAsNonRoot": True,
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
    return {"metadata": metadata, "spec": spec}


def placement(mount: Mount, pods: Sequence[Json]) -> Json:
    """The part of the helper's spec that takes it to the disk, given the namespace's pods."""
    name, modes = mount.claim["metadata"]["name"], mount.claim["spec"]["accessModes"]
    users = [pod for pod in pods if _source(pod, name)]
    holders = [pod for pod in users if pod["spec"].get("nodeName") and not has_ended(pod)]
    holders.sort(key=lambda pod: (not _is_ready(pod), _source(pod, name).get("readOnly", False)))
    lent = (each for pod in (holders or users)[:1] for each in pod["spec"].get("tolerations", ()))
    tolerations = list(lent)
    found = {"tolerations": tolerations + [t for t in mount.tolerations if t not in tolerations]}
    if not holders:
        return found
    if "ReadWriteOncePod" in modes:
        raise Error(
            f"claim {name} is ReadWriteOncePod, and pod {holders[0]['metadata']['name']} has it:"
            " wait for that to end, or suspend its job"
        )
    node = holders[0]["spec"]["nodeName"]
    if "ReadWriteMany" not in modes:
        return found | {"nodeName": node}  # The disk is attached there.
    # On NFS, an open file outlives its removal only on the node that removes it.
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    wish = {
        "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": term}]
    }
    return found | {"affinity": {"nodeAffinity": wish}}


def has_ended(pod: Json) -> bool:
    return pod["status"].get("phase") in ("Succeeded", "Failed")


def _is_ready(pod: Json) -> bool:
    conditions = pod["status"].get("conditions", ())
    return any(each["type"] == "Ready" and each["status"] == "True" for each in conditions)


def _source(pod: Json, claim: str) -> Json:
    sources = (each.get("persistentVolumeClaim", {}) for each in pod["spec"].get("volumes", ()))
    return next((source for source in sources if source.get("claimName") == claim), {})
