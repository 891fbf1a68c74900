"""How many steps a search with pruning takes to reach the best accuracy of a whole grid."""

import argparse
import itertools
import math
import os
import shutil
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from pathlib import Path
from typing import Any

from figures import Figures
from testbed import FASHION_MNIST

import qnd_client
from qnd_api.progress import ProgressLine, parse_line

PROGRAM = Path(__file__).parent / "programs/tuned.py"
GRID = {"RATE": [1e-4, 1e-3, 1e-2, 1e-1], "UNITS": [32, 128, 512], "DROPOUT": [0.0, 0.25, 0.5]}
RANGES = {"RATE": "log:1e-4..1e-1", "UNITS": "log:32..512", "DROPOUT": "0..0.5"}
TRIALS = 100
TARGET = 0.5


def start(name: str, **options: Any) -> Sequence[qnd_client.Job]:
    jobs = qnd_client.run(PROGRAM.name, fit=True, name=name, max_parallel=1, **options)
    assert isinstance(jobs, qnd_client.Sweep)
    return list(jobs)


def outcome(job: qnd_client.Job) -> tuple[int, float]:
    """Its steps, and the accuracy of its model, if it has completed."""
    status = job.wait()
    assert status.phase == "Succeeded", status.message
    assert status.metrics
    values = " ".join(status.trial.values if status.trial else ())
    # A pruned trial trains on until it is stopped, and its status does not show that.
    job.follow(tail=0)
    lines = map(parse_line, job.logs().splitlines())
    steps = max(each.step for each in lines if isinstance(each, ProgressLine))
    print(job.name, status.reason, steps, status.metrics["accuracy"], values, flush=True)
    return steps, status.metrics["accuracy"] * (status.reason == "Completed")


def follow(jobs: Sequence[qnd_client.Job], budget: float) -> list[tuple[int, float]]:
    """After each job within the budget: the steps so far, and its accuracy."""
    found, spent = [], 0
    for job in itertools.takewhile(lambda _: spent < budget, jobs):
        steps, accuracy = outcome(job)
        found.append((spent := spent + steps, accuracy))
    for job in reversed(jobs):
        job.delete()
    return [each for each in found if each[0] <= budget]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--searches", type=int, default=5, help="each draws other values")
    options = parser.parse_args()
    figures = Figures(options.searches)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ |= {"FASHION_MNIST": FASHION_MNIST, "XDG_STATE_HOME": f"{folder}/.state"}
        shutil.copy(PROGRAM, ".")
        grid = start("grid", sweep=GRID)
        total = len(grid) * outcome(grid[0])[0]
        search = {"sweep": RANGES, "trials": TRIALS, "goal": "max:accuracy", "prune": True}
        sweeps = [start(f"search-{n}", **search) for n in range(options.searches)]
        with ThreadPoolExecutor(len(sweeps)) as pool:
            followed = pool.map(follow, sweeps, itertools.repeat(TARGET * total))
            best = max(accuracy for _, accuracy in follow(grid, total))
            searches = list(followed)
    figures.add("the grid's steps", total)
    figures.add("the grid's best accuracy", best)
    name = "a search's steps to that accuracy, over the grid's"
    for trials in searches:
        figures.add("a search's best accuracy", max(accuracy for _, accuracy in trials))
        figures.add(name, next((n / total for n, x in trials if x >= best), math.inf))
    figures.report([(name, figures.median(name), "<=", TARGET)], None)


if __name__ == "__main__":
    main()
