"""What a task prints, as text that any log, file or message can hold."""

import functools
import sys
from collections.abc import Collection
from contextlib import suppress
from typing import TextIO

_STDERR = 2
_streams: list[TextIO] = []


def print_to(stream: TextIO) -> None:
    """For a process whose standard output goes elsewhere."""
    _streams.append(stream)


def line(text: object) -> None:
    _write(_streams[-1] if _streams else sys.stdout, text)


def _write(stream: TextIO, text: object) -> None:
    # One write, so that lines stay whole when tasks share a terminal.
    stream.write(printable(f"{text}\n", getattr(stream, "encoding", None) or "utf-8"))
    stream.flush()


def say(text: str) -> None:
    line(f"qnd: {text}")


@functools.cache
def say_once(text: str) -> None:
    say(text)


def say_on_stderr(text: str) -> None:
    """For a command whose standard output may be its predictions."""
    _write(sys.stderr, f"qnd: {text}")


def fatal(text: str) -> None:
    """It must be seen even after `print_to`."""
    _write(_streams[-1] if _streams else sys.stderr, text)


def error_descriptor() -> int:
    """Where `fatal` writes, for what writes without Python."""
    return _streams[-1].fileno() if _streams else _STDERR


def warn(text: str) -> None:
    say_on_stderr(f"warning: {text}")


@functools.cache
def warn_once(text: str) -> None:
    warn(text)


def listed(names: Collection[str], most: int = 40) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(list(names)[:most]) + more


def printable(text: str, encoding: str = "utf-8") -> str:
    r"""A byte that was no UTF-8, as in a Latin-1 file name, becomes the four characters `\xe9`."""
    with suppress(UnicodeEncodeError):  # A surrogate that stands for no byte.
        text = text.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return text.encode(encoding, "backslashreplace").decode(encoding)
