"""The metrics that a task tells its job of, in its log and as its result."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any

from qnd.process import exits, logs
from qnd_api import variables
from qnd_api.metrics import MetricsSource
from qnd_api.progress import EvaluationLine

Listener = Callable[[dict[str, float]], None]


class _Latest:
    def __init__(self) -> None:
        self.measured: Mapping[str, float] = {}
        self.step: int | None = None
        self.reported: dict[str, float] = {}
        self.reports = 0
        self.listener: Listener | None = None


_latest = _Latest()


def report(**metrics: Any) -> None:
    """Add figures, such as `f1=0.91`, to the job's result. Under plain `python` it does nothing.

    A later value replaces an earlier one. Those given at the end of an epoch belong to that epoch.
    """
    if not (_latest.listener or os.environ.get(variables.RESULT_FILE)):
        return
    numbers = {}
    for name, value in metrics.items():
        try:
            numbers[name] = float(value)
        except (TypeError, ValueError):  # An error here would cost the model that is saved next.
            logs.warn_once(f"qnd.report leaves out {name}, which is not a single number")
    if _latest.listener:
        _latest.listener(numbers)
    elif os.environ.get(variables.IS_LEADER) != "0":
        _latest.reported |= numbers
        _latest.reports += 1
        _tell()


def send_reports_to(listener: Listener) -> None:
    _latest.listener = listener


def evaluated(step: int, metrics: Mapping[str, float]) -> None:
    _latest.step, _latest.measured = step, metrics
    _tell()


def _tell() -> None:
    step = _latest.reports if _latest.step is None else _latest.step
    publish(step, _latest.measured, None, _latest.reported)


def publish(
    step: int,
    metrics: Mapping[str, float],
    source: MetricsSource | None,
    reported: Mapping[str, float],
    *,
    is_logged: bool = True,
) -> None:
    if reported:
        source = dataclasses.replace(source or MetricsSource(), reported=tuple(reported))
        # First, since a status cuts the last.
        metrics = {**reported, **metrics, **reported}
    exits.record(metrics=metrics, metrics_step=step, metrics_source=source)
    if is_logged:
        logs.line(EvaluationLine(step=step, metrics=metrics, source=source))
