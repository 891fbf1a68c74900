"""One level-triggered reconcile: observe a job's pods, plan, write the status, then act."""

import asyncio
import importlib
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime

from pydantic import ValidationError

from qnd_api.job import TFQndJob
from qnd_api.kube.resources import JOBS, PODS
from qnd_api.model import Json
from qnd_api.planner import Plan, plan
from qnd_api.status import DefaultImages, JobStatus
from qnd_api.tasks import TaskState
from qnd_operator import blockers, fencing, metrics, peers, requirements
from qnd_operator.cache import Cache
from qnd_operator.client import ApiClient
from qnd_operator.dependents import all_of
from qnd_operator.events import EventWriter, transitions
from qnd_operator.poller import Poller
from qnd_operator.provisioning import PODS_PER_TURN, Provisioner
from qnd_operator.resource_queue import ResourceQueue
from qnd_operator.settings import Settings
from qnd_operator.store import JobKey

logger = logging.getLogger(__name__)

DELETIONS_PER_TURN = 64
# How often a job that waits for a pod to go looks again.
RECHECK_SECONDS = 5.0
# How often one that waits its turn looks at the others.
QUEUE_SECONDS = 2.0
_KUEUE_FINALIZER = "kueue.x-k8s.io/managed"
# The planner would load it in the event loop, which would hold up all jobs for a second.
_SEARCH = "qnd_api.search"


@dataclass
class _JobState:
    """What saves requests for one job. All of it can be lost."""

    uid: str
    provisioner: Provisioner
    generation: int = 0
    recheck_at: float | None = None


