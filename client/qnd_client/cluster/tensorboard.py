"""A port on this machine's loopback that leads to a job's TensorBoard."""

import contextlib
import functools
import socket
import threading
import time
from collections.abc import Callable

from qnd_api import names
from qnd_api.errors import Error, TimedOutError
from qnd_api.kube.resources import JOBS, PODS
from qnd_api.model import Json
from qnd_client import console
from qnd_client.cluster.api import Api
from qnd_client.cluster.channels import Channels

START_SECONDS = 300
_DATA = 0
# Each channel begins with its port's number.
_GREETING_BYTES = 2


def forward(api: Api, job: Json, listener: socket.socket, announce: Callable[[], None]) -> None:
    """Until it is interrupted. `announce` is called once the page can be opened."""
    name = job["metadata"]["name"]
    if not job["spec"]["tensorboard"]["enabled"]:
        api.patch(JOBS, name, {"spec": {"tensorboard": {"enabled": True}}})
    # Tried once now, so that a lack of permission ends the command.
    _connect(api, name).close()
    announce()
    while True:
        client, _ = listener.accept()
        threading.Thread(target=_relay, args=(api, name, client), daemon=True).start()


def _connect(api: Api, name: str) -> Channels:
    """To the present pod, which changes when the leader moves to another node."""
    selector = f"{names.JOB_LABEL}={name},{names.ROLE_LABEL}=tensorboard"
    deadline, note_once = time.monotonic() + START_SECONDS, functools.cache(console.note)
    while time.monotonic() < deadline:
        for pod in api.items(PODS, labelSelector=selector):
            is_ready = any(each["ready"] for each in pod["status"].get("containerStatuses", ()))
            if is_ready and "deletionTimestamp" not in pod["metadata"]:
                query = [("ports", str(names.TENSORBOARD_PORT))]
                return Channels(api, pod["metadata"]["name"], "portforward", query)
        api.job(name)  # Says so if it has been deleted.
        note_once("waiting for TensorBoard to start")
        time.sleep(0.5)
    raise TimedOutError(f"TensorBoard did not start: see `kubectl describe pods -l {selector}`")


def _relay(api: Api, name: str, client: socket.socket) -> None:
    with client:
        try:
            channels = _connect(api, name)
        except Error as error:
            console.warn(error.message)
            return

        def send() -> None:
            with contextlib.suppress(OSError):
                while (data := client.recv(65536)) and channels.send(_DATA, data):
                    pass
                channels.close()

        threading.Thread(target=send, daemon=True).start()
        skip = _GREETING_BYTES
        with contextlib.suppress(OSError):
            for channel, data in channels:
                if channel == _DATA:
                    client.sendall(data[skip:])
                    skip = 0
            client.shutdown(socket.SHUT_RDWR)
