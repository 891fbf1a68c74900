"""The tasks that run one script, and how they keep in step."""

import enum
import functools
import socket
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from qnd.adapter import tf_context
from qnd.contracts.cluster import Cluster
from qnd.contracts.engine import EXCHANGE, INPUT, Waits
from qnd.distributed import all_reduce, broadcast, collectives
from qnd.distributed.meeting import Meeting
from qnd.engines.keras import starting
from qnd.keras_model import rollback, state
from qnd.keras_model.step import batches
from qnd.process import logs
from qnd.process.errors import PeerLostError, UserError
from qnd.runtime import gpus, startup

_NUMBERS = 8


class SyncPoint(enum.Enum):
    """Where a task is when it syncs. Each value completes "the task ..."."""

    FIT = "starts a fit"
    MODEL = "has built its model"
    TRACE = "has traced a step"
    TRIAL = "has timed a call"
    STEP = "has a training batch"
    BATCH = "compares a batch"
    NO_STEP = "has no training batch left"
    STEPPED = "has taken a step"
    TEST = "has a validation batch"
    NO_TEST = "has no validation batch left"
    EPOCH = "is between epochs"
    END = "has come to the script's end"


_POINTS = list(SyncPoint)


class WorkerGroup:
    def __init__(self, cluster: Cluster, links: Sequence[socket.socket] = ()) -> None:
        self.cluster = cluster
        self.rank, self.size = cluster.trainers.index(cluster.task), len(cluster.trainers)
        self.is_leader = self.rank == 0
        # Only a leader is left alone, within `outlasting`. It goes on to where it can save.
        self.is_alone = self._outlasts = False
        # Each task's, as of the last batch.
        self.waits: Sequence[Waits] = [{}]
        self.seconds_for_input = 0.0
        self.meeting = Meeting(self.rank, self.size, links)
        if self.size > 1:
            # As late as can be, so that the script may still set TensorFlow's threads and devices.
            tf_context.before_context_starts(functools.partial(collectives.connect, cluster))

    @functools.cached_property
    def _tasks(self) -> all_reduce.Communicator:
        return all_reduce.Communicator(
            all_reduce.new_group(), self.rank, self.size, "/device:CPU:0"
        )

    @property
    def can_share_calls(self) -> bool:
        return not self.is_alone and self._has_one_device

    @functools.cached_property
    def _has_one_device(self) -> bool:
        device, *others = starting.local_devices()
        return not (others and "GPU" in device)

    @functools.cached_property
    def member(self) -> all_reduce.Communicator:
        """This task's part in the steps, on the device that it computes with."""
        device, *others = starting.local_devices()
        if not self._has_one_device:
            raise UserError(
                f"{self.cluster.task} sees {1 + len(others)} GPUs, and a fit that is shared among "
                "tasks uses one in each: give each task one GPU and add workers, or run one task"
            )
        (has_gpu,) = self._tasks.table_now("GPU" in device)
        sums_on = gpus.device_to_sum_on(device, has_gpu, [1] * self.size)
        return all_reduce.Communicator(
            all_reduce.new_group(), self.rank, self.size, device, sums_on
        )

    def reporting_lost_peers(self) -> AbstractContextManager[None]:
        if self.size == 1:
            return nullcontext()
        return startup.reporting_lost_peers(self.cluster.task, "a peer")

    @contextmanager
    def outlasting(self) -> Iterator[None]:
        """For a block in which the leader has steps to save."""
        self._outlasts = True
        try:
            with rollback.hearing_of_lost_peers():
                yield
        finally:
            self._outlasts = False

    @contextmanager
    def together(self) -> Iterator[None]:
        """For a block of sums. If a peer is lost, it raises or else leaves the leader alone."""
        try:
            with self.reporting_lost_peers():
                yield
        except PeerLostError:
            if not self._outlasts:
                raise
            self.is_alone = True

    def all_gather(self, point: SyncPoint, *numbers: int) -> list[Sequence[int]]:
        """For each number, what each task has said. All must be at the same point."""
        if self.size > 1 and not self.is_alone:
            if point in (SyncPoint.FIT, SyncPoint.END):
                self.meeting.reach_barrier()
            with self.together():
                return self._all_gather(point, numbers)
        return [[int(number)] for number in numbers]

    def in_sums(self) -> float:
        """The seconds that this task has waited for the others so far."""
        return self._tasks.seconds() + self.member.seconds()

    def all_gather_batch(self, point: SyncPoint, *numbers: int) -> list[Sequence[int]]:
        """The same as `all_gather`, and it brings `waits` up to date."""
        if self.size == 1 or self.is_alone:
            self.waits = [{INPUT: self.seconds_for_input}] if self.size == 1 else ()
            return self.all_gather(point, *numbers)
        own = all_reduce.as_micros({INPUT: self.seconds_for_input, EXCHANGE: self.in_sums()})
        *said, inputs, sums = self.all_gather(point, *numbers, *own)
        self.waits = () if self.is_alone else all_reduce.from_micros(inputs, sums)
        return said

    def _all_gather(self, point: SyncPoint, numbers: Sequence[int]) -> list[Sequence[int]]:
        padding = [0] * (_NUMBERS - len(numbers))
        points, *columns = self._tasks.table_now(_POINTS.index(point), *numbers, *padding)
        if (odd := first_to_differ(points)) is not None:
            raise UserError(
                f"{self.name(0)} {_POINTS[points[0]].value} where {self.name(odd)} "
                f"{_POINTS[points[odd]].value}: all tasks need the same number of batches, "
                "and the same calls of fit"
            )
        return list(columns[: len(numbers)])

    def say_once(self, text: str) -> None:
        """What all tasks find alike."""
        if self.is_leader:
            logs.say_once(text)

    def name(self, rank: int) -> str:
        return str(self.cluster.trainers[rank])

    def tell(self, values: state.Values | None) -> state.Values:
        """The leader's values, in every task."""
        if self.size > 1 and not self.is_alone:
            with self.together():
                return broadcast.send_values(
                    self._tasks, (values or {}) if self.is_leader else None
                )
        return values or {}

    def batches_of_all(self, own: Sequence[Any], spec: Any) -> list[Any]:
        """By rank. Empty if a peer is lost."""
        if not self.is_alone:
            with self.together():
                return batches.from_all_tasks(self._tasks, own, spec)
        return []

    def texts_of_all(self, own: str) -> list[str]:
        """By rank."""
        return [each.decode() for each in self._tasks.all_gather(own.encode())]

    def share(self, piece: bytes | None) -> bytes:
        return (
            self._tasks.broadcast(None if piece is None else [piece])[0]
            if self.size > 1
            else piece or b""
        )


def first_to_differ(said: Sequence[int]) -> int | None:
    return next((rank for rank, number in enumerate(said) if number != said[0]), None)
