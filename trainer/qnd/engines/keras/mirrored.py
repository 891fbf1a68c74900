"""Training in which each replica holds all variables: alone, on local GPUs, or by all-reduce.

Each task must make the same calls in the same order, so before each they add up what the leader has
to say: how many steps it wants, and whether it is done. A call that loses a peer is taken back to
its last whole step. From there the survivors go on, or else the leader saves.
"""

import functools
import json
import queue
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NoReturn

import tensorflow as tf

from qnd.contracts.data_position import EPOCH, DataPosition
from qnd.contracts.engine import EXCHANGE, INPUT, Snapshot, Steps
from qnd.contracts.membership import Standing, View
from qnd.distributed import all_reduce, broadcast, collectives, messages
from qnd.distributed.group import Group, RegroupedError
from qnd.distributed.state_transfer import Received
from qnd.engines.keras import starting
from qnd.engines.keras.joining import Rejoining
from qnd.engines.keras.replica import ENDED, ReadToken, Replica, ReplicaResult
from qnd.engines.keras.stepping import ONE_SIZE, Stepper, can_stay_apart, shared_seed
from qnd.inputs.epochs import ReaderState
from qnd.inputs.iterators import iterating, restart
from qnd.inputs.training_input import TrainingInput
from qnd.keras_model import building, state, vocabularies
from qnd.keras_model.step import batches
from qnd.keras_model.step.function import SplitFunction
from qnd.process import logs
from qnd.process.errors import UserError
from qnd.runtime import gpus
from qnd_api.progress import MAX_STEP

# Before the number of a variable that the step uses and the model does not list.
_UNLISTED = "qnd/unlisted/"


