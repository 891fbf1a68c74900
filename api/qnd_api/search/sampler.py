"""An Optuna sampler that draws where a Gaussian process expects the most improvement.

In a few dozen trials it gets closer than Optuna's default, which never reaches the end of a range.
Optuna's own sampler of this kind needs PyTorch, and learns nothing from a pruned trial.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from qnd_api.search import gaussian_process
from qnd_api.search.gaussian_process import Array

Space = dict[str, BaseDistribution]

# So many are drawn anywhere, and as many again around the best few points.
_CANDIDATES, _CENTRES, _RADII = 500, 3, (0.05, 0.2)
# A pruned trial is expected to gain what the best few gained after the same epoch.
_MODEL_TRIALS = 5
_FORECAST_VARIANCE = 0.05
# In times the usual distance from the best. How much worse a disaster is does not matter.
_MOST_BEHIND = 100


class ImprovementSampler(optuna.samplers.RandomSampler):
    """It draws at random until `n_startup_trials` have a score."""

    def __init__(self, space: Space, *, n_startup_trials: int, seed: int) -> None:
        super().__init__(seed)
        self._space, self._n_startup_trials = space, n_startup_trials
        self._axes = {name: _axis(each) for name, each in space.items()}
        self._generator = np.random.default_rng(seed)

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> Space:
        return self._space

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: Space
    ) -> dict[str, Any]:
        trials = [each for each in study.get_trials(deepcopy=False) if each.number != trial.number]
        ended = [each for each in trials if each.state.is_finished()]
        values = _final_values(ended, 1 if study.direction == StudyDirection.MAXIMIZE else -1)
        if len(ended) < self._n_startup_trials or (scores := _scores(values)) is None:
            return {}
        points = self._points(ended)
        doubts = np.array([_FORECAST_VARIANCE * (x.state == TrialState.PRUNED) for x in ended])
        squares = self._squares(points, points)
        process = gaussian_process.fit(squares, scores, doubts, self._generator)
        candidates, best = self._candidates(points[np.argsort(-scores)[:_CENTRES]]), scores.max()
        if len(running := self._points([x for x in trials if not x.state.is_finished()])):
            # Taken to end as expected, so that trials which run side by side are not alike.
            expected, _ = process.predict(squares, scores, doubts, self._squares(running, points))
            points, scores = np.vstack([points, running]), np.append(scores, expected)
            doubts = np.append(doubts, np.zeros(len(running)))
            squares, best = self._squares(points, points), scores.max()
        new = self._squares(candidates, points)
        mean, deviation = process.predict(squares, scores, doubts, new)
        gains = gaussian_process.expected_improvement(mean, deviation, best)
        is_untried = new.sum(axis=2).min(axis=1) > 0
        chosen = candidates[np.where(is_untried, gains, -1).argmax()]
        return {
            name: axis.value(x) for (name, axis), x in zip(self._axes.items(), chosen, strict=True)
        }

    def _points(self, trials: Sequence[FrozenTrial]) -> Array:
        axes = self._axes.items()
        return np.array([[axis.place(x.params[name]) for name, axis in axes] for x in trials])

    def _squares(self, these: Array, those: Array) -> Array:
        squares = (these[:, None] - those) ** 2
        is_unordered = [isinstance(axis, _Choices) for axis in self._axes.values()]
        return np.where(is_unordered, squares > 0, squares)

    def _candidates(self, centres: Array) -> Array:
        rng, shape = self._generator, (_CANDIDATES, len(self._axes))
        near = rng.normal(rng.choice(centres, _CANDIDATES), rng.choice(_RADII, (_CANDIDATES, 1)))
        drawn = np.vstack([rng.random(shape), near.clip(0, 1)])
        columns = zip(self._axes.values(), drawn.T, strict=True)
        # Between two whole numbers or two choices there is nothing to try.
        return np.array([[axis.place(axis.value(x)) for x in each] for axis, each in columns]).T


class _Choices:
    """Like `_Range`, it gives each value a place from 0 to 1."""

    def __init__(self, distribution: CategoricalDistribution) -> None:
        self._choices = distribution.choices

    def place(self, value: Any) -> float:
        return (self._choices.index(value) + 0.5) / len(self._choices)

    def value(self, place: float) -> Any:
        return self._choices[min(int(place * len(self._choices)), len(self._choices) - 1)]


class _Range:
    def __init__(self, distribution: FloatDistribution | IntDistribution) -> None:
        self._distribution = distribution
        self._low, self._high = self._scaled(distribution.low), self._scaled(distribution.high)

    def _scaled(self, value: float) -> float:
        return math.log(value) if self._distribution.log else value

    def place(self, value: float) -> float:
        return (self._scaled(value) - self._low) / ((self._high - self._low) or 1)

    def value(self, place: float) -> float:
        of = self._distribution
        scaled = self._low + float(place) * (self._high - self._low)
        value = math.exp(scaled) if of.log else scaled
        return min(max(round(value) if isinstance(of, IntDistribution) else value, of.low), of.high)


def _axis(distribution: BaseDistribution) -> _Choices | _Range:
    if isinstance(distribution, CategoricalDistribution):
        return _Choices(distribution)
    assert isinstance(distribution, FloatDistribution | IntDistribution)
    return _Range(distribution)


def _final_values(trials: Sequence[FrozenTrial], sign: int) -> Array:
    """Higher is better. A pruned trial's is a forecast, and NaN where none can be made."""
    completed = [
        (sign * each.value, np.array(sorted(each.intermediate_values.items())).T)
        for each in trials
        if each.state == TrialState.COMPLETE and each.value is not None and each.intermediate_values
    ]
    models = sorted(completed, key=lambda each: -each[0])[:_MODEL_TRIALS]

    def forecast(trial: FrozenTrial) -> float:
        if (step := trial.last_step) is None:
            return math.nan
        gains = [final - sign * float(np.interp(step, *curve)) for final, curve in models]
        gains = list(filter(math.isfinite, gains))
        return sign * trial.intermediate_values[step] + float(np.median(gains or [math.nan]))

    return np.array([forecast(x) if x.value is None else sign * x.value for x in trials])


def _scores(values: Array) -> Array | None:
    """On a scale that a few disasters do not flatten. None if all are alike."""
    is_finite = np.isfinite(values)
    if not is_finite.any():
        return None
    behind = values[is_finite].max() - np.where(is_finite, values, values[is_finite].min())
    usual = np.median(behind[behind > 0]) if behind.any() else 1
    scores = -np.log1p(np.minimum(behind / usual, _MOST_BEHIND)) - ~is_finite
    return np.asarray((scores - scores.mean()) / scores.std()) if scores.any() else None
