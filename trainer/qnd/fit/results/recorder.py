"""Records a script's epochs, evaluations, saves and reports as they happen.

Every task does, since a follower may have to hand them to a new leader.
"""

import itertools
import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

from qnd.fit import checksums
from qnd.fit.reporting import StepCount
from qnd.fit.results import copies
from qnd.fit.results.events import EventKind, ScriptEvent, result_of, rows_of
from qnd.fit.workdir.overlay import FileStamps, differing, is_within
from qnd.fit.workdir.workspace import Workspace
from qnd.process import results
from qnd.storage import history
from qnd.training.metrics import as_scalars
from qnd_api.metrics import PREFIXES, VALIDATION, MetricsSource

# A script may have thousands of short epochs, and the history is written whole.
_HISTORY_SECONDS = 10
_VAL = PREFIXES[VALIDATION]


class Recorder:
    def __init__(self, steps: StepCount, workspace: Workspace, output: str | None) -> None:
        """`output` is None in a follower."""
        self._steps, self._workspace, self._output = steps, workspace, output
        self._root = workspace.root
        # As they were when copies were last looked for.
        self._stamps: FileStamps = {}
        self._is_in_fit = False
        self._events: list[ScriptEvent] = []
        # Where the events of the current call of `fit` begin.
        self._start = 0
        # The one whose callbacks are running.
        self._epoch: ScriptEvent | None = None
        self._validation: tuple[list[int], dict[str, float]] | None = None
        self._written_at = -math.inf

    def begin_call(self) -> None:
        self._add_copies()
        self._is_in_fit = True
        self._start, self._epoch, self._validation = len(self._events), None, None

    def validated(self, model: Any, metrics: Mapping[str, Any]) -> None:
        """Before the callbacks hear of it, since one may have lent the model other weights."""
        self._validation = checksums.of_each(model.weights), as_scalars(metrics)

    def end_epoch(self, model: Any, fit: int, epoch: int) -> None:
        """Before the callbacks, too."""
        weights, measured = self._validation or (checksums.of_each(model.weights), {})
        own = {"fit": fit, "epoch": epoch + 1, "weights": weights, "measured": measured}
        self._epoch, self._validation = self._add(EventKind.EPOCH, model=model.name, **own), None

    def after_epoch(self, logs: Mapping[str, Any]) -> None:
        """A callback may have added to the logs."""
        if (epoch := self._epoch) is None:
            return
        numbers = {name: float(x) for name, x in logs.items() if isinstance(x, Real)}
        epoch.training = {name: x for name, x in numbers.items() if not name.startswith(_VAL)}
        added = {name.removeprefix(_VAL): x for name, x in numbers.items() if name.startswith(_VAL)}
        epoch.measured, self._epoch = epoch.measured | added, None
        self._publish(epoch)
        if time.monotonic() - self._written_at >= _HISTORY_SECONDS:
            self.write_history()

    def returned(self, model: Any) -> None:
        self._is_in_fit = False
        self._add(EventKind.RETURN, model=model.name, weights=checksums.of_each(model.weights))

    def evaluated(self, model: Any, metrics: Mapping[str, Any]) -> None:
        own = {"weights": checksums.of_each(model.weights), "measured": as_scalars(metrics)}
        self._add(EventKind.EVALUATE, model=model.name, **own)

    def saved(self, model: Any, path: str) -> None:
        if not model.weights:
            return
        # A `fit` may save at each step, and a copy made in it counts as its last save.
        if not self._is_in_fit:
            self._add_copies()
        path = os.path.realpath(path)
        self._add(
            EventKind.SAVE,
            model=model.name,
            file=os.path.relpath(path, self._root) if is_within(path, self._root) else path,
            weights=checksums.of_each(model.weights),
            trainable=checksums.of_each(model.trainable_weights),
            **copies.content_of(path),
        )

    def _add_copies(self) -> None:
        if any(each.digest for each in self._events):
            before, self._stamps = self._stamps, self._workspace.changes()
            written = differing(before, self._stamps)
            self._events += list(copies.copies_of(self._events, self._root, written))

    def reported(self, metrics: dict[str, float]) -> None:
        if self._epoch:
            self._epoch.reported |= metrics
        else:
            self._publish(self._add(EventKind.REPORT, reported=metrics))

    def _add(self, kind: EventKind, **fields: Any) -> ScriptEvent:
        self._events.append(ScriptEvent(kind=kind, step=self._steps.value, **fields))
        return self._events[-1]

    def _publish(self, event: ScriptEvent) -> None:
        if self._output and (event.measured or event.reported):
            source = event.fit and MetricsSource(fit=event.fit, epoch=event.epoch, data=VALIDATION)
            results.publish(event.step, event.measured, source or None, event.reported)

    def of_call(self) -> list[dict[str, Any]]:
        return [{k: v for k, v in vars(each).items() if v or k == "step"} for each in self._own]

    @property
    def _own(self) -> list[ScriptEvent]:
        return self._events[self._start :]

    def load_call(
        self,
        saved: Sequence[Mapping[str, Any]],
        renamed: Callable[[str], str],
        *,
        last_epoch: float = math.inf,
    ) -> None:
        """Those of `of_call`, in place of what a replay has added."""
        events = (ScriptEvent(**{**each, "file": renamed(each.get("file", ""))}) for each in saved)
        kept = itertools.takewhile(lambda each: (each.epoch or 0) <= last_epoch, events)
        self._events[self._start :] = kept
        if epochs := [each for each in self._own if each.epoch and each.measured]:
            self._publish(epochs[-1])

    def write_history(self) -> None:
        if self._output and (rows := list(rows_of(self._events))):
            history.write(self._output, rows)
            self._written_at = time.monotonic()

    def finish(self) -> None:
        """The script has ended well."""

        def is_kept(file: str) -> bool:
            return not os.path.isabs(file) and os.path.exists(os.path.join(self._root, file))

        self._add_copies()
        self.write_history()
        results.publish(*result_of(self._events, self._steps.value, is_kept), is_logged=False)
