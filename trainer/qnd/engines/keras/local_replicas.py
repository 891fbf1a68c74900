"""A task's replicas, one on each of its devices: how they are traced, and called side by side."""

import functools
import queue
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import tensorflow as tf

from qnd.distributed import all_reduce, messages
from qnd.distributed.group import Group, RegroupedError
from qnd.engines.keras.readers import Element, Readers
from qnd.engines.keras.replica import ReadToken, Replica, ReplicaResult
from qnd.engines.keras.stepping import ONE_SIZE, Stepper, can_stay_apart
from qnd.keras_model import building
from qnd.keras_model.step import batches
from qnd.keras_model.step.function import SplitFunction
from qnd.process import logs
from qnd.process.errors import UserError
from qnd_api.progress import MAX_STEP


class LocalReplicas:
    def __init__(
        self,
        tasks: Group,
        steppers: Sequence[Stepper],
        members: Sequence[all_reduce.Communicator],
        readers: Readers,
        *,
        survives: bool,
    ) -> None:
        self._tasks, self._steppers, self._members = tasks, steppers, members
        self._readers, self._stream, self._survives = readers, readers.stream, survives
        self._devices = [each.device for each in members]
        self._splits: Sequence[SplitFunction] = ()
        # Those of all tasks that the step is traced for. 0 is any number.
        self.count = 0 if members[0].is_elastic else members[0].place[1]
        self.takes_turns, self._seconds_pooling = False, 0.0

    def trace(self, sample: Callable[[int], Sequence[Any]] | None) -> None:
        """All tasks do it together. The leader gives a `sample` of so many batches to check on."""
        if self._members[0].is_shared:
            self._split_together(sample(self.count or 2) if sample else ())
        self._build()
        if sample:
            self._steppers[0].say_remarks()

    def trace_as(self, told: Mapping[str, Any]) -> bool:
        """For a newcomer, by a peer's `describe`. Returns whether its step is the same."""
        self.takes_turns = told["takes_turns"]
        (split,) = self._splits = self._trace_splits()
        if split.digest != told["digest"]:
            return False
        split.follow(told["plan"])
        self._build()
        with suppress(RegroupedError), self.first.member.rehearsing():
            self._call(1, MAX_STEP, [None], resets=True)
        return True

    def describe(self) -> dict[str, Any]:
        (split,) = self._splits
        facts = {"digest": split.digest, "plan": split.plan()}
        return facts | {"count": self.count, "takes_turns": self.takes_turns}

    def used_variables(self) -> list[Any]:
        """In an order that each task has alike."""
        (split,) = self._splits
        used = (*building.captured_variables(split.function.graph), split.counters)
        return [each for each in used if each is not None]

    def seconds(self) -> float:
        """How long it has waited for the other tasks so far."""
        return self.first.member.seconds() + self._seconds_pooling

    def _trace_splits(self) -> list[SplitFunction]:
        """Each replica's step for the batch of all."""
        spec, splits = self._stream.batch_spec, []
        is_even = self._stream.is_even and batches.can_join([spec])
        in_one = 1 if self.takes_turns else self.count if is_even and self.count else None
        stays_apart = can_stay_apart(spec) and not self.takes_turns
        for device, stepper in zip(self._devices, self._steppers, strict=True):
            with tf.device(device):
                splits.append(split := stepper.for_replicas(spec, in_one))
            split.find_batch(split.graph.inputs, is_split=stays_apart)
        return splits

    def _split_together(self, sample: Sequence[Any]) -> None:
        stepper, count, reach = self._steppers[0], self.count or 2, 0
        with tf.device(self._devices[0]):
            fits = not sample or stepper.fits_together(sample, count)
        self.takes_turns = bool(messages.total(self._tasks, not fits))
        self._splits = splits = self._trace_splits()
        if sample:
            with tf.device(self._devices[0]):
                reach = stepper.check(splits[0], sample, 1 if self.takes_turns else count)
        digests, reaches = messages.table(self._tasks, max(each.digest for each in splits), reach)
        if len({*digests, *(each.digest for each in splits)}) > 1:
            raise UserError(
                "the replicas have traced different steps: have the model's function give the same "
                "model, with the same constants, each time that it is called"
            )
        for each in splits:
            each.adopt(reaches[0])

    def _build(self) -> None:
        turns, spec = _turns(len(self._devices)), self._stream.dataset.element_spec
        self._replicas = [
            Replica(
                self._steppers[at],
                self._members[at],
                split,
                reads_last=at == len(turns) - 1,
                survives=self._survives,
            )
            for at, split in enumerate(self._splits or [None])
        ]
        pairs = zip(self._replicas, turns, strict=True)
        self._functions = [replica.trace(spec, turn) for replica, turn in pairs]
        self.first = self._replicas[0]

    def take_steps(self, count: int, until_offset: int) -> list[ReplicaResult]:
        """By replica, over as many calls as it takes."""
        outcomes = self._take_some(count, until_offset, resets=True)
        while (own := outcomes[0]).taken < count and own.is_behind:
            later = self._take_some(count - own.taken, until_offset, resets=False)
            outcomes = [
                new._replace(
                    taken=own.taken + new.taken,
                    rows=own.rows + new.rows,
                    logs=new.logs if new.taken else own.logs,
                    offset=max(old.offset, new.offset),
                    seconds_for_input=old.seconds_for_input + new.seconds_for_input,
                )
                for old, new in zip(outcomes, later, strict=True)
            ]
        return outcomes

    def _take_some(self, count: int, until_offset: int, *, resets: bool) -> list[ReplicaResult]:
        """Up to the first step on batches that are fed or pooled."""
        started = time.monotonic()
        fed, waited = self._readers.peek(), time.monotonic() - started
        try:
            own, *others = self._call(1 if fed else count, until_offset, fed, resets=resets)
            if own.is_pending:
                read = (Element(*x.element.get_value()) for x in (own, *others) if x.has_rows)
                step_logs = self._step_on_pooled([each.batch for each in fed or read if each])
                own = own._replace(taken=own.taken + 1, logs=step_logs)
        except RegroupedError:
            if self._survives and not fed:
                self._readers.put_back(self.first.last_read())
            raise
        self._readers.note_step()
        return [own._replace(seconds_for_input=own.seconds_for_input + waited), *others]

    def _call(
        self, count: int, until_offset: int, fed: Sequence[Element | None], *, resets: bool
    ) -> list[ReplicaResult]:
        given = [
            *(tf.constant(each, tf.int64) for each in (count, until_offset)),
            tf.constant(resets),
        ]
        given += [tf.constant(self._readers.place), *self.first.inputs(self._readers.iterator, fed)]
        calls = [functools.partial(function, *given) for function in self._functions]
        with self.first.member.calling():
            results = _side_by_side(calls, self._devices)
        return [
            ReplicaResult._make([*(x.numpy().tolist() for x in numbers), element])
            for *numbers, element in results
        ]

    def _step_on_pooled(self, own: Sequence[Any]) -> Any:
        started = time.monotonic()
        every = batches.from_all_tasks(self._tasks, own, self._stream.batch_spec)
        self._seconds_pooling += time.monotonic() - started
        if not self.takes_turns and (self._stream.is_padded or batches.can_join(every)):
            every = [batches.joined(every)]
        elif self._tasks.is_leader:
            why = f"{ONE_SIZE}, so it takes them in turn" if self.takes_turns else batches.IN_TURN
            logs.say_once(f"{why}. A global step is one batch of each replica")
        change = None
        for number, batch in enumerate(every):
            try:
                step_logs = self._step_on(batch, may_split=not change)
            except RegroupedError as error:
                if not number:
                    raise
                # The global step has begun, so each survivor takes the rest by itself.
                change, step_logs = error, self._step_on(batch, may_split=False)
        self.first.note_step()
        if change:
            raise change
        return step_logs.numpy()

    def _step_on(self, batch: Any, *, may_split: bool) -> Any:
        steps = (each.step_on_whole for each in self._replicas)
        calls = [functools.partial(each, batch, may_split=may_split) for each in steps]
        return _side_by_side(calls, self._devices)[0]


def _turns(count: int) -> Sequence[ReadToken | None]:
    if count == 1:
        return [None]
    with tf.device("CPU:0"):
        queues = [tf.queue.FIFOQueue(1, tf.bool, shapes=[]) for _ in range(count)]
        queues[0].enqueue(True)
    return [ReadToken(own, queues[(at + 1) % count]) for at, own in enumerate(queues)]


def _side_by_side(calls: Sequence[Callable[[], Any]], devices: Sequence[str]) -> list[Any]:
    """The first failure is raised at once: the other calls would wait for that one for ever."""
    if len(calls) == 1:
        return [calls[0]()]
    ended: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
    results: list[Any] = [None] * len(calls)

    def run(at: int) -> None:
        try:
            with tf.device(devices[at]):
                results[at] = calls[at]()
        except BaseException as error:
            ended.put(error)
        else:
            ended.put(None)

    for at in range(len(calls)):
        threading.Thread(target=run, args=[at], daemon=True).start()
    for _ in calls:
        if error := ended.get():
            raise error
    return results
