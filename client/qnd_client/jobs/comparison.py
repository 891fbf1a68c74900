"""Jobs side by side: the flags in which they differ, and their evaluations."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from qnd_api.errors import Error
from qnd_api.launch import expand, origin_of
from qnd_api.metrics import natural_mode
from qnd_api.model import Json
from qnd_client.submission import arguments

Mode = Literal["min", "max"]


@dataclass(frozen=True, kw_only=True)
class Row:
    """One job in a comparison: the flags in which it differs, and its metrics at `step`."""

    name: str
    phase: str
    # Of the checkpoint that was evaluated.
    step: int | None
    # Only those that differ. None where this job was not given one.
    flags: dict[str, str | None]
    metrics: dict[str, float]


def compare(jobs: Sequence[Json], by: str | None = None, mode: Mode | None = None) -> list[Row]:
    """With `by`, the best comes first. Jobs that have succeeded come before all others."""
    settings = list(map(_settings, jobs))
    known = dict.fromkeys(name for each in settings for name in each)
    differing = [name for name in known if len({each.get(name) for each in settings}) > 1]
    rows = [
        Row(
            name=job["metadata"]["name"],
            phase=(status := job.get("status", {})).get("phase", "Pending"),
            step=status.get("metricsStep"),
            flags={name: own.get(name) for name in differing},
            metrics=dict(status.get("metrics") or {}),
        )
        for job, own in zip(jobs, settings, strict=True)
    ]
    if by is None:
        return rows
    metrics = dict.fromkeys(name for row in rows for name in row.metrics)
    # All of them are a validation's.
    by = by if by in metrics else by.removeprefix("val_")
    if by not in metrics:
        have = f"give one of {', '.join(metrics)}" if metrics else "none has been evaluated yet"
        raise Error(f"no job has the metric {by}: {have}")
    sign, metric = 1 if (mode or natural_mode(by)) == "min" else -1, by

    def rank(row: Row) -> tuple[bool, bool, float]:
        value = row.metrics.get(metric, math.nan)
        return math.isnan(value), row.phase != "Succeeded", 0 if math.isnan(value) else sign * value

    return sorted(rows, key=rank)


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
    return flags | {name: str(value) for name, value in others.items()}
