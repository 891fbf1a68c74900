"""A short-lived pod through which files go to and from a claim."""

import contextlib
import time
from collections.abc import Iterator

from qnd_api import names
from qnd_api.model import Json
from qnd_api.resources import EVENTS, JOBS, PODS
from qnd_cli import display
from qnd_cli.cluster.api import Api, ApiError
from qnd_cli.cluster.installation import find_installation
from qnd_cli.errors import TimedOutError, UserError

MOUNT_PATH = "/volume"
START_SECONDS = 300
# So that it ends even if the command is killed before it can remove it.
LIFE_SECONDS = 24 * 3600
_FALLBACK_IMAGE = "busybox:1.37"
_HOPELESS = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "CreateContainerConfigError")
_NOTICE_SECONDS = 10


@contextlib.contextmanager
def helper_pod(
    api: Api, claim: Json, *, read_only: bool, image: str | None, sub_path: str | None = None
) -> Iterator[str]:
    """Yields the name of a running pod that has the claim at MOUNT_PATH."""
    name = claim["metadata"]["name"]
    default_image, pull_secrets = _trainer_image(api)
    container = {
        "name": "files",
        "image": image or default_image,
        "command": ["sh", "-c", f"trap exit TERM; sleep {LIFE_SECONDS} & wait"],
        "volumeMounts": [{"name": "volume", "mountPath": MOUNT_PATH, "subPath": sub_path or ""}],
        "resources": {
            "requests": {"cpu": "10m", "memory": "32Mi"},
            "limits": {"cpu": 1, "memory": "256Mi"},
        },
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    spec = {
        "containers": [container],
        "volumes": [
            {"name": "volume", "persistentVolumeClaim": {"claimName": name, "readOnly": read_only}}
        ],
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 1,
        "automountServiceAccountToken": False,
        "imagePullSecrets": [{"name": secret} for secret in pull_secrets],
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": 1000,
            "runAsGroup": 1000,
            "fsGroup": 1000,
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
    if "ReadWriteMany" not in claim["spec"]["accessModes"] and (user := _user_of(api, name)):
        # The disk is attached to that pod's node.
        spec |= {"nodeName": user["nodeName"], "tolerations": user.get("tolerations", [])}
    metadata = {"generateName": "qnd-files-", "labels": {f"{names.GROUP}/helper": "true"}}
    pod = api.create(PODS, {"metadata": metadata, "spec": spec})
    try:
        _wait_to_run(api, pod)
        yield pod["metadata"]["name"]
    finally:
        try:
            api.delete(PODS, pod)
        except ApiError as error:
            display.warn(f"delete pod {pod['metadata']['name']} yourself: {error.message}")


def _trainer_image(api: Api) -> tuple[str, list[str]]:
    """It is known to be within the cluster's reach, which a public image may not be."""
    if (installation := find_installation(api)) and (
        image := installation.setting("trainer-image")
    ):
        return image[0], installation.setting("image-pull-secret")
    with contextlib.suppress(ApiError):
        for job in api.items(JOBS):
            if images := job.get("status", {}).get("defaultImages"):
                pods = api.items(PODS, labelSelector=names.INDEX_LABEL, limit="1")
                secrets = [
                    s["name"] for pod in pods for s in pod["spec"].get("imagePullSecrets", ())
                ]
                return images["cpu"], secrets
    return _FALLBACK_IMAGE, []


def _user_of(api: Api, claim: str) -> Json | None:
    for pod in api.items(PODS, fieldSelector="status.phase=Running"):
        spec: Json = pod["spec"]
        sources = (volume.get("persistentVolumeClaim", {}) for volume in spec.get("volumes", ()))
        if any(source.get("claimName") == claim for source in sources):
            return spec
    return None


def _wait_to_run(api: Api, pod: Json) -> None:
    started, said = time.monotonic(), None
    while True:
        found = api.get(PODS, pod["metadata"]["name"])
        status: Json = found["status"] if found else {"phase": "Gone"}
        if status["phase"] == "Running":
            return
        state: Json = (status.get("containerStatuses") or [{}])[0].get("state", {})
        if status["phase"] != "Pending" or state.get("waiting", {}).get("reason") in _HOPELESS:
            detail = state.get("waiting") or state.get("terminated") or {}
            why = status.get("message") or detail.get("message", "it has ended")
            raise UserError(
                f"the helper pod cannot run ({why}): give an --image with sh, tar and head"
            )
        waited = time.monotonic() - started
        if waited > _NOTICE_SECONDS and (why := _last_warning(api, pod)) and why != said:
            display.warn(f"the helper pod is waiting: {(said := why)}")
        if waited > START_SECONDS:
            raise TimedOutError(f"the helper pod did not start in {START_SECONDS} s")
        time.sleep(0.3 if waited < _NOTICE_SECONDS else 2)


def _last_warning(api: Api, pod: Json) -> str | None:
    selector = f"involvedObject.uid={pod['metadata']['uid']},type=Warning"
    events = api.items_if_allowed(EVENTS, fieldSelector=selector)
    return str(events[-1]["message"]) if events else None
