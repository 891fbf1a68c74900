"""Small files in the output of a job on a cluster."""

import contextlib
import os
import shlex
from collections.abc import Iterator

from qnd_api import stores
from qnd_api.errors import Error
from qnd_api.folders import ReadableFolder, StoreFolder
from qnd_api.model import Json
from qnd_api.spec import JobSpec
from qnd_client import store_credentials
from qnd_client.cluster.api import Api
from qnd_client.transfer.download import output_mount
from qnd_client.transfer.helper_pods import START_SECONDS, HelperPod, helper_pod
from qnd_client.transfer.remote_shell import Exec


@contextlib.contextmanager
def of_job(
    api: Api, name: str, job: Json | None, *, patience: float = START_SECONDS
) -> Iterator[ReadableFolder]:
    """Of a job that is gone, the usual claim. A claim takes a helper pod, and so some seconds."""
    if job and stores.is_url(url := job["spec"]["output"].get("url")):
        spec = JobSpec.model_validate(job["spec"])
        yield StoreFolder(store_credentials.client_for(api, spec), url)
        return
    with (
        helper_pod(api, output_mount(api, name, job), image=None, patience=patience) as pod,
        pod.start("sh") as shell,
    ):
        yield ClaimFolder(pod, shell)


class ClaimFolder:
    def __init__(self, pod: HelperPod, shell: Exec) -> None:
        self._root, self._shell = pod.root, shell

    def sizes(self, folder: str) -> dict[str, int]:
        # A file may go meanwhile, so errors mean nothing.
        listing = f"find {shlex.quote(f'./{folder}')} -type f -exec stat -c '%s %n//' {{}} +"
        text, _ = self._shell.run(f"cd {self._root} && {listing}")
        rows = (row.partition(" ") for row in text.split("//\n") if row)
        return {name.removeprefix("./"): int(size) for size, _, name in rows}

    def read(self, name: str, start: int = 0) -> bytes | None:
        path = shlex.quote(f"{self._root}/{name}")
        text, errors = self._shell.run(f"tail -c +{start + 1} {path}")
        if errors and "No such file" not in errors:
            raise Error(f"cannot read {name} in the job's output: {errors}")
        return None if errors else os.fsencode(text)
