"""The graph engine: alone in one process, or replicated between graphs over ps."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

import tensorflow as tf

from qnd import runtime
from qnd.config import RunConfig
from qnd.engine import InputFn, Training
from qnd.errors import PeerLostError, UsageError
from qnd.graph import evaluating, replicas, serving
from qnd.graph.model import build_model
from qnd.graph.training import SessionTraining
from qnd.spec import ModeKeys

v1 = tf.compat.v1

_PEER_ERRORS = (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.DeadlineExceededError)


class GraphEngine:
    def __init__(
        self, model_fn: Callable[..., Any], config: RunConfig, params: Mapping[str, Any]
    ) -> None:
        self._model_fn, self._config, self._params = model_fn, config, params
        runtime.limit_threads(config.num_cores)

    def serve(self) -> None:
        serving.serve(self._config)

    @contextmanager
    def training(self, input_fn: InputFn) -> Iterator[Training]:
        config = self._config
        if config.num_worker_replicas > 1 and not config.num_ps_replicas:
            raise UsageError(
                "a graph model shares its variables through a ps, and this job has workers but "
                "no ps: add one (--ps_hosts, or ps.replicas in the manifest)"
            )
        model = build_model(self._model_fn, input_fn, ModeKeys.TRAIN, config, self._params)
        if not config.num_ps_replicas:
            with closing(SessionTraining(model, "", runtime.session_config(config))) as alone:
                yield alone
            return
        try:
            # Not closed after an error or a stop: the ps may be gone, and closing would hang.
            replica = replicas.ReplicaTraining(model, config)
            yield replica
            replica.leave()
        except _PEER_ERRORS as error:
            cause = type(error).__name__
            raise PeerLostError(f"{config.cluster.task} lost a ps ({cause})") from None

    def evaluate(
        self, input_fn: InputFn, checkpoint: str, steps: int | None, tick: Callable[[], None]
    ) -> Mapping[str, Any]:
        model = build_model(self._model_fn, input_fn, ModeKeys.EVAL, self._config, self._params)
        with closing(v1.Session("", model.graph, runtime.session_config(self._config))) as session:
            model.restore(session, checkpoint)
            return evaluating.evaluate(model, session, steps, tick)
