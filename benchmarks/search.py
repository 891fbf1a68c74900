"""How many steps a search with pruning takes to reach the best accuracy of a whole grid."""

import argparse
import os
import shutil
import tempfile
from collections.abc import Sequence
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
TRIALS = 60


def start(name: str, **options: Any) -> Sequence[qnd_client.Job]:
    jobs = qnd_client.run(PROGRAM.name, fit=True, name=name, max_parallel=1, **options)
    assert isinstance(jobs, qnd_client.Sweep)
    return list(jobs)


def outcome(job: qnd_client.Job) -> tuple[int, float]:
    """Its steps, and the accuracy of its model, if it has completed."""
    status = job.wait()
    assert status.phase == "Succeeded", status.message
    assert status.metrics
    values = " ".join(
        job.manifest()["spec"].get("set") or (status.trial.values if status.trial else ())
    )
    # A pruned trial trains on until it is stopped, and its status does not show that.
    job.follow(tail=0)
    lines = map(parse_line, job.logs().splitlines())
    steps = max(each.step for each in lines if isinstance(each, ProgressLine))
    print(job.name, status.reason, steps, status.metrics["accuracy"], values, flush=True)
    return steps, status.metrics["accuracy"] * (status.reason == "Completed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--searches", type=int, default=3, help="each draws other values")
    options = parser.parse_args()
    figures = Figures(options.searches)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ |= {"FASHION_MNIST": FASHION_MNIST, "XDG_STATE_HOME": f"{folder}/.state"}
        shutil.copy(PROGRAM, ".")
        steps, accuracies = zip(*map(outcome, start("grid", sweep=GRID)), strict=True)
        figures.add("the grid's steps", sum(steps))
        figures.add("the grid's best accuracy", max(accuracies))
        for number in range(options.searches):
            searching = {"sweep": RANGES, "trials": TRIALS, "goal": "max:accuracy", "prune": True}
            jobs, spent, share = start(f"search-{number}", **searching), 0, float("inf")
            for job in jobs:
                own, accuracy = outcome(job)
                spent += own
                if accuracy >= max(accuracies):
                    share = spent / sum(steps)
                if accuracy >= max(accuracies) or spent > sum(steps):
                    break
            for job in reversed(jobs):
                job.delete()
            figures.add(name := "a search's steps to that accuracy, over the grid's", share)
    figures.report([(name, figures.median(name), "<=", 0.5)], None)


if __name__ == "__main__":
    main()
