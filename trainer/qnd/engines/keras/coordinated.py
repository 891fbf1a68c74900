"""Training on ps: the leader hands out steps, and workers run them on the ps' variables."""

import functools
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import tensorflow as tf

from qnd.adapter import tf_coordinator, tf_datasets
from qnd.contracts.cluster import PS, WORKER, Cluster
from qnd.contracts.data_position import EPOCH
from qnd.contracts.engine import EXCHANGE, INPUT, Snapshot, Steps
from qnd.engines.keras import placement, starting
from qnd.engines.keras.stepping import ONE_SIZE, Stepper, shared_seed
from qnd.inputs import remote_files
from qnd.inputs.epochs import ReaderState
from qnd.inputs.iterators import batch_size_of
from qnd.inputs.training_input import TrainingInput
from qnd.inputs.tuning import unconverted
from qnd.keras_model import building
from qnd.keras_model.embeddings import sharded
from qnd.keras_model.step.batches import can_join
from qnd.process import logs, network, supervisor_link
from qnd.process.errors import UserError
from qnd.runtime import gpus, large_tables, startup, step_timing
from qnd_api.progress import MAX_STEP

_POLL_SECONDS = 0.002
# The loop must get its turn to answer signals, even while no worker is left to take a step.
_WAIT_SECONDS = 1.0
# How long a leader that must stop waits for the steps that are under way.
_LANDING_SECONDS = 10.0
_CALLS_PER_EPOCH = 16


class WorkerResult(NamedTuple):
    taken: Any
    examples: Any
    # The last step's, in the order of `Stepper.log_names`.
    logs: Any
    worker: Any
    offset: Any
    # The offset at which this worker's process began to read.
    began: Any
    seconds_for_input: Any
    seconds_for_work: Any
    seconds_in_all: Any


