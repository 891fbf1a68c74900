"""Runs one command as each task of a job on this machine, and keeps what its chief has done."""

import contextlib
import json
import os
import secrets
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO

from qnd.process import network
from qnd_api import variables
from qnd_api.progress import ProgressLine, parse_line


@dataclass(frozen=True)
class Host:
    address: str
    # What runs a command there.
    prefix: Sequence[str] = ()


@dataclass(frozen=True)
class Chief:
    # Its lines, each with the time at which it came.
    log: list[tuple[float, str]]
    # Its own, and then those of the other tasks that were waited for.
    peak_mebibytes: list[float]

    @property
    def progress(self) -> list[tuple[float, ProgressLine]]:
        reports = ((at, parse_line(line)) for at, line in self.log)
        return [(at, report) for at, report in reports if isinstance(report, ProgressLine)]


@contextlib.contextmanager
def started_job(
    command: Sequence[str],
    roles: Sequence[str] = (),
    *,
    folder: str | None = None,
    first_core: int | None = None,
    env: Mapping[str, str] = {},
    log: IO[str] | int = subprocess.PIPE,
    hosts: Sequence[Host] = (),
) -> Iterator[list[subprocess.Popen[str]]]:
    """`roles` are the tasks beside the chief. With `first_core`, each has one core of its own."""
    tasks = [(role, roles[:at].count(role)) for at, role in enumerate(roles)]
    tasks.insert(0, ("chief", 0))
    cluster: dict[str, list[str]] = {}
    hosts = hosts[: len(tasks)] or [Host("127.0.0.1")] * len(tasks)
    cores = [] if first_core is None else sorted(os.sched_getaffinity(0))[first_core:]
    with contextlib.ExitStack() as stack:
        for (role, _), host in zip(tasks, hosts, strict=True):
            # Held, or two of many tasks may be given the same port.
            holder = stack.enter_context(network.bind(network.Address("127.0.0.1", 0)))
            cluster.setdefault(role, []).append(f"{host.address}:{holder.getsockname()[1]}")
        folder = folder or stack.enter_context(tempfile.TemporaryDirectory())
        env = {**os.environ, "TF_CPP_MIN_LOG_LEVEL": "3", "MODEL_DIR": folder, **env}
        # Tasks that listen beyond loopback refuse to start without one.
        env[variables.SECRET] = secrets.token_hex(32)
        processes = []
        for number, (role, index) in enumerate(tasks):
            config = json.dumps({"cluster": cluster, "task": {"type": role, "index": index}})
            pinning = ["taskset", "-c", str(cores[number])] if cores else []
            process = subprocess.Popen(
                [*hosts[number].prefix, *pinning, *command],
                cwd=folder,
                env=env | ({variables.TF_CONFIG: config} if roles else {}),
                stdout=subprocess.DEVNULL if number else log,
                stderr=subprocess.STDOUT,
                text=True,
            )
            stack.callback(process.wait)
            stack.callback(process.kill)
            processes.append(process)
        yield processes


def run_job(
    command: Sequence[str],
    roles: Sequence[str] = (),
    *,
    folder: str | None = None,
    first_core: int | None = None,
    waits_for_all: bool = False,
    hosts: Sequence[Host] = (),
) -> Chief:
    with started_job(
        command, roles, folder=folder, first_core=first_core, hosts=hosts
    ) as processes:
        log = [(time.monotonic(), line) for line in processes[0].stdout or ()]
        peaks = []
        for process in processes if waits_for_all else processes[:1]:
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = status
            if status:
                raise RuntimeError(f"{command} failed:\n{''.join(line for _, line in log)}")
            peaks.append(usage.ru_maxrss / 1024)
    return Chief(log, peaks)
