"""The merged log of a job's tasks, with qnd's own remarks in between."""

import itertools
import os
import sys
from collections.abc import Iterable

import click

from qnd_api.job import Job
from qnd_api.status import Phase
from qnd_api.tasks import TaskId

_COLOURS = ("cyan", "green", "magenta", "yellow", "blue")


class Transcript:
    def __init__(self, tasks: Iterable[TaskId]) -> None:
        self._colours = dict(zip((t.name for t in tasks), itertools.cycle(_COLOURS), strict=False))
        self._width = max(map(len, self._colours))
        self._colour = False if os.environ.get("NO_COLOR") else None
        # Whether the reader has gone, as `head` does.
        self.is_closed = False

    def relay(self, task: str, line: str) -> None:
        self._write(click.style(f"{task:{self._width}} |", fg=self._colours.get(task)), line)

    def say(self, text: str) -> None:
        self._write(click.style(f"{'qnd':{self._width}} |", bold=True), text)

    def _write(self, prefix: str, line: str) -> None:
        try:
            click.echo(f"{prefix} {line}", color=self._colour)
        except OSError:
            self.is_closed = True
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def describe_ending(job: Job) -> str:
    status = job.status
    if status.phase == Phase.FAILED:
        return f"{job.metadata.name} failed: {status.message}"
    metrics = " ".join(f"{name}={value:.4g}" for name, value in (status.metrics or {}).items())
    return f"{job.metadata.name} succeeded: {status.message}" + (f"; {metrics}" if metrics else "")