class Reconciler:
    def __init__(
        self,
        client: ApiClient,
        settings: Settings,
        cache: Cache,
        poller: Poller,
        events: EventWriter,
        *,
        now: Callable[[], datetime] = lambda: datetime.now(UTC),
    ) -> None:
        self._client, self._settings, self._cache = client, settings, cache
        self._poller, self._events, self._now = poller, events, now
        self._resource_queue = ResourceQueue(client, settings, cache)
        self._states: dict[JobKey, _JobState] = {}

    async def reconcile(self, key: JobKey) -> float | None:
        """Returns in how many seconds to come back, even if nothing changes."""
        body = self._cache.job(key)
        if body is None or "deletionTimestamp" in body["metadata"]:
            self._states.pop(key, None)
            self._cache.forget(key)
            return None
        try:
            job = TFQndJob.model_validate(body)
        except ValidationError as error:
            await self._report_unreadable(key, body, error)
            return None
        if job.spec.sweep and job.spec.sweep.goal:
            await asyncio.to_thread(importlib.import_module, _SEARCH)
        state = self._state_of(key, job)
        provisioner = state.provisioner

        tasks, strangers = await self._observe(key, job, state)
        departed = set(self._cache.departed.get(key, ()))
        # They may be those of a deleted job of this name, whose leader is still saving.
        blocked = blockers.name_taken("Pod", strangers[0]).cause if strangers else None
        decided = plan(
            job,
            tasks,
            self._now(),
            blocker=blocked or provisioner.blocker,
            capacity=await self._resource_queue.capacity(key, job, provisioner.refusal),
            fenced=self._leader_is_silent(tasks) and await fencing.is_fenced(self._client, job),
            held=not tasks and self._cache.sweeps.holds(key),
            siblings=lambda: self._cache.sweeps.siblings(key),
        )
        before, job.status = job.status, decided.status
        must_ask_again = await requirements.record(self._client, job, tasks)
        first = [self._write_status(key, body, job, before, tasks)]
        if not (before.observed_generation or blocked):
            first.append(provisioner.begin(job, before))
        await all_of(first)
        self._cache.forget_departed(key, departed)

        await self._stop(key, job, decided)
        await self._tell_pods(key, job, tasks)
        if decided.delete_job:
            await self._client.delete(JOBS.path(*key), uid=job.metadata.uid)
            return None
        shortage = job.status.planner_state.shortage
        if blocked or (shortage and shortage.gave_back):
            provisioner.forget_blockers()
        if not blocked and await provisioner.provide(job, before, tasks, decided.start):
            return 0
        delay = self._next_visit(decided, state, provides=not blocked)
        return min(QUEUE_SECONDS, delay or QUEUE_SECONDS) if must_ask_again else delay

    def _state_of(self, key: JobKey, job: TFQndJob) -> _JobState:
        state = self._states.get(key)
        if state is None or state.uid != job.metadata.uid:
            provisioner = Provisioner(self._client, self._settings, self._cache, self._events, key)
            state = self._states[key] = _JobState(job.metadata.uid, provisioner)
        if state.generation != job.metadata.generation:
            state.generation = job.metadata.generation
            state.provisioner.forget_blockers()
        return state

    def _leader_is_silent(self, tasks: list[TaskState]) -> bool:
        now = self._now()
        leaders = (task for task in tasks if task.leads and not task.exited)
        return any(t.node_unreachable or (t.stop_deadline or now) < now for t in leaders)

    async def _observe(
        self, key: JobKey, job: TFQndJob, state: _JobState
    ) -> tuple[list[TaskState], list[str]]:
        """The job's tasks, and the names of pods that carry its label but are not its own."""
        tasks, strangers = self._read_pods(key, job)
        recorded = job.status.planner_state
        accounted = {*recorded.finished, *recorded.stopped}
        accounted.update(task.name for task in tasks if task.attempt == job.status.attempt)
        seems_lost = not job.status.ended and not accounted.issuperset(recorded.created)
        # A watch that was down when a pod went never tells of it.
        now = time.monotonic()
        overdue = state.recheck_at is not None and now >= state.recheck_at
        if seems_lost or overdue:
            await self._cache.refresh_pods(key)
            tasks, strangers = self._read_pods(key, job)
        if not (strangers or any(task.stopping for task in tasks)):
            state.recheck_at = None
        elif state.recheck_at is None or overdue:
            state.recheck_at = now + RECHECK_SECONDS
        return tasks, strangers

    def _read_pods(self, key: JobKey, job: TFQndJob) -> tuple[list[TaskState], list[str]]:
        tasks, strangers = [], []
        for pod in self._cache.pods.of(key):
            if pod.state and pod.owner_uid == job.metadata.uid:
                tasks.append(self._poller.complete(pod.state))
            else:
                strangers.append(pod.name)
        for pod in self._cache.departed.get(key, {}).values():
            if pod.state and pod.owner_uid == job.metadata.uid:
                tasks.append(pod.state)
        return tasks, sorted(strangers)

    async def _write_status(
        self, key: JobKey, body: Json, job: TFQndJob, old: JobStatus, tasks: list[TaskState]
    ) -> None:
        status = job.status
        status.default_images = status.default_images or DefaultImages(
            cpu=self._settings.trainer_image, gpu=self._settings.trainer_gpu_image
        )
        if status == old:
            return
        if (failure := status.last_failure) and failure != old.last_failure:
            tail = await self._poller.log_tail(key.namespace, failure.pod)
            # A pod that failed in an init container has only that one's last words.
            words = (t.result.error for t in tasks if job.pod_name(t.name) == failure.pod)
            failure.log_tail = tail or next(words, None)
        await self._put_status(key, body, status.to_json())
        if status.restarts > old.restarts:
            cause = "disruption" if status.disruptions > old.disruptions else "failure"
            metrics.RESTARTS.labels(cause).inc()
        for event in transitions(old, status):
            self._events.post(job, event)

    async def _put_status(self, key: JobKey, body: Json, status: Json) -> None:
        # The resource version makes it fail if the plan was made for an older job.
        path = JOBS.path(key.namespace, f"{key.name}/status")
        self._cache.jobs.learned(await self._client.replace(path, body | {"status": status}))

    async def _report_unreadable(self, key: JobKey, body: Json, error: ValidationError) -> None:
        problem = error.errors()[0]
        message = f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}"
        old = body.get("status", {})
        status = {"phase": "Pending"} | old | {"reason": "InvalidSpec", "message": message}
        if status != old:
            logger.warning("%s: %s", key, message)
            await self._put_status(key, body, status)

    async def _stop(self, key: JobKey, job: TFQndJob, decided: Plan) -> None:
        async def delete(task: TaskState, *, force: bool) -> None:
            name = job.pod_name(task.name)
            path = PODS.path(key.namespace, name)
            pod = await self._client.delete(path, uid=task.uid, force=force)
            if pod is None:
                self._cache.pods.remove(key, name, task.uid)
                return
            self._cache.pods.learned(pod)
            # Kueue would keep the pod, and so its name, until its node says that it has ended.
            if force and _KUEUE_FINALIZER in (finalizers := pod["metadata"].get("finalizers", [])):
                place = f"/metadata/finalizers/{finalizers.index(_KUEUE_FINALIZER)}"
                changes: list[Json] = [
                    {"op": "test", "path": "/metadata/uid", "value": task.uid},
                    {"op": "test", "path": place, "value": _KUEUE_FINALIZER},
                    {"op": "remove", "path": place},
                ]
                await self._client.patch(path, changes)

        # Each deletion changes the cache, and so earns the job another turn.
        doomed = [(t, False) for t in decided.stop] + [(t, True) for t in decided.abandon]
        await all_of(delete(task, force=force) for task, force in doomed[:DELETIONS_PER_TURN])

    async def _tell_pods(self, key: JobKey, job: TFQndJob, tasks: list[TaskState]) -> None:
        async def patch(name: str, changes: list[Json]) -> None:
            self._cache.pods.learned(
                await self._client.patch(PODS.path(key.namespace, name), changes)
            )

        patches = peers.patches(job, tasks) | requirements.patches(job, tasks)
        await all_of(patch(*each) for each in list(patches.items())[:PODS_PER_TURN])

    def _next_visit(self, decided: Plan, state: _JobState, *, provides: bool) -> float | None:
        now = time.monotonic()
        delays = []
        if decided.wake_at:
            delays.append((decided.wake_at - self._now()).total_seconds())
        if state.recheck_at is not None:
            delays.append(state.recheck_at - now)
        if provides and (retry_at := state.provisioner.retry_at) is not None:
            delays.append(retry_at - now)
        if decided.status.planner_state.shortage:
            delays.append(QUEUE_SECONDS)
        return min(delays, default=None)
