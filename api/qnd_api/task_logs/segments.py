"""The names and the lines of the files in `logs/`, and how many of them are kept."""

import re
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import NamedTuple, Self

from qnd_api.task_logs import FOLDER

# For each task. The first stays, since it says how the job began.
MAX_SEGMENTS = 64
# A store takes the whole of a segment each time that it has grown.
MAX_SEGMENT_BYTES = 512 * 1024
_MAX_JOB_BYTES = 256 * 1024 * 1024
MAX_LINE_BYTES = 64 * 1024
_STARTED = "%Y%m%dT%H%M%S%f"
_NAME = re.compile(
    rf"{FOLDER}/([a-z]+(?:-[0-9]{{1,9}})?)/([0-9]{{8}}T[0-9]{{12}})"
    r"-attempt-([0-9]{1,9})-([0-9a-f]{8})-line-([0-9]{1,18})\.log"
)


class LogStream(NamedTuple):
    task: str
    started: str
    attempt: int
    # The start of the pod's or the process's UID.
    source: str

    @classmethod
    def begin(cls, task: str, attempt: int, uid: str) -> Self:
        return cls(task, f"{datetime.now(UTC):{_STARTED}}", attempt, source_of(uid))

    def is_since(self, moment: datetime) -> bool:
        return self.started >= f"{moment.astimezone(UTC):{_STARTED}}"


class Segment(NamedTuple):
    """Those of one task sort by their age."""

    stream: LogStream
    first_line: int

    @property
    def name(self) -> str:
        task, started, attempt, source = self.stream
        return f"{FOLDER}/{task}/{started}-attempt-{attempt}-{source}-line-{self.first_line:09}.log"

    @classmethod
    def named(cls, name: str) -> Self | None:
        """None for any other file, since a program may have its own in `logs/`."""
        if not (match := _NAME.fullmatch(name)):
            return None
        task, started, attempt, source, first_line = match.groups()
        segment = cls(LogStream(task, started, int(attempt), source), int(first_line))
        return segment if segment.name == name else None


def source_of(uid: str) -> str:
    return uid[:8]


def among(names: Iterable[str]) -> list[Segment]:
    return sorted(filter(None, map(Segment.named, names)))


def segment_bytes(tasks: int) -> int:
    return min(MAX_SEGMENT_BYTES, _MAX_JOB_BYTES // (MAX_SEGMENTS * tasks))


def surplus(of_one_task: Iterable[Segment]) -> list[Segment]:
    return sorted(of_one_task)[1 : 1 - MAX_SEGMENTS]


def encode(text: str, limit: int) -> bytes:
    """A line of a segment. `limit` bounds its text."""
    content, limit = text.encode(errors="replace"), min(limit, MAX_LINE_BYTES)
    if len(content) > limit:
        # Both ends: an error's name comes first, and a progress bar's latest state last.
        left_out = f" [{len(content) - limit} bytes were not kept] ".encode()
        content = content[: limit // 2] + left_out + content[-limit // 2 :]
    return f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%f}Z ".encode() + content + b"\n"


def decode(line: bytes) -> tuple[datetime | None, str]:
    text = line.decode(errors="replace")
    stamp, _, rest = text.partition(" ")
    try:
        return datetime.fromisoformat(stamp).astimezone(UTC), rest
    except ValueError:
        return None, text
