"""What a search draws next, given the trials so far."""

import math

import numpy as np
import optuna
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState, create_trial

from qnd_api.search.gaussian_process import GaussianProcess, expected_improvement
from qnd_api.search.sampler import ImprovementSampler

LINE = {"x": FloatDistribution(0, 1)}
SEEDS = range(5)


def study_of(space, seed, direction="minimize"):
    sampler = ImprovementSampler(space, n_startup_trials=5, seed=seed)
    return optuna.create_study(sampler=sampler, direction=direction)


def searched(space, seed, trials, loss):
    study = study_of(space, seed)
    for _ in range(trials):
        study.tell(trial := study.ask(space), loss(**trial.params))
    return study


def add(study, x, *curve, is_pruned=False):
    end = {"state": TrialState.PRUNED} if is_pruned else {"value": curve[-1]}
    values = dict(enumerate(curve, 1))
    study.add_trial(
        create_trial(params={"x": x}, distributions=LINE, intermediate_values=values, **end)
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_a_search_finds_a_best_that_lies_at_the_end_of_a_range(seed):
    space = {"rate": FloatDistribution(1e-5, 1, log=True), "units": IntDistribution(8, 4096)}

    study = searched(space, seed, 25, lambda rate, units: (math.log10(rate) + 3) ** 2 - units / 2e3)

    assert study.best_params == {"rate": pytest.approx(1e-3, rel=0.5), "units": 4096}


@pytest.mark.parametrize("disaster", [1e30, math.inf])
@pytest.mark.parametrize("seed", SEEDS)
def test_disasters_do_not_hide_small_differences(seed, disaster):
    study = searched(LINE, seed, 15, lambda x: disaster if x > 0.7 else 1e-6 * (x - 0.3) ** 2)

    assert study.best_params["x"] == pytest.approx(0.3, abs=0.01)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("seed", SEEDS)
def test_a_pruned_trial_is_judged_by_where_it_would_have_ended(seed, sign):
    """Its first epoch is far from any last one, and still tells on which side to look."""
    study = study_of(LINE, seed, "minimize" if sign > 0 else "maximize")
    for x in (0, 0.1, 0.9, 1):
        add(study, x, sign * 11, sign * 1)
    for x, first in ((0.2, 10.6), (0.3, 10.5), (0.4, 10.8), (0.6, 12), (0.7, 13), (0.8, 12)):
        add(study, x, sign * first, is_pruned=True)

    assert 0.2 < study.ask(LINE).params["x"] < 0.4


@pytest.mark.parametrize("seed", SEEDS)
def test_trials_that_run_side_by_side_differ(seed):
    study = study_of(LINE, seed)
    for x, loss in ((0, 3), (0.25, 1), (0.5, 3), (0.75, 1), (1, 3)):
        add(study, x, loss)

    first, second = (study.ask(LINE).params["x"] for _ in range(2))

    assert abs(first - second) > 0.02


ODD_SPACE = {
    "only": CategoricalDistribution(["one"]),
    "fixed": IntDistribution(3, 3),
    "kind": CategoricalDistribution(["a", "b"]),
    "depth": IntDistribution(1, 3, log=True),
    "tiny": FloatDistribution(1e-300, 1e-290, log=True),
}


@pytest.mark.filterwarnings("ignore")
@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(["tell", "prune", "leave"]), st.floats()), min_size=7))
def test_any_history_gives_values_within_the_space(history):
    study = study_of(ODD_SPACE, 0)
    for action, value in history[:15]:
        trial = study.ask(ODD_SPACE)

        assert trial.params["depth"] in (1, 2, 3)
        assert 1e-300 <= trial.params["tiny"] <= 1e-290
        trial.report(value, 1)
        if action == "tell":
            study.tell(trial, math.inf if math.isnan(value) else value)
        elif action == "prune":
            study.tell(trial, state=TrialState.PRUNED)


def test_a_process_is_sure_at_its_points_and_falls_back_to_its_prior_far_away():
    points, scores = np.array([0.0, 1.0]), np.array([1.0, -1.0])
    squares, new = ((x[:, None, None] - points[:, None]) ** 2 for x in (points, np.array([0, 99])))
    process = GaussianProcess(lengths=np.ones(1), noise=1e-9)

    mean, deviation = process.predict(squares, scores, np.zeros(2), new)

    assert mean == pytest.approx([1, 0], abs=1e-6)
    assert deviation == pytest.approx([0, math.sqrt(2)], abs=1e-4)


def test_expected_improvement_is_the_mean_gain_over_the_best():
    mean, deviation = np.array([-1, 0.5, 2]), np.array([2, 1, 0.1])
    draws = np.random.default_rng(0).normal(mean, deviation, (200_000, 3))

    gains = expected_improvement(mean, deviation, 0.5)

    assert gains == pytest.approx(np.maximum(draws - 0.5, 0).mean(axis=0), abs=0.005)
