"""Jobs side by side: the values in which they differ, and their results."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from qnd_api import assignments
from qnd_api.errors import Error
from qnd_api.launch import expand, origin_of
from qnd_api.metrics import Goal, MetricsSource, natural_mode
from qnd_api.model import Json
from qnd_api.status import JobStatus
from qnd_client import console
from qnd_client.submission import arguments

Mode = Literal["min", "max"]


@dataclass(frozen=True, kw_only=True)
class Row:
    """One job in a comparison: the `flags` in which it differs, and its `metrics` at `step`.

    Their `source` has the `fit`, the `epoch`, the `data` and the `file`. A job that `has_diverged`
    has a loss that is not finite.
    """

    name: str
    phase: str
    # Of the model that was evaluated.
    step: int | None
    # Only those that differ. None where this job was not given one.
    flags: dict[str, str | None]
    metrics: dict[str, float]
    source: MetricsSource | None = None
    has_diverged: bool = False

    def value(self, goal: Goal) -> float:
        """NaN if it has none that can be ranked."""
        found = None if self.has_diverged else goal.value_in(self.metrics, self.source)
        return math.nan if found is None else found


def goal_of(jobs: Sequence[Json], by: str | None, mode: Mode | None) -> Goal | None:
    """By default that of their sweep."""
    goals = {job["spec"].get("sweep", {}).get("goal") for job in jobs} - {None}
    own = Goal.parse(goals.pop()) if len(goals) == 1 else None
    if own and by in (None, own.metric):
        return Goal(mode or own.mode, own.metric)
    return Goal(mode or natural_mode(by), by) if by else None


def compare(jobs: Sequence[Json], by: str | None = None, mode: Mode | None = None) -> list[Row]:
    """With a goal, the best comes first. Jobs that have succeeded come before all others."""
    settings = list(map(_settings, jobs))
    known = dict.fromkeys(name for each in settings for name in each)
    differing = [name for name in known if len({each.get(name) for each in settings}) > 1]
    rows = [
        _row(job, {name: own.get(name) for name in differing})
        for job, own in zip(jobs, settings, strict=True)
    ]
    if (goal := goal_of(jobs, by, mode)) is None:
        return rows
    scored = [row for row in rows if goal.value_in(row.metrics, row.source) is not None]
    if by and not scored:
        metrics = dict.fromkeys(name for row in rows for name in row.metrics)
        have = f"give one of {', '.join(metrics)}" if metrics else "none has been evaluated yet"
        raise Error(f"no job has the metric {by}: {have}")
    _warn_of_unlike_data(goal, scored)
    sign = 1 if goal.mode == "min" else -1

    def rank(row: Row) -> tuple[bool, bool, bool, float]:
        is_unranked = math.isnan(value := row.value(goal))
        has_nan = is_unranked and row in scored
        return has_nan, is_unranked, row.phase != "Succeeded", 0 if is_unranked else sign * value

    return sorted(rows, key=rank)


def _row(job: Json, flags: dict[str, str | None]) -> Row:
    status = JobStatus.model_validate(job.get("status", {}))
    return Row(
        name=job["metadata"]["name"],
        phase=console.describe_phase(job.get("status", {})),
        step=status.metrics_step,
        flags=flags,
        metrics=status.metrics or {},
        source=status.metrics_source,
        has_diverged=status.has_diverged,
    )


def _warn_of_unlike_data(goal: Goal, rows: Sequence[Row]) -> None:
    sources = (row.source for row in rows if row.phase == "Succeeded" and row.source)
    kinds = {each.data for each in sources if goal.metric not in (each.reported or ())} - {None}
    if len(kinds) > 1 and not goal.metric.startswith(("val_", "test_")):
        console.warn(
            f"these jobs measured their {goal.metric} on {' and on '.join(sorted(map(str, kinds)))}"
            f" data: rank them by val_{goal.metric} or test_{goal.metric}"
        )


def _settings(job: Json) -> dict[str, str]:
    spec = job["spec"]
    origin = origin_of(job["metadata"].get("annotations", {}))
    others = {
        "(workers)": spec.get("worker", {}).get("replicas", 0),
        "(ps)": spec.get("ps", {}).get("replicas", 0),
        "(image)": spec.get("image") or "default",
        "(code)": str(origin.get("code") or "unknown")[:8],
    }
    flags = arguments.as_flags([expand(word, {}) for word in spec.get("args", ())])
    drawn = job.get("status", {}).get("trial", {}).get("values", ())
    given = {
        each.label: each.value for each in assignments.parse_all([*drawn, *spec.get("set", ())])
    }
    return flags | given | {name: str(value) for name, value in others.items()}
