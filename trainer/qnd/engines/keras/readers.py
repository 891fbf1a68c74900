"""The streams that a task reads: its own, and those of the absent tasks that it covers for.

So a step has the same rows whoever is there. A stream stays open through a change of the group,
and keeps the batch of a step that has failed.
"""

import functools
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from qnd.contracts.data_position import DataPosition
from qnd.engines.keras import starting
from qnd.inputs.epochs import ReaderState
from qnd.inputs.iterators import iterating
from qnd.inputs.pipeline import Stream
from qnd.inputs.training_input import TrainingInput


def covered_by(task: str, present: Collection[str], tasks: Sequence[str]) -> range:
    """The numbers of the `tasks` to which this one is the nearest that is present.

    They are consecutive, as the rows of a share must be. An arrival gives no other task more.
    """
    own, there = tasks.index(task), [at for at, each in enumerate(tasks) if each in present]
    first = max(((at + own) // 2 + 1 for at in there if at < own), default=0)
    end = min(((at + own) // 2 + 1 for at in there if at > own), default=len(tasks))
    return range(first, end)


class Element(NamedTuple):
    offsets: Any
    batch: Any

    @property
    def offset(self) -> int:
        """That of a reader which has shown it."""
        return int(self.offsets.numpy().max())


class _OpenStream:
    def __init__(self, feed: TrainingInput, position: DataPosition, reader: int) -> None:
        self.stream = starting.stream_of(feed, ReaderState.of(position, reader))
        self._position, self._reader, self._stack = position, reader, ExitStack()
        # Has been read, and not yet stepped on.
        self.held: Element | None = None

    @functools.cached_property
    def iterator(self) -> Any:
        return self._stack.enter_context(iterating(self.stream.dataset))

    def peek(self) -> Element | None:
        if not self.held and (element := next(self.iterator, None)):
            self.held = Element(*element)
        return self.held

    def leads_to(self, position: DataPosition) -> bool:
        before, reader = self._position, self._reader
        return (
            len(before.offsets) == len(position.offsets)
            and before.offsets[reader] <= position.offsets[reader]
            and before.at(position.offsets) == position
        )

    def go_to(self, position: DataPosition) -> None:
        while (element := self.peek()) and element.offset <= position.offsets[self._reader]:
            self.held = None
        self._position = position

    def close(self) -> None:
        self._stack.close()


class Readers:
    def __init__(self, feed: TrainingInput, position: DataPosition, numbers: Sequence[int]) -> None:
        self._feed, self._open = feed, dict[int, _OpenStream]()
        self._reopen(position, numbers)

    def go_to(self, position: DataPosition, numbers: Sequence[int]) -> None:
        """Be these readers, each with its next batch at hand."""
        self._reopen(position, numbers)
        for each in self._open.values():
            each.go_to(position)

    def _reopen(self, position: DataPosition, numbers: Sequence[int]) -> None:
        for number, each in list(self._open.items()):
            if not (number in numbers and each.leads_to(position)):
                self._open.pop(number).close()
        self._open = {x: self._open.get(x) or _OpenStream(self._feed, position, x) for x in numbers}
        # The first one's number, and how many there are in all tasks.
        self.place = numbers[0], len(position.offsets)

    @property
    def _first(self) -> _OpenStream:
        return self._open[self.place[0]]

    @property
    def stream(self) -> Stream:
        return self._first.stream

    @property
    def iterator(self) -> Any:
        return self._first.iterator

    def peek(self) -> list[Element | None]:
        """Each one's next, or None at its end. Empty if a graph can just read the `iterator`."""
        if len(self._open) == 1 and not self._first.held:
            return []
        return [each.peek() for each in self._open.values()]

    def note_step(self) -> None:
        for each in self._open.values():
            each.held = None

    def put_back(self, element: Element | None) -> None:
        """The last that a graph has read before it failed."""
        self._first.held = element

    def close(self) -> None:
        for each in self._open.values():
            each.close()
