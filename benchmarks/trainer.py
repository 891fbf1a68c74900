"""The trainer beside its peers, in examples a second, on Fashion-MNIST in TFRecords.

A rate runs from a program's first progress line to its last, so start-up is left out of it.
"""

import argparse
import functools
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from figures import Figures, Target
from processes import run_job
from testbed import ROOT, write_fashion_mnist

from qnd_api.progress import EvaluationLine, parse_line

BATCH = 64
DENSE, CNN = ROOT / "examples/mnist_simple.py", ROOT / "examples/fashion_keras.py"
PEERS = ROOT / "benchmarks/peers.py"


class Track:
    def __init__(self, figures: Figures, data: Path) -> None:
        self._figures, self._data = figures, data

    def qnd(self, script: Path, steps: int) -> list[str]:
        files = [f"--train_file={self._data}/train-*", f"--eval_file={self._data}/eval-*"]
        # At a rate that is still high, accuracy swings by 0.02 from one step to the next.
        decay = [f"--decay_steps={steps}"] if script == CNN else []
        return [sys.executable, str(script), f"--train_steps={steps}", *decay, *files]

    def peer(self, name: str, steps: int, python: str = sys.executable) -> list[str]:
        return [python, str(PEERS), name, str(self._data), str(steps)]

    def race(self, work: str, commands: dict[str, list[str]], roles: Sequence[str] = ()) -> None:
        rate = functools.partial(self._rate, roles=roles)
        named = {f"{work}: {name}": command for name, command in commands.items()}
        self._figures.race({name: functools.partial(rate, name, c) for name, c in named.items()})

    def _rate(self, name: str, command: list[str], roles: Sequence[str]) -> float:
        chief = run_job(command, roles)
        for _, line in chief.log:
            if isinstance(report := parse_line(line), EvaluationLine):
                self._figures.add(f"{name}, accuracy", report.metrics["accuracy"])
        (start, first), *_, (end, last) = chief.progress
        replicas = 2 if list(roles) == ["worker"] else 1
        return (last.step - first.step) * BATCH * replicas / (end - start)

    def peak_mebibytes(self, steps: int, copies: int) -> float:
        with tempfile.TemporaryDirectory() as folder:
            for copy in range(copies):
                for file in self._data.glob("train-*"):
                    Path(folder, f"{file.name}-{copy}").symlink_to(file)
            command = [sys.executable, str(DENSE), f"--train_steps={steps}", "--train_file=train-*"]
            return run_job(command, folder=folder).peak_mebibytes[0]


def beside_the_bare_step(figures: Figures, track: Track, others: dict[str, list[str]]) -> Target:
    bare = track.peer("bare_step", 6000)
    alone = {"qnd": track.qnd(DENSE, 6000), "bare step": bare}
    alone["bare step on one thread"] = ["env", "TF_NUM_INTRAOP_THREADS=1", *bare]
    track.race("alone", alone | others)
    return "alone, over the bare step", figures.ratio("alone: qnd", "alone: bare step"), ">=", 0.85


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--old-python",
        help="one with tensorflow-cpu 2.15; without it, only the bare step is a peer",
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    options = parser.parse_args()
    figures, old = Figures(options.rounds), options.old_python

    with tempfile.TemporaryDirectory() as data:
        write_fashion_mnist(Path(data))
        track = Track(figures, Path(data))
        if not old:
            figures.report([beside_the_bare_step(figures, track, {})], options.json)
            return
        qnd, peer = track.qnd, track.peer
        others = {"Estimator": peer("estimator", 6000, old), "Keras": peer("keras_dense", 6000)}
        over_the_bare_step = beside_the_bare_step(figures, track, others)
        on_ps = {"qnd": qnd(DENSE, 1500), "Estimator": peer("estimator", 1500, old)}
        track.race("ps", on_ps | {"bare session": peer("bare_session", 1500)}, ["ps", "worker"])
        track.race("CNN", {"qnd": qnd(CNN, 800), "fit": peer("keras_cnn", 800)})
        track.race(
            "all-reduce", {"qnd": qnd(CNN, 500), "by hand": peer("all_reduce", 500)}, ["worker"]
        )
        figures.add("MiB", track.peak_mebibytes(3000, 1))
        figures.add("MiB at ten times the data and steps", track.peak_mebibytes(30000, 10))

    ratio = figures.ratio
    targets = [
        ("alone, over the 2.15 Estimator", ratio("alone: qnd", "alone: Estimator"), ">=", 6),
        ("alone, over tuned Keras", ratio("alone: qnd", "alone: Keras"), ">=", 1.15),
        over_the_bare_step,
        ("on ps, over the 2.15 Estimator", ratio("ps: qnd", "ps: Estimator"), ">=", 3),
        ("on ps, over a bare session", ratio("ps: qnd", "ps: bare session"), ">=", 0.9),
        ("CNN, over tuned fit", ratio("CNN: qnd", "CNN: fit"), ">=", 1),
        (
            "all-reduce, over a loop by hand",
            ratio("all-reduce: qnd", "all-reduce: by hand"),
            ">=",
            1.15,
        ),
        (
            "memory, ten times over once",
            ratio("MiB at ten times the data and steps", "MiB"),
            "<=",
            1.05,
        ),
    ]
    figures.report(targets, options.json)


if __name__ == "__main__":
    main()
