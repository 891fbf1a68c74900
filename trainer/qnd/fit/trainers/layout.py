"""How many trainers a task runs, and where those of the whole job listen."""

import json
import os
import re
import socket
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass

from qnd.contracts.cluster import MASTER, WORKER, Cluster, Task
from qnd.distributed.port import Connection, Port, call
from qnd.process import authentication, network
from qnd.process.errors import PeerLostError, UsageError
from qnd.process.network import Address
from qnd_api import variables
from qnd_api.progress import as_step

_LOOPBACK = "127.0.0.1"
_OWN_STRATEGY = re.compile(rb"(Mirrored|CentralStorage)Strategy\s*\(")


@dataclass(frozen=True)
class _NamedTask(Task):
    """TensorFlow takes each trainer for a task. Messages name the task that the user knows."""

    name: str = ""

    def __str__(self) -> str:
        return self.name


def count(cluster: Cluster, source: bytes, environment: Mapping[str, str]) -> int:
    if text := environment.get(variables.TRAINERS, "").strip():
        if not (number := as_step(text)):
            raise UsageError(f"{variables.TRAINERS}={text} is not a number of trainers, such as 2")
        return number
    # In a job of one task, a script's own strategy spreads it over the GPUs.
    if len(cluster.trainers) == 1 and _OWN_STRATEGY.search(source):
        return 1
    return as_step(environment.get(variables.GPUS)) or 1


def has_several(own_count: int) -> bool:
    """Whether any task of the job may. All must find the same."""
    return own_count > 1 or os.environ.get(variables.SEVERAL_TRAINERS) == "1"


def bind(cluster: Cluster, own_count: int) -> list[socket.socket]:
    return [network.bind(Address(_host(cluster, cluster.task), 0)) for _ in range(own_count)]


def clusters(cluster: Cluster, own_ports: list[int]) -> list[Cluster]:
    """The job as each trainer of this task sees it. It waits for all tasks."""
    addresses: dict[Task, Address] = {}
    own = []
    for task, ports in zip(cluster.trainers, _exchange(cluster, own_ports), strict=True):
        for number, port in enumerate(ports):
            role, index = (WORKER, len(addresses) - 1) if addresses else (MASTER, 0)
            trainer = _NamedTask(role, index, f"{task}.{number}" if len(ports) > 1 else str(task))
            addresses[trainer] = Address(_host(cluster, task), port)
            own += [trainer] * (task == cluster.task)
    return [Cluster(task=each, addresses=addresses) for each in own]


def _host(cluster: Cluster, task: Task) -> str:
    return cluster.addresses[task].host if len(cluster.trainers) > 1 else _LOOPBACK


def _exchange(cluster: Cluster, own: list[int]) -> Sequence[Sequence[int]]:
    """Each task's ports, by way of the leader."""
    leader, *followers = cluster.trainers
    if not followers:
        return [own]
    authentication.require_secret(each.host for each in cluster.addresses.values())
    try:
        with ExitStack() as stack:
            if not cluster.is_leader:
                link = stack.enter_context(_reach(cluster, leader, None))
                link.send(json.dumps(own).encode())
                return list(json.loads(link.receive()))
            port = stack.enter_context(closing(Port(cluster)))
            links = [stack.enter_context(_reach(cluster, each, port)) for each in followers]
            every = [own, *(json.loads(each.receive()) for each in links)]
            for each in links:
                each.send(json.dumps(every).encode())
            return every
    except OSError:
        raise PeerLostError(cluster.task, how=" as the job started") from None


def _reach(cluster: Cluster, peer: Task, port: Port | None) -> Connection:
    """The leader has the port, and a follower calls it. Either may still wait for its machine."""
    address, link = cluster.addresses[peer], None

    def is_linked() -> Connection | None:
        nonlocal link
        with suppress(OSError):
            link = port.take(_purpose(peer), 0) if port else call(address, _purpose(cluster.task))
        return link

    network.wait_for(f"{peer} at {address}", is_linked)
    assert link
    return link


def _purpose(follower: Task) -> str:
    return f"trainers of {follower}"
