"""Jobs that run as processes on this machine."""

import contextlib
import os
import shutil
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from qnd_api import exit_codes, fit, names, stores, variables
from qnd_api.errors import Error
from qnd_api.folders import ReadableFolder
from qnd_api.launch import leader_container
from qnd_api.merging import merge
from qnd_api.model import Json
from qnd_api.status import JobStatus, Phase
from qnd_api.stores import downloads
from qnd_api.task_logs.reading import KeptLogReader
from qnd_client import console, store_credentials
from qnd_client.cluster import waiting
from qnd_client.jobs.base import Job
from qnd_client.jobs.scaling import scaled
from qnd_client.local import launch, records, run_log
from qnd_client.local.records import Record
from qnd_client.manifests.documents import Document
from qnd_client.manifests.jobs import parse_job
from qnd_client.merged_log import MergedLog, by_task, has_role
from qnd_client.submission import output_deletion
from qnd_client.submission.job_builder import manifest_of
from qnd_client.transfer import download
from qnd_client.transfer.destination import destination

_POLL_SECONDS = 0.1
_STORE_POLL_SECONDS = 1


class LocalJob(Job):
    def __init__(self, record: Record, *, detaches: bool = True) -> None:
        """Unless it `detaches`, a job that this handle resumes ends with this Python."""
        self._record, self._detaches, self.name = record, detaches, record.name

    @property
    def output(self) -> str:
        return self._record.output

    def record(self) -> Record:
        """As it is now."""
        if found := Record.read(self._record.folder):
            self._record = found
        elif self._record.job.status.ended:
            self._record.is_driven = False
        else:
            raise Error(f"{self.name} was deleted before it ended")
        return self._record

    def manifest(self) -> Json:
        self.record()
        return self.last_seen()

    def last_seen(self) -> Json:
        manifest = self._record.manifest()
        manifest["metadata"]["name"] = self.name
        return manifest

    def wait(self, timeout: float | None = None) -> JobStatus:
        (ended,) = waiting.wait(track([self]), timeout)
        return JobStatus.model_validate(ended["status"])

    def print_logs(
        self, *, role: str | Sequence[str], tail: int | None, into: list[str] | None = None
    ) -> None:
        self._relay(
            KeptLogReader(run_log.folder_of(self._record)), self._merged_log(into), role, tail
        )

    def follow(self, *, role: str | Sequence[str] = (), tail: int | None = None) -> JobStatus:
        reader, merged_log = KeptLogReader(run_log.folder_of(self._record)), self._merged_log()
        while True:
            # A driver lets go only after the last line is written.
            record = self.record()
            self._relay(reader, merged_log, role, tail)
            if not record.is_driven or merged_log.is_closed:
                break
            tail = None
            time.sleep(_STORE_POLL_SECONDS if stores.is_url(self.output) else _POLL_SECONDS)
        merged_log.say(console.describe_ending(self.name, record.job.status.to_json()))
        return record.job.status

    def _merged_log(self, into: list[str] | None = None) -> MergedLog:
        return MergedLog((task.name for task in self._record.job.spec.tasks), into)

    def _relay(
        self,
        reader: KeptLogReader,
        merged_log: MergedLog,
        role: str | Sequence[str],
        tail: int | None,
    ) -> None:
        roles = [role] if isinstance(role, str) else role
        merged_log.relay_all(by_task(reader.new_lines(lambda s: has_role(s.task, roles))), tail)

    @contextlib.contextmanager
    def output_files(self) -> Iterator[ReadableFolder]:
        self._refuse_other_stores()
        yield run_log.folder_of(self._record)

    def mirror_events(self, folder: Path) -> None:
        self._refuse_other_stores()
        if stores.is_url(self.output):
            client = store_credentials.local_client(self._record.job.spec)
            downloads.follow_events(client, self.output, folder)
        elif not folder.is_symlink():
            folder.parent.mkdir(parents=True, exist_ok=True)
            folder.symlink_to(self.output)

    def pull(self, folder: str | Path, *, all: bool = False) -> None:
        self._refuse_other_stores()
        if stores.is_url(self.output):
            download.pull_url(self.output, Path(folder), whole=all)
            return
        if self.record().is_driven:
            raise Error(f"{self.name} still writes to {self.output}: wait for it, or suspend it")
        only_files = not all and fit.runs_fit(leader_container(self._record.job.spec))
        source = Path(self.output, fit.FILES_FOLDER if only_files else "")
        entries = {path.relative_to(source).as_posix(): path for path in source.rglob("*")}
        entries = {n: p for n, p in entries.items() if names.RECORD_FOLDER not in n.split("/")}
        if not (files := {name: path for name, path in entries.items() if path.is_file()}):
            raise Error(f"{source} holds no files")
        with destination(Path(folder), self._record.name, keeps_old=only_files) as target:
            for name, path in files.items():
                target.place(shutil.copyfile(path, target.new_part()), name)
            for name, path in entries.items():
                if path.is_dir() and not path.is_symlink():
                    target.make_folder(name)
                elif path.is_dir() and not target.link(name, os.readlink(path)):
                    console.warn(f"skipping {name!r}, a link that leads elsewhere")
        size = console.describe_size(sum(path.stat().st_size for path in files.values()))
        console.say(f"pulled {len(files)} files, {size}, to {folder}")

    def execute(self, command: Sequence[str], task: str | None) -> int:
        """All tasks share this machine, so it only starts where they do."""
        words = command or [os.environ.get("SHELL", "sh")]
        env = os.environ | {variables.OUTPUT_DIR: self.output}
        try:
            code = subprocess.call(words, cwd=self._record.settings.workdir, env=env)
        except OSError as error:
            raise Error(
                f"cannot run {words[0]} in {self._record.settings.workdir}: {error.strerror}"
            ) from None
        return exit_codes.as_in_a_shell(code)

    def suspend(self) -> None:
        self._refuse_if_ended()
        stop([self])

    def resume(self) -> None:
        self._refuse_if_ended()
        resume([self])

    def scale(self, *, workers: int | None = None, ps: int | None = None) -> None:
        self._refuse_if_ended()
        manifest = manifest_of(self._record.job)
        change = {"spec": scaled(manifest["spec"], workers=workers, ps=ps)}
        resized = parse_job(Document("the scaled job", merge(manifest, change), {})).spec
        was_driven = self._record.is_driven
        stop([self])
        self._refuse_if_ended()
        (record := self._record).job.spec = resized
        if was_driven:
            _go_on([record], detach=self._detaches)
        elif record.hold():
            with contextlib.ExitStack() as stack:
                stack.callback(record.release)
                record.save()

    def delete(self, *, with_output: bool = False) -> None:
        stop([self])
        deletions = output_deletion.here(self._record.job, self.output) if with_output else []
        for deletion in deletions:
            deletion.delete()
        if self._record.folder.exists():
            self._record.remove()
        console.say(f"{self.name} deleted")
        if not with_output:
            console.note(f"its output stays in {self.output}")

    def _refuse_if_ended(self) -> None:
        if (status := self.status()).ended:
            raise Error(f"{self.name} has {status.phase.lower()}: go on with `qnd run --resume`")

    def _refuse_other_stores(self) -> None:
        if "://" in self.output and not stores.is_url(self.output):
            raise Error(f"{self.name} writes to {self.output}: fetch it with that store's own tool")


