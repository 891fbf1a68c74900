"""The steps that a script with a long preamble keeps under faults, beside an earlier release."""

import itertools
import math
import re
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from faults import FAULTS
from figures import Target
from runs import ENDLESS, LEADER, QND, LocalRun, fit_job
from testbed import wait_until

PREAMBLE_SECONDS, STEP_SECONDS = 20, 0.2
METHOD = f"""\
Each job is steady.py under `qnd run --fit`, on a leader and two workers with minReplicas 0. The
script first sleeps {PREAMBLE_SECONDS} s, which stands for loading data. A step then lasts until \
the next tick of a
{STEP_SECONDS} s clock, which stands for an accelerator. So the undisturbed rate is the same with \
any number of
tasks, and is measured beside the others. A fault is SIGKILL to a trainer. Goodput is the steps
that a job gets further, over the undisturbed job's: a step that is done again counts once.
Times come from the script's own stamps. The next step may wait up to one tick, and a pause is the
time between two steps less one tick. A time of inf means that the job got no further by the end.
"""
_WARM_UP_STEPS = 10
# So that the rows' newcomers do not all start at once.
_STAGGER_SECONDS = 2.3
# Around the line that tells of an arrival: the copy comes before it, and the first step after.
_BEFORE_SECONDS, _AFTER_SECONDS = 2, 4
_STAMP = re.compile(r"took step (\d+) at ([\d.]+)")


@dataclass(frozen=True)
class Row:
    name: str
    seconds_apart: float
    victims: Sequence[str]
    target: float


ROWS = (
    Row("a fault a minute, followers", 60, ("worker-0", "worker-1"), 0.97),
    Row("a fault a minute, the leader too", 60, ("worker-0", LEADER, "worker-1"), 0.97),
    Row("a fault every 15 s, followers", 15, ("worker-0", "worker-1"), 0.9),
)


def _steps(job: LocalRun) -> dict[int, float]:
    """When each was first done."""
    stamps = [found for line in job.lines if (found := _STAMP.search(line))]
    return dict(sorted({int(each[1]): float(each[2]) for each in reversed(stamps)}.items()))


def _gained(job: LocalRun, began: float, ended: float) -> int:
    steps = _steps(job)
    first, last = (max(n for n, at in steps.items() if at <= by) for by in (began, ended))
    return last - first


def _kill(job: LocalRun, victim: str) -> bool:
    """Also true if the job has given up."""
    return bool(job.ending() or FAULTS["kill trainer"](job, victim))


def _strike(job: LocalRun, row: Row, first: float, ended: float) -> list[tuple[float, str]]:
    faults = []
    for number, victim in enumerate(itertools.cycle(row.victims)):
        if (due := first + number * row.seconds_apart) >= ended:
            break
        time.sleep(max(0, due - time.time()))
        wait_until(partial(_kill, job, victim), f"{victim} to run", poll=0.1)
        if job.ending():
            break
        faults.append((time.time(), victim))
        job.log(f"FAULT kill trainer {victim}")
    return faults


def _to_next_step(job: LocalRun, fault: float) -> float:
    """A step of the fault's own tick may have had its sums before it."""
    tick = math.ceil(fault / STEP_SECONDS) * STEP_SECONDS
    return next((at for at in _steps(job).values() if at > tick), math.inf) - fault


def _pauses(job: LocalRun, start: float, end: float, faults: Sequence[float] = ()) -> list[float]:
    """Those that reach into this span, and that no fault has caused."""
    return [
        after - before - STEP_SECONDS
        for before, after in itertools.pairwise(_steps(job).values())
        if after > start and before < end
        if not any(before - STEP_SECONDS < at < after for at in faults)
    ]


def _describe(job: LocalRun, faults: Sequence[tuple[float, str]]) -> float:
    """Returns the longest wait after a follower's loss."""
    waits = {at: _to_next_step(job, at) for at, _ in faults}
    print("  s to the next step:", ", ".join(f"{task} {waits[at]:.2f}" for at, task in faults))
    pauses = [
        max(_pauses(job, at - _BEFORE_SECONDS, at + _AFTER_SECONDS, list(waits)), default=0)
        for at, _ in job.arrivals
        if at > min(waits)
    ]
    if pauses:
        listed = ", ".join(f"{each:.2f}" for each in pauses)
        print(f"  s of pause at each arrival: {listed}; the longest {max(pauses):.2f}")
    return max(waits[at] for at, task in faults if task != LEADER)


def goodput(folder: Path, earlier: Path | None, minutes: float) -> list[Target]:
    print(METHOD, flush=True)
    flags = f"--preamble-secs={PREAMBLE_SECONDS}", f"--step-secs={STEP_SECONDS}", "--print-steps"
    spec = fit_job(ENDLESS, *flags, replicas=2, minReplicas=0)
    releases = {"now": QND} | ({"earlier": earlier.with_name("qnd")} if earlier else {})
    with ExitStack() as stack:

        def start(qnd: Path) -> LocalRun:
            return stack.enter_context(closing(LocalRun(spec, folder, qnd)))

        calm = start(QND)
        jobs = {(row, name): start(qnd) for row in ROWS for name, qnd in releases.items()}

        def are_warm() -> bool:
            everyone = calm, *jobs.values()
            assert not (endings := [*filter(None, (job.ending() for job in everyone))]), endings
            return all(len(_steps(job)) > _WARM_UP_STEPS for job in everyone)

        wait_until(are_warm, "all jobs to train")
        ended = (began := time.time()) + 60 * minutes
        with ThreadPoolExecutor(len(jobs)) as pool:
            faults = [
                pool.submit(_strike, job, row, began + 1 + number * _STAGGER_SECONDS, ended)
                for number, ((row, _), job) in enumerate(jobs.items())
            ]
        # A little longer, so that the last fault has its next step.
        time.sleep(max(0, ended - time.time()) + 2)
        whole, noise = _gained(calm, began, ended), _pauses(calm, began, ended)
        print(
            f"undisturbed: {whole} steps in {60 * minutes:.0f} s, longest pause {max(noise):.2f} s"
        )
        targets: list[Target] = []
        for ((row, name), job), struck in zip(jobs.items(), faults, strict=True):
            kept = (steps := _gained(job, began, ended)) / whole
            print(f"{row.name}, {name} ({job.name}): {steps} steps, goodput {kept:.3f}")
            wait = _describe(job, struck.result())
            if ending := job.ending():
                print(" ", ending.strip())
            if name == "now":
                targets.append((row.name, kept, ">=", row.target))
                targets.append(("  longest s from a follower's loss to a step", wait, "<=", 1))
        return targets
