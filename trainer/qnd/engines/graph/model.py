"""Builds one mode's graph from the user's input and model functions."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from qnd.adapter import tf1_variables
from qnd.contracts.cluster import PS
from qnd.contracts.config import RunConfig
from qnd.contracts.engine import InputFn, Split
from qnd.contracts.model_function import SpreadModel
from qnd.contracts.spec import EstimatorSpec, ModeKeys
from qnd.engines.graph import keras_layers, lazy_adam, tables
from qnd.engines.graph.scaffolding import Scaffolding
from qnd.inputs.iterators import batch_size_of, next_batch, running_queues
from qnd.inputs.pipeline import Stream
from qnd.inputs.source_fn import call_input_fn
from qnd.process import logs
from qnd.process.arguments import asked_for
from qnd.process.errors import UserError
from qnd.runtime import large_tables, seeding, step_timing
from qnd.storage import checkpoints, integrity, tensor_slices

v1 = tf.compat.v1


@dataclass(frozen=True, kw_only=True)
class GraphModel:
    graph: Any
    spec: EstimatorSpec
    scaffolding: Scaffolding
    # Those of the input and the model function.
    operations: list[Any]
    # None in infer mode.
    loss: Any
    global_step: Any
    batch: Any
    batch_size: Any
    seconds_for_input: Any
    # What a `Split` has taken from the batch.
    keys: Any = ()
    # How far a batch takes its reader in the data. None if that cannot be told.
    offset: Any
    # To run with every batch.
    updates: list[Any]
    input_init: list[Any]
    saver: Any
    saver_device: str
    # Large tables and their slots, which are in no collection and unknown to the saver.
    tables: Mapping[str, tables.Table]

    @contextmanager
    def running(self, session: Any) -> Iterator[Callable[[], None]]:
        """Once the global variables have their values. It yields what `running_queues` does."""
        own = self.scaffolding
        local = (
            None if own.local_init_op is None else functools.partial(own.initialize_locals, session)
        )
        with running_queues(session, self.input_init, local) as check_input:
            own.check_ready(session)
            yield check_input

    def save(self, session: Any, checkpoint: str) -> str | None:
        """Returns the name of one of the `tables` that holds a NaN, if any does."""

        def write(prefix: str) -> None:
            with self.graph.as_default():  # Outside a graph the saver ignores its session.
                self.saver.save(session, prefix, write_meta_graph=False, write_state=False)

        rows = {name: table.rows(session) for name, table in self.tables.items()}
        return tensor_slices.write(checkpoint, write, rows)

    def restore(self, session: Any, checkpoint: str, only: list[Any] | None = None) -> None:
        # First, since a variable takes a value of another shape without a word. The slices of a
        # partitioned variable are saved under the name of the whole.
        variables = only or self.graph.get_collection(v1.GraphKeys.GLOBAL_VARIABLES)
        shapes = {v.op.name: v.shape for v in variables if not tf1_variables.is_slice(v)}
        if self.scaffolding.saver:
            shapes = dict(self.scaffolding.restored_shapes())
        checkpoints.check_fit(
            checkpoint, shapes | {n: t.spec.shape for n, t in self.tables.items()}
        )
        for name, table in self.tables.items():
            table.load(session, checkpoint, name)
        with self.graph.as_default():
            integrity.read(checkpoint, lambda prefix: self.saver.restore(session, prefix))


def build_model(
    model_fn: Callable[..., Any],
    input_fn: InputFn,
    mode: str,
    config: RunConfig,
    params: Mapping[str, Any],
    noise: int = 0,
    split: Split | None = None,
) -> GraphModel:
    """`noise` sets this graph's random numbers apart from other tasks' and from earlier runs'."""
    cluster = config.cluster
    # Only training is spread out. An evaluation reads its checkpoint in one process.
    ps_tasks = len(cluster.tasks(PS)) if mode == ModeKeys.TRAIN else 0
    device = cluster.task.device if ps_tasks else ""
    is_training = mode == ModeKeys.TRAIN
    if is_training:
        seeding.seed_training(config.tf_random_seed)
    with (
        seeding.seeded_python(None if is_training else config.tf_random_seed),
        tf.Graph().as_default() as graph,
    ):
        graph.seed = config.tf_random_seed
        placement = v1.train.replica_device_setter(ps_tasks, worker_device=device)
        with v1.device(placement):
            global_step = v1.train.create_global_step()
        with v1.device(f"{device}/cpu:0"), tf.name_scope("input"):
            returned, offset = call_input_fn(input_fn, mode, config, params), None
            if isinstance(returned, Stream):
                (offsets, batch), input_init = next_batch(returned.dataset)
                offset = tf.reduce_max(offsets)
            else:
                batch, input_init = next_batch(returned)
            batch_size = batch_size_of(batch)
            batch, keys = split(batch) if split else (batch, ())
        if is_training and graph.seed is not None:
            graph.seed += noise
        is_pair = isinstance(batch, tuple | list) and len(batch) == 2
        features, labels = batch if is_pair else (batch, None)
        if mode == ModeKeys.PREDICT and not isinstance(model_fn, SpreadModel):
            labels = None
        offered = {"labels": labels, "mode": mode, "params": params, "config": config}
        with (
            v1.device(placement),
            keras_layers.tracked() as keras_variables,
            large_tables.looking_up_rows(),
            lazy_adam.if_asked_for(config),
        ):
            spec = model_fn(features, **asked_for(model_fn, **offered))
        if not isinstance(spec, EstimatorSpec):
            raise UserError(f"model_fn must return a qnd.EstimatorSpec, not {type(spec).__name__}")
        _check(spec, mode)
        with v1.device(device):
            loss = None if mode == ModeKeys.PREDICT else tf.reshape(spec.loss, [])
        # After the model, since an operation's place in the graph decides its random numbers.
        with v1.device(f"{device}/cpu:0"):
            seconds_for_input = step_timing.time_to_read(batch) if is_training else None
        updates = keras_layers.state_updates(keras_variables)
        operations, large = graph.get_operations(), dict[str, tables.Table]()
        with v1.device(device):
            scaffolding = Scaffolding(spec.scaffold, has_ps=bool(ps_tasks))
        if scaffolding.is_given:  # It would still use the variables that the tables replace.
            if ps_tasks and cluster.is_leader and tables.are_any_large(loss):
                logs.say("large tables are not split over the ps, since the model has a scaffold")
        elif ps_tasks:
            ps = [f"{task.device}/device:CPU:0" for task in cluster.tasks(PS)]
            with v1.device(device):
                spec = dataclasses.replace(spec, train_op=tf.group(spec.train_op, *updates))
                large = tables.over_ps(spec.train_op, loss, ps, says=cluster.is_leader)
            updates = []
        elif mode == ModeKeys.EVAL:
            large = tables.on_disk([loss, spec.eval_metric_ops or {}])
        # Not sharded and on this task, so that no ps needs to see the output folder.
        with v1.device(f"{device}/cpu:0"):
            saver = scaffolding.saver or v1.train.Saver(sharded=False, max_to_keep=None)
        return GraphModel(
            graph=graph,
            spec=spec,
            scaffolding=scaffolding,
            operations=operations,
            loss=loss,
            global_step=global_step,
            batch=batch,
            batch_size=batch_size,
            seconds_for_input=seconds_for_input,
            keys=keys,
            offset=offset,
            updates=updates,
            tables=large,
            input_init=input_init,
            saver=saver,
            saver_device=f"{device}/cpu:0",
        )


def _check(spec: EstimatorSpec, mode: str) -> None:
    if spec.mode != mode:
        raise UserError(f"the model function was called in {mode} mode but answered {spec.mode}")
    if mode == ModeKeys.PREDICT:
        if not all(map(tf.is_tensor, tf.nest.flatten(spec.predictions))):
            raise UserError(f"predictions must be a tensor or a dict of them: {spec.predictions!r}")
    elif not tf.is_tensor(spec.loss) or spec.loss.shape.num_elements() not in (1, None):
        raise UserError(f"the loss must be a tensor of one number, not {spec.loss!r}")
    steps = tf.nest.flatten(spec.train_op) if mode == ModeKeys.TRAIN else []
    if not all(tf.is_tensor(op) or isinstance(op, tf.Operation) for op in steps):
        raise UserError(f"train_op must be what an optimizer's minimize returns: {spec.train_op!r}")
