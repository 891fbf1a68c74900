"""What this machine has in place of a cluster's addresses, GPUs and volumes."""

import os
import re
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from qnd_api.errors import Error
from qnd_api.launch import gpu_counts
from qnd_api.spec import JobSpec
from qnd_api.tasks import TaskId


class Ports:
    """A free loopback port for each task."""

    def __init__(self) -> None:
        self._sockets: dict[TaskId, socket.socket] = {}
        self._addresses: dict[TaskId, str] = {}

    def address_of(self, task: TaskId) -> str:
        if task not in self._addresses:
            holder = self._sockets[task] = socket.socket()
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(("127.0.0.1", 0))
            self._addresses[task] = f"127.0.0.1:{holder.getsockname()[1]}"
            # On Linux, a socket that does not listen keeps the port from being handed out
            # again, yet lets the task bind it.
            if sys.platform != "linux":
                holder.close()
        return self._addresses[task]

    def close(self) -> None:
        for holder in self._sockets.values():
            holder.close()


def terminal() -> str | None:
    """The path by which another process can read what is typed, or piped, into this one."""
    if os.isatty(0):
        return os.ttyname(0)
    path = f"/proc/{os.getpid()}/fd/0"
    is_empty = not os.path.exists(path) or os.path.samefile(path, os.devnull)
    return None if is_empty else path


def visible_gpus() -> list[str]:
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [gpu for gpu in chosen.split(",") if gpu and gpu != "-1"]
    if not shutil.which("nvidia-smi"):
        return []
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, errors="replace")
    found = []
    for card in re.split(r"^(?=GPU )", listing.stdout, flags=re.MULTILINE):
        # A card that is cut into MIG slices can be used only through them.
        ids = re.findall(r"\(UUID: ([^)]+)\)", card)
        found += ids[1:] or ids
    return found


def share_gpus(spec: JobSpec, gpus: list[str]) -> dict[TaskId, list[str]]:
    """Each task's own GPUs, the leader's first. A task for which too few are left gets none."""
    left, shares, counts = list(gpus), {}, gpu_counts(spec)
    for task in sorted(spec.tasks, key=lambda task: task != spec.leader):
        wanted = counts[task.role]
        count = wanted if wanted <= len(left) else 0
        shares[task], left = left[:count], left[count:]
    return shares


def data_folders(spec: JobSpec, options: Iterable[str]) -> dict[str, str]:
    """The local folder for each path at which a pod would have a claim."""
    folders = {}
    for option in options:
        folder, _, path = option.rpartition(":")
        if not folder or not path.startswith("/") or path == "/":
            raise Error(f"--data {option}: expected FOLDER:PATH, such as ./mnist:/data")
        if not Path(folder).expanduser().is_dir():
            raise Error(f"--data {option}: {folder} is not a folder")
        folders[path.rstrip("/")] = str(Path(folder).expanduser().absolute())
    for mount in spec.data:
        path = mount.mount_path.rstrip("/")
        if mount.claim_name and path not in folders and not Path(path).is_dir():
            raise Error(
                f"the job reads claim {mount.claim_name} at {path}:"
                f" say which folder stands in for it with --data FOLDER:{path}"
            )
    return folders


def relocate(text: str, folders: dict[str, str]) -> str:
    """Replace the paths that a pod would see with this machine's."""
    if not folders:
        return text
    paths = "|".join(map(re.escape, sorted(folders, key=len, reverse=True)))
    whole_path = rf"""(?<![^\s=,"'])({paths})(?![^\s/,"'])"""
    return re.sub(whole_path, lambda match: folders[match[1]], text)
