"""The merged log of tasks, with qnd's own remarks in between."""

import heapq
import os
import sys
import threading
import zlib
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime

import click

from qnd_api.task_logs.reading import KeptLine
from qnd_api.task_logs.segments import LogStream

# Who makes the remarks.
QND = "qnd"
_COLOURS = ("cyan", "green", "magenta", "yellow", "blue")
_printing = threading.Lock()

# Each task's lines, with their times.
TaskLines = dict[str, list[tuple[datetime, str]]]


def has_role(task: str, roles: Sequence[str]) -> bool:
    """Any role will do if none is given."""
    return not roles or task.partition("-")[0] in roles


def by_task(kept: Mapping[LogStream, Sequence[KeptLine]]) -> TaskLines:
    found: TaskLines = {}
    for stream, lines in kept.items():
        found.setdefault(stream.task, []).extend((line.at, line.text) for line in lines)
    return found


class MergedLog:
    def __init__(self, speakers: Iterable[str], into: list[str] | None = None) -> None:
        """With `into`, the lines go there and are not printed."""
        self._into = into
        self._width = max(map(len, speakers))
        self._colour = None if sys.stdout.isatty() and not os.environ.get("NO_COLOR") else False
        # Whether the reader has gone, as `head` does.
        self.is_closed = False

    def relay(self, speaker: str, line: str) -> None:
        colour = _COLOURS[zlib.crc32(speaker.encode()) % len(_COLOURS)]
        label = f"{speaker:{self._width}} |"
        self._write(
            click.style(label, bold=True) if speaker == QND else click.style(label, colour), line
        )

    def relay_all(self, logs: TaskLines, tail: int | None = None) -> None:
        """In the order of their times. `tail` counts for each task."""
        each = (
            [
                (at, task, text)
                for at, text in lines[max(len(lines) - tail, 0) if tail is not None else 0 :]
            ]
            for task, lines in logs.items()
        )
        for _, task, text in heapq.merge(*each, key=lambda line: line[0]):
            self.relay(task, text)

    def say(self, text: str) -> None:
        self.relay(QND, text)

    def _write(self, prefix: str, line: str) -> None:
        if self._into is not None:
            self._into.append(f"{click.unstyle(prefix)} {line}")
            return
        try:
            with _printing:
                click.echo(f"{prefix} {line}", color=self._colour)
        except OSError:
            self.is_closed = True
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
