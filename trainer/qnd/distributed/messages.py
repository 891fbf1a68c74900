"""Tables and bytes among tasks, outside a graph. All that they tell each other is a sum."""

import itertools
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

# The label of all these sums. Those of a graph have others.
LABEL = 0
_PIECE_BYTES = 64 << 20


class Adder(Protocol):
    """One task's part in sums. All must ask for the same in the same order."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def sum(self, own: Any, label: int) -> Any: ...


def total(tasks: Adder, numbers: Any) -> Any:
    """Of an integer or of a list of them."""
    return tasks.sum(np.asarray(numbers, np.int64), LABEL).tolist()


def table(tasks: Adder, *numbers: Any) -> list[list[int]]:
    """For each number, what each task has said."""
    columns = np.zeros([len(numbers), tasks.size], np.int64)
    columns[:, tasks.rank] = numbers
    return list(total(tasks, columns))


def all_gather(tasks: Adder, content: bytes) -> list[bytes]:
    """What each task has given."""
    (lengths,) = table(tasks, len(content))
    every = bytearray(sum(lengths))
    start = sum(lengths[: tasks.rank])
    every[start : start + len(content)] = content
    return _merged(tasks, every, lengths)


def broadcast(tasks: Adder, parts: Sequence[bytes] | None) -> list[bytes]:
    """One task gives the parts, and all others give None."""
    count = total(tasks, len(parts or ()))
    lengths = total(tasks, [len(part) for part in parts] if parts else [0] * count)
    return _merged(tasks, bytearray(b"".join(parts) if parts else sum(lengths)), lengths)


def _merged(tasks: Adder, content: bytearray, lengths: Sequence[int]) -> list[bytes]:
    """Each byte is zero in all tasks but one, so nothing carries."""
    content += bytes(-len(content) % 8)
    words = np.frombuffer(content, np.int64)
    for at in range(0, len(words), _PIECE_BYTES // 8):
        piece = words[at : at + _PIECE_BYTES // 8]
        piece[:] = tasks.sum(piece, LABEL)
    ends = itertools.accumulate(lengths)
    return [bytes(content[end - size : end]) for end, size in zip(ends, lengths, strict=True)]
