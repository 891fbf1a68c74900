"""The merged log of tasks, with qnd's own remarks in between."""

import os
import sys
import threading
import zlib
from collections.abc import Iterable

import click

_COLOURS = ("cyan", "green", "magenta", "yellow", "blue")


class MergedLog:
    def __init__(self, speakers: Iterable[str], into: list[str] | None = None) -> None:
        """With `into`, the lines go there and are not printed."""
        self._into = into
        self._width = max(map(len, speakers))
        self._colour = False if os.environ.get("NO_COLOR") else None
        self._lock = threading.Lock()
        # Whether the reader has gone, as `head` does.
        self.is_closed = False

    def relay(self, speaker: str, line: str) -> None:
        colour = _COLOURS[zlib.crc32(speaker.encode()) % len(_COLOURS)]
        self._write(click.style(f"{speaker:{self._width}} |", fg=colour), line)

    def say(self, text: str) -> None:
        self._write(click.style(f"{'qnd':{self._width}} |", bold=True), text)

    def _write(self, prefix: str, line: str) -> None:
        if self._into is not None:
            self._into.append(f"{click.unstyle(prefix)} {line}")
            return
        try:
            with self._lock:
                click.echo(f"{prefix} {line}", color=self._colour)
        except OSError:
            self.is_closed = True
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
