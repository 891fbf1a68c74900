"""The log lines through which a task reports to people and to the operator at once.

qnd: step=1200 steps=5000 loss=0.412 examples_per_second=38000 checkpoint=1000 resumed_from=500
qnd: evaluated step=1000 accuracy=0.84 loss=0.45 (fit 1, epoch 4, validation data)
qnd: round=3 tasks=2 crashes=1 blame=worker-1 exit_code=137 attempt=5c1e07a2
"""

import dataclasses
import hashlib
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from qnd_api.metrics import MetricsSource, as_metrics, as_number
from qnd_api.usage import UsageLine

MAX_STEP = 2**63 - 1

_LINE = re.compile(r"(?:^|\s)qnd: (?P<evaluated>evaluated )?(?P<pairs>step=.*)")
_ROUND = re.compile(
    r"(?:^|\s)qnd: round=(?P<round>[0-9]{1,9}) tasks=(?P<tasks>[0-9]{1,3})"
    r" crashes=(?P<crashes>[0-9]{1,9})"
    r"(?: blame=(?P<blame>[a-z]{1,9}-[0-9]{1,3}) exit_code=(?P<exit_code>[0-9]{1,3}))?"
    r"(?: attempt=(?P<attempt>\w{1,64}))?\s*$"
)


@dataclass(frozen=True, kw_only=True)
class ProgressLine:
    step: int
    steps: int | None = None
    loss: float | None = None
    examples_per_second: float | None = None
    # Repeated on every line, so that the log's tail is enough to learn them.
    checkpoint: int | None = None
    resumed_from: int | None = None
    tasks_needed: int | None = None
    crashes: int | None = None
    attempt: str | None = None
    # Of the time, by what it is spent waiting for. They are for people, and are not read back.
    shares: Mapping[str, float] = field(default_factory=dict, compare=False)

    def __str__(self) -> str:
        rate = self.examples_per_second
        pairs = {
            "step": self.step,
            "steps": self.steps,
            "loss": None if self.loss is None else f"{self.loss:.4g}",
            "examples_per_second": None if rate is None else f"{rate:.{0 if rate >= 10 else 2}f}",
            **{name: f"{share:.0%}" for name, share in self.shares.items()},
            "checkpoint": self.checkpoint,
            "resumed_from": self.resumed_from,
            "tasks_needed": self.tasks_needed,
            "crashes": self.crashes,
            "attempt": self.attempt,
        }
        return "qnd: " + " ".join(f"{k}={v}" for k, v in pairs.items() if v is not None)


@dataclass(frozen=True, kw_only=True)
class EvaluationLine:
    step: int
    metrics: Mapping[str, float]
    source: MetricsSource | None = None

    def __str__(self) -> str:
        pairs = (f"{re.sub(r'[ =]', '_', k)}={v:.6g}" for k, v in self.metrics.items())
        source = self.source.in_a_line if self.source else ""
        return " ".join([f"qnd: evaluated step={self.step}", *pairs, source]).rstrip()


@dataclass(frozen=True, kw_only=True)
class RoundLine:
    """With `restartInPlace`, the leader's supervisor prints it whenever it starts the tasks."""

    round: int
    tasks: int
    # All that this supervisor has restarted after, but lost pods: the planner sees those itself.
    crashes: int = 0
    blame: str | None = None
    exit_code: int | None = None
    attempt: str | None = None

    def __str__(self) -> str:
        return "qnd: " + " ".join(f"{k}={v}" for k, v in vars(self).items() if v is not None)


Line = ProgressLine | EvaluationLine | RoundLine | UsageLine
# The field of a `TaskState` that holds the last line of each kind.
FIELDS = {
    ProgressLine: "progress",
    EvaluationLine: "evaluation",
    RoundLine: "round",
    UsageLine: "usage",
}


def attempt_tag(attempt_id: str) -> str:
    """What tells a line of qnd's own from the same words in a program's output."""
    return hashlib.sha256(attempt_id.encode()).hexdigest()[:8]


def read_report(line: str, attempt_id: str) -> Line | None:
    """For the planner. Any program may report its progress, but only qnd its crashes."""
    report = parse_line(line)
    if not isinstance(report, ProgressLine | RoundLine) or report.attempt == attempt_tag(
        attempt_id
    ):
        return report
    return dataclasses.replace(report, crashes=None) if isinstance(report, ProgressLine) else None


def parse_line(line: str) -> Line | None:
    """Read one log line. Any program may have printed it, so bad values are dropped."""
    if found := _ROUND.search(line):
        return RoundLine(
            round=int(found["round"]),
            tasks=int(found["tasks"]),
            crashes=int(found["crashes"]),
            blame=found["blame"],
            exit_code=as_step(found["exit_code"]),
            attempt=found["attempt"],
        )
    match = _LINE.search(line)
    if match is None:
        return UsageLine.parse(line)
    pairs: dict[str, str] = {}
    for name, equals, value in (pair.partition("=") for pair in match["pairs"].split()):
        # The first of a name wins, so that a metric named "step" cannot replace the step.
        if equals:
            pairs.setdefault(name, value)
    step = as_step(pairs.pop("step"))
    if step is None:
        return None
    if match["evaluated"]:
        return EvaluationLine(
            step=step, metrics=as_metrics(pairs), source=MetricsSource.of_line(line)
        )
    rate = as_number(pairs.get("examples_per_second"))
    return ProgressLine(
        step=step,
        steps=as_step(pairs.get("steps")),
        loss=as_number(pairs.get("loss")),
        examples_per_second=rate if rate is None or math.isfinite(rate) else None,
        checkpoint=as_step(pairs.get("checkpoint")),
        resumed_from=as_step(pairs.get("resumed_from")),
        tasks_needed=as_step(pairs.get("tasks_needed")),
        crashes=as_step(pairs.get("crashes")),
        attempt=pairs.get("attempt"),
    )


def as_step(value: object) -> int | None:
    text = "" if isinstance(value, list | dict) else str(value)
    return int(text) if re.fullmatch(r"[0-9]{1,19}", text) and int(text) <= MAX_STEP else None
