"""What the API server is to a job on a cluster: `.qnd-job/` in a local job's output.

It holds the TFQndJob with its status. Whoever drives the job holds a lock there.
A list in the user's state folder says where the records are.
"""

import contextlib
import hashlib
import json
import os
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, Self

from pydantic import ConfigDict, Field

from qnd_api import names
from qnd_api.errors import Error
from qnd_api.job import TFQndJob
from qnd_api.model import Json, Model
from qnd_api.status import JobStatus, Phase
from qnd_client import console
from qnd_client.local import locks
from qnd_client.submission.job_builder import manifest_of

INTERRUPTED = "Interrupted"
_FILE, _LOCK, _STOP = "job.json", "lock", "stop"
# A reader holds the lock for a moment.
_LOCK_SECONDS = 1


class LocalSettings(Model):
    """What a job needs here beside its spec."""

    model_config = ConfigDict(extra="ignore")

    format: Literal[1] = 1
    created: datetime = Field(default_factory=lambda: datetime.now(UTC))
    # Where its name means this job.
    started_in: Path = Field(default_factory=Path.cwd)
    workdir: Path
    # By the path at which a pod would have each.
    data: dict[str, str] = {}
    max_parallel: int = 1
    # Of an output that is not on this machine.
    url: str | None = None


class Record:
    """As it was when it was read. Only who holds it may save it."""

    def __init__(self, folder: Path, job: TFQndJob, settings: LocalSettings) -> None:
        self.folder, self.job, self.settings = folder, job, settings
        self.is_driven = False
        self.lock: int | None = None

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        try:
            with locks.looking(folder / _LOCK) as is_driven:
                stored = json.loads((folder / _FILE).read_bytes())
            job = TFQndJob.model_validate(stored["job"])
            record = cls(folder, job, LocalSettings.model_validate(stored))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise Error(f"cannot read {folder / _FILE}: {error.strerror}") from None
        except (ValueError, LookupError, TypeError):
            raise Error(
                f"{folder / _FILE} is damaged, or a later qnd's: delete it, and run the job again"
            ) from None
        record.is_driven = is_driven
        advice = f"go on with `qnd resume {record.name}`"
        if job.status.phase == Phase.SUSPENDED:
            job.status.message = advice
        elif not (is_driven or job.status.ended):
            message = f"what ran it has gone: {advice}"
            job.status = at_rest(job.status, Phase.SUSPENDED, INTERRUPTED, message)
        return record

    def copy(self) -> "Record":
        """One that is not held."""
        return Record(self.folder, self.job.model_copy(deep=True), self.settings)

    @property
    def name(self) -> str:
        return self.job.metadata.name

    @property
    def sweep(self) -> str | None:
        return self.job.metadata.labels.get(names.SWEEP_LABEL)

    @property
    def output(self) -> str:
        return self.settings.url or str(self.folder.parent)

    def manifest(self) -> Json:
        """As the API server would give it, and with the output's place."""
        manifest = self.job.to_json()
        manifest["spec"]["suspend"] = self.job.status.phase == Phase.SUSPENDED
        metadata = manifest["metadata"]
        metadata["creationTimestamp"] = f"{self.settings.created:%Y-%m-%dT%H:%M:%SZ}"
        metadata["annotations"][names.LOCAL_ANNOTATION] = self.output
        return manifest

    def hold(self) -> bool:
        """Become the job's one driver. False if it has one."""
        with self._writing():
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            # A spec may hold variables from the user's shell.
            self.folder.mkdir(mode=0o700, exist_ok=True)
            lock = os.open(self.folder / _LOCK, os.O_RDWR | os.O_CREAT, 0o600)
            deadline = time.monotonic() + _LOCK_SECONDS
            while not locks.take(lock, waits=False):
                if time.monotonic() > deadline:
                    os.close(lock)
                    return False
                time.sleep(0.01)
            self.lock = lock
            (self.folder / _STOP).unlink(missing_ok=True)
        # Without it, the job is still found in output/, and by its folder.
        with contextlib.suppress(OSError, RuntimeError):
            (entry := _entry_of(self.folder)).parent.mkdir(parents=True, exist_ok=True)
            entry.symlink_to(self.folder)
        return True

    def release(self) -> None:
        if (lock := self.lock) is not None:
            self.lock = None
            locks.release(lock)
            os.close(lock)

    def save(self) -> None:
        job = manifest_of(self.job) | {"status": self.job.status.to_json()}
        job["metadata"]["uid"] = self.job.metadata.uid
        part = self.folder / f"{_FILE}.part"
        with self._writing():
            part.write_text(json.dumps(self.settings.to_json() | {"job": job}, indent=1))
            part.replace(self.folder / _FILE)

    def remove(self) -> None:
        with self._writing():
            shutil.rmtree(self.folder)
        with contextlib.suppress(OSError):
            self.folder.parent.rmdir()

    def ask_to_stop(self) -> None:
        with self._writing():
            (self.folder / _STOP).touch()

    @property
    def must_stop(self) -> bool:
        """Also once its output has been deleted, since nobody could stop it then."""
        return os.path.exists(self.folder / _STOP) or not os.path.exists(self.folder / _LOCK)

    def begin_again(self, before: JobStatus | None) -> None:
        """A new run on the same output, where a job had the status `before`."""
        # What describes the output, and not one run's processes.
        kept = {"trial"}
        if before and not before.ended:
            kept |= {"progress", "checkpoint_step", "metrics", "metrics_step", "metrics_source"}
        self.job.metadata.uid = uuid.uuid4().hex
        self.job.status = JobStatus.model_validate(
            before.model_dump(include=kept) if before else {}
        )

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Error(
                f"cannot write to the output folder {self.folder.parent} ({error.strerror}): "
                "check its owner and its free space, or choose another with --output-dir"
            ) from None


