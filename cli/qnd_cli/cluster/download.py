"""`qnd pull`: a job's output, as a tar stream, into a folder and nowhere else."""

import io
import os
import tarfile
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import IO

import click

from qnd_api.model import Json
from qnd_api.resources import CLAIMS, JOBS
from qnd_cli import display
from qnd_cli.cluster import waiting
from qnd_cli.cluster.api import Api
from qnd_cli.cluster.channels import Exec
from qnd_cli.cluster.helper import MOUNT_PATH, helper_pod
from qnd_cli.errors import UserError

_CHUNK_BYTES = 256 * 1024
_WANTED = "--exclude ./lost+found"


def pull(api: Api, name: str, folder: Path, *, image: str | None) -> None:
    job = api.get(JOBS, name)
    claim, sub_path = _output_of(api, name, job)
    with (
        helper_pod(api, claim, read_only=True, image=image, sub_path=sub_path) as pod,
        display.progress_bar(of_bytes=True) as bar,
    ):
        with Exec(api, pod, f"du -sk {MOUNT_PATH}") as measure:
            kilobytes = (measure.readall().split() or [b""])[0]
            measure.failure()
        row = bar.add_task(name, total=1024 * int(kilobytes) if kilobytes.isdigit() else None)
        packer = Exec(api, pod, f"tar -cf - -C {MOUNT_PATH} {_WANTED} .")
        stream = io.BufferedReader(packer, _CHUNK_BYTES)
        try:
            files, size = extract(stream, folder, lambda count: bar.advance(row, count))
        except tarfile.TarError as error:
            raise UserError(
                f"the download broke off ({packer.failure() or error}): pull again"
            ) from None
        except OSError as error:
            raise UserError(
                f"cannot write to {error.filename or folder}: {error.strerror}"
            ) from None
        if failure := packer.failure():
            advice = (
                "; it is still running, so pull again" if job and not waiting.has_ended(job) else ""
            )
            raise UserError(f"not all of {name}'s output could be read: {failure}{advice}")
    click.echo(f"pulled {files} files, {display.describe_size(size)}, to {folder}")


def _output_of(api: Api, name: str, job: Json | None) -> tuple[Json, str | None]:
    output = job["spec"]["output"] if job else {}
    if "url" in output:
        raise UserError(f"{name} writes to {output['url']}: fetch it with that store's own tool")
    if output.get("ephemeral"):
        raise UserError(f"{name}'s output is ephemeral: while its leader runs, use kubectl cp")
    claim = (
        api.get(CLAIMS, output["claimName"]) if "claimName" in output else api.output_claim(name)
    )
    if claim is None:
        api.job(name)  # Says so if there is no such job.
        raise UserError(f"{name} has no output claim yet: see `qnd status {name}`")
    return claim, output.get("subPath")


def extract(stream: IO[bytes], folder: Path, advance: Callable[[int], None]) -> tuple[int, int]:
    """Whatever ran in the job made these files, so only plain ones are taken, and only inside."""
    folder.mkdir(parents=True, exist_ok=True)
    root = folder.resolve()
    files = size = 0
    with tarfile.open(fileobj=stream, mode="r|") as archive:
        for entry in archive:
            path = root / entry.name
            parent = Path(os.path.realpath(path if entry.isdir() else path.parent))
            if not (entry.isdir() or entry.isfile()):
                display.warn(f"skipping {entry.name!r}, which is a link or a device")
            elif not parent.is_relative_to(root) or path.name == "..":
                display.warn(f"skipping {entry.name!r}, which would be outside {folder}")
            else:
                parent.mkdir(parents=True, exist_ok=True)
                if source := archive.extractfile(entry):
                    _write(source, parent / path.name, advance)
                    files, size = files + 1, size + entry.size
    return files, size


def _write(source: IO[bytes], path: Path, advance: Callable[[int], None]) -> None:
    # The rename replaces a link and does not follow it, and a broken download spoils no file.
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".qnd-") as scratch:
        with open(f"{scratch}/part", "wb") as file:
            while chunk := source.read(_CHUNK_BYTES):
                advance(file.write(chunk))
        os.replace(f"{scratch}/part", path)
