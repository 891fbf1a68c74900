"""The operator beside Kubernetes' Job controller and a bare client, on a real API server.

It starts the Docker-free cluster itself, since the Job controller's rate limit is set at start-up,
and runs the operator as a process beside it. Pods are never scheduled.
"""

import argparse
import asyncio
import contextlib
import functools
import itertools
import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator
from pathlib import Path

import aiohttp
import psutil
from figures import Figures
from submitters import BARE, Submit, submit_batch, submit_qnd
from testbed import ROOT, Testbed, run, wait_until

from qnd_api.kube import resources
from qnd_api.kube.credentials import Credentials
from qnd_operator.client import ApiClient

RAISED = "--kube-api-qps=5000 --kube-api-burst=5000"
AT_ONCE = 8
PROFILED = ("kube-apiserver", "etcd", "kube-controller-manager", "qnd-operator")
_NUMBERS = itertools.count()


async def until_pods_exist(
    namespace: str, count: int, selector: str, work: Awaitable[object]
) -> float:
    """Seconds from the start of `work` until a watch has told of that many new pods."""
    credentials = Credentials()
    headers = credentials.headers() | {
        "Accept": "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"
    }
    async with (
        aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout(total=600)) as session,
        session.get(
            credentials.server + resources.PODS.path(namespace),
            params={"watch": "true", "resourceVersion": "0", "labelSelector": selector},
            ssl=credentials.ssl_context,
        ) as response,
    ):
        started, working = time.monotonic(), asyncio.ensure_future(work)
        line = b""
        async for line in response.content:
            count -= line.startswith(b'{"type":"ADDED"')
            if count == 0:
                seconds = time.monotonic() - started
                await working
                return seconds
    raise RuntimeError(f"the watch ended early, with {line!r}")


async def submit_many(submit: Submit, namespace: str, names: Iterable[str], pods: int) -> None:
    client, pending = ApiClient(Credentials(), qps=0), iter(names)

    async def work() -> None:
        for name in pending:
            await submit(client, namespace, name, pods)

    await asyncio.gather(*(work() for _ in range(AT_ONCE)))
    await client.close()


def time_jobs(submit: Submit, namespace: str, jobs: int) -> float:
    names = [f"job-{next(_NUMBERS)}" for _ in range(jobs)]
    label = "job-name" if submit is submit_batch else "tfqnd.dev/job"
    selector = f"{label}={names[0]}" if jobs == 1 else label
    return asyncio.run(
        until_pods_exist(namespace, 5 * jobs, selector, submit_many(submit, namespace, names, 5))
    )


def time_small_beside_large(namespace: str) -> float:
    async def race() -> float:
        large = submit_many(submit_qnd, namespace, ["large"], 500)
        await until_pods_exist(namespace, 20, "tfqnd.dev/job=large", large)
        small = submit_many(submit_qnd, namespace, ["small"], 5)
        return await until_pods_exist(namespace, 5, "tfqnd.dev/job=small", small)

    return asyncio.run(race())


def cpu_seconds() -> dict[str, float]:
    seconds: dict[str, float] = defaultdict(float)
    for process in psutil.process_iter(["name", "cpu_times"]):
        if process.info["name"] in PROFILED:
            seconds[process.info["name"]] += sum(process.info["cpu_times"][:2])
    return seconds


class Operator:
    def __init__(self, namespace: str) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        command = [str(Path(sys.executable).with_name("qnd-operator")), "--log-level=warning"]
        started = time.monotonic()
        self._process = subprocess.Popen(
            [*command, f"--namespace={namespace}", f"--port={self._port}"]
        )
        wait_until(lambda: self._fetch("/readyz"), "the operator", poll=0.05)
        self.seconds_to_ready = time.monotonic() - started
        self.settle()

    def settle(self) -> None:
        """Until it uses next to no CPU, which also means that its watches have started."""
        process = psutil.Process(self._process.pid)
        wait_until(lambda: process.cpu_percent(0.5) < 5, "the operator to settle", poll=0)

    def peak_mebibytes(self) -> float:
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 1024

    def writes(self) -> float:
        lines = self._fetch("/metrics").splitlines()
        counts = [line for line in lines if line.startswith("qnd_api_requests_total")]
        return sum(float(line.split()[-1]) for line in counts if "GET" not in line)

    def close(self) -> None:
        self._process.terminate()
        self._process.wait()

    def _fetch(self, path: str) -> str:
        with (
            contextlib.suppress(OSError),
            urllib.request.urlopen(f"http://127.0.0.1:{self._port}{path}") as reply,
        ):
            return str(reply.read().decode())
        return ""


