"""What a job's tasks need to keep together: its secret, and for the leader its present size."""

import secrets
from collections.abc import Sequence

from qnd_api import names, variables
from qnd_api.job import TFQndJob
from qnd_api.model import Json
from qnd_api.tasks import TaskState
from qnd_operator.rendering import render

_KEY = "secret"
_SIZE_FOLDER = "/qnd-size"


def needs_secret(job: TFQndJob) -> bool:
    return len(job.spec.training_tasks) > 1


def secret(job: TFQndJob) -> Json:
    """The operator only ever creates it, and so needs no right to read any Secret."""
    body = render("secret", job, secret_name=_secret_name(job))
    return body | {"stringData": {_KEY: secrets.token_hex(32)}}


def waits_for_secret(job: TFQndJob, task: TaskState) -> bool:
    return bool(task.blocker and f'secret "{_secret_name(job)}"' in task.blocker.message)


def pod_fields(job: TFQndJob, *, leads: bool) -> Json:
    """To be laid under the user's templates."""
    container: Json = {"name": names.CONTAINER, "env": []}
    pod: Json = {"spec": {"containers": [container]}}
    if needs_secret(job):
        source = {"secretKeyRef": {"name": _secret_name(job), "key": _KEY}}
        container["env"].append({"name": variables.SECRET, "valueFrom": source})
    if leads and job.spec.resizes_in_place:
        field = {"fieldPath": f"metadata.annotations['{names.SIZE_ANNOTATION}']"}
        volume = {
            "name": "qnd-size",
            "downwardAPI": {"items": [{"path": "size", "fieldRef": field}]},
        }
        pod["metadata"] = {"annotations": {names.SIZE_ANNOTATION: job.spec.size}}
        pod["spec"]["volumes"] = [volume]
        container["volumeMounts"] = [{"name": "qnd-size", "mountPath": _SIZE_FOLDER}]
        container["env"].append({"name": variables.SIZE_FILE, "value": f"{_SIZE_FOLDER}/size"})
    return pod


def patches(job: TFQndJob, tasks: Sequence[TaskState]) -> dict[str, list[Json]]:
    """By name, for a leader that has been told another size."""
    if job.status.ended or job.status.planner_state.revision != job.spec.revision:
        return {}
    return {
        job.pod_name(task.name): annotating(task, names.SIZE_ANNOTATION, job.spec.size)
        for task in tasks
        if task.size not in (None, job.spec.size) and not (task.stopping or task.exited)
    }


def annotating(task: TaskState, name: str, text: str) -> list[Json]:
    path = f"/metadata/annotations/{name.replace('/', '~1')}"
    return [
        {"op": "test", "path": "/metadata/uid", "value": task.uid},
        {"op": "add", "path": path, "value": text},
    ]


def _secret_name(job: TFQndJob) -> str:
    return names.secret(job.metadata.name, job.metadata.uid or "")
