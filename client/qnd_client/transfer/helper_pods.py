"""A short-lived pod through which files go to and from a claim."""

import contextlib
import secrets
import threading
import time
from collections.abc import Iterator

from qnd_api import names
from qnd_api.errors import Error, TimedOutError
from qnd_api.kube.protocol import ApiError
from qnd_api.kube.resources import EVENTS, JOBS, PODS
from qnd_api.merging import merge
from qnd_api.model import Json
from qnd_client import console
from qnd_client.cluster.api import Api
from qnd_client.cluster.channels import Channels
from qnd_client.cluster.installation import find_installation
from qnd_client.transfer import helper_pod_spec, pod_cleanup
from qnd_client.transfer.helper_pod_spec import Mount
from qnd_client.transfer.remote_shell import Exec

START_SECONDS = 300
# In units of the patience with one connection. After that it ends, and frees the disk.
_IDLE_PATIENCES = 5
_FALLBACK_IMAGE = "busybox:1.37"
_HOPELESS = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "CreateContainerConfigError")
_NOTICE_SECONDS = 10


class HelperPod:
    """A running pod that has a claim at `root`."""

    root = helper_pod_spec.MOUNT_PATH

    def __init__(self, api: Api, name: str) -> None:
        self._api, self.name = api, name

    def start(self, script: str) -> Exec:
        query = [("command", word) for word in ("sh", "-c", script)]
        query += [(stream, "true") for stream in ("stdin", "stdout", "stderr")]
        query += [("container", helper_pod_spec.CONTAINER)]
        return Exec(Channels(self._api, self.name, "exec", query))

    def living(self) -> set[str]:
        """The names of the namespace's helpers, this one among them."""
        pods = self._api.items(PODS, labelSelector=helper_pod_spec.LABEL)
        return {pod["metadata"]["name"] for pod in pods if not helper_pod_spec.has_ended(pod)}


@contextlib.contextmanager
def helper_pod(
    api: Api, mount: Mount | None, *, image: str | None, patience: float = START_SECONDS
) -> Iterator[HelperPod]:
    remove_ended(api)
    helper = HelperPod(api, f"qnd-files-{secrets.token_hex(4)}")
    default_image, pull_secrets = _trainer_image(api)
    pod = helper_pod_spec.pod_of(
        helper.name,
        mount,
        image=image or default_image,
        pull_secrets=pull_secrets,
        idle_seconds=_IDLE_PATIENCES * api.patience,
    )
    pod["spec"] |= helper_pod_spec.placement(mount, api.items(PODS)) if mount else {}
    done = threading.Event()
    with pod_cleanup.standing_by(api.login | {"namespace": api.namespace}, helper.name):
        try:
            claim = mount.claim["metadata"]["name"] if mount else None
            _wait_to_run(api, _create(api, pod), claim, patience)
            threading.Thread(target=_keep_alive, args=(api, helper, done), daemon=True).start()
            yield helper
        finally:
            done.set()
            _remove(api, helper.name)


def remove_ended(api: Api) -> None:
    """Those of commands that lost the cluster. Even an ended pod keeps its claim from going."""
    for pod in api.items_if_allowed(PODS, labelSelector=helper_pod_spec.LABEL) or ():
        if helper_pod_spec.has_ended(pod):
            _remove(api, pod["metadata"]["name"])


def _create(api: Api, pod: Json) -> Json:
    try:
        return api.create(PODS, merge(pod, {"spec": {"securityContext": helper_pod_spec.IDS}}))
    except ApiError as error:
        if "security context constraint" not in error.message:
            raise
    # OpenShift takes only the namespace's own user and group, and fills them in itself.
    return api.create(PODS, pod)


def _keep_alive(api: Api, helper: HelperPod, done: threading.Event) -> None:
    while not done.wait(api.patience):
        with contextlib.suppress(ApiError), helper.start(helper_pod_spec.STAY_ALIVE) as running:
            running.failure()


def _remove(api: Api, name: str) -> None:
    try:
        if pod := api.get(PODS, name):
            api.delete(PODS, pod)
    except ApiError as error:
        console.warn(f"cannot remove pod {name}, which will end by itself: {error.message}")


def _trainer_image(api: Api) -> tuple[str, list[str]]:
    """It is known to be within the cluster's reach, which a public image may not be."""
    installation = find_installation(api)
    if installation and (image := installation.setting("trainer-image")):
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


def _wait_to_run(api: Api, pod: Json, claim: str | None, patience: float) -> None:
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
            # Without a state, it is the node that has refused it.
            advice = "give an --image that has a shell's usual tools" if state else "try again"
            raise Error(f"the helper pod cannot run ({why}): {advice}")
        waited = time.monotonic() - started
        if waited > _NOTICE_SECONDS and (why := _last_warning(api, pod)) and why != said:
            console.warn(f"the helper pod is waiting: {(said := why)}")
        if waited > patience:
            raise TimedOutError(
                f"the helper pod did not start in {patience:g} s:"
                f" see `kubectl {f'describe pvc {claim}' if claim else 'events'}`"
            )
        time.sleep(0.3 if waited < _NOTICE_SECONDS else 2)


def _last_warning(api: Api, pod: Json) -> str | None:
    selector = f"involvedObject.uid={pod['metadata']['uid']},type=Warning"
    events = api.items_if_allowed(EVENTS, fieldSelector=selector)
    return str(events[-1]["message"]) if events else None
