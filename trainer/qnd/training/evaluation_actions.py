"""The leader's actions around evaluation: running it, stopping early, and selecting the result."""

import time
from collections.abc import Callable
from contextlib import suppress

from qnd.contracts.config import DEFAULT_STALL_SECS, RunConfig
from qnd.contracts.engine import Steps
from qnd.process import logs, network, signals, watchdog
from qnd.storage import eval_requests
from qnd.storage.checkpoints import Checkpoints
from qnd.training.early_stopping import EarlyStopping
from qnd.training.evaluation import Evaluation
from qnd.training.leader import Action
from qnd.training.progress import ProgressTracker

_POLL_SECONDS = 0.25


class Evaluate(Action):
    """Looks at each new checkpoint that is due, at each epoch's, and at the last."""

    def __init__(
        self,
        evaluation: Evaluation,
        checkpoints: Checkpoints,
        progress: ProgressTracker,
        stop: signals.StopRequest,
    ) -> None:
        self._evaluation, self._checkpoints = evaluation, checkpoints
        self._progress, self._stop = progress, stop
        self._saves_seen = 0
        self._evaluated: int | None = None

    def after(self, steps: Steps) -> None:
        saves = self._progress.saves
        if steps.ends_epoch or (saves > self._saves_seen and self._evaluation.is_due(saves)):
            self._evaluate()
        self._saves_seen = saves

    def finish(self, *, is_cut_short: bool) -> None:
        if not is_cut_short:
            self._evaluate()

    def end_with(self, checkpoint: str) -> None:
        with suppress(_AbandonedError):
            self._evaluation.end_with(checkpoint, self._tick)

    def _evaluate(self) -> None:
        step = _last_saved(self._checkpoints, self._progress)
        if self._stop or self._evaluated == step:
            return
        with suppress(_AbandonedError):
            self._evaluation.run(self._checkpoints.path(step), self._tick)
            self._evaluated = step

    def _tick(self) -> None:
        self._progress.print_if_due()
        if self._stop:
            raise _AbandonedError


def _last_saved(checkpoints: Checkpoints, progress: ProgressTracker) -> int:
    """A newer one may be in a store already, and will have its own turn."""
    reported = progress.checkpoint if progress.saves else None
    return checkpoints.steps()[-1] if reported is None else reported


class _AbandonedError(Exception):
    """Ends an evaluation early, so that the workers' steps meanwhile can still be saved."""


class RequestEvaluation(Action):
    """Marks the checkpoints that the evaluator must see, or that may yet turn out best."""

    def __init__(
        self, checkpoints: Checkpoints, progress: ProgressTracker, *, offers: bool
    ) -> None:
        self._checkpoints, self._progress, self._offers = checkpoints, progress, offers
        self._saves_seen = 0
        # The evaluator may be at the one that this run resumes from.
        if offers and (steps := checkpoints.steps()):
            eval_requests.add(checkpoints, steps[-1], eval_requests.OFFERED)

    def after(self, steps: Steps) -> None:
        is_new = self._progress.saves > self._saves_seen
        self._saves_seen = self._progress.saves
        if steps.ends_epoch or (is_new and self._offers):
            kind = eval_requests.REQUESTED if steps.ends_epoch else eval_requests.OFFERED
            eval_requests.add(
                self._checkpoints, _last_saved(self._checkpoints, self._progress), kind
            )


class StopEarly(Action):
    def __init__(self, early_stopping: EarlyStopping, progress: ProgressTracker) -> None:
        self._early_stopping, self._progress = early_stopping, progress
        self._saves_seen = 0
        self._check()

    def after(self, steps: Steps) -> None:
        if self._progress.saves > self._saves_seen or steps.ends_epoch:
            self._saves_seen = self._progress.saves
            self._check()

    def _check(self) -> None:
        if reason_to_stop := self._early_stopping.reason_to_stop():
            logs.say(f"stopping early: {reason_to_stop}")
            self.has_seen_enough = True


class SelectResult(Action):
    """Picks the checkpoint that is the job's result, and gives it to each of `uses`."""

    def __init__(
        self,
        config: RunConfig,
        early_stopping: EarlyStopping | None,
        stop: signals.StopRequest,
        uses: list[Callable[[str], None]],
    ) -> None:
        self._config, self._early_stopping, self._stop = config, early_stopping, stop
        self._checkpoints, self._uses = Checkpoints.of(config), uses

    def finish(self, *, is_cut_short: bool) -> None:
        if is_cut_short:
            return
        step = self._checkpoints.steps()[-1]
        if early_stopping := self._early_stopping:
            if self._config.cluster.has_evaluator:
                self._wait_for_score(early_stopping, step)
            if self._stop:
                return
            step = early_stopping.settle()
            is_best = step == early_stopping.best_step()
            why = f"has the best {early_stopping.metric}" if is_best else "is the latest"
            logs.say(f"the result is {self._checkpoints.path(step)}, which {why}")
        for use in self._uses:
            if not self._stop:
                watchdog.beat("the export")
                use(self._checkpoints.path(step))

    def _wait_for_score(self, early_stopping: EarlyStopping, step: int) -> None:
        """For as long as the evaluator shows signs of life."""
        patience = self._config.stall_timeout_secs or DEFAULT_STALL_SECS
        sign, since = None, time.monotonic()

        def is_over() -> bool:
            nonlocal sign, since
            watchdog.beat("the wait for the evaluator")
            if (now := eval_requests.read_heartbeat(self._checkpoints.folder)) != sign:
                sign, since = now, time.monotonic()
            is_silent = time.monotonic() - since >= patience
            return early_stopping.has_scored(step) or is_silent or bool(self._stop)

        network.wait_for(f"the evaluator to score step {step}", is_over, poll=_POLL_SECONDS)
        if not (self._stop or early_stopping.has_scored(step)):
            logs.warn(
                f"the evaluator has been silent for {patience:g} s: "
                f"choosing the result without its score of step {step}"
            )