class CoordinatedTraining:
    def __init__(self, cluster: Cluster, builder: building.Builder, feed: TrainingInput) -> None:
        self._builder, self._feed = builder, feed
        self._names = [str(task) for task in cluster.trainers[1:]]
        cluster = cluster.led_by_master()
        self._ps = [f"{task.device}/device:CPU:0" for task in cluster.tasks(PS)]
        resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
            tf.train.ClusterSpec(cluster.spec()),
            task_type=cluster.task.job,
            task_id=0,
            rpc_layer="grpc",
            # The strategy only connects the tasks. `placement` puts work on their devices.
            num_accelerators={"GPU": 0},
        )
        with startup.opening_port(cluster), _naming_unlike_workers():
            strategy = tf.distribute.ParameterServerStrategy(resolver)
        self._devices = gpus.devices_of_a_worker(d.name for d in tf.config.list_logical_devices())
        self._coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
        self.position = feed.position(len(cluster.tasks(WORKER)))
        self._sample = starting.stream_of(feed, ReaderState.of(self.position, 0))
        _check_portable(self._sample.dataset)
        self.input_spec = self._sample.batch_spec
        if self._devices[1:] and not (self._sample.is_padded or self._can_join()):
            logs.say("a worker uses one device, since batches that vary in shape cannot be joined")
            self._devices = self._devices[:1]
        self._step, self._until = 0, MAX_STEP
        # Calls that are under way, with the steps that each was asked for.
        self._pending: list[tuple[Any, int]] = []
        self._first_epoch = self.position.epoch
        self._began: dict[int, int] = {}
        self._waits = {INPUT: 0.0, EXCHANGE: 0.0}
        self._taken = [0] * len(self._names)
        self._has_read = (
            self.position.is_within_an_epoch or self.position.epoch > self.position.first_epoch
        )

    def _can_join(self) -> bool:
        sample = starting.first_batches(self._feed, self.position, len(self._devices))
        return can_join([self.input_spec]) and can_join(sample)

    def start(self, checkpoint: str | None, until: int | None) -> int:
        self._until = MAX_STEP if until is None else until
        if not self._build(checkpoint, may_split=True):
            self._build(checkpoint, may_split=False)
        for name, table in self._state.tables.items():
            table.fill()
            if name in self._state.weights:
                logs.say(large_tables.split_over(name, table.spec, len(self._ps)))
        if any(
            "job:ps" not in each.handle.device
            for each in self._steps[-1].variables
            if each.trainable or "job:localhost" in each.handle.device
        ):
            raise UserError(building.MADE_OUTSIDE.format("their variables must live on the ps"))
        self._stepper.say_remarks()
        with tf.device(self._ps[0]):
            # A worker that is replaced reads here where the lost one was.
            self._offsets = tf.Variable(self.position.offsets, dtype=tf.int64)
        per_worker = tf.function(self._own_input, autograph=False)
        self._iterators = iter(self._coordinator.create_per_worker_dataset(per_worker))
        self._take_steps = tf.function(self._on_worker, autograph=False)
        return self._step

    def _build(self, checkpoint: str | None, *, may_split: bool) -> bool:
        """Returns False if it has split tables that its step needs whole."""
        builder, replicas = self._builder, len(self._devices)
        splitting = sharded.over_ps(self._ps) if may_split else nullcontext()
        with placement.on_ps(self._ps), splitting:
            built, self._state, self._step = starting.lead(
                builder, self._sample, replicas, checkpoint
            )
        tables = self._state.tables
        for table in tables.values():
            table.is_needed_whole = False
        self._trace(built)
        if sharded.suit(tables.values(), self._steps[-1:]):
            return True
        for name in tables.keys() & self._state.weights.keys():
            logs.say(large_tables.kept_whole(name, tables[name].spec))
        return False

    def _trace(self, built: building.Built) -> None:
        """The step for all devices comes first, and that for one batch last."""
        config, spec, replicas = self._builder.config, self.input_spec, len(self._devices)
        seed = config.tf_random_seed
        # All workers run one function, so with a seed they would all draw the same noise.
        is_repeatable = seed is not None and len(self._names) == 1
        seed = shared_seed(seed, self._step) if is_repeatable else None
        self._stepper = stepper = Stepper(built.model, seed, is_lazy=config.lazy_updates)
        with stepper.tracing():
            self._steps = [placement.timed(placement.on_worker(stepper), [spec])]
        if replicas > 1:
            sample = starting.first_batches(self._feed, self.position, replicas)
            if not stepper.fits_together(sample, replicas, placement.on_worker(stepper)):
                logs.say(f"a worker uses one device, since {ONE_SIZE}")
                self._devices = self._devices[:1]
                return
            self._pooling = Stepper(built.model, shared_seed(seed, 0), is_lazy=config.lazy_updates)
            with tf.device(self._ps[0]):  # For the counters of its random streams.
                self._split = split = self._pooling.for_replicas(
                    spec, replicas, placement.on_worker(self._pooling)
                )
            split.find_batch(split.graph.inputs)
            self._pooling.check(split, sample, replicas)
            step = placement.on_devices(split, self._devices)
            self._steps.insert(0, placement.timed(step, [spec] * replicas))

    def _own_input(self) -> Any:
        worker = tf.cast(
            tf.distribute.coordinator.experimental_get_current_worker_index(), tf.int64
        )
        began = tf.gather(self._offsets, worker)
        reading = ReaderState(position=self.position, reader=worker, offset=began)
        dataset = starting.stream_of(self._feed, reading).dataset
        return dataset.map(unconverted(lambda offsets, batch: (began, offsets, batch)))

    def _on_worker(self, iterator: Any, count: Any) -> WorkerResult:
        worker = tf.cast(
            tf.distribute.coordinator.experimental_get_current_worker_index(), tf.int64
        )
        end = tf.constant(self.position.end_epoch * EPOCH, tf.int64)

        def step(before: WorkerResult, elements: Sequence[Any]) -> WorkerResult:
            began, offsets, batches = zip(*(each.get_value() for each in elements), strict=True)
            logs, busy = self._steps[len(batches) != len(self._devices)](*batches)
            return before._replace(
                seconds_for_work=before.seconds_for_work + busy,
                taken=before.taken + 1,
                examples=before.examples + sum(map(batch_size_of, batches)),
                logs=logs,
                offset=tf.reduce_max(offsets[-1]),
                began=began[0],
            )

        def finish(now: WorkerResult, elements: Sequence[Any]) -> WorkerResult:
            """The input has run out before each device had a batch."""
            for each in elements[:-1]:
                taking = functools.partial(step, now, [each])
                now = tf.cond(each.has_value(), taking, functools.partial(WorkerResult, *now))
            return now._replace(offset=end)

        def body(now: WorkerResult) -> tuple[WorkerResult]:
            elements, waited = step_timing.timed(
                lambda: [iterator.get_next_as_optional() for _ in self._devices]
            )
            now = now._replace(seconds_for_input=now.seconds_for_input + waited)
            whole, last = (functools.partial(each, now, elements) for each in (step, finish))
            return (tf.cond(elements[-1].has_value(), whole, last),)

        none = tf.constant(-1, tf.int64)
        zero, no_time = tf.constant(0), tf.zeros([], tf.float64)
        first = WorkerResult(
            zero, zero, tf.zeros([0]), worker, none, none, no_time, no_time, no_time
        )
        shapes = WorkerResult(*[tf.TensorShape([])] * len(first))._replace(
            logs=tf.TensorShape([None])
        )
        (outcome,), seconds = step_timing.timed(
            lambda: tf.while_loop(
                lambda now: (now.taken < count) & (now.offset < end),
                body,
                (first,),
                shape_invariants=(shapes,),
                parallel_iterations=1,
            )
        )
        self._offsets.scatter_max(tf.IndexedSlices([outcome.offset], [worker]))
        return WorkerResult(*outcome)._replace(seconds_in_all=seconds)

    def run(self, steps: int, *, summarize: bool) -> Steps:
        workers, epoch = len(self._names), self.position.epoch
        # A second call for each worker is always waiting, so that none idles while we look.
        while len(self._pending) < 2 * workers:
            left = self._until - self._step - sum(count for _, count in self._pending)
            if (count := min(max(1, min(steps, self._most_steps()) // workers), left)) <= 0:
                break
            call = self._coordinator.schedule(
                self._take_steps, (self._iterators, tf.constant(count))
            )
            self._pending.append((call, count))
        outcomes = self._collect(min(workers, len(self._pending)), _WAIT_SECONDS)
        has_ended = self.position.epoch >= self.position.end_epoch
        if has_ended and not self._has_read:
            raise UserError("the training input holds no examples")
        logged = [each.logs for each in outcomes if each.taken]
        scalars = self._stepper.report(logged[-1], summarize=summarize) if logged else {}
        is_new_epoch = self.position.epoch > epoch and not has_ended
        return Steps(
            global_step=self._step,
            taken=sum(int(each.taken) for each in outcomes),
            examples=sum(int(each.examples) for each in outcomes),
            loss=scalars.get("loss"),
            summary=b"" if summarize and logged else None,
            scalars=scalars,
            waits=[{name: seconds / workers for name, seconds in self._waits.items()}],
            ends_epoch=self._builder.config.eval_every_epoch and is_new_epoch,
            finished=has_ended,
        )

    def _most_steps(self) -> int:
        """The calls under way must not run far into the next epoch, if each is to be evaluated."""
        if not self._builder.config.eval_every_epoch:
            return MAX_STEP
        return sum(self._taken) // (self.position.epoch - self._first_epoch + 1) // _CALLS_PER_EPOCH

    def halt(self, *, stopping: bool) -> int:
        self._collect(len(self._pending), supervisor_link.patience_with_workers(_LANDING_SECONDS))
        if not stopping:
            for name, taken in zip(self._names, self._taken, strict=True):
                logs.say(f"{name} took {taken} steps")
        return self._step

    def snapshot(self) -> Snapshot:
        return self._state.snapshot(self._step, self.position)

    def snapshot_bytes(self) -> int:
        return self._state.snapshot_bytes()

    def operations(self) -> Sequence[Any]:
        return self._stepper.operations()

    def variables(self) -> list[Any]:
        return list(self._state.model.variables)

    def _collect(self, calls: int, timeout: float) -> list[WorkerResult]:
        outcomes: list[WorkerResult] = []
        deadline = time.monotonic() + timeout
        while len(outcomes) < calls and time.monotonic() < deadline:
            # `fetch` has no timeout, and until the coordinator has copied an outcome here, it would
            # ask a worker that may be gone.
            ready = [each for each in self._pending if tf_coordinator.has_arrived(each[0])]
            self._coordinator.done()  # Raises what any call has raised.
            for each in ready:
                outcomes.append(self._note(WorkerResult(*each[0].fetch())))
                self._pending.remove(each)
            if not ready:
                time.sleep(_POLL_SECONDS)
        return outcomes

    def _note(self, outcome: WorkerResult) -> WorkerResult:
        worker, began, offsets = (
            int(outcome.worker),
            int(outcome.began),
            list(self.position.offsets),
        )
        if outcome.taken:
            if worker not in self._began:
                logs.say(f"{self._names[worker]} has joined")
            elif began > self._began[worker]:
                logs.say(f"{self._names[worker]} has rejoined")
            self._began[worker] = max(began, self._began.get(worker, began))
            self._has_read = True
        offsets[worker] = max(offsets[worker], int(outcome.offset))
        self.position = self.position.at(offsets)
        self._taken[worker] += int(outcome.taken)
        self._step += int(outcome.taken)
        self._waits[INPUT] += float(outcome.seconds_for_input)
        rest = outcome.seconds_in_all - outcome.seconds_for_input - outcome.seconds_for_work
        self._waits[EXCHANGE] += max(0, float(rest))
        return outcome


def wait_for_servers(cluster: Cluster) -> None:
    """TensorFlow would wait too, but in silence and deaf to signals."""
    for task, address in cluster.addresses.items():
        if task != cluster.task:
            network.wait_for(
                f"{task} at {address}", functools.partial(network.is_listening, address), poll=0.2
            )


@contextmanager
def _naming_unlike_workers() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if "Mismatched number of GPUs" not in str(error):
            raise
        raise UserError("on ps all workers run one function: give each as many GPUs") from None


def _check_portable(dataset: Any) -> None:
    graph = tf_datasets.graph_of(dataset)
    nodes = (node for function in graph.library.function for node in function.node_def)
    if any(
        "PyFunc" in node.op and node.attr["token"].s != remote_files.TOKEN.encode()
        for node in nodes
    ):
        raise UserError(
            "on ps, workers run a Keras model's input without Python, so it cannot be a generator, "
            "a py_function or arrays above 512 MB: read files, or remove the ps to use all-reduce"
        )
