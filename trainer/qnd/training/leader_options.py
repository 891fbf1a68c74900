"""The list of actions that leads a job."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from qnd.contracts.config import RunConfig
from qnd.contracts.engine import Training
from qnd.process import logs, signals
from qnd.storage import eval_history, eval_requests, output_folder
from qnd.storage.checkpoints import Checkpoints
from qnd.training.actions import AtEnd, PrintProgress, Save, Summarize
from qnd.training.early_stopping import EarlyStopping
from qnd.training.evaluation import Evaluation
from qnd.training.evaluation_actions import Evaluate, RequestEvaluation, SelectResult, StopEarly
from qnd.training.leader import Action
from qnd.training.profiling import Profiler
from qnd.training.progress import ProgressTracker


@dataclass(frozen=True, kw_only=True)
class LeaderOptions:
    """What a job asks of its leader beyond checkpoints and summaries."""

    evaluation: Evaluation | None = None
    early_stopping: EarlyStopping | None = None
    # Each is called at the end, with the checkpoint that is the job's result.
    exports: Sequence[Callable[[str], None]] = ()

    def actions(
        self,
        config: RunConfig,
        training: Training,
        progress: ProgressTracker,
        stop: signals.StopRequest,
        until: int | None,
    ) -> list[Action]:
        checkpoints, early_stopping = Checkpoints.of(config), self.early_stopping
        has_evaluator = config.cluster.has_evaluator
        if config.warm_start and progress.checkpoint is not None:
            source = config.warm_start.ckpt_to_initialize_from
            logs.say(f"not starting from {source}, since this job has a checkpoint of its own")
        if early_stopping:
            early_stopping.begin()
        else:
            eval_history.turn_off(checkpoints.folder)

        def spare() -> set[int | None]:
            # The markers first: the evaluator writes a score before it takes a marker off.
            marked = dict(eval_requests.pending(checkpoints)) if has_evaluator else {}
            return {*marked, early_stopping.best_step() if early_stopping else None}

        summarize = Summarize(config, progress.step, until, progress.shares)
        summarize.draw(training.operations)
        offers, uses = early_stopping is not None, list(self.exports)
        # Or the step at which it stops would depend on the speed of an upload.
        waits = offers and not has_evaluator
        save = Save(
            config,
            training,
            progress,
            first=summarize.flush,
            spare=spare,
            is_read_soon=lambda: bool(
                self.evaluation and self.evaluation.is_due(progress.saves + 1)
            ),
            waits=waits,
        )
        wanted: list[Action] = [
            Profiler(config.profile_steps, checkpoints.folder),
            summarize,
            PrintProgress(config, progress),
            save,
        ]
        if has_evaluator:
            wanted.append(RequestEvaluation(checkpoints, progress, offers=offers))
        wanted.append(AtEnd(lambda: output_folder.mark_finished(checkpoints.folder, until)))
        if self.evaluation:
            wanted.append(evaluate := Evaluate(self.evaluation, checkpoints, progress, stop))
            uses.insert(0, evaluate.end_with)
        if early_stopping:
            wanted.append(StopEarly(early_stopping, progress))
        return [*wanted, SelectResult(config, early_stopping, stop, uses)]
