"""How far a job has come in its training data. Pure logic, which a checkpoint keeps as JSON.

Each reader has a share of each epoch, in an order that the seed fixes, so one number says where it
is. When the number of readers changes, the new ones first share what the old ones left unread.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

# An offset is `epoch * EPOCH + rows`, with the rows that one reader has shown of that epoch.
EPOCH = 2**33
MAX_EPOCHS = 2**30 - 1

# `DataPosition.data` of a plain function: it gives all tasks the same batches, or each its own.
WHOLE, OWN = "whole", "own"
# What ended a run that did all that it was asked to.
Ending = Literal["steps", "data"]


@dataclass(frozen=True)
class Partitioning:
    """The epochs from `start`, among some readers. Their epoch `start - 1` is what was left."""

    start: int
    offsets: tuple[int, ...]

    @classmethod
    def beginning(cls, start: int, readers: int, *, has_leftovers: bool = False) -> "Partitioning":
        return cls(start, ((start - has_leftovers) * EPOCH,) * readers)

    @property
    def end(self) -> int:
        """The first epoch that no reader has begun."""
        return max(self.start, -(-max(self.offsets) // EPOCH))


@dataclass(frozen=True, kw_only=True)
class DataPosition:
    seed: int
    # Tells other data from that which the offsets count.
    data: str
    # The run ends this many epochs after the first, or never.
    epochs: int | None
    first_epoch: int
    # Oldest first. Earlier ones stay until what they left has been read.
    partitionings: tuple[Partitioning, ...]
    ending: Ending | None = None

    @classmethod
    def beginning(
        cls, *, seed: int, data: str, epochs: int | None, readers: int, epoch: int = 0
    ) -> "DataPosition":
        partitionings = (Partitioning.beginning(epoch, readers),)
        return cls(
            seed=seed, data=data, epochs=epochs, first_epoch=epoch, partitionings=partitionings
        )

    @property
    def offsets(self) -> tuple[int, ...]:
        return self.partitionings[-1].offsets

    @property
    def epoch(self) -> int:
        """That of the reader which is furthest behind."""
        return min(self.offsets) // EPOCH

    @property
    def end_epoch(self) -> int:
        return min(self.first_epoch + (self.epochs or MAX_EPOCHS), MAX_EPOCHS)

    @property
    def is_within_an_epoch(self) -> bool:
        return len(self.partitionings) > 1 or any(offset % EPOCH for offset in self.offsets)

    @property
    def is_each_readers_own(self) -> bool:
        return self.data.startswith(OWN)

    @property
    def rows_to_skip(self) -> int:
        """At most, before the first step."""
        return sum(
            offset % EPOCH for partitioning in self.partitionings for offset in partitioning.offsets
        )

    def at(self, offsets: Iterable[int]) -> "DataPosition":
        *earlier, last = self.partitionings
        now = Partitioning(last.start, tuple(map(int, offsets)))
        is_past_leftovers = min(now.offsets) >= now.start * EPOCH
        return dataclasses.replace(
            self, partitionings=(now,) if is_past_leftovers else (*earlier, now)
        )

    def among(self, readers: int) -> "DataPosition":
        last = self.partitionings[-1]
        if readers == len(last.offsets):
            return self
        if not self.is_within_an_epoch and len(set(last.offsets)) == 1:
            return dataclasses.replace(
                self, partitionings=(Partitioning.beginning(self.epoch, readers),)
            )
        partitioning = Partitioning.beginning(last.end, readers, has_leftovers=True)
        return dataclasses.replace(self, partitionings=(*self.partitionings, partitioning))

    def resumed(self, fresh: "DataPosition", *, outlives_a_run: bool) -> "DataPosition":
        """Where a run goes on that would start at `fresh` if it were the first.

        After a run that ended at its last step, only input that `outlives_a_run` goes on.
        """
        readers, end = len(fresh.offsets), self.partitionings[-1].end
        if self.ending == "data" or (self.ending and not outlives_a_run):
            partitionings = (Partitioning.beginning(end, readers),)
            return dataclasses.replace(fresh, first_epoch=end, partitionings=partitionings)
        is_passed = self.first_epoch + (fresh.epochs or MAX_EPOCHS) <= self.epoch
        counts_anew = fresh.epochs != self.epochs and (is_passed or self.epochs is None)
        first = self.epoch if counts_anew else self.first_epoch
        going_on = dataclasses.replace(self, epochs=fresh.epochs, first_epoch=first, ending=None)
        if fresh.data != self.data:
            partitionings = (Partitioning.beginning(self.epoch, readers),)
            return dataclasses.replace(going_on, data=fresh.data, partitionings=partitionings)
        return going_on.among(readers)

    def encode(self) -> dict[str, Any]:
        # The stored keys are older than the fields' names.
        fields = dataclasses.asdict(self)
        stored = [{"start": p["start"], "marks": p["offsets"]} for p in fields.pop("partitionings")]
        return {**fields, "divisions": stored}

    @classmethod
    def decode(cls, record: Mapping[str, Any]) -> "DataPosition":
        stored = (Partitioning(each["start"], tuple(each["marks"])) for each in record["divisions"])
        fields = {**record, "partitionings": tuple(stored)}
        return cls(**{field.name: fields[field.name] for field in dataclasses.fields(cls)})