def track(jobs: Sequence[LocalJob]) -> Iterator[list[Json]]:
    """The jobs as they are, again and again. One has ended only once its processes have."""
    while True:
        latest = []
        for job in jobs:
            latest.append(manifest := job.manifest())
            if job._record.is_driven and waiting.has_ended(manifest):
                manifest["status"] |= {"phase": Phase.RUNNING.value, "message": ""}
        yield latest
        if not any(job._record.is_driven for job in jobs):
            for job in (each for each in jobs if not each._record.job.status.ended):
                raise Error(f"{job.name} is suspended, so it will not end: resume it first")
        time.sleep(_POLL_SECONDS * min(len(jobs), 10))


def stop(jobs: Sequence[LocalJob]) -> None:
    """All are told first, the youngest first, so that none starts in another's place."""
    driven = [job._record for job in reversed(jobs) if records.is_driven(job._record.folder)]
    for record in driven:
        record.ask_to_stop()
    while any(records.is_driven(record.folder) for record in driven):
        time.sleep(_POLL_SECONDS)


def resume(jobs: Sequence[LocalJob]) -> None:
    """With one driver for all."""
    resting = [r for r in map(LocalJob.record, jobs) if not (r.is_driven or r.job.status.ended)]
    _go_on(resting, detach=any(job._detaches for job in jobs))


def _go_on(resting: Sequence[Record], *, detach: bool) -> None:
    held = [record.copy() for record in resting]
    for record in held:
        record.begin_again(record.job.status)
    launch.hold(held)
    launch.start(held, detach=detach)
