"""A job's figures: their values, which may be NaN, and where they come from."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

# A job's status must stay small, whatever a program prints.
MAX_METRICS = 32
MAX_METRIC_NAME_LENGTH = 63
_MAX_FILE_LENGTH = 200
_LOWER_IS_BETTER = ("loss", "error", "mae", "mse", "entropy", "perplexity")
# In a job's output, where the script may keep a history.json of its own.
HISTORY_FILE = "qnd_history.json"

VALIDATION, TRAINING, TEST = "validation", "training", "test"
# Before a name, as Keras has the first in a History.
PREFIXES = {VALIDATION: "val_", TEST: "test_"}
_DATA = {VALIDATION: "validation data", TRAINING: "training data", TEST: "the script's evaluate"}
_SOURCE = re.compile(
    rf"\((?:fit ([0-9]{{1,9}}), epoch ([0-9]{{1,9}}), )?({'|'.join(_DATA.values())})\)\s*$"
)


@dataclass(frozen=True, kw_only=True)
class MetricsSource:
    """Which model a job's metrics describe, and what they were measured on."""

    fit: int | None = None
    """The call of `fit` that made the model, counted from 1."""
    epoch: int | None = None
    """Its epoch, counted from 1."""
    data: str | None = None
    """validation, training, or test for the script's own call of `evaluate`. Metrics that begin
    with test_ are always that call's."""
    file: str | None = None
    """Where the script saved the model."""
    stale: bool | None = None
    """True if the weights changed after they were last measured."""
    reported: tuple[str, ...] | None = None
    """The metrics that `qnd.report` gave."""

    def __str__(self) -> str:
        parts = [
            self.fit and f"fit {self.fit}, epoch {self.epoch}",
            _DATA.get(self.data or ""),
            self.file and f"saved as {self.file}",
            self.stale and "but the weights changed after that",
            self.reported and f"{', '.join(self.reported)} from qnd.report",
        ]
        return ", ".join(part for part in parts if isinstance(part, str) and part)

    @property
    def in_a_line(self) -> str:
        """With none of the user's words, which could pass for a metric."""
        own = MetricsSource(fit=self.fit, epoch=self.epoch, data=self.data)
        return f"({own})" if self.data else ""

    @classmethod
    def of_line(cls, line: str) -> "MetricsSource | None":
        if not (found := _SOURCE.search(line)):
            return None
        fit, epoch = (int(text) if text else None for text in found.groups()[:2])
        return cls(fit=fit, epoch=epoch, data=next(k for k, v in _DATA.items() if v == found[3]))

    @classmethod
    def of_json(cls, fields: Any) -> "MetricsSource | None":
        """Any program may have written them."""
        if not isinstance(fields, dict):
            return None
        fit, epoch, data, file, reported = map(
            fields.get, ["fit", "epoch", "data", "file", "reported"]
        )
        is_placed = all(type(n) is int and 0 < n < 10**9 for n in (fit, epoch))
        names = as_metrics(dict.fromkeys(map(str, reported), 0) if type(reported) is list else {})
        return cls(
            fit=fit if is_placed else None,
            epoch=epoch if is_placed else None,
            data=data if data in list(_DATA) else None,
            file=as_text(file[-_MAX_FILE_LENGTH:]) if isinstance(file, str) else None,
            stale=fields.get("stale") is True or None,
            reported=tuple(names) or None,
        )


def as_text(text: str) -> str:
    """Text that UTF-8 can hold. A file name in another encoding leaves lone surrogates."""
    return text.encode(errors="backslashreplace").decode()


def as_number(value: object) -> float | None:
    """Every NaN is the same object, so that two statuses that hold one are equal."""
    try:
        number = float("" if isinstance(value, list | dict) else str(value))
    except ValueError:
        return None
    return math.nan if math.isnan(number) else number


def for_json(number: float) -> float | str:
    """JSON has only finite numbers."""
    if math.isfinite(number):
        return number
    return "NaN" if math.isnan(number) else "Infinity" if number > 0 else "-Infinity"


def as_metrics(values: Mapping[str, object]) -> dict[str, float]:
    """The first that a status can hold, so a task gives the ones that matter most first."""
    usable = [
        (as_text(name), number)
        for name, value in values.items()
        if 0 < len(name) <= MAX_METRIC_NAME_LENGTH and (number := as_number(value)) is not None
    ]
    return dict(usable[:MAX_METRICS])


def natural_mode(metric: str) -> str:
    """Which way a metric improves, by its name."""
    return "min" if any(word in metric.lower() for word in _LOWER_IS_BETTER) else "max"


class Goal(NamedTuple):
    """What jobs are ranked by."""

    mode: str
    metric: str

    @classmethod
    def parse(cls, text: str) -> "Goal":
        mode, _, metric = text.partition(":")
        return cls(mode, metric)

    def value_in(
        self, metrics: Mapping[str, float] | None, source: MetricsSource | None
    ) -> float | None:
        """`val_loss` is the `loss` only if that was measured on validation data."""
        found, prefix = metrics or {}, PREFIXES.get((source and source.data) or VALIDATION, "")
        return found.get(self.metric, found.get(self.metric.removeprefix(prefix)))
