"""The file that a loop of the script's own is resumed from.

Each record is a line of JSON, and then the tensors whose sizes it lists, as `TensorProto`s.
"""

import enum
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

import tensorflow as tf


class Kind(enum.StrEnum):
    # A call and its outputs. A step is one that changes a trainable variable.
    STEP = "step"
    CALL = "call"
    # A variable as Python has found it after the call before.
    VALUE = "value"
    # A variable as it was at the save. These come last.
    LAST = "last"


@dataclass(frozen=True)
class JournalEntry:
    kind: Kind
    # Names the function.
    site: str
    # For a call, the checksum of its inputs. For a variable, its place among the function's.
    key: int
    contents: Sequence[bytes]
    start: int

    @property
    def is_a_call(self) -> bool:
        return self.kind in (Kind.STEP, Kind.CALL)


def append(file: IO[bytes], kind: Kind, site: str, key: int, tensors: Sequence[Any]) -> None:
    contents = [tf.io.serialize_tensor(each).numpy() for each in tensors]
    line = json.dumps([kind, site, key, list(map(len, contents))])
    file.writelines([line.encode(), b"\n", *contents])


def entries(file: IO[bytes], start: int = 0) -> Iterator[JournalEntry]:
    """Several may read one file at once."""
    while True:
        file.seek(start)
        if not (line := file.readline()):
            return
        kind, site, key, sizes = json.loads(line)
        entry = JournalEntry(Kind(kind), site, key, list(map(file.read, sizes)), start)
        start = file.tell()
        yield entry