class Arena:
    """A fresh namespace for each run. None is deleted, which would load the next run."""

    def __init__(self, testbed: Testbed, figures: Figures) -> None:
        self._testbed, self._figures = testbed, figures

    def namespace(self) -> str:
        name = f"run-{next(_NUMBERS)}"
        self._testbed.kubectl("create", "namespace", name)
        self._testbed.kubectl("wait", "--namespace", name, "--for=create", "serviceaccount/default")
        # The controllers are still at work on the last run's objects.
        wait_until(lambda: psutil.cpu_percent(0.5) < 30, "a quiet machine", poll=0)
        return name

    def race_hundreds(self, contenders: dict[str, Submit]) -> None:
        self._figures.race(
            {
                f"100 jobs, s: {name}": functools.partial(self._hundred, name, submit)
                for name, submit in contenders.items()
            }
        )

    def _hundred(self, name: str, submit: Submit) -> float:
        measure = functools.partial(self.profiled, name, submit, 100)
        return self.qnd(measure) if submit is submit_qnd else measure(self.namespace())

    def profiled(self, name: str, submit: Submit, jobs: int, namespace: str) -> float:
        before = cpu_seconds()
        seconds = time_jobs(submit, namespace, jobs)
        for program, used in cpu_seconds().items():
            self._figures.add(f"CPU s of {program}: {name}", used - before[program])
        return seconds

    def qnd(self, measure: Callable[[str], float]) -> float:
        namespace = self.namespace()
        with contextlib.closing(Operator(namespace)):
            return measure(namespace)


@contextlib.contextmanager
def cluster(figures: Figures, flags: str) -> Iterator[Arena]:
    script = ROOT / "scripts/cluster.sh"
    if subprocess.run([script, "kubeconfig"], capture_output=True).returncode == 0:
        raise SystemExit("this starts a cluster of its own: run `scripts/cluster.sh down` first")
    try:
        # No pod is scheduled, so more nodes would only take CPU from what is measured.
        settings = {"QND_NODES": "1", "QND_CONTROLLER_MANAGER_FLAGS": flags}
        run(script, "up", env=os.environ | settings)
        testbed = Testbed()
        os.environ["KUBECONFIG"] = testbed.kubeconfig
        testbed.kubectl("create", "--filename", ROOT / "manifests/crd.yaml")
        testbed.kubectl("wait", "--for=condition=Established", "crd/tfqndjobs.tfqnd.dev")
        yield Arena(testbed, figures)
    finally:
        run(script, "down")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    options = parser.parse_args()
    figures = Figures(options.rounds)

    with cluster(figures, "") as arena:
        namespace = arena.namespace()
        with contextlib.closing(Operator(namespace)):
            ones = {"one job, s: qnd": submit_qnd, "one job, s: Job": submit_batch}

            def one(submit: Submit) -> float:
                time.sleep(0.5)  # Refills the Job controller's rate limit.
                return time_jobs(submit, namespace, 1)

            figures.race({name: functools.partial(one, each) for name, each in ones.items()}, 15)
        arena.race_hundreds({"qnd, first cluster": submit_qnd, "Job, defaults": submit_batch})
    with cluster(figures, RAISED) as arena:
        arena.race_hundreds({"qnd": submit_qnd, "Job, limit raised": submit_batch} | BARE)
        figures.race({"small beside large, s": lambda: arena.qnd(time_small_beside_large)})
        namespace = arena.namespace()
        with contextlib.closing(Operator(namespace)) as operator:
            figures.add("1,000 jobs, s", arena.profiled("1,000 jobs", submit_qnd, 1000, namespace))
            operator.settle()
            figures.add("1,000 jobs, MiB", operator.peak_mebibytes())
        with contextlib.closing(Operator(namespace)) as operator:
            figures.add("restart, s to ready", operator.seconds_to_ready)
            figures.add("restart, writes", operator.writes())
            figures.add("restart, MiB", operator.peak_mebibytes())

    ratio, median = figures.ratio, figures.median
    memory = max(median("1,000 jobs, MiB"), median("restart, MiB"))
    targets = [
        (
            "speed over Job at its defaults",
            ratio("100 jobs, s: Job, defaults", "100 jobs, s: qnd, first cluster"),
            ">=",
            4,
        ),
        (
            "speed over Job with its limit raised",
            ratio("100 jobs, s: Job, limit raised", "100 jobs, s: qnd"),
            ">=",
            0.8,
        ),
        (
            "speed over a bare client",
            ratio("100 jobs, s: bare client", "100 jobs, s: qnd"),
            ">=",
            0.7,
        ),
        ("one job: speed over Job", ratio("one job, s: Job", "one job, s: qnd"), ">=", 1),
        (
            "time per job, 1,000 over 100",
            ratio("1,000 jobs, s", "100 jobs, s: qnd") / 10,
            "<=",
            1.3,
        ),
        ("peak MiB with 1,000 jobs", memory, "<=", 200),
        ("small beside large, s", median("small beside large, s"), "<=", 2),
        ("restart, s to ready", median("restart, s to ready"), "<=", 15),
        ("restart, writes", median("restart, writes"), "<=", 0),
    ]
    figures.report(targets, options.json)


if __name__ == "__main__":
    main()
