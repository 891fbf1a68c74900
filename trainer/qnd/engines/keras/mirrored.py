"""Training in which each replica holds all variables: alone, on local GPUs, or by all-reduce.

Each task must make the same calls in the same order, so before each they add up
what each has to say: how many steps the leader wants, whether it is done, and whether anyone was
told to stop. So the leader can always save the very last step.
"""

import functools
import json
import queue
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import tensorflow as tf

from qnd.contracts.data_position import EPOCH, DataPosition
from qnd.contracts.engine import EXCHANGE, INPUT, Snapshot, Steps
from qnd.distributed import all_reduce, broadcast
from qnd.engines.keras import starting
from qnd.engines.keras.replica import ReadToken, Replica, ReplicaResult
from qnd.engines.keras.stepping import ONE_SIZE, Stepper, can_stay_apart, shared_seed
from qnd.inputs.epochs import ReaderState
from qnd.inputs.iterators import iterating
from qnd.inputs.training_input import TrainingInput
from qnd.keras_model import building, rollback, state, vocabularies
from qnd.keras_model.step import batches
from qnd.keras_model.step.function import SplitFunction
from qnd.process import logs, watchdog
from qnd.process.errors import UserError
from qnd.runtime import gpus, startup
from qnd_api.progress import MAX_STEP


