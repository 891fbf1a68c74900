"""Jobs that run as processes beside the caller, and end with it."""

import os
import shutil
import signal
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from qnd_api import fit, stores
from qnd_api.errors import Error, TimedOutError
from qnd_api.launch import leader_container
from qnd_api.model import Json
from qnd_api.status import JobStatus, Phase
from qnd_client import console
from qnd_client.jobs.base import Job
from qnd_client.submission import output_deletion
from qnd_client.transfer import download
from qnd_client.transfer.destination import destination

if TYPE_CHECKING:
    from qnd_client.local.runner import LocalRun

# A signal is answered only between waits.
_TURN_SECONDS = 0.2


class LocalJob(Job):
    def __init__(self, run: "LocalRun", turns: threading.Semaphore) -> None:
        """It runs once it has one of the `turns`."""
        self._run, self._turns, self.name = run, turns, run.job.metadata.name
        self._lines: list[str] = []
        self._failure: Exception | None = None
        self._start()

    @property
    def output(self) -> str:
        return self._run.output_dir

    def _start(self) -> None:
        self._thread = threading.Thread(target=self._work, name=f"qnd-{self.name}", daemon=True)
        self._thread.start()

    def _work(self) -> None:
        while not self._run.interrupted_by:
            if self._turns.acquire(timeout=_TURN_SECONDS):
                try:
                    self._run.execute(into=self._lines)
                except Exception as error:
                    self._failure = error
                finally:
                    self._turns.release()
                return
        self._run.job.status.phase = Phase.SUSPENDED

    def manifest(self) -> Json:
        if self._failure:
            raise self._failure
        return self._run.job.to_json()

    def wait(self, timeout: float | None = None) -> JobStatus:
        self._thread.join(timeout)
        if self._thread.is_alive():
            raise TimedOutError(f"timed out waiting for {self.name}")
        if not (status := self.status()).ended:
            raise Error(f"{self.name} is suspended, so it will not end: resume it first")
        return status

    def logs(self, *, role: str | Sequence[str] = (), tail: int | None = None) -> str:
        roles = tuple(f"{each}-" for each in ([role] if isinstance(role, str) else role)) or ("",)
        lines = [line for line in self._lines if line.startswith(roles)]
        return "".join(
            f"{line}\n" for line in lines[0 if tail is None else max(len(lines) - tail, 0) :]
        )

    def follow(self) -> JobStatus:
        shown = 0
        while (is_running := self._thread.is_alive()) or shown < len(self._lines):
            for line in self._lines[shown:]:
                console.say(line)
                shown += 1
            self._thread.join(_TURN_SECONDS * is_running)
        return self.status()

    def pull(self, folder: str | Path, *, all: bool = False) -> None:
        if stores.is_url(self.output):
            download.pull_url(self.output, Path(folder), whole=all)
            return
        if self._thread.is_alive():
            raise Error(f"{self.name} still writes to {self.output}: wait for it, or suspend it")
        only_files = not all and fit.runs_fit(leader_container(self._run.job.spec))
        source = Path(self.output, fit.FILES_FOLDER if only_files else "")
        if not (paths := [path for path in source.rglob("*") if path.is_file()]):
            raise Error(f"{source} holds no files")
        with destination(Path(folder), self.name, keeps_old=only_files) as target:
            for path in paths:
                name = path.relative_to(source).as_posix()
                target.place(shutil.copyfile(path, target.new_part()), name)
            for path in (each for each in source.rglob("*") if each.is_dir()):
                name = path.relative_to(source).as_posix()
                if not path.is_symlink():
                    target.make_folder(name)
                elif not target.link(name, os.readlink(path)):
                    console.warn(f"skipping {name!r}, a link that leads elsewhere")

    def suspend(self) -> None:
        self._refuse_if_ended()
        self._stop()

    def resume(self) -> None:
        self._refuse_if_ended()
        if not self._thread.is_alive():
            self._run = self._run.again()
            self._start()

    def delete(self, *, with_output: bool = False) -> None:
        self._stop()
        for deletions in output_deletion.here(self._run.job, self.output) if with_output else ():
            deletions.delete()

    def _refuse_if_ended(self) -> None:
        if self.status().ended:
            raise Error(f"{self.name} has {self.status().phase.lower()}: run it again to go on")

    def _stop(self) -> None:
        if self._thread.is_alive():
            self._run.interrupt(signal.SIGTERM)
            self._thread.join()
