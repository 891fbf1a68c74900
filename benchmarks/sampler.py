"""How close a sweep's sampler gets to known minima, beside Optuna's default and chance."""

import argparse
import math
import random
import statistics
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from qnd_api.search.sampler import ImprovementSampler, Space
from qnd_api.search.study import RANDOM_TRIALS

Values = dict[str, Any]
TRIALS = 30


def cube(axes: int, low: float, high: float) -> Space:
    return {f"x{n}": FloatDistribution(low, high) for n in range(axes)}


def branin(at: Values) -> float:
    x, y = 15 * at["x0"] - 5, 15 * at["x1"]
    valley = y - 5.1 * x**2 / (4 * math.pi**2) + 5 * x / math.pi - 6
    return float(valley**2 + 10 * (1 - 1 / (8 * math.pi)) * (math.cos(x) + 1))


def styblinski_tang(at: Values) -> float:
    return float(sum((x**4 - 16 * x**2 + 5 * x) / 2 + 39.16617 for x in at.values()))


def bowl(at: Values) -> float:
    return float(sum((x - (n + 1) / (len(at) + 1)) ** 2 for n, x in enumerate(at.values())))


def tuning(at: Values) -> float:
    """Each optimizer has a best rate of its own, and diverges far above it."""
    best_rate, floor = {"sgd": (-1.5, 0.2), "adam": (-3, 0), "lion": (-4, 0.1)}[at["optimizer"]]
    if (off := math.log10(at["rate"]) - best_rate) > 1.5:
        return math.inf
    return float(floor + off**2 / 4 + abs(at["depth"] - 3) / 10 + (at["activation"] != "c") / 5)


TUNING: Space = {
    "rate": FloatDistribution(1e-5, 1, log=True),
    "optimizer": CategoricalDistribution(["sgd", "adam", "lion"]),
    "depth": IntDistribution(1, 8),
    "activation": CategoricalDistribution(list("abcd")),
}
# Each has a minimum of 0. The number is the deviation of the noise on its values.
PROBLEMS: dict[str, tuple[Callable[[Values], float], Space, float]] = {
    "Branin, 2 axes": (branin, cube(2, 0, 1), 0),
    "the same among 8 axes": (branin, cube(8, 0, 1), 0),
    "Styblinski-Tang, 4 axes": (styblinski_tang, cube(4, -5, 5), 0),
    "a bowl, 10 axes": (bowl, cube(10, 0, 1), 0),
    "a noisy bowl, 4 axes": (bowl, cube(4, 0, 1), 0.05),
    "choices and divergence, 4 axes": (tuning, TUNING, 0.02),
}
SAMPLERS: dict[str, Callable[[Space, int], optuna.samplers.BaseSampler]] = {
    "qnd": lambda space, seed: ImprovementSampler(space, n_startup_trials=RANDOM_TRIALS, seed=seed),
    "TPE": lambda _, seed: optuna.samplers.TPESampler(
        n_startup_trials=RANDOM_TRIALS, multivariate=True, constant_liar=True, seed=seed
    ),
    "random": lambda _, seed: optuna.samplers.RandomSampler(seed),
}


def regret(problem: str, sampler: str, seed: int, parallel: int) -> float:
    """The true value of the trial that seemed best."""
    function, space, noise = PROBLEMS[problem]
    study, rng = optuna.create_study(sampler=SAMPLERS[sampler](space, seed)), random.Random(seed)
    running = deque(study.ask(space) for _ in range(parallel))
    for _ in range(TRIALS):
        trial = running.popleft()
        study.tell(trial, function(trial.params) + rng.gauss(0, noise))
        running.append(study.ask(space))
    return function(study.best_params)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=30)
    parser.add_argument("--parallel", type=int, default=2, help="trials that run at once")
    options = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    seconds = dict.fromkeys(SAMPLERS, 0.0)
    print(f"{'median distance from the minimum':34}", *(f"{name:>8}" for name in SAMPLERS))
    for problem in PROBLEMS:
        medians = []
        for sampler in SAMPLERS:
            seconds[sampler] -= time.process_time()
            found = [regret(problem, sampler, n, options.parallel) for n in range(options.seeds)]
            seconds[sampler] += time.process_time()
            medians.append(statistics.median(found))
        print(f"{problem:34}", *(f"{each:8.3g}" for each in medians), flush=True)
    draws = len(PROBLEMS) * options.seeds * (TRIALS + options.parallel)
    print(f"{'CPU ms for a draw':34}", *(f"{1e3 * x / draws:8.2g}" for x in seconds.values()))


if __name__ == "__main__":
    main()
