"""The ways of getting a job's pods made that operator_scale.py compares."""

import asyncio
import functools
import json
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime

from qnd_api.job import TFQndJob
from qnd_api.kube import resources
from qnd_api.model import Json
from qnd_api.planner import plan
from qnd_api.status import DefaultImages
from qnd_operator.client import ApiClient
from qnd_operator.pods import PodBuilder
from qnd_operator.rendering import render
from qnd_operator.settings import Settings
from qnd_operator.volumes import Disks

BATCH_JOBS = resources.Resource("batch/v1", "jobs")
UNSCHEDULED = {"schedulerName": "none"}
Submit = Callable[[ApiClient, str, str, int], Awaitable[object]]
Prepared = list[tuple[resources.Resource, str]]


def qnd_job(name: str, pods: int) -> Json:
    spec = {"image": "none", "command": ["train"], "template": {"spec": UNSCHEDULED}}
    spec |= {"ps": {"replicas": 1}, "worker": {"replicas": pods - 2}, "output": {"ephemeral": True}}
    return {
        "apiVersion": "tfqnd.dev/v1",
        "kind": "TFQndJob",
        "metadata": {"name": name},
        "spec": spec,
    }


async def submit_qnd(client: ApiClient, namespace: str, name: str, pods: int) -> Json:
    return await client.create(resources.JOBS.path(namespace), qnd_job(name, pods))


async def submit_batch(client: ApiClient, namespace: str, name: str, pods: int) -> None:
    pod = {
        "containers": [{"name": "main", "image": "none"}],
        "restartPolicy": "Never",
        **UNSCHEDULED,
    }
    spec = {"parallelism": pods, "completions": pods, "completionMode": "Indexed"}
    body = {"metadata": {"name": name}, "spec": spec | {"template": {"spec": pod}}}
    await client.create(BATCH_JOBS.path(namespace), body)


@functools.cache
def prepared(pods: int) -> tuple[Json, Prepared]:
    """The status and the objects that the operator would make for a job named JOBNAME."""
    job = TFQndJob.model_validate(qnd_job("jobname", pods))
    job.metadata.uid = "JOBUID"
    job.status = plan(job, [], datetime.now(UTC)).status
    job.status.default_images = DefaultImages(cpu="cpu", gpu="gpu")
    builder = PodBuilder(job, Settings(), Disks())
    objects = [(resources.SERVICES, render("service", job))]
    objects += [(resources.NETWORK_POLICIES, render("network_policy", job))]
    objects += [(resources.PODS, builder.build(task)) for task in job.spec.tasks]
    return job.status.to_json(), [(kind, json.dumps(body)) for kind, body in objects]


def creations(client: ApiClient, job: Json, objects: Prepared) -> list[Awaitable[Json]]:
    namespace, name, uid = (job["metadata"][field] for field in ("namespace", "name", "uid"))
    texts = ((kind, text.replace("jobname", name).replace("JOBUID", uid)) for kind, text in objects)
    return [client.create(kind.path(namespace), json.loads(text)) for kind, text in texts]


async def submit_bare(client: ApiClient, namespace: str, name: str, pods: int) -> None:
    """The operator's requests, with nothing to watch, plan or render."""
    status, objects = prepared(pods)
    job = await submit_qnd(client, namespace, name, pods)
    path = resources.JOBS.path(namespace, f"{name}/status")
    job, *_ = await asyncio.gather(
        client.replace(path, job | {"status": status}), *creations(client, job, objects[:2])
    )
    await asyncio.gather(*creations(client, job, objects[2:]))
    await client.replace(path, job | {"status": status | {"message": "created"}})


async def submit_pods_alone(client: ApiClient, namespace: str, name: str, pods: int) -> None:
    """The same with no status, Service or NetworkPolicy, to show what those cost."""
    job = await submit_qnd(client, namespace, name, pods)
    await asyncio.gather(*creations(client, job, prepared(pods)[1][2:]))


BARE: dict[str, Submit] = {"bare client": submit_bare, "bare pods alone": submit_pods_alone}
