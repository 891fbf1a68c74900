"""Injects faults into real training jobs, and times each recovery.

goodput         a script with a preamble under `qnd run`, beside --earlier
times           beside the same job with `restartInPlace` off
start           `qnd run` to its first step, beside the last release
local, cluster  a storm of seeded faults, until --faults or --minutes

`times` and `cluster` need the Docker-free cluster with the chart installed.
"""

import argparse
import functools
import itertools
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil
from faults import CLUSTER_MIX, FAULTS, LOCAL_MIX
from figures import Figures, Target
from goodput import goodput
from runs import ENDLESS, QND, ClusterRun, LocalRun, Run, Spec, fit_job
from storm import Storm
from testbed import ROOT, Testbed, run, wait_until

from qnd_api.progress import ProgressLine, parse_line

RELEASE = "0713d69"
PARTS = ("api", "cli", "client", "trainer")
IN_PLACE = {"runPolicy": {"restartInPlace": True}}
ALL_ANEW = {"runPolicy": {"restartInPlace": False}}
TRAINERS = [("kill trainer", "worker-0"), ("kill trainer", "master-0")]
WORKERS = [("kill host", "worker-1"), ("delete pod", "worker-0")]
LEADERS = [("kill host", "master-0"), ("delete pod", "master-0")]

Start = Callable[[Spec], ClusterRun]


def _settle(job: ClusterRun, since: float) -> None:
    """Until all tasks train together, and have saved since then."""

    def is_settled() -> bool:
        assert not job.ending()
        is_whole = job.status().get("reason") == "Training" and all(map(job.trainer, job.tasks))
        begun = max([since, *job.resumptions])
        saves = {line.checkpoint for at, line in job.steps if at >= begun}
        return is_whole and len(saves) > 1

    wait_until(is_settled, "the job to settle", poll=1)


def _pause(job: ClusterRun, fault: str, task: str) -> float:
    since = time.time()
    assert FAULTS[fault](job, task)

    def stepped_at() -> float | None:
        assert not job.ending()
        return next((at for at in job.resumptions if at > since), None)

    seconds = wait_until(stepped_at, "a step", poll=1) - since
    _settle(job, since)
    return seconds


def _own_megabytes(job: Run) -> float:
    """Of a host and its fork server, without the libraries' files, which the trainer maps too."""
    host = job.main_process("master-0")
    assert host
    memories = (each.memory_info() for each in (host, *psutil.Process(host.pid).children()))
    return sum(memory.rss - memory.shared for memory in memories) / 1e6


def times(start: Start, figures: Figures, rounds: int) -> list[Target]:
    whole, elastic = fit_job(ENDLESS, replicas=2), fit_job(ENDLESS, replicas=2, minReplicas=1)
    for mode, spec, kinds in (
        (
            "off",
            whole | ALL_ANEW,
            {"trainer": TRAINERS, "worker's pod": WORKERS, "leader's pod": LEADERS},
        ),
        ("on", whole | IN_PLACE, {"trainer": TRAINERS, "leader's pod": LEADERS}),
        ("on", elastic, {"worker's pod": WORKERS}),
    ):
        with closing(start(spec)) as job:
            _settle(job, 0)
            if mode == "on":
                figures.add("a host's memory, MB", _own_megabytes(job))
            for _, (kind, faults) in itertools.product(range(rounds), kinds.items()):
                for fault in faults:
                    figures.add(f"{kind} lost, {mode}, s", _pause(job, *fault))
    bounds = {"trainer": 0.35, "worker's pod": 0.4, "leader's pod": 0.8}
    return [
        *(
            (f"{kind} lost", figures.ratio(f"{kind} lost, on, s", f"{kind} lost, off, s"), "<=", to)
            for kind, to in bounds.items()
        ),
        ("a host's memory, MB", figures.median("a host's memory, MB"), "<=", 250),
    ]


def _seconds_to_first_step(checkout: Path) -> float:
    paths = os.pathsep.join(str(checkout / part) for part in PARTS)
    with tempfile.TemporaryDirectory() as folder:
        command = [str(QND), "run", "manifests/examples/mnist.yaml", f"--output-dir={folder}"]
        env, started = os.environ | {"PYTHONPATH": paths}, time.monotonic()
        with subprocess.Popen(command, cwd=checkout, env=env, stdout=subprocess.PIPE) as job:
            lines = (parse_line(line.decode()) for line in job.stdout or ())
            next(line for line in lines if isinstance(line, ProgressLine))
            seconds = time.monotonic() - started
            job.terminate()
            job.communicate()
    return seconds


def starts(folder: Path, figures: Figures) -> list[Target]:
    run("git", "-C", ROOT, "archive", f"--output={folder}/release.tar", RELEASE)
    run("tar", "--extract", f"--file={folder}/release.tar", f"--directory={folder}")
    checkouts = {"first step, s": ROOT, "first step of the release, s": folder}
    for checkout in checkouts.values():
        run(sys.executable, "-m", "compileall", *(checkout / p for p in PARTS))
    figures.race({k: functools.partial(_seconds_to_first_step, v) for k, v in checkouts.items()})
    return [("qnd run of four tasks", figures.ratio(*checkouts), "<=", 0.6)]


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=["times", "goodput", "start", "local", "cluster"])
    parser.add_argument("--faults", type=int, help="by default 1,000 here and 100 on the cluster")
    parser.add_argument("--minutes", type=float, help="of faults; for goodput by default 3")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--jobs-at-once", type=int, default=2, help="for local")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--earlier", type=Path, help="the Python of an earlier release")
    parser.add_argument(
        "--logs", type=Path, help="a folder for the jobs' files. A storm keeps those of failures"
    )
    options = parser.parse_args()
    figures = Figures(options.rounds)
    with ExitStack() as stack:
        folder = (options.logs or Path(tempfile.mkdtemp(prefix="chaos-"))).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        if not options.logs:
            is_storm = options.what in ("local", "cluster")
            stack.callback(_remove_if_empty if is_storm else shutil.rmtree, folder)
        if options.what == "start":
            return figures.report(starts(folder, figures), None)
        if options.what == "goodput":
            return figures.report(goodput(folder, options.earlier, options.minutes or 3), None)
        limits = {"minutes": options.minutes or math.inf, "seed": options.seed}
        if options.what == "local":
            storm = Storm(functools.partial(LocalRun, folder=folder), LOCAL_MIX, 0.1)
            faults = options.faults or 1000
            sys.exit(not storm.blow(faults=faults, jobs_at_once=options.jobs_at_once, **limits))
        testbed = Testbed()
        space = stack.enter_context(testbed.namespace("chaos"))
        start = functools.partial(ClusterRun, folder=folder, testbed=testbed, space=space)
        if options.what == "times":
            return figures.report(times(start, figures, options.rounds), None)
        # One job at a time, since a node's loss would strike the others unseen.
        storm = Storm(start, CLUSTER_MIX, 0.5)
        sys.exit(not storm.blow(faults=options.faults or 100, jobs_at_once=1, **limits))


if __name__ == "__main__":
    main()
