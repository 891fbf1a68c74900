"""What large tables and large models cost, each beside its peer."""

import argparse
import functools
import itertools
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from figures import Figures, Target
from processes import run_job

PROGRAMS = Path(__file__).parent / "programs"
SHAPES = {"ps": ["ps", "worker"], "all-reduce": ["worker"]}


def table_rate(
    optimizer: str, rows: int, roles: Sequence[str], python: str = sys.executable
) -> float:
    """Steps a second, without the first second and the final save."""
    steps = 2500
    flags = [f"--rows={rows}", f"--optimizer={optimizer}", f"--train_steps={steps}"]
    command = [python, str(PROGRAMS / "table.py"), *flags]
    progress = run_job(command, roles).progress
    _, (start, first), *_, (end, last) = (each for each in progress if each[1].step < steps)
    return (last.step - first.step) / (end - start)


def tables(figures: Figures) -> list[Target]:
    targets: list[Target] = []
    for (shape, roles), optimizer in itertools.product(SHAPES.items(), ("sgd", "adagrad")):
        names = {f"{shape}, {optimizer}: {rows:,} rows": rows for rows in (10**6, 10**3)}
        figures.race(
            {n: functools.partial(table_rate, optimizer, r, roles) for n, r in names.items()}
        )
        what = f"a million rows over a thousand, {shape}, {optimizer}"
        targets.append((what, figures.ratio(*names), ">=", 0.8))
    return targets


def all_reduce_rate(python: str) -> float:
    """Steps a second of a small CNN, by `from_keras` on two tasks with a core each."""
    steps = 250
    command = [python, str(PROGRAMS / "timed_from_keras.py"), f"--train_steps={steps}"]
    progress = run_job(command, ["worker"], first_core=0).progress
    _, (start, first), *_, (end, last) = (each for each in progress if each[1].step < steps)
    return (last.step - first.step) / (end - start)


def release(figures: Figures, earlier: str) -> list[Target]:
    """Two tasks, beside those of the qnd that the Python `earlier` has."""
    works: dict[str, Callable[[str], float]] = {
        "from_keras, cnn": all_reduce_rate,
        "from_keras, table": functools.partial(table_rate, "adagrad", 10**6, ["worker"]),
    }
    targets: list[Target] = []
    for work, rate in works.items():
        pythons = {f"{work}: now": sys.executable, f"{work}: earlier": earlier}
        figures.race({name: functools.partial(rate, each) for name, each in pythons.items()})
        targets.append((f"{work}, over the earlier release", figures.ratio(*pythons), ">=", 0.95))
    return targets


def huge(figures: Figures) -> list[Target]:
    """A table of 3 GB trains, saves and evaluates on two ps, resumes on three, and is exported."""
    rows, targets = 24_000_000, list[Target]()
    for kind in ("keras", "graph"):
        command = [sys.executable, str(PROGRAMS / "table.py"), f"--kind={kind}", f"--rows={rows}"]
        command += "--optimizer=sgd", "--eval_steps=20", "--keep_checkpoint_max=1"
        with tempfile.TemporaryDirectory() as folder:
            peaks = []
            for ps in (2, 3):
                roles = ["worker", *["ps"] * ps]
                own = [*command, f"--train_steps={100 * ps}"]
                job = run_job(own, roles, folder=folder, waits_for_all=True)
                for role, peak in zip(["master", *roles], job.peak_mebibytes, strict=True):
                    figures.add(f"MiB: {kind} on {ps} ps, {role}", peak)
                peaks += job.peak_mebibytes
            exporter = run_job([*command, "--train_steps=300", "--export"], roles, folder=folder)
            figures.add(f"MiB: {kind}, the exporter", exporter.peak_mebibytes[0])
        ratio = max(peaks) / (rows * 32 * 4 / 2**20)
        targets.append((f"{kind}: any task's memory, over the table", ratio, "<=", 1))
    return targets


def large(*words: object) -> list[str]:
    return [sys.executable, str(PROGRAMS / "large.py"), *map(str, words)]


def peak(*commands: list[str]) -> float:
    """Each goes on from the one before."""
    with tempfile.TemporaryDirectory() as folder:
        return max(run_job(command, folder=folder).peak_mebibytes[0] for command in commands)


def step_times(steps: int, *flags: str) -> list[float]:
    """By the step, from 2 on. The last one's includes its save, since only then it has a line."""
    os.sync()  # Or it would pay for the writes of the run before.
    command = large("qnd", f"--train_steps={steps}", "--min_eval_frequency=0", *flags)
    reached = {report.step: at for at, report in reversed(run_job(command).progress)}
    return [0, 0, *(reached[step] - reached[step - 1] for step in range(2, steps + 1))]


def plain_save() -> float:
    """In a job of its own: after a save in the background, it would find pages that are warm."""
    *_, one, two, three, last = step_times(5)
    return last - statistics.median([one, two, three])


def pause(figures: Figures, spare_cores: int) -> float:
    """The seconds that training loses to a save, which include its share of the cores."""
    every, saves, disturbed = 8, 2, 4
    cores = [f"--num_cores={len(os.sched_getaffinity(0)) - spare_cores}"] if spare_cores else []
    times = step_times(every * (saves + 1) - 1, f"--save_checkpoints_steps={every}", *cores)
    losses = []
    for number in range(1, saves + 1):
        first, end = number * every + 1, number * every + 1 + disturbed
        # The steps around them, since the machine's speed drifts.
        calm = statistics.median([*times[first - 2 : first], *times[end : end + 2]])
        losses.append(sum(times[first:end]) - calm * disturbed)
        figures.add(f"seconds lost to save {number}, {spare_cores} spare cores", losses[-1])
    # Meanwhile the memory for the saves is taken.
    early = times[2 : every + 1]
    figures.add(
        f"seconds lost before a save, {spare_cores} spare cores", sum(early) - calm * len(early)
    )
    return statistics.mean(losses)


def pauses(figures: Figures) -> list[Target]:
    plain = "seconds of a plain save"
    names = {spare: f"seconds of pause, {spare} spare cores" for spare in (0, 1)}
    figures.race(
        {plain: plain_save} | {x: functools.partial(pause, figures, n) for n, x in names.items()}
    )
    busy, spare = (figures.ratio(name, plain) for name in names.values())
    return [
        ("pause, over a plain save", busy, "<=", 0.25),
        ("the same pause, with a core to spare", spare, "<=", 0.25),
    ]


def models(figures: Figures) -> list[Target]:
    def by_qnd(*flags: str) -> Callable[[], float]:
        return lambda: peak(*(large("qnd", f"--train_steps={n}", *flags) for n in (8, 16)))

    figures.race(
        {
            "MiB: Keras": lambda: peak(large("keras", 8), large("keras", 8)),
            "MiB: qnd": by_qnd(),
            "MiB: qnd, background": by_qnd("--save_checkpoints_steps=4"),
        }
    )
    ratio = figures.ratio
    return [
        ("memory, over Keras", ratio("MiB: qnd", "MiB: Keras"), "<=", 1.2),
        ("the same, in the background", ratio("MiB: qnd, background", "MiB: Keras"), "<=", 1.8),
    ]


def main() -> None:
    parts = {each.__name__: each for each in (tables, huge, models, pauses)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, nargs="+", default=parts)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    parser.add_argument("--earlier", metavar="PYTHON", help="only compare with this Python's qnd")
    options = parser.parse_args()
    figures = Figures(options.rounds)
    if options.earlier:
        figures.report(release(figures, options.earlier), options.json)
        return
    figures.report([each for name in options.only for each in parts[name](figures)], options.json)


if __name__ == "__main__":
    main()
