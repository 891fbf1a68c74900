"""Gaussian process regression, for a few dozen noisy scores with a variance of about one."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

_VARIANCE = 2.0
# The hyperparameters' log-normal priors: their medians, and the deviations of their logarithms.
_LENGTH_PER_ROOT_AXIS, _LENGTH_SPREAD = 0.4, 0.9
_NOISE, _NOISE_SPREAD = 0.05, 1.2
# They are fitted by random steps of these sizes, which needs no gradients.
_STEP_SIZES = np.geomspace(1, 0.2, 64)


@dataclass(frozen=True, kw_only=True)
class GaussianProcess:
    """Points come as their squared distances along each axis, in an array of three dimensions."""

    lengths: Array
    noise: float

    def covariance(self, squares: Array) -> Array:
        """Matérn 5/2."""
        distance = np.sqrt(5 * squares @ self.lengths**-2)
        return np.asarray(_VARIANCE * (1 + distance + distance**2 / 3) * np.exp(-distance))

    def log_likelihood(self, squares: Array, scores: Array, doubts: Array) -> float:
        """Up to a constant. `doubts` are variances that the scores have beyond the noise."""
        known = self._noisy(squares, doubts)
        return float(-(scores @ np.linalg.solve(known, scores) + np.linalg.slogdet(known)[1]) / 2)

    def predict(
        self, squares: Array, scores: Array, doubts: Array, new: Array
    ) -> tuple[Array, Array]:
        """The mean and the deviation at each `new` point, which comes as its distances to these."""
        cross = self.covariance(new)
        weights = np.linalg.solve(self._noisy(squares, doubts), cross.T).T
        variance = _VARIANCE - (weights * cross).sum(axis=1)
        return weights @ scores, np.sqrt(np.maximum(variance, 1e-12))

    def _noisy(self, squares: Array, doubts: Array) -> Array:
        return self.covariance(squares) + np.diag(self.noise + doubts)


def fit(squares: Array, scores: Array, doubts: Array, rng: np.random.Generator) -> GaussianProcess:
    """The most probable that it finds."""
    axes = squares.shape[-1]

    def process(at: Array) -> GaussianProcess:
        lengths = _LENGTH_PER_ROOT_AXIS * math.sqrt(axes) * np.exp(_LENGTH_SPREAD * at[1:])
        return GaussianProcess(lengths=lengths, noise=_NOISE * math.exp(_NOISE_SPREAD * at[0]))

    def log_posterior(at: Array) -> float:
        return process(at).log_likelihood(squares, scores, doubts) - float(at @ at) / 2

    best = np.zeros(axes + 1)
    highest = log_posterior(best)
    for size in _STEP_SIZES:
        if (value := log_posterior(at := rng.normal(best, size))) > highest:
            best, highest = at, value
    return process(best)


def expected_improvement(mean: Array, deviation: Array, best: float) -> Array:
    ahead = (mean - best) / deviation
    chance = np.vectorize(math.erfc)(-ahead / math.sqrt(2)) / 2
    return np.asarray(deviation * (ahead * chance + np.exp(-(ahead**2) / 2) / math.sqrt(math.tau)))
