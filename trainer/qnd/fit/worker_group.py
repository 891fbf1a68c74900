"""The tasks that run one script, and how they keep in step."""

import enum
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NoReturn

import tensorflow as tf

from qnd.adapter import tf_context
from qnd.contracts.cluster import Cluster
from qnd.contracts.engine import EXCHANGE, INPUT, Waits
from qnd.distributed import all_reduce, broadcast, collectives, messages
from qnd.distributed.group import Group, RegroupedError
from qnd.distributed.meeting import Meeting
from qnd.distributed.state_transfer import Donor, JoinPoint
from qnd.engines.keras import starting
from qnd.keras_model import state
from qnd.process import logs
from qnd.process.errors import UserError
from qnd.process.usage import meter
from qnd.runtime import gpus, startup
from qnd_api import variables

_NUMBERS = 9


class SyncPoint(enum.Enum):
    """Where a task is when it syncs. Each value completes "the task ..."."""

    FIT = "starts a fit"
    MODEL = "has built its model"
    TRIAL = "has timed a call"
    STEP = "has a training batch"
    BATCH = "compares a batch"
    LOADED = "has loaded a batch for all"
    NO_STEP = "has no training batch left"
    STEPPED = "has taken a step"
    TEST = "has a validation batch"
    NO_TEST = "has no validation batch left"
    EPOCH = "is between epochs"
    RETURN = "ends a fit"
    END = "has come to the script's end"


_POINTS = list(SyncPoint)


