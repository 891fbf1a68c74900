"""What a task knows of one of the script's traced functions, and what the tasks have agreed on."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import tensorflow as tf

from qnd.adapter import tf_functions
from qnd.distributed.group import RegroupedError
from qnd.fit import checksums
from qnd.fit.calls.trial import CallTimer, SplitTrial
from qnd.fit.worker_group import SyncPoint, WorkerGroup, first_to_differ
from qnd.keras_model import building
from qnd.keras_model.step import cost, random_ops, self_check
from qnd.keras_model.step.function import SplitFunction
from qnd.keras_model.step.partition import Reach
from qnd.process import logs

# A call with fewer takes about as long as asking the other tasks to share it.
MIN_MULTIPLICATIONS = 2e7
# For each operation of a graph: splitting and checking it takes a core about as long as these.
MULTIPLICATIONS_TO_SPLIT = 2e7


class SharedFunction:
    def __init__(
        self,
        function: Any,
        group: WorkerGroup,
        retrace: Callable[[int, int], tuple[SplitFunction, Sequence[Any]]],
        *,
        always_splits: bool = True,
        due: set[str] | None = None,
    ) -> None:
        """`due` has the `key` of each trace that the tasks have ever agreed on."""
        self._due = set() if due is None else due
        self.function, self._group, self.retrace = function, group, retrace
        self.name = f"the function {function.graph.name}"
        self.is_compiled = tf_functions.is_compiled(function)
        # XLA gives a stateful operation no stream that a seed would repeat.
        is_repeatable = group.is_shared or not self.is_compiled
        self.keeps_streams = is_repeatable and random_ops.is_drawn_in(
            function, random_ops.STATELESS
        )
        # By the inputs that a tape records.
        self.taped: dict[tuple[int, ...], Any] = {}
        # How it is split, once that has been checked here or in another task.
        self.plan: Mapping[str, Any] | None = None
        self._agreed: bool | None = None
        self._arrival = group.tasks.arrival
        self._is_costly: bool | None = None
        self._spent = 0.0
        self._always_splits, self._in_sums = always_splits, 0.0
        self.trial = SplitTrial(is_wanted=False)
        # Whether each task may have only its own rows of the batch, and what XLA cannot compile.
        self.has_own_rows = self.avoids_xla = False

    @functools.cached_property
    def split(self) -> SplitFunction:
        return SplitFunction(self.function)

    @functools.cached_property
    def key(self) -> str:
        """The same in each task that has made this trace."""
        shapes = [str(each.shape) for each in self.split.graph.inputs]
        return f"{checksums.of_value([self.split.digest, shapes]):x}"

    @property
    def _is_split(self) -> bool | None:
        """None until the present members have agreed."""
        if self._arrival != self._group.tasks.arrival:
            self._arrival, self._agreed, self._spent = self._group.tasks.arrival, None, 0.0
        return self._agreed

    @property
    def is_settled(self) -> bool:
        """Whether a call needs no further trace or check."""
        return self._is_split is not None or not self._group.may_split

    @property
    def takes_own_rows(self) -> bool:
        partition = self.split.partition if self._is_split else None
        return bool(
            partition and partition.batch.is_split and self.trial.splits and self._group.may_split
        )

    @functools.cached_property
    def hidden_stream(self) -> str | None:
        """The kind of a random operation whose place in its stream cannot be saved."""
        return next(iter(random_ops.hidden_streams(self.function)), None)

    def with_backward_pass(self, passes: SplitFunction) -> "SharedFunction":
        both = SharedFunction(self.function, self._group, self.retrace)
        both.name, both.split, both._is_costly = self.name, passes, True
        return both

    def rewind(self) -> None:
        if self.keeps_streams:
            with tf.init_scope():
                self.split.counters.assign(tf.zeros_like(self.split.counters))

    def _has_a_row_for_each(self, inputs: Sequence[Any]) -> bool:
        if self.split.batch is None:
            self.split.find_batch(inputs, is_split=self.has_own_rows)
        return self.split.rows_of(inputs) >= self._group.tasks.place[1]

    def is_worth_sharing(self, inputs: Sequence[Any]) -> bool:
        """The same in each task that makes this call, since it asks none of the others."""
        if self._is_costly is False or self._is_split is False:
            return False
        if self._is_costly is None:
            self._is_costly = self._estimate(inputs)
        return bool(self._is_costly) and self._has_a_row_for_each(inputs)

    def _estimate(self, inputs: Sequence[Any]) -> bool | None:
        given = len(inputs) - len(self.function.captured_inputs)
        if any(each.dtype in (tf.resource, tf.variant) for each in inputs[:given]):
            return False  # What lies behind it cannot be compared.
        count = self._multiplications(inputs)
        return None if count is None else 0 < count >= MIN_MULTIPLICATIONS

    def _multiplications(self, inputs: Sequence[Any]) -> float | None:
        """Of the operations that would be split. None if these inputs cannot be."""
        try:
            if not self._has_a_row_for_each(inputs) or not self.split.batch:
                return None
            plan = self.split.partition_for(Reach.GUESSES | Reach.LOOPS).plan
        except Exception:  # Whatever it is, the plain call is right.
            return 0
        return max(1, cost.multiplications(plan, self.split.rows_of(inputs)))

    def is_due(self, inputs: Sequence[Any], what: str) -> bool:
        """For a step of `fit`. A later trace, as for a last batch, is split once that would pay."""
        if self._is_split is not None or not self.is_loaded(what) or self.key in self._due:
            return True
        self._has_a_row_for_each(inputs)
        batch = self.split.batch
        if not batch or all(each.shape.is_fully_defined() for each in batch.inputs):
            return True
        self._spent += self._multiplications(inputs) or 0
        return self._spent >= MULTIPLICATIONS_TO_SPLIT * len(self.split.graph.nodes)

    def checksum(self, inputs: Sequence[Any]) -> int:
        """Of all that the call reads."""
        tensors = [each for each in inputs if each.dtype not in (tf.resource, tf.variant)]
        return checksums.of_tensors(tensors) ^ self._variables()

    @functools.cached_property
    def _variables(self) -> Callable[[], int]:
        counters = [] if self.split.counters is None else [self.split.counters]
        return checksums.sampling([*building.captured_variables(self.function.graph), *counters])

    def agree(self, inputs: Sequence[Any], what: str) -> bool:
        """In all tasks, at the same call: whether to split it."""
        if self._is_split is False or not self.is_loaded(what):
            return False
        if not self._has_a_row_for_each(inputs) and self.split.batch:
            return False
        if self._is_split is None:
            self._agreed = self._is_checked(inputs, what)
        return bool(self._agreed)

    def is_loaded(self, what: str) -> bool:
        try:
            return bool(self.split)
        except Exception as error:  # What nobody foresaw must end slow and right.
            if self._group.is_shared:
                cause = self_check.gist(error)
                logs.warn_once(
                    f"{what} runs whole in every task, since qnd cannot read it ({cause})"
                )
            self._agreed = self.keeps_streams = False
            return False

    def rehearse(self, plan: Mapping[str, Any]) -> None:
        """For a newcomer: get ready to split it as the others do."""
        if self.plan is None and not plan.get("has_lost"):
            self.plan = plan
            self.split.follow(plan)
            self.split.rehearse(self._group.member)

    def _is_checked(self, inputs: Sequence[Any], what: str) -> bool:
        group, split = self._group, self.split
        while True:
            said = list(map(json.loads, group.texts_of_all(json.dumps([split.digest, self.plan]))))
            if odd := first_to_differ([digest for digest, _ in said]):
                group.say_once(
                    f"{what} runs whole in every task, since {group.name(odd)} has traced other "
                    "operations or constants than the leader"
                )
                group.traces_alike = False
                return False
            # One that has only rehearsed it may not know how its trial has ended.
            if plans := sorted(filter(None, (x for _, x in said)), key=lambda x: x["is_on_trial"]):
                break
            if group.rank == 0:
                self._check(inputs, what)
        self.plan = plan = plans[0]
        self._due.add(self.key)
        self.trial = SplitTrial(is_wanted=plan["is_on_trial"], splits=not plan.get("has_lost"))
        split.follow(plan)
        return split.partition is not None and self.trial.splits

    def _check(self, inputs: Sequence[Any], what: str) -> None:
        split, rows = self.split, self.split.rows_of(inputs)
        split.may_compile = self.is_compiled and not self.avoids_xla
        split.adopt(split.check(inputs, lambda n: self.retrace(n, rows), what))
        is_on_trial = bool(split.partition) and split.fits_whole and not self._always_splits
        self.plan = split.plan() | {"is_on_trial": is_on_trial}

    def timed(self, outputs: Any, timer: CallTimer) -> Any:
        """After a call that all tasks have made together."""
        if self.trial.is_over or not self.plan:
            return outputs
        group, before = self._group, self._in_sums
        with tf.device(group.member.device):  # A call returns before a GPU is through.
            tf.raw_ops.SyncDevice()
        self._in_sums = group.in_sums()
        own = timer.seconds(is_split=self.trial.splits), self._in_sums - before
        with suppress(RegroupedError):
            micros = group.try_to_gather(SyncPoint.TRIAL, *(round(each * 1e6) for each in own))
            if group.size > 1:
                self.trial.add(*([each / 1e6 for each in column] for column in micros))
        self._in_sums, self._agreed = group.in_sums(), not self.trial.has_lost
        if self.trial.is_over:
            self.plan = {**self.plan, "is_on_trial": False, "has_lost": self.trial.has_lost}
        return outputs
