"""What a script does that bears on its result, and the result that follows from it.

A model is known by its weights, so it does not matter how the script gets its best one back.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

from qnd_api.metrics import PREFIXES, TEST, TRAINING, VALIDATION, MetricsSource


class EventKind(StrEnum):
    EPOCH = "epoch"
    RETURN = "return"
    EVALUATE = "evaluate"
    SAVE = "save"
    REPORT = "report"


@dataclass(kw_only=True)
class ScriptEvent:
    """A save holds those of its call as JSON."""

    kind: str
    step: int
    # The model's name, and a checksum for each of its weights.
    model: str = ""
    weights: Sequence[int] = ()
    # Of a save: those of the weights that training changes.
    trainable: Sequence[int] = ()
    file: str = ""
    # Of that file, or of a part of that folder.
    part: str = ""
    size: int = 0
    digest: str = ""
    fit: int | None = None
    epoch: int | None = None
    training: dict[str, float] = field(default_factory=dict)
    # Of an epoch's validation, or of the script's own `evaluate`.
    measured: dict[str, float] = field(default_factory=dict)
    reported: dict[str, float] = field(default_factory=dict)

    def is_scored_by(self, other: "ScriptEvent") -> bool:
        """Also as a part, such as a GAN's generator, or with preprocessing put before it."""
        ours, theirs = set(self.weights), set(other.weights)
        is_wrapped = self.kind == EventKind.SAVE and set(self.trainable) <= theirs <= ours
        return bool(ours and theirs) and (ours <= theirs or is_wrapped)


class JobResult(NamedTuple):
    step: int
    metrics: dict[str, float]
    source: MetricsSource
    reported: dict[str, float]


def result_of(
    events: Sequence[ScriptEvent], step: int, is_kept: Callable[[str], bool]
) -> JobResult:
    """`step` is the job's last, and `is_kept` tells the files that reach its output."""
    reports = _of_kind(events, EventKind.REPORT)
    reported = {name: value for each in reports for name, value in each.reported.items()}
    if (model := _delivered(events, step, is_kept)) is None:
        return JobResult(step, {}, MetricsSource(), reported)
    test = _last(filter(model.is_scored_by, _of_kind(events, EventKind.EVALUATE)))
    epoch = exact = _last(filter(model.is_scored_by, _of_kind(events, EventKind.EPOCH)))
    if not (test or (exact and exact.measured)):
        epoch = _nearest_epoch(events, exact or model)
    step, data, metrics = model.step, None, dict[str, float]()
    if epoch:
        step, reported = epoch.step, epoch.reported | reported
        data, metrics = (
            (VALIDATION, epoch.measured) if epoch.measured else (TRAINING, epoch.training)
        )
    if test and data == VALIDATION:
        metrics = metrics | _prefixed(TEST, test.measured)
    elif test:
        data, metrics = TEST, test.measured
    source = MetricsSource(
        fit=epoch.fit if epoch else None,
        epoch=epoch.epoch if epoch else None,
        data=data,
        file=model.file or None,
        stale=epoch is not exact or None,
    )
    return JobResult(step, metrics, source, reported)


def _delivered(
    events: Sequence[ScriptEvent], step: int, is_kept: Callable[[str], bool]
) -> ScriptEvent | None:
    """Of the saved models the one that the script evaluated last, or else the newest."""
    newest = {each.file: each for each in _of_kind(events, EventKind.SAVE)}
    saves = [each for each in events if newest.get(each.file) is each and is_kept(each.file)]
    if saves:
        test = _last(_of_kind(events, EventKind.EVALUATE))
        return _last(each for each in saves if test and each.is_scored_by(test)) or saves[-1]
    held = _last(_of_kind(events, EventKind.RETURN, EventKind.EVALUATE))
    # The script's own loop may have trained another since.
    return held if held and held.step == step else None


def _nearest_epoch(events: Sequence[ScriptEvent], until: ScriptEvent) -> ScriptEvent | None:
    """For weights that were never validated: the last validation in the fit that made them."""
    before = events[: next(at for at, each in enumerate(events) if each is until) + 1]
    # The copy of a file comes later than the weights in it.
    epochs = [each for each in _of_kind(before, EventKind.EPOCH) if each.step <= until.step]
    own = [each for each in epochs if each.model == until.model]
    return _last(each for each in own if each.measured and each.fit == own[-1].fit) or _last(own)


def rows_of(events: Sequence[ScriptEvent]) -> Iterator[dict[str, Any]]:
    """For the job's history."""
    for each in _of_kind(events, EventKind.EPOCH, EventKind.EVALUATE, EventKind.REPORT):
        place = {"fit": each.fit, "epoch": each.epoch, "step": each.step}
        data = TEST if each.kind == EventKind.EVALUATE else VALIDATION
        yield place | each.training | _prefixed(data, each.measured) | each.reported | place


def _prefixed(data: str, metrics: dict[str, float]) -> dict[str, float]:
    return {PREFIXES[data] + name: value for name, value in metrics.items()}


def _of_kind(events: Sequence[ScriptEvent], *kinds: EventKind) -> list[ScriptEvent]:
    return [each for each in events if each.kind in kinds]


def _last(events: Collection[ScriptEvent] | Iterator[ScriptEvent]) -> ScriptEvent | None:
    return [None, *events][-1]