class MirroredTraining:
    def __init__(self, builder: building.Builder, feed: TrainingInput, tasks: Group) -> None:
        self._builder, self._feed, self._tasks = builder, feed, tasks
        self._follows, self._stack = not tasks.is_leader, ExitStack()
        self._devices = starting.local_devices()
        self._joining = Rejoining(tasks, self._describe, self._read)
        self._step, self._until, self._seed = 0, MAX_STEP, tf.compat.v1.get_seed(None)[0]
        self._seconds_for_input = self._seconds_pooling = 0.0
        self._is_over = self._takes_turns = self._ends_epoch = self._has_arrived = False
        self._states: list[state.ModelState] = []
        self._replicas: list[Replica] = []
        self._splits: Sequence[SplitFunction] = ()
        # The replicas that its functions are for. 0 is any number.
        self._traced_for: int | None = None
        self._offer: Received | None = None
        # The one that its stream is for.
        self._view: View | None = None
        if tasks.has_joined:
            self._meet()
        else:
            self._offer = self._joining.ask(is_ready=False)
            self._fingerprint = feed.fingerprint() if feed.is_plain else 0
            self._replicas_of, self._sums_on = [1] * tasks.place[1], self._devices
            self.position = DataPosition.decode(self._offer.facts["position"])
        self._stream = starting.stream_of(feed, ReaderState.of(self.position, tasks.rank))
        self.input_spec = self._stream.batch_spec

    def _meet(self) -> None:
        tasks, feed = self._tasks, self._feed
        if tasks.is_shared and tasks.membership.state.standing != Standing.STARTING:
            tasks.declare(Standing.FIXED)  # A newcomer would be in the script's first training.
        own_gpus = sum("GPU" in device for device in self._devices)
        self._replicas_of, gpus_of = messages.table(tasks, len(self._devices), own_gpus)
        self._sums_on = [
            gpus.device_to_sum_on(x, gpus_of, self._replicas_of) for x in self._devices
        ]
        self._can_survive = max(self._replicas_of) == 1 and not any(gpus_of)
        if tasks.size > 1 and (max(self._replicas_of) > 1 or all(gpus_of)):
            collectives.connect(self._builder.config.cluster, tasks)
        self._fingerprint = feed.fingerprint() if feed.is_plain and tasks.is_shared else 0
        (prints,) = messages.table(tasks, self._fingerprint)
        own = None if self._follows else feed.position(tasks.size, prints)
        (told,) = messages.broadcast(tasks, [json.dumps(own.encode()).encode()] if own else None)
        self.position, self._view = DataPosition.decode(json.loads(told)), tasks.view

    @property
    def _count(self) -> int:
        """The replicas that a step is built and checked for. One that is alone may get company."""
        return max(sum(self._replicas_of), 2 * self._tasks.is_shared)

    def start(self, checkpoint: str | None, until: int | None) -> int:
        self._until = MAX_STEP if until is None else until
        tasks, seed = self._tasks, self._seed
        if self._offer:
            self._arrive(self._offer.facts, self._offer.values)
            return self._step
        if not self._follows:
            with tf.device(self._devices[0]):
                _, own, self._step = starting.lead(
                    self._builder, self._stream, self._count, checkpoint
                )
            self._states.append(own)
        if self._count > 1:
            told = [0, 0] if self._follows else [self._step, shared_seed(seed, self._step)]
            self._step, self._seed = messages.total(tasks, told)
            values = broadcast.send_values(tasks, None if self._follows else self._states[0].read())
            for device in self._devices[len(self._states) :]:
                self._states.append(self._copy(values, device))
                self._states[-1].adopt(values)
        elif seed is not None:
            self._seed = shared_seed(seed, self._step)
        self._trace()
        if tasks.is_shared and tasks.membership.state.standing == Standing.STARTING:
            tasks.declare(Standing.SURVIVING if self._can_survive else Standing.FIXED)
        return self._step

    def _arrive(self, facts: Mapping[str, Any], learnt: state.Values) -> None:
        """Get ready while the others train, and then take their state."""
        tasks = self._tasks
        if facts["fingerprint"] != self._fingerprint and not self.position.is_each_readers_own:
            self._give_up("input_fn gives a new task other batches")
        self._states, self._seed = [self._copy(learnt, self._devices[0])], facts["seed"]
        if facts["traced_for"] in (0, tasks.place[1]):
            self._trace(facts)
            restart(self._iterator, self._stream.dataset.take(0))
            with suppress(RegroupedError), self._replicas[0].member.rehearsing():
                self._call(1, MAX_STEP, resets=True)
        received = self._joining.ask(is_ready=True)
        facts, self._offer = received.facts, None
        if [each.digest for each in self._splits] != [digest for digest, _ in facts["splits"]]:
            self._traced_for = None  # The others have traced anew meanwhile.
        self._states[0].adopt(received.values)
        if self._traced_for is not None:
            self._load_unlisted(received.values)
        self._step, self.position = facts["step"], DataPosition.decode(facts["position"])
        self._ends_epoch, self._has_arrived = facts["ends_epoch"], True
        self._joining.join(received)

    def _describe(self) -> dict[str, Any]:
        return {
            "step": self._step,
            "position": json.loads(json.dumps(self.position.encode())),
            "ends_epoch": self._ends_epoch,
            "seed": self._seed,
            "fingerprint": self._fingerprint,
            "traced_for": self._traced_for,
            "takes_turns": self._takes_turns,
            "splits": [[each.digest, each.plan()] for each in self._splits],
        }

    def _read(self, is_whole: bool) -> state.Values:
        own = self._states[0]
        return own.read() | self._read_unlisted() if is_whole else vocabularies.read(own.model)

    def _unlisted(self) -> dict[str, Any]:
        """Such as the global seed generator, which must give all replicas the same noise."""
        listed = {id(each.value) for each in self._states[0].variables.values()}
        used = [
            each
            for split in self._splits
            for each in (*building.captured_variables(split.function.graph), split.counters)
            if each is not None and id(each) not in listed
        ]
        return {f"{_UNLISTED}{number}": each for number, each in enumerate(used)}

    def _read_unlisted(self) -> dict[str, Any]:
        return {name: each.read_value() for name, each in self._unlisted().items()}

    def _load_unlisted(self, values: state.Values) -> None:
        for name, variable in self._unlisted().items():
            variable.assign(values[name])

    def _give_up(self, why: str) -> NoReturn:
        self._tasks.give_up(why)
        raise self._tasks.loss

    def _copy(self, values: state.Values, device: str) -> state.ModelState:
        with tf.device(device), starting.hinting(self._stream):
            built = self._builder.for_training(
                self.input_spec,
                replicas=self._count,
                prepare=lambda model: vocabularies.load(model, values),
            )
            copy = state.ModelState(built.model, built.optimizers)
            first = {id(each) for own in self._states[:1] for each in own.variables.values()}
            trained = (*built.model.trainable_variables, *copy.slots.values())
            if any(id(each) in first for each in trained):
                raise UserError(building.MADE_OUTSIDE.format("each device needs a copy of its own"))
        return copy

    def _trace(self, told: Mapping[str, Any] | None = None) -> None:
        """All tasks do it together, but for a newcomer, which is `told` what they have found."""
        tasks, count, self._traced_for = self._tasks, sum(self._replicas_of), None
        is_lazy = self._builder.config.lazy_updates
        steppers = [Stepper(each.model, self._seed, is_lazy=is_lazy) for each in self._states]
        key, first = all_reduce.new_group(), sum(self._replicas_of[: tasks.place[0]])
        members = [
            all_reduce.Communicator(key, first + at, count, device, self._sums_on[at], tasks)
            for at, device in enumerate(self._devices)
        ]
        is_elastic = members[0].is_elastic
        is_even = self._stream.is_even and batches.can_join([self.input_spec]) and not is_elastic
        self._splits = self._split(steppers, told, is_even=is_even) if self._count > 1 else ()
        self._stack.close()
        self._iterator = self._stack.enter_context(iterating(self._stream.dataset))
        self._replicas, self._functions, turns = [], [], _turns(len(self._devices))
        for at, split in enumerate(self._splits or [None]):
            replica = Replica(steppers[at], members[at], split, reads_last=at == len(turns) - 1)
            self._functions.append(replica.trace(self._iterator, turns[at]))
            self._replicas.append(replica)
        self._traced_for = 0 if is_elastic else count
        if not self._follows:
            steppers[0].say_remarks()

    def _split(
        self, steppers: Sequence[Stepper], told: Mapping[str, Any] | None, *, is_even: bool
    ) -> Sequence[SplitFunction]:
        """Each replica's step for the batch of all, which the leader checks."""
        count, splits, reach = self._count, list[SplitFunction](), 0
        checks = not (self._follows or told)
        sample = starting.first_batches(self._feed, self.position, count) if checks else []
        with tf.device(self._devices[0]):
            fits = not checks or steppers[0].fits_together(sample, count)
        self._takes_turns = bool(
            told["takes_turns"] if told else messages.total(self._tasks, not fits)
        )
        in_one = 1 if self._takes_turns else sum(self._replicas_of) if is_even else count
        is_fixed = is_even or self._takes_turns
        stays_apart = can_stay_apart(self.input_spec) and not self._takes_turns
        for device, stepper in zip(self._devices, steppers, strict=True):
            with tf.device(device):
                splits.append(stepper.for_replicas(self.input_spec, in_one if is_fixed else None))
            splits[-1].find_batch(splits[-1].graph.inputs, is_split=stays_apart)
        if told:
            ((digest, plan),) = told["splits"]
            if digest != splits[0].digest:
                self._give_up("a new task has traced another step")
            splits[0].follow(plan)
            return splits
        if checks:
            with tf.device(self._devices[0]):
                reach = steppers[0].check(splits[0], sample, in_one)
        digests, reaches = messages.table(self._tasks, max(each.digest for each in splits), reach)
        if len({*digests, *(each.digest for each in splits)}) > 1:
            raise UserError(
                "the replicas have traced different steps: have the model's function give the same "
                "model, with the same constants, each time that it is called"
            )
        for each in splits:
            each.adopt(reaches[0])
        return splits

    def run(self, steps: int, *, summarize: bool) -> Steps:
        if self._has_arrived:  # A lost leader may not have had its turn after the last steps.
            self._has_arrived = False
            return Steps(global_step=self._step, ends_epoch=self._ends_epoch)
        before = self._step
        try:
            if steps := self._agree(0 if self._follows else steps):
                return self._run(steps, summarize=summarize)
        except RegroupedError:
            if not self._tasks.is_over:
                ends_epoch = self._ends_epoch and self._step > before
                return Steps(global_step=self._step, ends_epoch=ends_epoch)
        self._is_over = True
        return Steps(global_step=self._step, finished=True, interrupted=self._tasks.is_over)

    def _agree(self, steps: int) -> int:
        """The steps that the leader wants, which are none once it is done."""
        tasks = self._tasks
        if tasks.is_over:
            raise RegroupedError
        pauses = (self._follows or steps > 0) and self._joining.wants_pause()
        is_stale = tasks.survives and self._traced_for not in (0, tasks.size)
        steps, pauses, is_stale = messages.total(tasks, [steps, pauses, is_stale])
        if pauses:
            self._joining.pause()
        if steps and (is_stale or self._view is not tasks.view):
            self._share_anew(traces=bool(is_stale))
        return int(steps)

    def _share_anew(self, *, traces: bool) -> None:
        """After the group has changed. Each task reads on from the last whole step."""
        tasks = self._tasks
        if self.position.is_each_readers_own and tasks.size != len(self.position.offsets):
            tasks.give_up("input_fn shares the data among a fixed number of tasks")
            tasks.check()
        self._replicas_of, self.position = [1] * tasks.size, self.position.among(tasks.size)
        self._stream = starting.stream_of(self._feed, ReaderState.of(self.position, tasks.rank))
        if traces:
            self._trace()
            self._traced_for, traced_for = None, self._traced_for
            own = None if tasks.rank else self._read_unlisted()
            self._load_unlisted(broadcast.send_values(tasks, own))
            self._traced_for = traced_for
        restart(self._iterator, self._stream.dataset)
        self._view = tasks.view

    def _run(self, steps: int, *, summarize: bool) -> Steps:
        epoch, stops_at_epochs = self.position.epoch, self._builder.config.eval_every_epoch
        until_offset = (epoch + 1) * EPOCH if stops_at_epochs else MAX_STEP
        first, had_read = self._replicas[0], self._has_read
        counted = first.progress()[0] if first.member.is_shared else 0
        try:
            outcomes = self._take_steps(min(steps, self._until - self._step), until_offset)
            own, rank = outcomes[0], self._tasks.rank
            offset = max(self.position.offsets[rank], *(each.offset for each in outcomes))
            if not outcomes[-1].has_rows:
                offset = self.position.end_epoch * EPOCH
            if not own.has_more and (self._stream.is_even or not (had_read or own.taken)):
                raise UserError("this task's training input holds no examples")
            self._seconds_for_input += own.seconds_for_input
            seconds = first.member.seconds() + self._seconds_pooling
            waits = {INPUT: self._seconds_for_input, EXCHANGE: seconds}
            offsets, *micros = messages.table(self._tasks, offset, *all_reduce.as_micros(waits))
        except RegroupedError:
            self._go_back(counted)
            self._ends_epoch = (
                stops_at_epochs and epoch < self.position.epoch < self.position.end_epoch
            )
            raise
        self.position, self._step = self.position.at(offsets), self._step + own.taken
        self._ends_epoch = stops_at_epochs and own.has_more and self.position.epoch > epoch
        scalars = first.stepper.report(own.logs, summarize=summarize)
        return Steps(
            global_step=self._step,
            taken=own.taken,
            examples=own.rows,
            loss=scalars.get("loss"),
            summary=b"" if summarize else None,
            scalars=scalars,
            waits=[{INPUT: waits[INPUT]}]
            if not first.member.is_shared
            else [waits]
            if self._follows
            else all_reduce.from_micros(*micros),
            view=self._tasks.view if self._tasks.is_shared else None,
            ends_epoch=self._ends_epoch,
            finished=not own.has_more,
        )

    @property
    def _has_read(self) -> bool:
        return self.position.is_within_an_epoch or self.position.epoch > self.position.first_epoch

    def _go_back(self, counted: int) -> None:
        """To the last whole step of a call that has failed, before which it had `counted`."""
        self._replicas[0].undo()
        steps, reached = self._replicas[0].progress()
        if steps > counted:
            left, end, offsets = iter(reached), self.position.end_epoch * EPOCH, []
            for before, count in zip(self.position.offsets, self._replicas_of, strict=True):
                own = [next(left) for _ in range(count)]
                offsets.append(end if own[-1] == ENDED else max(before, *own))
            self.position, self._step = self.position.at(offsets), self._step + steps - counted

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
        given.append(tf.constant(self._tasks.place))
        calls = [functools.partial(function, *given) for function in self._functions]
        with self._replicas[0].member.calling():
            results = _side_by_side(calls, self._devices)
        return [
            ReplicaResult._make([*(x.numpy().tolist() for x in numbers), element])
            for *numbers, element in results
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
        change = None
        for number, batch in enumerate(every):
            try:
                step_logs = self._step_on(batch, may_split=not change)
            except RegroupedError as error:
                if not number:
                    raise
                # The global step has begun, so each survivor takes the rest by itself.
                change, step_logs = error, self._step_on(batch, may_split=False)
        self._replicas[0].note_step()
        if change:
            raise change
        return step_logs.numpy()

    def _step_on(self, batch: Any, *, may_split: bool) -> Any:
        steps = (each.step_on_whole for each in self._replicas)
        calls = [functools.partial(each, batch, may_split=may_split) for each in steps]
        return _side_by_side(calls, self._devices)[0]

    def halt(self, *, stopping: bool) -> int:
        # A follower holds the state until the leader has saved it, and may have to serve another.
        while self._follows and not (stopping or self._is_over):
            self.run(0, summarize=False)
        return self._step

    def snapshot(self) -> Snapshot:
        return self._states[0].snapshot(self._step, self.position)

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
        """Once training is over, and the leader has saved and evaluated."""
        while not (self._follows or self._is_over):
            self.run(0, summarize=False)
        if self._tasks.survives:
            self._tasks.declare(Standing.FINISHING)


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