def at_rest(status: JobStatus, phase: Phase, reason: str, message: str) -> JobStatus:
    """For a job that has no processes, though the planner has not seen them end."""
    change = {"phase": phase, "reason": reason, "message": message}
    return status.model_copy(update=change | {"conditions": [], "roles": {}, "ready": ""})


def folder_for(output: str) -> Path:
    """The record of an output in a store is on this machine, beside those of its sweep."""
    if "://" not in output:
        return Path(output).expanduser().resolve() / names.RECORD_FOLDER
    parent, _, own = output.rstrip("/").rpartition("/")
    return _state_folder() / "stores" / _digest(parent) / _digest(own) / names.RECORD_FOLDER


def is_driven(folder: Path) -> bool:
    with contextlib.suppress(OSError), locks.looking(folder / _LOCK) as found:
        return found
    return False


def inside(folder: Path) -> list[Record]:
    """Those whose outputs are this folder's own folders."""
    return _read_all(folder.resolve().glob(f"*/{names.RECORD_FOLDER}"))


def of_sweep(record: Record) -> list[Record]:
    """All jobs of this one's sweep as they are now, itself too, the oldest first."""
    if record.sweep is None:
        return _read_all([record.folder])
    return [each for each in inside(record.folder.parent.parent) if each.sweep == record.sweep]


def everywhere() -> list[Record]:
    folders = [each.resolve() for each in Path("output").glob(f"*/{names.RECORD_FOLDER}")]
    with contextlib.suppress(OSError, RuntimeError):
        for entry in (_state_folder() / "jobs").iterdir():
            if os.path.exists(entry):
                folders.append(entry.resolve())
            elif os.path.exists(entry.readlink().parent.parent):  # Or its disk is only away.
                entry.unlink(missing_ok=True)
    return _read_all(folders)


def is_from_here(record: Record) -> bool:
    usual = Path("output", record.folder.parent.name, names.RECORD_FOLDER).resolve()
    return record.settings.started_in == Path.cwd() or record.folder == usual


@contextlib.contextmanager
def taking_turns(record: Record) -> Iterator[None]:
    """One of a sweep's drivers at a time."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # NFS locks only files.
            stack.callback(os.close, lock := os.open(record.folder.parent.parent, os.O_RDONLY))
            locks.take(lock, waits=True)
            stack.callback(locks.release, lock)
        yield


def _read_all(folders: Iterable[Path]) -> list[Record]:
    found = []
    for folder in set(folders):
        try:
            found.append(Record.read(folder))
        except Error as error:
            console.warn(error.message)
    return sorted(filter(None, found), key=lambda each: (each.settings.created, each.name))


def _state_folder() -> Path:
    base = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state"
    return Path(base, "qnd").resolve()


def _entry_of(folder: Path) -> Path:
    return _state_folder() / "jobs" / _digest(str(folder))


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]
