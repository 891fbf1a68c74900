"""Training in which each replica holds all variables: alone, on local GPUs, or by all-reduce.

Each task must make the same calls in the same order, so before each they add up what the leader has
to say: how many steps it wants, and whether it is done. A call that loses a peer is taken back to
its last whole step. From there the survivors go on, or else the leader saves.
"""

import functools
import json
from collections.abc import Mapping, Sequence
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
from qnd.engines.keras.local_replicas import LocalReplicas
from qnd.engines.keras.readers import Readers, covered_by
from qnd.engines.keras.replica import ENDED, Replica
from qnd.engines.keras.stepping import Stepper, shared_seed
from qnd.inputs.training_input import TrainingInput
from qnd.keras_model import building, state, vocabularies
from qnd.process.errors import StalledError, UserError
from qnd.runtime import gpus
from qnd_api.progress import MAX_STEP

# Before the number of a variable that the step uses and the model does not list.
_UNLISTED = "qnd/unlisted/"


class MirroredTraining:
    def __init__(self, builder: building.Builder, feed: TrainingInput, tasks: Group) -> None:
        self._builder, self._feed, self._tasks = builder, feed, tasks
        self._follows, self._devices = not tasks.is_leader, starting.local_devices()
        self._joining = Rejoining(tasks, self._describe, self._read)
        self._step, self._until, self._seed = 0, MAX_STEP, tf.compat.v1.get_seed(None)[0]
        self._seconds_for_input = 0.0
        self._is_over = self._ends_epoch = self._has_arrived = False
        self._states: list[state.ModelState] = []
        # None while they are not those of the other tasks.
        self._replicas: LocalReplicas | None = None
        self._offer: Received | None = None
        # The one that its readers are for.
        self._view: View | None = None
        if tasks.has_joined:
            self._meet()
        else:
            self._offer = self._joining.ask(is_ready=False)
            self._fingerprint = feed.fingerprint() if feed.is_plain else 0
            self._replicas_of, self._sums_on = [1] * tasks.place[1], self._devices
            self._can_survive = True
            self.position = DataPosition.decode(self._offer.facts["position"])
        self._readers = Readers(feed, *self._own_part(self.position))
        self._stream = self._readers.stream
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
        self._can_survive = tasks.is_shared and max(self._replicas_of) == 1 and not any(gpus_of)
        if tasks.size > 1 and (max(self._replicas_of) > 1 or all(gpus_of)):
            collectives.connect(self._builder.config.cluster, tasks)
        self._fingerprint = feed.fingerprint() if feed.is_plain and tasks.is_shared else 0
        (prints,) = messages.table(tasks, self._fingerprint)
        readers = len(tasks.view.tasks) if self._covers(feed.shares_itself(prints)) else tasks.size
        own = None if self._follows else feed.position(readers, prints)
        (told,) = messages.broadcast(tasks, [json.dumps(own.encode()).encode()] if own else None)
        self.position, self._view = DataPosition.decode(json.loads(told)), tasks.view

    def _covers(self, shares_itself: bool) -> bool:
        """Whether the job has a reader for each of its tasks, and not only for those present."""
        view = self._tasks.view if self._tasks.has_joined else self._tasks.announced
        return self._can_survive and view.is_elastic and not shares_itself

    def _own_part(self, position: DataPosition) -> tuple[DataPosition, Sequence[int]]:
        """The position among the group's readers, and this task's. A newcomer's are a forecast."""
        tasks = self._tasks
        view = tasks.view if tasks.has_joined else tasks.announced
        if self._covers(position.is_each_readers_own) and tasks.task in view.tasks:
            own = covered_by(tasks.task, view.addresses, view.tasks)
            return position.among(len(view.tasks)), own
        return position.among(tasks.place[1]), [tasks.place[0]]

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
        self._replicas = self._traced()
        if tasks.is_shared and tasks.membership.state.standing == Standing.STARTING:
            tasks.declare(Standing.SURVIVING if self._can_survive else Standing.FIXED)
        return self._step

    def _arrive(self, facts: Mapping[str, Any], learnt: state.Values) -> None:
        """Get ready while the others train, and then take their state."""
        tasks = self._tasks
        if facts["fingerprint"] != self._fingerprint and not self.position.is_each_readers_own:
            self._give_up("input_fn gives a new task other batches")
        self._states, self._seed = [self._copy(learnt, self._devices[0])], facts["seed"]
        told, replicas = facts["replicas"], None
        if told and told["count"] in (0, tasks.place[1]):
            replicas = self._new_replicas()
            if not replicas.trace_as(told):
                self._give_up("a new task has traced another step")
        received = self._joining.catch_up(self._read_up_to)
        facts, self._offer = received.facts, None
        self._states[0].adopt(received.values)
        if replicas and facts["replicas"] == told:  # The others may have traced anew meanwhile.
            self._replicas = replicas
            self._load_unlisted(replicas, received.values)
        self._step, self.position = facts["step"], DataPosition.decode(facts["position"])
        self._ends_epoch, self._has_arrived = facts["ends_epoch"], True
        self._joining.join(received)

    def _read_up_to(self, facts: Mapping[str, Any]) -> None:
        position, own = self._own_part(theirs := DataPosition.decode(facts["position"]))
        if position == theirs:  # Else the data will be shared anew, from wherever they stop.
            self._readers.go_to(position, own)

    def _describe(self) -> dict[str, Any]:
        return {
            "step": self._step,
            "position": json.loads(json.dumps(self.position.encode())),
            "ends_epoch": self._ends_epoch,
            "seed": self._seed,
            "fingerprint": self._fingerprint,
            "replicas": self._replicas and self._replicas.describe(),
        }

    def _read(self, is_whole: bool) -> state.Values:
        own = self._states[0]
        if not is_whole:
            return vocabularies.read(own.model)
        return own.read() | (self._read_unlisted(self._replicas) if self._replicas else {})

    def _unlisted(self, replicas: LocalReplicas) -> dict[str, Any]:
        """Such as the global seed generator, which must give all replicas the same noise."""
        listed = {id(each.value) for each in self._states[0].variables.values()}
        used = (each for each in replicas.used_variables() if id(each) not in listed)
        return {f"{_UNLISTED}{number}": each for number, each in enumerate(used)}

    def _read_unlisted(self, replicas: LocalReplicas) -> dict[str, Any]:
        return {name: each.read_value() for name, each in self._unlisted(replicas).items()}

    def _load_unlisted(self, replicas: LocalReplicas, values: state.Values) -> None:
        for name, variable in self._unlisted(replicas).items():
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

    def _new_replicas(self) -> LocalReplicas:
        tasks, count = self._tasks, sum(self._replicas_of)
        is_lazy = self._builder.config.lazy_updates
        steppers = [Stepper(each.model, self._seed, is_lazy=is_lazy) for each in self._states]
        key, first = all_reduce.new_group(), sum(self._replicas_of[: tasks.place[0]])
        members = [
            all_reduce.Communicator(key, first + at, count, device, self._sums_on[at], tasks)
            for at, device in enumerate(self._devices)
        ]
        return LocalReplicas(tasks, steppers, members, self._readers, survives=self._can_survive)

    def _traced(self) -> LocalReplicas:
        replicas = self._new_replicas()
        sample = functools.partial(starting.first_batches, self._feed, self.position)
        replicas.trace(None if self._follows else sample)
        return replicas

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
        position, _ = self._own_part(self.position)
        count = self._replicas and self._replicas.count
        fits = count == 0 or count == tasks.size == len(position.offsets)
        is_stale = tasks.survives and not fits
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
        self._replicas_of, (self.position, numbers) = (
            [1] * tasks.size,
            self._own_part(self.position),
        )
        self._readers.go_to(self.position, numbers)
        if traces:
            self._replicas = None
            replicas = self._traced()
            own = None if tasks.rank else self._read_unlisted(replicas)
            self._load_unlisted(replicas, broadcast.send_values(tasks, own))
            self._replicas = replicas
        self._view = tasks.view

    def _run(self, steps: int, *, summarize: bool) -> Steps:
        epoch, stops_at_epochs = self.position.epoch, self._builder.config.eval_every_epoch
        until_offset = (epoch + 1) * EPOCH if stops_at_epochs else MAX_STEP
        replicas, had_read = self._replicas, self._has_read
        assert replicas
        first = replicas.first
        counted = first.progress()[0] if first.member.is_shared else 0
        try:
            outcomes = replicas.take_steps(min(steps, self._until - self._step), until_offset)
            own = outcomes[0]
            if not own.has_more and (self._stream.is_even or not (had_read or own.taken)):
                raise UserError("this task's training input holds no examples")
            self._seconds_for_input += own.seconds_for_input
            waits = {INPUT: self._seconds_for_input, EXCHANGE: replicas.seconds()}
            micros = messages.table(self._tasks, *all_reduce.as_micros(waits))
        except RegroupedError:
            self._go_back(first, counted)
            self._ends_epoch = (
                stops_at_epochs and epoch < self.position.epoch < self.position.end_epoch
            )
            raise
        reached = [own.offset if own.has_rows else ENDED]
        self._advance(own.taken, first.read_to() if first.member.is_shared else reached)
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

    def _go_back(self, replica: Replica, counted: int) -> None:
        """To the last whole step of a call that has failed, before which it had `counted`."""
        replica.undo()
        steps, reached = replica.progress()
        if steps > counted:
            self._advance(steps - counted, reached)

    def _advance(self, steps: int, reached: Sequence[int]) -> None:
        """To each replica's offset. Those of a task with several devices have one reader."""
        left, end, offsets = iter(reached), self.position.end_epoch * EPOCH, []
        for reader, before in enumerate(self.position.offsets):
            own = [next(left) for _ in range(1 if self._can_survive else self._replicas_of[reader])]
            offsets.append(end if own[-1] == ENDED else max(before, *own))
        self.position, self._step = self.position.at(offsets), self._step + steps

    def halt(self, *, stopping: bool) -> int:
        # A follower holds the state until the leader has saved it, and may have to serve another.
        while self._follows and not (stopping or self._is_over):
            # A leader that has merely gone tells of its own end, and one that hangs cannot.
            if self.run(0, summarize=False).interrupted and type(self._tasks.loss) is StalledError:
                raise self._tasks.loss
        return self._step

    def snapshot(self) -> Snapshot:
        return self._states[0].snapshot(self._step, self.position)

    def snapshot_bytes(self) -> int:
        return self._states[0].snapshot_bytes()

    def operations(self) -> Sequence[Any]:
        return self._replicas.first.stepper.operations() if self._replicas else ()

    def variables(self) -> list[Any]:
        return list(self._states[0].model.variables)

    def model_of(self, saved: state.SavedValues, least_bytes: int) -> Any:
        """Its own, if that is so large and is the checkpoint's result. Otherwise None."""
        own = self._states[0]
        is_same = int(saved[state.STEP]) == self._step and not own.averages_in(saved)
        is_large = state.size_of(each.value for each in own.variables.values()) > least_bytes
        return own.model if is_same and is_large else None

    def close(self) -> None:
        self._readers.close()
        self._replicas = None

    def leave(self) -> None:
        """Once training is over, and the leader has saved and evaluated."""
        while not (self._follows or self._is_over):
            self.run(0, summarize=False)
        if self._tasks.survives:
            self._tasks.declare(Standing.FINISHING)
