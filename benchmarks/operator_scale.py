"""The operator beside Kubernetes' Job controller and a bare client, on a real API server.

It starts the Docker-free cluster twice, since the Job controller's rate limit is set at start-up,
and runs the operator as a process beside it. Pods are never scheduled.
"""

import argparse
import asyncio
import contextlib
import functools
import itertools
import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Awaitable, Callable, Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path

import aiohttp
import psutil
from figures import Figures
from testbed import ROOT, Testbed, run, wait_until

from qnd_api import resources
from qnd_api.job import Job
from qnd_api.model import Json
from qnd_api.planner import plan
from qnd_api.status import DefaultImages
from qnd_operator.client import Client
from qnd_operator.credentials import Credentials
from qnd_operator.pods import PodBuilder
from qnd_operator.rendering import render
from qnd_operator.settings import Settings

BATCH_JOBS = resources.Resource("batch/v1", "jobs")
RAISED = "--kube-api-qps=5000 --kube-api-burst=5000"
AT_ONCE = 8
UNSCHEDULED = {"schedulerName": "none"}
Submit = Callable[[Client, str, str, int], Awaitable[object]]
_NUMBERS = itertools.count()


def qnd_job(name: str, pods: int) -> Json:
    spec = {"image": "none", "command": ["train"], "template": {"spec": UNSCHEDULED}}
    spec |= {"ps": {"replicas": 1}, "worker": {"replicas": pods - 2}, "output": {"ephemeral": True}}
    return {
        "apiVersion": "tfqnd.dev/v1",
        "kind": "TFQndJob",
        "metadata": {"name": name},
        "spec": spec,
    }


async def submit_qnd(client: Client, namespace: str, name: str, pods: int) -> Json:
    return await client.create(resources.JOBS.path(namespace), qnd_job(name, pods))


async def submit_batch(client: Client, namespace: str, name: str, pods: int) -> None:
    pod = {
        "containers": [{"name": "main", "image": "none"}],
        "restartPolicy": "Never",
        **UNSCHEDULED,
    }
    spec = {"parallelism": pods, "completions": pods, "completionMode": "Indexed"}
    body = {"metadata": {"name": name}, "spec": spec | {"template": {"spec": pod}}}
    await client.create(BATCH_JOBS.path(namespace), body)


@functools.cache
def prepared(pods: int) -> tuple[Json, list[tuple[resources.Resource, str]]]:
    """The status and the objects that the operator would make for a job named JOBNAME."""
    job = Job.model_validate(qnd_job("jobname", pods))
    job.metadata.uid = "JOBUID"
    job.status = plan(job, [], datetime.now(UTC)).status
    job.status.default_images = DefaultImages(cpu="cpu", gpu="gpu")
    builder = PodBuilder(job, Settings(), output_is_shared=False)
    objects = [(resources.SERVICES, render("service", job))]
    objects += [(resources.NETWORK_POLICIES, render("network_policy", job))]
    objects += [(resources.PODS, builder.build(task)) for task in job.spec.tasks]
    return job.status.to_json(), [(kind, json.dumps(body)) for kind, body in objects]


async def submit_bare(client: Client, namespace: str, name: str, pods: int) -> None:
    """The operator's requests, with nothing to watch, plan or render."""
    status, objects = prepared(pods)
    job = await submit_qnd(client, namespace, name, pods)
    path, uid = resources.JOBS.path(namespace, f"{name}/status"), job["metadata"]["uid"]
    job = await client.replace(path, job | {"status": status})
    for group in (objects[:2], objects[2:]):
        bodies = [
            (k, json.loads(t.replace("jobname", name).replace("JOBUID", uid))) for k, t in group
        ]
        await asyncio.gather(*(client.create(kind.path(namespace), body) for kind, body in bodies))
    await client.replace(path, job | {"status": status | {"message": "created"}})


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
            ssl=credentials.ssl_context(),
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
    client, pending = Client(Credentials(), qps=0), iter(names)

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

    def __init__(self, testbed: Testbed) -> None:
        self._testbed = testbed

    def namespace(self) -> str:
        name = f"run-{next(_NUMBERS)}"
        self._testbed.kubectl("create", "namespace", name)
        self._testbed.kubectl("wait", "--namespace", name, "--for=create", "serviceaccount/default")
        # The controllers are still at work on the last run's objects.
        wait_until(lambda: psutil.cpu_percent(0.5) < 30, "a quiet machine", poll=0)
        return name

    def peer(self, submit: Submit) -> float:
        return time_jobs(submit, self.namespace(), 100)

    def qnd(self, measure: Callable[[str], float]) -> float:
        namespace = self.namespace()
        with contextlib.closing(Operator(namespace)):
            return measure(namespace)


@contextlib.contextmanager
def cluster(flags: str) -> Iterator[Arena]:
    script = ROOT / "scripts/cluster.sh"
    if subprocess.run([script, "kubeconfig"], capture_output=True).returncode == 0:
        raise SystemExit("this starts a cluster of its own: run `scripts/cluster.sh down` first")
    try:
        run(script, "up", env=os.environ | {"QND_CONTROLLER_MANAGER_FLAGS": flags})
        testbed = Testbed()
        os.environ["KUBECONFIG"] = testbed.kubeconfig
        testbed.kubectl("create", "--filename", ROOT / "manifests/crd.yaml")
        testbed.kubectl("wait", "--for=condition=Established", "crd/tfqndjobs.tfqnd.dev")
        yield Arena(testbed)
    finally:
        run(script, "down")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    options = parser.parse_args()
    figures = Figures(options.rounds)
    hundred = functools.partial(time_jobs, submit_qnd, jobs=100)

    with cluster("") as arena:
        namespace = arena.namespace()
        with contextlib.closing(Operator(namespace)):
            ones = {"one job, s: qnd": submit_qnd, "one job, s: Job": submit_batch}

            def one(submit: Submit) -> float:
                time.sleep(0.5)  # Refills the Job controller's rate limit.
                return time_jobs(submit, namespace, 1)

            figures.race({name: functools.partial(one, submit) for name, submit in ones.items()}, 9)
        figures.race(
            {
                "100 jobs, s: qnd, first cluster": lambda: arena.qnd(hundred),
                "100 jobs, s: Job, defaults": lambda: arena.peer(submit_batch),
            }
        )
    with cluster(RAISED) as arena:
        figures.race(
            {
                "100 jobs, s: qnd": lambda: arena.qnd(hundred),
                "100 jobs, s: Job, limit raised": lambda: arena.peer(submit_batch),
                "100 jobs, s: bare client": lambda: arena.peer(submit_bare),
            }
        )
        figures.race({"small beside large, s": lambda: arena.qnd(time_small_beside_large)})
        namespace = arena.namespace()
        with contextlib.closing(Operator(namespace)) as operator:
            figures.add("1,000 jobs, s", time_jobs(submit_qnd, namespace, 1000))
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
