"""Reads `logs/`, also while it grows."""

import itertools
from collections.abc import Callable
from datetime import UTC, datetime
from typing import NamedTuple

from qnd_api.folders import ReadableFolder
from qnd_api.task_logs import FOLDER, segments
from qnd_api.task_logs.segments import LogStream, Segment

_LONG_AGO = datetime.min.replace(tzinfo=UTC)


class KeptLine(NamedTuple):
    at: datetime
    # In its stream, from 1.
    number: int
    text: str


class _Position(NamedTuple):
    segment: Segment
    offset: int
    next_line: int


class KeptLogReader:
    def __init__(self, folder: ReadableFolder) -> None:
        self._folder = folder
        self._positions: dict[LogStream, _Position] = {}

    def new_lines(
        self, wanted: Callable[[LogStream], bool] = lambda _: True
    ) -> dict[LogStream, list[KeptLine]]:
        """What no earlier call has returned. A task's older streams come first."""
        sizes, found = self._folder.sizes(FOLDER), {}
        for stream, group in itertools.groupby(segments.among(sizes), lambda each: each.stream):
            own, known = list(group), self._positions.get(stream)
            if wanted(stream) and not (known and known[:2] == (own[-1], sizes[own[-1].name])):
                found[stream] = [line for segment in own for line in self._read(segment)]
        return found

    def _read(self, segment: Segment) -> list[KeptLine]:
        known = self._positions.get(segment.stream, _Position(segment, 0, 1))
        if segment < known.segment:
            return []
        offset = known.offset if segment == known.segment else 0
        content = self._folder.read(segment.name, offset) or b""
        *whole, rest = content.split(b"\n")
        lines, at = [], _LONG_AGO
        first = known.next_line if offset else segment.first_line
        for number, (stamp, text) in enumerate(map(segments.decode, whole), first):
            lines.append(KeptLine(at := stamp or at, number, text))
        if not lines:
            return []
        offset += len(content) - len(rest)
        self._positions[segment.stream] = _Position(segment, offset, first + len(lines))
        if (missing := first - known.next_line) > 0:
            lines.insert(0, KeptLine(lines[0].at, first - 1, f"[{missing} lines were not kept]"))
        return lines
