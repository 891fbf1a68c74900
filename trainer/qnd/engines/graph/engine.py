"""The graph engine: alone in one process, or replicated between graphs over ps."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

import tensorflow as tf

from qnd.contracts.cluster import PS
from qnd.contracts.config import RunConfig
from qnd.contracts.data_position import DataPosition
from qnd.contracts.engine import Hooks, InputFn, Merge, Split, Training
from qnd.contracts.spec import ModeKeys
from qnd.distributed import parameter_server
from qnd.engines.graph import evaluating, exporting, replicas
from qnd.engines.graph.hooks import HookRunner, run_batches
from qnd.engines.graph.model import GraphModel, build_model
from qnd.engines.graph.training import SessionTraining
from qnd.inputs.epochs import ReaderState
from qnd.inputs.training_input import TrainingInput
from qnd.process import logs
from qnd.process.errors import UsageError
from qnd.runtime import gpus, startup

v1 = tf.compat.v1

# With these, a reader and its offset give a number that another will hardly have.
_NOISE_STRIDE, _NOISE_PRIME = 1009, 999_983


class GraphEngine:
    def __init__(
        self, model_fn: Callable[..., Any], config: RunConfig, params: Mapping[str, Any]
    ) -> None:
        self._model_fn, self._config, self._params = model_fn, config, params

    @property
    def only_serves(self) -> bool:
        return self._config.cluster.task.role == PS

    def serve(self) -> None:
        parameter_server.serve(self._config)

    @contextmanager
    def training(
        self, input_fn: InputFn, hooks: Hooks = (), saved: DataPosition | None = None
    ) -> Iterator[Training]:
        config = self._config
        if config.num_worker_replicas > 1 and not config.num_ps_replicas:
            raise UsageError(
                "a graph model shares its variables through a ps, and this job has workers but "
                "no ps: add one (--ps_hosts, or ps.replicas in the manifest)"
            )
        feed = TrainingInput(input_fn, config, self._params, saved)

        def session_training(reader_state: ReaderState, *connection: Any) -> SessionTraining:
            noise = reader_state.reader + _NOISE_STRIDE * (reader_state.offset % _NOISE_PRIME)
            model = self._build(lambda: feed.stream(reader_state), ModeKeys.TRAIN, noise=noise)
            if config.eval_every_epoch and model.offset is None:
                raise UsageError(
                    "--eval_every_epoch cannot see the epochs of input that runs on queues: "
                    "use --save_checkpoints_steps, or return a tf.data.Dataset"
                )
            placements = (op.device for op in model.graph.get_operations())
            if warning := gpus.idle_gpus(len(tf.config.get_visible_devices("GPU")), placements):
                logs.warn(warning)
            chiefs = model.spec.training_chief_hooks if config.is_chief else ()
            runner = HookRunner(model.graph, hooks, model.spec.training_hooks, chiefs)
            return SessionTraining(model, runner, config, reader_state, *connection)

        if not config.num_ps_replicas:
            with closing(session_training(ReaderState.of(feed.position(1), 0))) as alone:
                yield alone
            return
        with startup.reporting_lost_peers(config.cluster.task, "a ps"):
            # Not closed after an error or a stop: the ps may be gone, and closing would hang.
            replica = replicas.ReplicaTraining(session_training, feed, config)
            yield replica
            replica.leave()

    def evaluate(
        self,
        input_fn: InputFn,
        checkpoint: str,
        steps: int | None,
        tick: Callable[[], None],
        hooks: Hooks = (),
        merge: Merge | None = None,
    ) -> Mapping[str, Any]:
        model = self._build(input_fn, ModeKeys.EVAL)
        runner = HookRunner(model.graph, hooks, model.spec.evaluation_hooks)
        with self._restored(model, checkpoint) as session:
            return evaluating.evaluate(model, session, runner, steps, tick, merge)

    def predict(
        self, input_fn: InputFn, checkpoint: str, hooks: Hooks = (), split: Split | None = None
    ) -> Iterator[Any]:
        model = self._build(input_fn, ModeKeys.PREDICT, split=split)
        wanted = (model.keys, model.spec.predictions) if split else model.spec.predictions
        runner = HookRunner(model.graph, hooks, model.spec.prediction_hooks)
        with self._restored(model, checkpoint) as session:
            yield from run_batches(model, session, wanted, runner)

    def save_model(self, folder: str, checkpoint: str) -> None:
        """A graph model has no format but its checkpoint and its export."""

    def export(self, folder: str, checkpoint: str, receiver_fn: InputFn | None) -> None:
        inputs = exporting.ServingInput(self._model_fn, checkpoint, receiver_fn)
        model = self._build(inputs, ModeKeys.PREDICT)
        with self._restored(model, checkpoint) as session:
            exporting.export(model, inputs, session, folder)

    def _build(self, input_fn: InputFn, mode: str, **options: Any) -> GraphModel:
        return build_model(self._model_fn, input_fn, mode, self._config, self._params, **options)

    @contextmanager
    def _restored(self, model: GraphModel, checkpoint: str) -> Iterator[Any]:
        with closing(v1.Session("", model.graph, startup.session_config(self._config))) as session:
            model.restore(session, checkpoint)
            yield session
