"""Puts a task's command under the keeper, which brings its log to the output."""

import json

from qnd_api import names, variables
from qnd_api.job import TFQndJob
from qnd_api.launch import escape
from qnd_api.model import Json
from qnd_api.task_logs import in_pods
from qnd_api.tasks import TaskId
from qnd_operator import volumes


def kept(container: Json, job: TFQndJob, task: TaskId, disks: volumes.Disks, leader: str) -> Json:
    """`leader` is the name by which the other pods reach the leader's."""
    spec = job.spec
    if not in_pods.keeps_logs(job, task.role):
        return container
    settings: Json = {
        "task": task.name,
        "attempt": job.status.attempt,
        "tasks": len(spec.tasks),
        "output": volumes.output_dir(job),
    }
    has_one_mount = volumes.output_claim_name(job) and not disks.output_is_shared
    if has_one_mount and len(spec.training_tasks) > 1 and task in spec.training_tasks:
        end, host = ("listens", "") if task == spec.leader else ("leader", leader)
        settings[end] = host, names.LOG_PORT
        settings["others"] = len(spec.training_tasks) - 1
    env = [
        {"name": variables.LOGS, "value": escape(json.dumps(settings))},
        {"name": variables.POD_UID, "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}},
    ]
    return container | {
        "command": in_pods.keeping(container["command"]),
        "env": [*container["env"], *env],
    }
