"""Builds one mode's graph from the user's input and model functions."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from qnd.arguments import asked_for
from qnd.cluster import PS
from qnd.config import RunConfig
from qnd.engine import InputFn
from qnd.errors import UserError
from qnd.graph import keras_layers
from qnd.inputs.tuning import tuned
from qnd.spec import EstimatorSpec, ModeKeys

v1 = tf.compat.v1


@dataclass(frozen=True, kw_only=True)
class Model:
    graph: Any
    spec: EstimatorSpec
    loss: Any
    global_step: Any
    batch_size: Any
    # To run with every batch.
    updates: list[Any]
    # Prepares what belongs to this task alone.
    local_init: list[Any]
    saver: Any

    def save(self, session: Any, checkpoint: str) -> None:
        with self.graph.as_default():  # Outside a graph the saver ignores its session.
            self.saver.save(session, checkpoint, write_meta_graph=False, write_state=False)

    def restore(self, session: Any, checkpoint: str) -> None:
        try:
            with self.graph.as_default():
                self.saver.restore(session, checkpoint)
        except (tf.errors.NotFoundError, tf.errors.InvalidArgumentError):
            self._check_fit(checkpoint)
            raise
        self._check_fit(checkpoint)  # A variable takes a value of another shape without a word.

    def _check_fit(self, checkpoint: str) -> None:
        shapes = dict(tf.train.list_variables(checkpoint))
        for variable in self.graph.get_collection(v1.GraphKeys.GLOBAL_VARIABLES):
            name = variable.op.name
            # Slices of a partitioned variable are saved under the name of the whole.
            if variable._save_slice_info is None and not (
                name in shapes and variable.shape.is_compatible_with(shapes[name])
            ):
                raise UserError(
                    f"{checkpoint} does not fit the model, whose {name} has shape "
                    f"{variable.shape} and is {shapes.get(name, 'missing')} there: "
                    "use another output folder"
                ) from None

    @contextmanager
    def reading(self, session: Any) -> Iterator[Callable[[], None]]:
        """Start the input. Call what this yields at its end: it raises if a queue's thread did."""
        for op in self.local_init:
            session.run(op)
        coordinator = tf.train.Coordinator()
        threads: list[threading.Thread] = []
        for runner in self.graph.get_collection(v1.GraphKeys.QUEUE_RUNNERS):
            threads += runner.create_threads(session, coordinator, daemon=True, start=True)
        try:
            yield coordinator.raise_requested_exception
        finally:
            coordinator.request_stop()
            for thread in threads:
                thread.join(timeout=1)


def build_model(
    model_fn: Callable[..., Any],
    input_fn: InputFn,
    mode: str,
    config: RunConfig,
    params: Mapping[str, Any],
) -> Model:
    cluster = config.cluster
    # Only training is spread out. An evaluation reads its checkpoint in one process.
    ps_tasks = len(cluster.tasks(PS)) if mode == ModeKeys.TRAIN else 0
    device = cluster.task.device if ps_tasks else ""
    offered = {"mode": mode, "params": params, "config": config}
    with tf.Graph().as_default() as graph:
        graph.seed = config.tf_random_seed
        placement = v1.train.replica_device_setter(ps_tasks, worker_device=device)
        with v1.device(placement):
            global_step = v1.train.create_global_step()
        with v1.device(f"{device}/cpu:0"), tf.name_scope("input"):
            batch, input_init = _next_batch(input_fn(**asked_for(input_fn, **offered)))
            batch_size = _size_of(batch)
        is_pair = isinstance(batch, tuple | list) and len(batch) == 2
        features, labels = batch if is_pair else (batch, None)
        with v1.device(placement), keras_layers.tracked() as keras_variables:
            spec = model_fn(features, **asked_for(model_fn, labels=labels, **offered))
        if not isinstance(spec, EstimatorSpec):
            raise UserError(f"model_fn must return a qnd.EstimatorSpec, not {type(spec).__name__}")
        if not tf.is_tensor(spec.loss) or spec.loss.shape.num_elements() not in (1, None):
            raise UserError(f"the loss must be a tensor of one number, not {spec.loss!r}")
        with v1.device(device):
            loss = tf.reshape(spec.loss, [])
            local_init = [v1.local_variables_initializer(), v1.tables_initializer(), *input_init]
        # Not sharded and on this task, so that no ps needs to see the output folder.
        with v1.device(f"{device}/cpu:0"):
            saver = v1.train.Saver(sharded=False, max_to_keep=None)
        return Model(
            graph=graph,
            spec=spec,
            loss=loss,
            global_step=global_step,
            batch_size=batch_size,
            updates=keras_layers.state_updates(keras_variables),
            local_init=local_init,
            saver=saver,
        )


def _next_batch(returned: Any) -> tuple[Any, list[Any]]:
    if not isinstance(returned, tf.data.Dataset):
        return returned, []
    iterator = v1.data.make_initializable_iterator(tuned(returned))
    return iterator.get_next(), [iterator.initializer]


def _size_of(batch: Any) -> Any:
    for tensor in tf.nest.flatten(batch):
        if isinstance(tensor, tf.RaggedTensor):
            return tensor.nrows()
        if tf.is_tensor(tensor) and tensor.shape.rank != 0:
            return tf.shape(tensor)[0]
    return tf.constant(1)
