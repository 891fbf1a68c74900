"""Takes the versions that the leader has resolved for `spec.pip`, and tells each pod of them.

They are stored in the job's status before any pod hears of them, so they hold for all attempts.
"""

import asyncio
import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress

from qnd_api import install_packages, names
from qnd_api.job import TFQndJob
from qnd_api.kube.protocol import ApiError
from qnd_api.kube.resources import PODS
from qnd_api.launch import leader_container
from qnd_api.model import Json
from qnd_api.tasks import TaskState
from qnd_operator.client import ApiClient
from qnd_operator.logs import TIMEOUT_SECONDS
from qnd_operator.peers import annotating

# `tailLines` counts a long line's pieces of 16 KiB.
_TAIL_PIECES = "8"


def _digest(job: TFQndJob) -> str:
    spec = job.spec
    parts = [spec.pip, leader_container(spec).get("image"), spec.code and spec.code.to_json()]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


def _are_known(job: TFQndJob) -> bool:
    return job.status.planner_state.requirements_for == _digest(job)


def annotations(job: TFQndJob) -> dict[str, str]:
    """For a new pod."""
    if not job.spec.pip:
        return {}
    text = json.dumps(job.status.requirements) if _are_known(job) else ""
    return {names.REQUIREMENTS_ANNOTATION: text}


def _current(job: TFQndJob, tasks: Sequence[TaskState]) -> list[TaskState]:
    """Those that were made from the spec as it is now."""
    status = job.status
    if not job.spec.pip or status.planner_state.revision != job.spec.revision:
        return []
    return [task for task in tasks if task.attempt == status.attempt and not task.stopping]


async def record(client: ApiClient, job: TFQndJob, tasks: Sequence[TaskState]) -> bool:
    """In the job's status. Returns whether the leader's log must be asked for again."""
    leader = next((task for task in _current(job, tasks) if task.leads), None)
    if not leader or _are_known(job) or not (leader.has_resolved or leader.started):
        return False
    # A leader that has started without resolving is from before the operator's upgrade.
    found = await _read(client, job, leader) if leader.has_resolved else []
    if found is not None:
        job.status.requirements, job.status.planner_state.requirements_for = found, _digest(job)
    return found is None


async def _read(client: ApiClient, job: TFQndJob, leader: TaskState) -> list[str] | None:
    path = PODS.path(job.metadata.namespace, f"{job.pod_name(leader.name)}/log")
    with suppress(ApiError, TimeoutError, ValueError):
        async with asyncio.timeout(TIMEOUT_SECONDS):
            log = await client.text(path, container=names.RESOLVE_CONTAINER, tailLines=_TAIL_PIECES)
        line = log.rpartition(install_packages.RESOLVED)[2].partition("\n")[0]
        return list(map(str, json.loads(line)))
    return None


def patches(job: TFQndJob, tasks: Sequence[TaskState]) -> dict[str, list[Json]]:
    """By name, for the pods that wait."""
    waiting = [task for task in _current(job, tasks) if task.awaits_requirements]
    if not (waiting and _are_known(job)):
        return {}
    text = json.dumps(job.status.requirements)
    return {
        job.pod_name(task.name): annotating(task, names.REQUIREMENTS_ANNOTATION, text)
        for task in waiting
    }
