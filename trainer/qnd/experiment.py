"""Picks this task's schedule from its role, as `learn_runner` did."""

from contextlib import ExitStack, closing
from dataclasses import dataclass

from qnd.cluster import EVALUATOR, PS
from qnd.engine import InputFn
from qnd.estimator import Estimator


@dataclass(frozen=True, kw_only=True)
class Experiment:
    estimator: Estimator
    # None in a task that does not read it.
    train_input_fn: InputFn | None
    eval_input_fn: InputFn | None
    train_steps: int | None = None
    eval_steps: int | None = None
    min_eval_frequency: int = 1

    def run(self) -> None:
        from qnd import loop
        from qnd.checkpoints import Checkpoints
        from qnd.evaluation import Evaluation

        engine, config = self.estimator.engine, self.estimator.config
        cluster = config.cluster
        is_evaluator = cluster.task.role == EVALUATOR
        evaluates = is_evaluator or (cluster.is_leader and not cluster.has_evaluator)
        with ExitStack() as stack:
            evaluation = None
            if self.eval_input_fn and evaluates:
                evaluation = Evaluation(
                    engine,
                    self.eval_input_fn,
                    model_dir=self.estimator.model_dir,
                    steps=self.eval_steps,
                    every_saves=self.min_eval_frequency,
                )
                stack.enter_context(closing(evaluation))
            if cluster.task.role == PS:
                engine.serve()
            elif is_evaluator and evaluation:
                checkpoints = Checkpoints(self.estimator.model_dir)
                evaluation.follow(checkpoints, self.train_steps, config.stall_timeout_secs)
            elif self.train_input_fn:
                loop.train(
                    engine,
                    self.train_input_fn,
                    config,
                    until=self.train_steps,
                    evaluation=evaluation,
                )
