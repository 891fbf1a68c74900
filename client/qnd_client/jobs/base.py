"""What jobs on a cluster and on this machine have in common."""

import abc
import math
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from qnd_api import records
from qnd_api.errors import Error
from qnd_api.folders import ReadableFolder
from qnd_api.metrics import HISTORY_FILE
from qnd_api.model import Json
from qnd_api.status import JobStatus
from qnd_client.jobs import comparison


class Job(abc.ABC):
    """A job that has been started. A mistake raises `Error`; a job that fails does not."""

    name: str

    def __repr__(self) -> str:
        return f"<qnd job {self.name}>"

    @abc.abstractmethod
    def manifest(self) -> Json:
        """The TFQndJob as it is now, with its status."""

    @abc.abstractmethod
    def last_seen(self) -> Json: ...

    def status(self) -> JobStatus:
        """Its `phase`, `message`, `progress`, `metrics` and so on."""
        return JobStatus.model_validate(self.manifest().get("status", {}))

    @abc.abstractmethod
    def wait(self, timeout: float | None = None) -> JobStatus:
        """Wait until it has succeeded or failed. Raises `TimedOutError` after `timeout` seconds."""

    def history(self) -> list[dict[str, float | None]]:
        """A row for each epoch, evaluation and report so far, as `pandas.DataFrame` takes them."""
        with self.output_files() as files:
            stored = records.parse(files.read(HISTORY_FILE) or b"") or {}
        rows = stored.get("rows", ())
        columns = dict.fromkeys(name for row in rows for name in row)
        # JSON has NaN as text.
        return [
            columns | {name: float(x) if isinstance(x, str) else x for name, x in row.items()}
            for row in rows
        ]

    def logs(self, *, role: str | Sequence[str] = (), tail: int | None = None) -> str:
        """The tasks' logs so far, merged, from all attempts."""
        lines: list[str] = []
        self.print_logs(role=role, tail=tail, into=lines)
        return "".join(f"{line}\n" for line in lines)

    @abc.abstractmethod
    def print_logs(
        self, *, role: str | Sequence[str], tail: int | None, into: list[str] | None = None
    ) -> None: ...

    @abc.abstractmethod
    def follow(self, *, role: str | Sequence[str] = (), tail: int | None = None) -> JobStatus:
        """Print the logs as they come, until the job has ended."""

    @abc.abstractmethod
    def output_files(self) -> AbstractContextManager[ReadableFolder]: ...

    @abc.abstractmethod
    def mirror_events(self, folder: Path) -> None: ...

    @abc.abstractmethod
    def execute(self, command: Sequence[str], task: str | None) -> int: ...

    @abc.abstractmethod
    def pull(self, folder: str | Path, *, all: bool = False) -> None:
        """Copy its output. Of a `fit` job only the script's files, unless `all` is asked for."""

    @abc.abstractmethod
    def suspend(self) -> None:
        """Have it save and stop."""

    @abc.abstractmethod
    def resume(self) -> None:
        """Go on after `suspend`."""

    @abc.abstractmethod
    def scale(self, *, workers: int | None = None, ps: int | None = None) -> None:
        """Go on with another number of tasks."""

    @abc.abstractmethod
    def delete(self, *, with_output: bool = False) -> None:
        """Stop and remove it. Its output stays, unless `with_output` is true."""


class Sweep(tuple[Job, ...]):
    """A sequence of the jobs of one sweep, or of one manifest."""

    def __repr__(self) -> str:
        return f"<qnd jobs {', '.join(job.name for job in self)}>"

    def wait(self, timeout: float | None = None) -> list[JobStatus]:
        """Wait until all jobs have ended, and return their statuses."""
        started = time.monotonic()
        return [
            job.wait(None if timeout is None else max(started + timeout - time.monotonic(), 0))
            for job in self
        ]

    def compare(
        self, by: str | None = None, mode: comparison.Mode | None = None
    ) -> list[comparison.Row]:
        """Best first by a metric, which improves as its name suggests, or else as `mode` says."""
        return comparison.compare([job.manifest() for job in self], by, mode)

    def best(self, by: str | None = None, mode: comparison.Mode | None = None) -> Job:
        """The job that has succeeded with the best value of the metric `by`, or of the goal."""
        jobs = [job.manifest() for job in self]
        if (goal := comparison.goal_of(jobs, by, mode)) is None:
            raise Error("this sweep has no goal: say by which metric, as in best('accuracy')")
        first = comparison.compare(jobs, by, mode)[0]
        if first.phase != "Succeeded" or math.isnan(first.value(goal)):
            advice = "each has failed or has a loss that is not finite"
            if not all(JobStatus.model_validate(job.get("status", {})).ended for job in jobs):
                advice = "wait for the sweep"
            raise Error(f"no job with the metric {goal.metric} has succeeded yet: {advice}")
        return next(job for job in self if job.name == first.name)

    def delete(self, *, with_output: bool = False) -> None:
        """Delete all jobs. Their outputs stay, unless `with_output` is true."""
        # The youngest first, so that none starts in the place of one that has gone.
        for job in reversed(self):
            job.delete(with_output=with_output)
