"""One reader's elements, epoch after epoch, from its position in the data on.

Each comes with the offset that the reader has reached once it has shown it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import tensorflow as tf

from qnd.contracts.data_position import EPOCH, DataPosition, Partitioning
from qnd.inputs.source import Source
from qnd.inputs.tuning import unconverted
from qnd.process import logs

Dataset = tf.data.Dataset
# From a share's number, an epoch, a seed and how many to skip, all tensors, to the rest of its
# elements in that epoch's order. With None for a seed, the order does not matter.
ShardFn = Callable[[Any, Any, Any, Any], Any]

# Input that repeats by itself never leaves its first epoch. Past this, skipping takes too long.
_MAX_SKIPPED_ROWS, _MAX_SKIPPED_BATCHES = 1_000_000, 10_000


@dataclass(frozen=True, kw_only=True)
class ReaderState:
    position: DataPosition
    # Numbers, or tensors where one function is traced for all readers.
    reader: Any
    offset: Any

    @classmethod
    def of(cls, position: DataPosition, reader: int) -> "ReaderState":
        return cls(position=position, reader=reader, offset=position.offsets[reader])


class Sharder(Protocol):
    # These are known once shares have been asked for.
    may_be_endless: bool
    shuffles_itself: bool
    has_lost_order: bool
    # Whether noise that should be found again depends on that of earlier epochs.
    has_streams: bool

    def among(self, readers: int, needed: Mapping[int, int], *, afresh: bool = False) -> ShardFn:
        """For each share that is `needed`, it is told the epochs before that is first read.

        Reading shares that are made `afresh` has no effect on any others.
        """


def shuffled(dataset: Any, capacity: Any, seed: Any) -> Any:
    """Inside a `ShardFn`: an order that depends on the seed alone."""
    tf.compat.v1.get_default_graph().seed = 1  # Only that of the function being traced.
    return dataset.shuffle(capacity, seed, reshuffle_each_iteration=False)


class Epochs:
    def __init__(self, source: Source, sharder: Sharder, reader_state: ReaderState) -> None:
        self._source, self._sharder, self._reader_state = source, sharder, reader_state
        self._position = reader_state.position

    def with_offsets(self, at_once: int | None = None) -> Any:
        """A dataset of (offset, element), or of vectors with up to so many of each.

        Each stage costs as much for one small element as for such a vector.
        """
        *earlier, now = self._position.partitionings
        readers = len(now.offsets)
        share = self._sharder.among(readers, self._needed(now))
        reader, offset = _long(self._reader_state.reader), _long(self._reader_state.offset)
        first = tf.maximum(offset // EPOCH, now.start)
        stream = Dataset.range(first, self._position.end_epoch).flat_map(
            unconverted(lambda epoch: self._unread(share, readers, reader, offset, epoch, at_once))
        )
        if earlier:
            is_due = offset < _long(now.start * EPOCH)
            done = tf.where(is_due, offset % EPOCH, 0)
            left = self._left_by(earlier).shard(readers, reader).skip(self._skippable(done))
            stream = _if(is_due, _numbered(left, offset + 1, at_once)).concatenate(stream)
        self._warn_of_lost_state()
        if self._position.epochs is not None:
            return stream
        # An empty share must end the stream, not spin through its epochs.
        aside = self._sharder.among(readers, dict.fromkeys(self._needed(now), 0), afresh=True)
        first_element = Dataset.from_tensors(self._share_of(reader, first, readers)).flat_map(
            unconverted(lambda number: aside(number, first, None, 0).take(1))
        )
        return first_element.flat_map(unconverted(lambda *_: stream))

    @property
    def first_share(self) -> int:
        """One that this reader will need."""
        return min(self._needed(self._position.partitionings[-1]))

    def _warn_of_lost_state(self) -> None:
        position, sharder = self._position, self._sharder
        *earlier, now = position.partitionings
        is_later = max(position.offsets) > (position.first_epoch + 1) * EPOCH
        is_later |= position.partitionings[0].start > position.first_epoch
        is_unknown = is_later and not isinstance(self._reader_state.reader, int)
        # What was left of two epochs is read from shuffles that not all readers move on.
        spans_epochs = any(each.end - _first_unfinished(each) > 1 for each in earlier)
        is_lost = sharder.has_lost_order or is_unknown or spans_epochs
        # Only eager tasks survive each other, and so have kept an order that this one has lost.
        matters = position.is_within_an_epoch or (tf.executing_eagerly() and len(now.offsets) > 1)
        if sharder.shuffles_itself and is_lost and matters:
            logs.say_once(
                "the input function's own shuffle has lost its order, so from here an epoch may "
                "show some rows twice and others not: leave shuffling to qnd"
            )
        if sharder.has_streams and is_later and matters:
            logs.say_once(
                "the input's seeded noise starts again, so from here it may differ from an "
                "undisturbed job's: draw it in the dataset's last maps"
            )

    def _needed(self, partitioning: Partitioning) -> dict[int, int]:
        readers, reader = len(partitioning.offsets), self._reader_state.reader
        if not isinstance(reader, int):
            return dict.fromkeys(range(readers), 0)
        first = max(partitioning.start, self._reader_state.offset // EPOCH)
        last = max(first + 1, min(self._position.end_epoch, first + readers))
        return {
            self._share_of(reader, epoch, readers): self._epochs_before(epoch)
            for epoch in reversed(range(first, last))
        }

    def _epochs_before(self, epoch: int) -> int:
        return max(0, epoch - self._position.first_epoch)

    def _share_of(self, reader: Any, epoch: Any, readers: int) -> Any:
        return (reader + epoch) % readers if self._source.takes_turns(readers) else reader

    def _unread(
        self,
        share: ShardFn,
        readers: int,
        reader: Any,
        offset: Any,
        epoch: Any,
        at_once: int | None = None,
    ) -> Any:
        """What a reader at this offset has yet to show of this epoch."""
        number = self._share_of(reader, epoch, readers)
        done = tf.where(tf.equal(epoch, offset // EPOCH), offset % EPOCH, 0)
        skipped = tf.where(epoch > self._position.first_epoch, done, self._skippable(done))
        seed = (self._position.seed % 2**31) * 1_000_003 + epoch * 4099 + number
        unread = share(number, epoch, seed, skipped)
        return _if(epoch >= offset // EPOCH, _numbered(unread, epoch * EPOCH + done + 1, at_once))

    def _left_by(self, partitionings: list[Partitioning]) -> Any:
        """What the last of these has not shown of the epochs that it had begun."""
        *earlier, last = partitionings
        readers, offsets = len(last.offsets), _long(last.offsets)
        first = _first_unfinished(last)
        needed = dict.fromkeys(range(readers), self._epochs_before(first))
        share = self._sharder.among(readers, needed, afresh=True)

        def of_epoch(epoch: Any) -> Any:
            def of_reader(reader: Any) -> Any:
                return self._unread(share, readers, reader, tf.gather(offsets, reader), epoch)

            return Dataset.range(readers).interleave(unconverted(of_reader), cycle_length=readers)

        def is_unread(number: Any, _: Any) -> Any:
            reached = (last.start - 1) * EPOCH + number // readers
            return reached >= tf.gather(offsets, number % readers)

        left = Dataset.range(first, last.end).flat_map(unconverted(of_epoch))
        if earlier:
            left = (
                self._left_by(earlier).enumerate().filter(unconverted(is_unread)).concatenate(left)
            )
        return left.map(unconverted(lambda _, element: element))

    def _skippable(self, done: Any) -> Any:
        if not self._sharder.may_be_endless:
            return done
        limit = _MAX_SKIPPED_ROWS if self._source.batch_inputs else _MAX_SKIPPED_BATCHES
        if max(self._position.offsets) - self._position.first_epoch * EPOCH in range(
            limit + 1, EPOCH
        ):
            logs.say_once("the input may have no end and is too far on to skip: it starts again")
        return tf.where(done > limit, _long(0), done)


def _first_unfinished(partitioning: Partitioning) -> int:
    return max(partitioning.start, min(partitioning.offsets) // EPOCH)


def _numbered(elements: Any, first: Any, at_once: int | None) -> Any:
    if not at_once:
        return elements.enumerate(first)

    def number(chunks_before: Any, chunk: Any) -> tuple[Any, Any]:
        return first + chunks_before * at_once + tf.range(tf.size(chunk, tf.int64)), chunk

    return elements.batch(at_once).enumerate().map(unconverted(number))


def _if(condition: Any, dataset: Any) -> Any:
    return dataset.take(-tf.cast(condition, tf.int64))


def _long(value: Any) -> Any:
    return value if tf.is_tensor(value) else tf.constant(value, tf.int64)


def looking_ahead(batches: Any) -> Any:
    """Pair each batch with where the next begins, so that an epoch's last batch is known."""

    def first(offsets: Any, batch: Any) -> Any:
        # Of the two, the later: a batch that has no next keeps its own.
        ends = offsets.enumerate().map(
            unconverted(lambda n, m: tf.where(n > 0, tf.reduce_min(m) - 1, tf.reduce_max(m)))
        )
        offset = ends.reduce(_long(0), unconverted(tf.maximum))
        return Dataset.zip((Dataset.from_tensors(offset), batch))

    return batches.window(2, shift=1).flat_map(unconverted(first))
