"""`qnd board`. TensorBoard runs on this machine, unless one job on a cluster has its own."""

import importlib.util
import socket
import subprocess
import sys
import tempfile
import threading
import time
import webbrowser
from collections.abc import Callable, Sequence
from pathlib import Path

from qnd_api import names
from qnd_api.errors import Error
from qnd_api.kube.protocol import ApiError
from qnd_api.stores.client import in_parallel
from qnd_client import console
from qnd_client.cluster import tensorboard
from qnd_client.cluster.waiting import has_ended
from qnd_client.jobs.base import Job
from qnd_client.jobs.on_cluster import ClusterJob

_REFRESH_SECONDS = 20


def show(jobs: Sequence[Job], *, port: int | None, opens_browser: bool) -> None:
    """Until it is interrupted."""
    with _listen(port) as listener:
        port = int(listener.getsockname()[1])

        def announce() -> None:
            url, listed = f"http://127.0.0.1:{port}/", ", ".join(job.name for job in jobs)
            console.say(f"TensorBoard for {listed} is at {url} (Ctrl-C to close)")
            if opens_browser and sys.stdout.isatty():
                webbrowser.open(url)

        if len(jobs) == 1 and isinstance(job := jobs[0], ClusterJob):
            tensorboard.forward(job.api, job.last_seen(), listener, announce)
    _serve(jobs, port, announce)


def _listen(port: int | None) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", names.TENSORBOARD_PORT if port is None else port))
    except OSError as error:
        if port is None:
            return _listen(0)
        raise Error(f"cannot listen on port {port} ({error.strerror}): choose another") from None


def _serve(jobs: Sequence[Job], port: int, announce: Callable[[], None]) -> None:
    if importlib.util.find_spec("tensorboard") is None:
        raise Error(
            "these jobs are shown by a TensorBoard on this machine: pip install tensorboard"
        )
    with tempfile.TemporaryDirectory(prefix="qnd-board-", ignore_cleanup_errors=True) as folder:
        unfinished = list(jobs)

        def refresh(job: Job) -> None:
            manifest = None
            try:
                manifest = job.manifest()
                job.mirror_events(Path(folder, job.name.replace("://", "/").lstrip("/")))
            except Error as error:
                console.warn(f"the curves of {job.name} may be missing or old: {error.message}")
                # Only a cluster that is away, or a helper pod that failed, is worth another try.
                if isinstance(error, ApiError) or (
                    manifest and not manifest["spec"]["output"].get("ephemeral")
                ):
                    return
            if manifest is None or has_ended(manifest):
                unfinished.remove(job)

        in_parallel(refresh, list(unfinished))
        options = [f"--logdir={folder}", "--host=127.0.0.1", f"--port={port}", "--load_fast=false"]
        command = [sys.executable, "-P", "-m", "tensorboard.main", *options]
        with subprocess.Popen(command, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL) as board:
            try:
                _wait_to_serve(board)
                announce()
                while board.poll() is None:
                    time.sleep(_REFRESH_SECONDS)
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