class MirroredTraining:
    def __init__(
        self, builder: building.Builder, feed: TrainingInput, task: int, tasks: int
    ) -> None:
        self._builder, self._feed = builder, feed
        self._follows, self._stack = task > 0, ExitStack()
        self._tasks = all_reduce.Communicator(all_reduce.new_group(), task, tasks, "/device:CPU:0")
        own = feed.fingerprint() if feed.is_plain and tasks > 1 else 0
        self._devices = starting.local_devices()
        own_gpus = sum("GPU" in device for device in self._devices)
        prints, self._replicas_of, gpus_of = self._tasks.table_now(
            own, len(self._devices), own_gpus
        )
        self._sums_on = [
            gpus.device_to_sum_on(device, gpus_of, self._replicas_of) for device in self._devices
        ]
        (told,) = self._from_leader(
            lambda: [json.dumps(feed.position(tasks, prints).encode()).encode()]
        )
        self.position = DataPosition.decode(json.loads(told))
        self._stream = starting.stream_of(feed, ReaderState.of(self.position, task))
        self.input_spec = self._stream.batch_spec
        self._step, self._until = 0, MAX_STEP
        self._seconds_for_input = self._seconds_pooling = 0.0
        self._is_over = self._has_lost_a_peer = self._takes_turns = False
        self._can_rescue = tasks > 1 and not self._follows
        self._rollback: rollback.Rollback[tuple[int, DataPosition]] | None = None
        self._rescued: Snapshot | None = None
        self._has_read = (
            self.position.is_within_an_epoch or self.position.epoch > self.position.first_epoch
        )

    def _from_leader(self, make: Callable[[], list[bytes]]) -> list[bytes]:
        parts = None if self._follows else make()
        return self._tasks.broadcast(parts) if self._tasks.size > 1 else parts or []

    def start(self, checkpoint: str | None, until: int | None) -> int:
        self._until = MAX_STEP if until is None else until
        builder, count = self._builder, sum(self._replicas_of)
        self._states: list[state.ModelState] = []
        seed = tf.compat.v1.get_seed(None)[0]
        if not self._follows:
            with tf.device(self._devices[0]):
                _, own, self._step = starting.lead(builder, self._stream, count, checkpoint)
            self._states.append(own)
        if count > 1:
            told = [0, 0] if self._follows else [self._step, shared_seed(seed, self._step)]
            self._step, seed = self._tasks.sum_now(told).tolist()
            values = broadcast.send_values(
                self._tasks, None if self._follows else self._states[0].read()
            )
            for device in self._devices[len(self._states) :]:
                self._states.append(self._copy(values, device))
        self._trace(seed if count > 1 or seed is None else shared_seed(seed, self._step))
        if self._can_rescue:
            variables = [each.value for each in self._states[0].variables.values()]
            self._rollback = rollback.Rollback(variables, is_for_one_step=False)
        return self._step

    def _copy(self, values: state.Values, device: str) -> state.ModelState:
        with tf.device(device), starting.hinting(self._stream):
            built = self._builder.for_training(
                self.input_spec,
                replicas=sum(self._replicas_of),
                prepare=lambda model: vocabularies.load(model, values),
            )
            copy = state.ModelState(built.model, built.optimizers)
            first = {id(each) for own in self._states[:1] for each in own.variables.values()}
            trained = (*built.model.trainable_variables, *copy.slots.values())
            if any(id(each) in first for each in trained):
                raise UserError(building.MADE_OUTSIDE.format("each device needs a copy of its own"))
            copy.adopt(values)
        return copy

    def _trace(self, seed: int | None) -> None:
        config, stream, count = self._builder.config, self._stream, sum(self._replicas_of)
        steppers = [Stepper(x.model, seed, is_lazy=config.lazy_updates) for x in self._states]
        is_even = stream.is_even and batches.can_join([self.input_spec])
        splits = self._split(steppers, is_even=is_even) if count > 1 else [None]
        group, first = all_reduce.new_group(), sum(self._replicas_of[: self._tasks.rank])
        iterator = self._stack.enter_context(iterating(stream.dataset))
        turns, counts_rows = _turns(len(self._devices)), config.eval_every_epoch or not is_even
        self._replicas, self._functions = [], []
        for at, device in enumerate(self._devices):
            member = all_reduce.Communicator(group, first + at, count, device, self._sums_on[at])
            replica = Replica(
                steppers[at], member, splits[at], reads_last=device == self._devices[-1]
            )
            self._functions.append(replica.trace(iterator, turns[at], counts_rows=counts_rows))
            self._replicas.append(replica)
        if not self._follows:
            steppers[0].say_remarks()

    def _split(self, steppers: Sequence[Stepper], *, is_even: bool) -> Sequence[Any]:
        """Each replica's step for the batch of all, which the leader checks."""
        count, splits, reach = sum(self._replicas_of), list[SplitFunction](), 0
        sample = [] if self._follows else starting.first_batches(self._feed, self.position, count)
        with tf.device(self._devices[0]):
            fits = self._follows or steppers[0].fits_together(sample, count)
        self._takes_turns = bool(self._tasks.sum_now(not fits))
        in_one = 1 if self._takes_turns else count
        is_fixed = is_even or self._takes_turns
        stays_apart = can_stay_apart(self.input_spec) and not self._takes_turns
        for device, stepper in zip(self._devices, steppers, strict=True):
            with tf.device(device):
                splits.append(stepper.for_replicas(self.input_spec, in_one if is_fixed else None))
            splits[-1].find_batch(splits[-1].graph.inputs, is_split=stays_apart)
        if not self._follows:
            with tf.device(self._devices[0]):
                reach = steppers[0].check(splits[0], sample, in_one)
        digests, reaches = self._tasks.table_now(max(each.digest for each in splits), reach)
        if len({*digests, *(each.digest for each in splits)}) > 1:
            raise UserError(
                "the replicas have traced different steps: have the model's function give the same "
                "model, with the same constants, each time that it is called"
            )
        for each in splits:
            each.adopt(reaches[0])
        return splits

    def run(self, steps: int, *, summarize: bool) -> Steps:
        if self._rollback:
            self._rollback.renew((self._step, self.position))
        steps, done, stopping = self._agree(steps=0 if self._follows else steps)
        if not (done or stopping):
            try:
                return self._run(steps, summarize=summarize)
            except startup.LOST_PEER:
                if not (kept := self._rollback and self._rollback.restore()):
                    raise
                (self._step, position), values = kept
                # Given too, since another device's call may not have ended yet.
                earlier = dict(zip(self._states[0].variables, values, strict=True))
                self._rescued = self._states[0].snapshot(self._step, position, earlier)
                stopping = self._has_lost_a_peer = True
        self._is_over = True
        return Steps(global_step=self._step, finished=True, interrupted=bool(stopping))

    def _run(self, steps: int, *, summarize: bool) -> Steps:
        epoch, stops_at_epochs = self.position.epoch, self._builder.config.eval_every_epoch
        until_offset = (epoch + 1) * EPOCH if stops_at_epochs else MAX_STEP
        outcomes = self._take_steps(min(steps, self._until - self._step), until_offset)
        own, rank = outcomes[0], self._tasks.rank
        offset = max(self.position.offsets[rank], *(each.offset for each in outcomes))
        if not outcomes[-1].has_rows:
            offset = self.position.end_epoch * EPOCH
        if not own.has_more and (self._stream.is_even or not (self._has_read or own.taken)):
            raise UserError("this task's training input holds no examples")
        self._seconds_for_input += own.seconds_for_input
        seconds = self._replicas[0].member.seconds() + self._seconds_pooling
        waits = {INPUT: self._seconds_for_input, EXCHANGE: seconds}
        offsets, *micros = self._tasks.table_now(offset, *all_reduce.as_micros(waits))
        self._has_read, self.position = True, self.position.at(offsets)
        self._step += own.taken
        scalars = self._replicas[0].stepper.report(own.logs, summarize=summarize)
        is_alone = self._replicas[0].member.size == 1
        return Steps(
            global_step=self._step,
            taken=own.taken,
            examples=own.rows,
            loss=scalars.get("loss"),
            summary=b"" if summarize else None,
            scalars=scalars,
            waits=[{INPUT: waits[INPUT]}]
            if is_alone
            else [waits]
            if self._follows
            else all_reduce.from_micros(*micros),
            ends_epoch=stops_at_epochs and own.has_more and self.position.epoch > epoch,
            finished=not own.has_more,
        )

    def _take_steps(self, count: int, until_offset: int) -> list[ReplicaResult]:
        """By replica, over as many calls as it takes."""
        outcomes = self._call(count, until_offset, resets=True)
        while (own := outcomes[0]).is_pending:
            own = own._replace(taken=own.taken + 1, logs=self._step_on_pooled(outcomes))
            if own.taken == count or not own.is_behind:
                return [own, *outcomes[1:]]
            later = self._call(count - own.taken, until_offset, resets=False)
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

    def _call(self, count: int, until_offset: int, *, resets: bool) -> list[ReplicaResult]:
        given = [
            *(tf.constant(each, tf.int64) for each in (count, until_offset)),
            tf.constant(resets),
        ]
        calls = [functools.partial(function, *given) for function in self._functions]
        return [
            ReplicaResult._make([*(x.numpy().tolist() for x in numbers), element])
            for *numbers, element in _side_by_side(calls, self._devices)
        ]

    def _step_on_pooled(self, outcomes: Sequence[ReplicaResult]) -> Any:
        own = [each.element.get_value()[1] for each in outcomes if each.has_rows]
        started = time.monotonic()
        every = batches.from_all_tasks(self._tasks, own, self.input_spec)
        self._seconds_pooling += time.monotonic() - started
        if not self._takes_turns and (self._stream.is_padded or batches.can_join(every)):
            every = [batches.joined(every)]
        elif not self._follows:
            why = f"{ONE_SIZE}, so it takes them in turn" if self._takes_turns else batches.IN_TURN
            logs.say_once(f"{why}. A global step is one batch of each replica")
        for batch in every:
            calls = [functools.partial(each.step_on_whole, batch) for each in self._replicas]
            step_logs = _side_by_side(calls, self._devices)[0]
        return step_logs.numpy()

    def _agree(self, *, steps: int = 0, done: bool = False, stopping: bool = False) -> list[int]:
        try:
            return list(self._tasks.sum_now([steps, done, stopping]).tolist())
        except startup.LOST_PEER:
            if not self._can_rescue:
                raise
            # Between calls, the model is whole.
            self._has_lost_a_peer = True
            return [0, done, True]

    def halt(self, *, stopping: bool) -> int:
        if not self._is_over:
            self._agree(done=True, stopping=stopping)
            self._is_over = True
        return self._step

    def snapshot(self) -> Snapshot:
        if self._rollback:
            self._rollback.forget()  # No later save may be of an earlier step.
        return self._rescued or self._states[0].snapshot(self._step, self.position)

    def variables(self) -> list[Any]:
        return list(self._states[0].model.variables)

    def model_of(self, saved: state.SavedValues, least_bytes: int) -> Any:
        """Its own, if that is so large and is the checkpoint's result. Otherwise None."""
        own = self._states[0]
        is_same = int(saved[state.STEP]) == self._step and not own.averages_in(saved)
        is_large = state.size_of(each.value for each in own.variables.values()) > least_bytes
        return own.model if is_same and is_large else None

    def close(self) -> None:
        self._stack.close()

    def leave(self) -> None:
        """Wait for the leader to save and evaluate: TensorFlow takes an early exit for a fault."""
        if self._is_over and not self._has_lost_a_peer:
            patience = self._builder.config.stall_timeout_secs
            with suppress(tf.errors.OpError), watchdog.watching(patience, "the job's end"):
                self._agree()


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
