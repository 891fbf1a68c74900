"""Optuna's decisions for one trial of a sweep.

Each starts from a new study, filled from the other jobs' statuses. So a search has no state of its
own to lose, and whoever runs the jobs can take it over.
"""

import math
import warnings
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from qnd_api.job import TFQndJob
from qnd_api.metrics import Goal
from qnd_api.search.sampler import ImprovementSampler, Space
from qnd_api.spec import SearchAxis
from qnd_api.status import PRUNED, Phase

# Optuna's own numbers suit hundreds of cheap trials, and a sweep has a few dozen.
RANDOM_TRIALS = 5
UNPRUNED_TRIALS = 3
_DIGITS = 4
# In a small space, a draw may repeat another trial's.
_DRAWS = 20


def draw(job: TFQndJob, goal: Goal, others: Sequence[TFQndJob]) -> dict[str, str]:
    """A value for each name that the job searches."""
    space = _space(job)
    seed = zlib.crc32(job.metadata.name.encode())
    taken = [_values(other, space) for other in others if other.status.phase != Phase.FAILED]
    with _quiet():
        sampler = ImprovementSampler(space, n_startup_trials=RANDOM_TRIALS, seed=seed)
        study = _study(goal, space, others, sampler=sampler)
        for number in range(_DRAWS):
            if number == _DRAWS // 2:
                study.sampler = optuna.samplers.RandomSampler(seed)
            drawn = {name: _as_text(x, space[name]) for name, x in study.ask(space).params.items()}
            if drawn not in taken:
                break
    return drawn


def is_hopeless(curve: dict[str, float], goal: Goal, others: Sequence[TFQndJob]) -> bool:
    pruner = optuna.pruners.MedianPruner(n_startup_trials=UNPRUNED_TRIALS)
    create = optuna.trial.create_trial
    with _quiet():
        study = _study(goal, {}, others)
        # Optuna counts only those that got past the median, which so rises until noise decides.
        for pruned in study.get_trials(states=[TrialState.PRUNED]):
            study.add_trial(create(value=0, intermediate_values=pruned.intermediate_values))
        own = create(state=TrialState.RUNNING, intermediate_values=_steps(curve))
        return pruner.prune(study, own)


@contextmanager
def _quiet() -> Iterator[None]:
    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        optuna.logging.set_verbosity(before)


def _study(goal: Goal, space: Space, jobs: Sequence[TFQndJob], **options: Any) -> optuna.Study:
    direction = StudyDirection.MINIMIZE if goal.mode == "min" else StudyDirection.MAXIMIZE
    study = optuna.create_study(direction=direction, **options)
    for job in sorted(jobs, key=lambda job: job.metadata.name):
        # Its values may lie outside ranges that have changed since.
        with suppress(ValueError):
            if trial := _trial(job, goal, space):
                study.add_trial(trial)
    return study


def _trial(job: TFQndJob, goal: Goal, space: Space) -> FrozenTrial | None:
    """None for one that has not begun, and for one that has failed, perhaps by bad luck."""
    status, values = job.status, _values(job, space)
    if len(values) < len(space) or status.phase == Phase.FAILED:
        return None
    state, value = TrialState.RUNNING, None
    if status.reason == PRUNED:
        state = TrialState.PRUNED
    elif status.ended:
        state, value = TrialState.COMPLETE, goal.value_in(status.metrics, status.metrics_source)
        if value is None or math.isnan(value) or status.has_diverged:
            value = math.inf if goal.mode == "min" else -math.inf
    return optuna.trial.create_trial(
        state=state,
        value=value,
        params={name: _from_text(text, space[name]) for name, text in values.items()},
        distributions=space,
        intermediate_values=_steps(status.trial.curve if status.trial else {}),
    )


def _steps(curve: dict[str, float]) -> dict[int, float]:
    return {int(step): value for step, value in curve.items()}


def _values(job: TFQndJob, space: Space) -> dict[str, str]:
    return {each.key: each.value for each in job.assignments if each.key in space}


def _space(job: TFQndJob) -> Space:
    axes = job.spec.sweep.search if job.spec.sweep else None
    return {axis.name: _distribution(axis) for axis in axes or ()}


def _distribution(axis: SearchAxis) -> BaseDistribution:
    if axis.values:
        return CategoricalDistribution(axis.values)
    assert axis.low is not None
    assert axis.high is not None
    if axis.integer:
        low = math.ceil(axis.low)
        return IntDistribution(low, max(low, math.floor(axis.high)), log=axis.log)
    return FloatDistribution(axis.low, axis.high, log=axis.log)


def _as_text(value: Any, distribution: BaseDistribution) -> str:
    """Short enough to read and to type again, unless the range is too narrow for that."""
    if not isinstance(distribution, FloatDistribution):
        return str(value)
    low, high = distribution.low, distribution.high
    digits = _DIGITS + max(0, int(math.log10(max(abs(low), abs(high)) / (high - low))))
    return str(min(max(float(f"{value:.{digits}g}"), low), high))


def _from_text(text: str, distribution: BaseDistribution) -> Any:
    if isinstance(distribution, CategoricalDistribution):
        return text
    return int(text) if isinstance(distribution, IntDistribution) else float(text)