class WorkerGroup:
    """The first task decides for all. That is the leader, unless the leader is lost."""

    def __init__(self, cluster: Cluster, tasks: Group) -> None:
        self._cluster, self.tasks = cluster, tasks
        self.is_leader, self.is_shared = tasks.is_leader, tasks.is_shared
        self._outlasts = False
        # Each task's, as of the last batch, and the tasks that there were then.
        self.waits: Sequence[Waits] = [{}]
        self.view_of_waits = tasks.view
        self.seconds_for_input = self._seconds_in_syncs = 0.0
        self.meeting, self.donor = Meeting(tasks), Donor(tasks)
        self._has_gpus = [0]
        # Whether followers have been seen to read the leader's batches, and to trace its steps.
        self.reads_alike: bool | None = None
        self.traces_alike = True

    def use_gpus_together(self) -> None:
        """For a group that is fixed. Any other sums on its CPUs."""

        def connect() -> None:
            has_gpu = "GPU" in starting.local_devices()[0]
            with self.together():
                (self._has_gpus,) = messages.table(self.tasks, has_gpu)
                if all(self._has_gpus):
                    collectives.connect(self._cluster, self.tasks)

        # As late as can be, so that the script may still set TensorFlow's threads and devices.
        tf_context.before_context_starts(connect)

    @property
    def rank(self) -> int:
        return self.tasks.rank

    @property
    def size(self) -> int:
        return self.tasks.size

    @property
    def is_alone(self) -> bool:
        """Only a leader is left so, within `outlasting`. It goes on to where it can save."""
        return self.tasks.is_over

    @property
    def may_split(self) -> bool:
        """An elastic job's last task keeps to the split graph, which is the one that is ready."""
        tasks = self.tasks
        return tasks.size > 1 or (tasks.view.is_elastic and self.is_shared)

    @property
    def can_share_calls(self) -> bool:
        is_in_a_group = self.is_shared and self.tasks.has_joined and not self.is_alone
        return is_in_a_group and self._has_one_device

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
                f"{self.tasks.task} sees {1 + len(others)} GPUs, and a trainer that shares a fit "
                f"uses one: ask for them with --gpus, or set {variables.TRAINERS}"
            )
        sums_on = device if all(self._has_gpus) else gpus.CPU
        key = all_reduce.new_group()
        return all_reduce.Communicator(key, *self.tasks.place, device, sums_on, self.tasks)

    def reporting_lost_peers(self) -> AbstractContextManager[None]:
        if not self.is_shared:
            return nullcontext()
        return startup.reporting_lost_peers(self._cluster.task, "a peer")

    @contextmanager
    def outlasting(self) -> Iterator[None]:
        """For a block in which the leader has steps to save."""
        self._outlasts = True
        try:
            with self.tasks.saving_if_over():
                yield
        finally:
            self._outlasts = False

    @contextmanager
    def together(self) -> Iterator[None]:
        """For a block of sums, which a change of the group ends. Its caller then tries again."""
        self.leave_if_over()
        try:
            yield
        except RegroupedError:
            self.leave_if_over()

    def give_up(self, why: str) -> NoReturn:
        """Where a `RegroupedError` may be raised: have all start again from the leader's save."""
        self.tasks.give_up(why)
        self.tasks.check()
        raise RegroupedError

    def leave_if_over(self) -> None:
        if self.tasks.is_over and not self._outlasts:
            raise self.tasks.loss

    def all_gather(
        self, point: SyncPoint, *numbers: int, at: JoinPoint | None = None
    ) -> list[Sequence[int]]:
        """For each number, what each task has said. All must be at the same point."""
        while True:
            with self.together():
                return self.try_to_gather(point, *numbers, at=at)

    def try_to_gather(
        self, point: SyncPoint, *numbers: int, at: JoinPoint | None = None
    ) -> list[Sequence[int]]:
        """The same, but it raises if the group has changed, or has stood by `at` a join point."""
        if not self.is_shared:
            return [[int(number)] for number in numbers]
        if point in (SyncPoint.FIT, SyncPoint.END):
            tf.constant(0)  # What must happen as TensorFlow starts comes first in all tasks.
            self.meeting.reach_barrier()
        wish = bool(at and self.rank == 0 and self.donor.wants_pause(at))
        padding, started = [0] * (_NUMBERS - len(numbers)), time.monotonic()
        points, wishes, *columns = messages.table(
            self.tasks, _POINTS.index(point), wish, *numbers, *padding
        )
        self._seconds_in_syncs += time.monotonic() - started
        if (odd := first_to_differ(points)) is not None:
            raise UserError(
                f"{self.name(0)} {_POINTS[points[0]].value} where {self.name(odd)} "
                f"{_POINTS[points[odd]].value}: all tasks need the same number of batches, "
                "and the same calls of fit"
            )
        if at and wishes[0]:
            self.donor.stand_by(at)
            raise RegroupedError
        return list(columns[: len(numbers)])

    def in_sums(self) -> float:
        """The seconds that this task has waited for the others so far."""
        return self._seconds_in_syncs + self.member.seconds()

    def gather_batch(
        self, point: SyncPoint, *numbers: int, at: JoinPoint | None
    ) -> list[Sequence[int]]:
        """The same as `try_to_gather`, and it brings `waits` up to date."""
        if not self.is_shared:
            self.waits = [{INPUT: self.seconds_for_input}]
            meter.stepped(self.waits[0])
            return self.try_to_gather(point, *numbers)
        meter.stepped(waits := {INPUT: self.seconds_for_input, EXCHANGE: self.in_sums()})
        own = all_reduce.as_micros(waits)
        *said, inputs, sums = self.try_to_gather(point, *numbers, *own, at=at)
        self.waits = () if self.is_alone else all_reduce.from_micros(inputs, sums)
        self.view_of_waits = self.tasks.view
        return said

    def say_once(self, text: str) -> None:
        """What all tasks find alike."""
        if self.is_leader:
            logs.say_once(text)

    def name(self, rank: int) -> str:
        return list(self.tasks.view.addresses)[rank]

    def tell(self, read: Callable[[], state.Values]) -> state.Values | None:
        """What the first task reads, in each of the others."""
        while self.size > 1:
            with self.together():
                if self.rank:
                    return broadcast.send_values(self.tasks, None)
                broadcast.send_values(self.tasks, read())
                break
        return None

    def texts_of_all(self, own: str) -> list[str]:
        """By rank. It raises if the group has changed."""
        return [each.decode() for each in messages.all_gather(self.tasks, own.encode())]


def first_to_differ(said: Sequence[int]) -> int | None:
    return next((rank for rank, number in enumerate(said) if number != said[0]), None)
