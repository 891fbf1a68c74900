"""The evaluator task, which follows the leader's checkpoints."""

import time

from qnd.contracts.config import RunConfig
from qnd.process import exits, logs, watchdog
from qnd.storage import eval_requests, output_folder
from qnd.storage.checkpoints import Checkpoints
from qnd.training.early_stopping import EarlyStopping
from qnd.training.evaluation import EVALUATING, Evaluation
from qnd.training.schedules import Interval

_POLL_SECONDS = 0.5
# An object store lets one name be written about once a second.
_HEARTBEAT_SECONDS = 2.0


class SidecarEvaluator:
    def __init__(
        self, evaluation: Evaluation, config: RunConfig, early_stopping: EarlyStopping | None
    ) -> None:
        self._evaluation, self._early_stopping = evaluation, early_stopping
        self._checkpoints = Checkpoints(str(config.model_dir))
        self._stall_timeout = config.stall_timeout_secs
        self._heartbeat = Interval(seconds=_HEARTBEAT_SECONDS)
        self._seen: set[int] = set()
        self._evaluated: int | None = None

    def follow(self, until: int | None) -> None:
        """Evaluate checkpoints as the leader saves them, and its last one for certain."""
        folder = self._checkpoints.folder
        logs.say(f"waiting for checkpoints in {folder}")
        while True:
            # Asked first: if training was over by now, the listing holds its last checkpoint.
            is_over = output_folder.is_finished(folder, until)
            if steps := self._checkpoints.steps():
                with watchdog.watching(self._stall_timeout, EVALUATING):
                    self._look_at(steps, until, is_over=is_over)
            if is_over:
                return
            time.sleep(_POLL_SECONDS)

    def _look_at(self, steps: list[int], until: int | None, *, is_over: bool) -> None:
        # Listed after the steps, so that only the newest of them can yet get a marker.
        markers = {m for m in eval_requests.pending(self._checkpoints) if m[0] <= steps[-1]}
        wanted = {step for step, kind in markers if kind == eval_requests.REQUESTED}
        before = len(self._seen)
        self._seen.update(steps)
        if is_over or any(self._evaluation.is_due(n + 1) for n in range(before, len(self._seen))):
            wanted.add(steps[-1])
        for step in sorted(wanted | {step for step, _ in markers}):
            if step in wanted and step != self._evaluated:
                self._evaluate(step, until, is_last=is_over and step == steps[-1])
            if step in wanted or step != steps[-1]:
                for kind in (kind for at, kind in markers if at == step):
                    eval_requests.remove(self._checkpoints, step, kind)
        if is_over and self._early_stopping:
            result = self._checkpoints.path(self._early_stopping.result_step())
            self._evaluation.end_with(result)

    def _evaluate(self, step: int, until: int | None, *, is_last: bool) -> None:
        try:
            self._evaluation.run(self._checkpoints.path(step), self._beat)
        except Exception:
            # The leader may have dropped it for newer ones, or be about to set it aside.
            if is_last or not self._checkpoints.find_damage(step):
                raise
            self._seen.discard(step)
        else:
            self._evaluated = step
            exits.record(step=step, steps=until)

    def _beat(self) -> None:
        """Only early stopping makes the leader wait for this task."""
        if self._early_stopping and self._heartbeat.is_due(0):
            eval_requests.write_heartbeat(self._checkpoints.folder)
            self._heartbeat.done(0)
