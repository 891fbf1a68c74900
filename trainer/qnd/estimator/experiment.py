"""Picks this task's schedule from its role, as `learn_runner` did."""

import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from qnd.contracts.cluster import EVALUATOR
from qnd.contracts.config import StoppingRule
from qnd.contracts.engine import Hooks, InputFn
from qnd.estimator.estimator import Estimator
from qnd.process.arguments import refusing_unknown
from qnd.process.errors import UsageError, UserError
from qnd.training.exporters import FinalExporter, LatestExporter, export_version

Exporter = FinalExporter | LatestExporter


@refusing_unknown
@dataclass(frozen=True)
class TrainSpec:
    """The input to train on, and the global step to stop at."""

    input_fn: InputFn
    max_steps: int | None = None
    hooks: Hooks | None = None


@refusing_unknown
@dataclass(frozen=True)
class EvalSpec:
    """The input to evaluate on, for at most `steps` batches, and what to export.

    An evaluator task waits `start_delay_secs` before its first evaluation, unless training is
    over. Evaluations are at least `throttle_secs` apart, but for the last.
    """

    input_fn: InputFn
    steps: int | None = 100
    name: str | None = None
    hooks: Hooks | None = None
    exporters: Exporter | Sequence[Exporter] | None = None
    start_delay_secs: float = 120
    throttle_secs: float = 600


def train_and_evaluate(
    estimator: Estimator, train_spec: TrainSpec, eval_spec: EvalSpec
) -> tuple[dict[str, Any] | None, list[bytes]]:
    """Play this task's role in TF_CONFIG. Returns its last evaluation and last exports."""
    given = eval_spec.exporters or ()
    exporters = tuple(given) if isinstance(given, Sequence) else (given,)
    for exporter in exporters:
        if not isinstance(exporter, Exporter):
            kind = type(exporter).__name__
            raise UserError(f"qnd does not support {kind}: use FinalExporter or LatestExporter")
    experiment = Experiment(
        estimator=estimator, train_spec=train_spec, eval_spec=eval_spec, exporters=exporters
    )
    return experiment.run(), [os.fsencode(path) for path in experiment.exports.values()]


@dataclass(frozen=True, kw_only=True)
class Experiment:
    estimator: Estimator
    train_spec: TrainSpec
    eval_spec: EvalSpec | None
    min_eval_frequency: int = 1
    stopping_rule: StoppingRule | None = None
    exporters: Sequence[Exporter] = ()
    # Each exporter's newest folder.
    exports: dict[str, str] = field(default_factory=dict)

    def run(self) -> dict[str, Any] | None:
        """Returns the evaluation of the job's result, if this task made it."""
        estimator, spec = self.estimator, self.eval_spec
        cluster = estimator.config.cluster
        is_evaluator = cluster.task.role == EVALUATOR
        if is_evaluator and spec is None:
            raise UsageError("the evaluator has no data: give --eval_file, or remove it")
        if estimator.engine.only_serves:
            estimator.engine.serve()
            return None

        from qnd.training.early_stopping import EarlyStopping
        from qnd.training.evaluation import Evaluation
        from qnd.training.evaluator import SidecarEvaluator

        rule = self.stopping_rule
        early_stopping = EarlyStopping(rule, estimator.model_dir) if rule else None
        if spec is None or not (is_evaluator or (cluster.is_leader and not cluster.has_evaluator)):
            self._train(early_stopping=early_stopping)
            return None
        evaluation = Evaluation(
            estimator.engine,
            spec.input_fn,
            folder=estimator.eval_dir(spec.name),
            steps=spec.steps,
            hooks=spec.hooks or (),
            every_saves=self.min_eval_frequency,
            first_after_secs=spec.start_delay_secs if is_evaluator else 0,
            throttle_secs=spec.throttle_secs,
            early_stopping=early_stopping,
            on_result=self._export_latest,
        )
        with closing(evaluation):
            if is_evaluator:
                evaluator = SidecarEvaluator(evaluation, estimator.config, early_stopping)
                evaluator.follow(self.train_spec.max_steps)
            else:
                self._train(evaluation=evaluation, early_stopping=early_stopping)
        return evaluation.results

    def _train(self, **options: Any) -> None:
        spec = self.train_spec
        finals = [partial(self._export, e) for e in self.exporters if isinstance(e, FinalExporter)]
        self.estimator.take_steps(spec.input_fn, spec.max_steps, spec.hooks, finals, **options)

    def _export_latest(self, checkpoint: str) -> None:
        for exporter in self.exporters:
            if isinstance(exporter, LatestExporter):
                self._export(exporter, checkpoint, keep=exporter.exports_to_keep)

    def _export(self, exporter: Exporter, checkpoint: str, keep: int | None = None) -> None:
        base = os.path.join(self.estimator.model_dir, "export", exporter.name)
        self.exports[exporter.name] = export_version(
            self.estimator.engine, base, checkpoint, exporter.serving_input_receiver_fn, keep
        )
