"""Which tasks a job has and which of them this is, from flags and TF_CONFIG."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from qnd.process import logs
from qnd.process.errors import UsageError, UserError
from qnd.process.network import Address
from qnd_api import variables

MASTER, PS, WORKER, EVALUATOR = ROLES = ("master", "ps", "worker", "evaluator")
_HOST_FLAGS = {MASTER: "--master_host", PS: "--ps_hosts", WORKER: "--worker_hosts"}
# TensorFlow 2 refuses a job called "master".
_CHIEF = "chief"
_ADDRESS = re.compile(r"(?:\[(?P<ipv6>[0-9A-Fa-f:.]+)\]|(?P<name>[\w.-]+)):(?P<port>[0-9]{1,5})")


@dataclass(frozen=True)
class Task:
    role: str
    index: int = 0

    def __str__(self) -> str:
        return f"{self.role}-{self.index}"

    @property
    def job(self) -> str:
        """The role as TensorFlow calls it."""
        return _CHIEF if self.role == MASTER else self.role

    @property
    def device(self) -> str:
        return f"/job:{self.job}/task:{self.index}"


@dataclass(frozen=True, kw_only=True)
class Cluster:
    task: Task = Task(MASTER)
    addresses: Mapping[Task, Address] = field(default_factory=dict)
    has_evaluator: bool = False

    def tasks(self, role: str) -> list[Task]:
        return [task for task in self.addresses if task.role == role]

    @property
    def trainers(self) -> list[Task]:
        """The tasks that take steps, the leader first."""
        return self.tasks(MASTER) + self.tasks(WORKER) or [Task(MASTER)]

    @property
    def is_leader(self) -> bool:
        return self.task == self.trainers[0]

    def led_by_master(self) -> "Cluster":
        """The same tasks, with a worker that leads as the master and the others moved up."""
        if self.tasks(MASTER) or not self.addresses:
            return self
        first, *others = self.tasks(WORKER)
        names = {first: Task(MASTER)} | {task: Task(WORKER, task.index - 1) for task in others}
        addresses = {names.get(task, task): address for task, address in self.addresses.items()}
        return replace(self, task=names.get(self.task, self.task), addresses=addresses)

    def port_in_use(self) -> UserError:
        return UserError(
            f"{self.task} cannot listen on port {self.addresses[self.task].port}: "
            "stop whatever uses it, or give this task another port"
        )

    def spec(self) -> dict[str, list[str]]:
        """The cluster as `tf.train.ClusterSpec` takes it."""
        jobs: dict[str, list[str]] = {}
        for task, address in self.addresses.items():
            jobs.setdefault(task.job, []).append(str(address))
        return jobs


def find_cluster(
    *,
    master_host: str | None = None,
    ps_hosts: str | None = None,
    worker_hosts: str | None = None,
    task_type: str | None = None,
    task_index: int | None = None,
) -> Cluster:
    """Combine the flags with TF_CONFIG. Flags win, with a warning where the two differ."""
    hosts, role, index = _read_tf_config(os.environ.get(variables.TF_CONFIG, ""))
    has_evaluator = bool(hosts.pop(EVALUATOR, None) or os.environ.get(variables.HAS_EVALUATOR))
    overridden = []
    has_tf_config = bool(hosts)
    for name, text in {MASTER: master_host, PS: ps_hosts, WORKER: worker_hosts}.items():
        if text:
            given = _parse_addresses(text.split(","), _HOST_FLAGS[name])
            if has_tf_config and hosts.get(name) != given:
                overridden.append(_HOST_FLAGS[name])
            hosts[name] = given
    if task_type is not None:
        given_role = _parse_role(task_type, "--task_type")
        if role not in (None, given_role):
            overridden.append("--task_type")
        role = given_role
    if task_index is not None:
        if index not in (None, task_index):
            overridden.append("--task_index")
        index = task_index
    if overridden:
        logs.warn(f"TF_CONFIG differs from {', '.join(overridden)}: the flags win")

    addresses = {
        Task(name, i): address for name in ROLES for i, address in enumerate(hosts.get(name, []))
    }
    if role is None and len(addresses) > 1:
        raise UsageError(f"--task_type is missing: say which of {', '.join(hosts)} this task is")
    task = Task(role or next(iter(addresses), Task(MASTER)).role, index or 0)
    cluster = Cluster(task=task, addresses=addresses, has_evaluator=has_evaluator)
    _check(cluster)
    return cluster


def _check(cluster: Cluster) -> None:
    task, addresses = cluster.task, list(cluster.addresses.values())
    if len(masters := cluster.tasks(MASTER)) > 1:
        raise UsageError(f"--master_host takes one HOST:PORT, not {len(masters)}")
    if addresses and not (masters or cluster.tasks(WORKER)):
        raise UsageError("no task would train: give --master_host or --worker_hosts")
    for address in addresses:
        if addresses.count(address) > 1:
            raise UsageError(f"{address} is listed twice: every task needs its own HOST:PORT")
    unlisted = task.role == EVALUATOR or (task.role == MASTER and not addresses)
    size = 1 if unlisted else len(cluster.tasks(task.role))
    if size == 0:
        raise UsageError(f"this task is a {task.role}, but {_HOST_FLAGS[task.role]} is missing")
    if not 0 <= task.index < size:
        raise UsageError(
            f"--task_index={task.index} is out of range: "
            f"the job's {task.role} tasks are numbered 0 to {size - 1}"
        )


def _read_tf_config(text: str) -> tuple[dict[str, list[Address]], str | None, int | None]:
    try:
        config = json.loads(text.strip() or "{}")
        hosts = {
            _parse_role(job, "TF_CONFIG"): _parse_addresses(entries, f"TF_CONFIG's {job}")
            for job, entries in config.get("cluster", {}).items()
        }
        task = config.get("task", {})
        role = _parse_role(task["type"], "TF_CONFIG") if "type" in task else None
        return hosts, role, int(task["index"]) if "index" in task else None
    except (ValueError, TypeError, AttributeError) as error:
        raise UsageError(
            'TF_CONFIG is not JSON like {"cluster": {"chief": ["HOST:PORT"]}, '
            f'"task": {{"type": "chief", "index": 0}}}}: {error}'
        ) from None


def _parse_role(text: Any, source: str) -> str:
    role = MASTER if text == _CHIEF else text
    if role not in ROLES:
        raise UsageError(f"{source} has the unknown role {text!r}: use {', '.join(ROLES)}")
    return str(role)


def _parse_addresses(entries: Sequence[str], source: str) -> list[Address]:
    addresses = []
    for entry in [entries] if isinstance(entries, str) else entries:
        match = _ADDRESS.fullmatch(entry.strip())
        if match is None or not 0 < int(match["port"]) < 2**16:
            raise UsageError(f"{source} holds {entry!r}, which is not HOST:PORT (like node1:2222)")
        addresses.append(Address(match["ipv6"] or match["name"], int(match["port"])))
    return addresses
