"""One TensorBoard on this machine for several jobs, whose disks no one pod could mount."""

import importlib.util
import os
import shlex
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from qnd_api import stores
from qnd_api.errors import Error
from qnd_api.kube.resources import JOBS
from qnd_api.model import Json
from qnd_api.spec import JobSpec
from qnd_api.stores import downloads
from qnd_api.stores.client import in_parallel
from qnd_client import console, store_credentials
from qnd_client.cluster.api import Api
from qnd_client.cluster.waiting import has_ended
from qnd_client.transfer import download
from qnd_client.transfer.helper_pods import helper_pod

_REFRESH_SECONDS = 20


def show(api: Api, jobs: Sequence[Json], port: int, announce: Callable[[], None]) -> None:
    """Until it is interrupted. `announce` is called once the page can be opened."""
    if importlib.util.find_spec("tensorboard") is None:
        raise Error(
            "several jobs are shown by a TensorBoard on this machine: pip install tensorboard"
        )
    with tempfile.TemporaryDirectory(prefix="qnd-board-", ignore_cleanup_errors=True) as folder:
        unfinished = [job["metadata"]["name"] for job in jobs]

        def refresh(name: str) -> None:
            job = api.get(JOBS, name)
            try:
                # A helper would tie a claim that has no disk yet to its own node.
                if job and job.get("status", {}).get("progress"):
                    _copy_events(api, job, Path(folder, name))
            except Error as error:
                console.warn(f"the curves of {name} may be missing or old: {error.message}")
                if job and not job["spec"]["output"].get("ephemeral"):
                    return
            if job is None or has_ended(job):
                unfinished.remove(name)

        in_parallel(refresh, list(unfinished))
        options = [f"--logdir={folder}", "--host=127.0.0.1", f"--port={port}", "--load_fast=false"]
        command = [sys.executable, "-P", "-m", "tensorboard.main", *options]
        with subprocess.Popen(command, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL) as board:
            try:
                _wait_to_serve(board)
                announce()
                while board.poll() is None:
                    time.sleep(_REFRESH_SECONDS)
                    with suppress(Error):  # The cluster may be away for a while.
                        in_parallel(refresh, list(unfinished))
            finally:
                board.kill()
        raise Error("TensorBoard has ended: run it again")


def _wait_to_serve(board: "subprocess.Popen[bytes]") -> None:
    assert board.stderr
    last = b""
    for last in board.stderr:
        if last.startswith(b"TensorBoard "):
            threading.Thread(target=board.stderr.read, daemon=True).start()
            return
    raise Error(f"TensorBoard did not start: {last.decode(errors='replace').strip()}")


def _copy_events(api: Api, job: Json, folder: Path) -> None:
    """Appends what is new."""
    if stores.is_url(url := job["spec"]["output"].get("url")):
        downloads.follow_events(
            store_credentials.client_for(api, JobSpec.model_validate(job["spec"])), url, folder
        )
        return
    mount = download.output_mount(api, job["metadata"]["name"], job)
    with helper_pod(api, mount, image=None) as pod, pod.start("sh") as shell:
        listing = "find . -type f -name '*tfevents*' -exec stat -c '%s %n//' {} +"
        rows, _ = shell.run(f"cd {pod.root} && {listing}")
        for size, _, name in (row.partition(" ") for row in rows.split("//\n") if row):
            path = folder / name
            if not path.resolve().is_relative_to(folder.resolve()):
                continue
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file:
                if file.tell() < int(size):
                    script = (
                        f"tail -c +{file.tell() + 1} {shlex.quote(f'{pod.root}/{name}')}; exit\n"
                    )
                    with pod.start("sh") as reading:
                        reading.send(os.fsencode(script))
                        file.writelines(iter(lambda: reading.read(1 << 18), b""))
