"""One level-triggered reconcile: observe a job's pods, plan, write the status, then act."""

import logging
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

from pydantic import ValidationError

from qnd_api.job import Job
from qnd_api.model import Json
from qnd_api.planner import Plan, plan
from qnd_api.resources import JOBS, PODS
from qnd_api.status import DefaultImages, JobStatus
from qnd_api.tasks import Cause, TaskId, TaskState
from qnd_operator import metrics, obstacles
from qnd_operator.client import ApiError, Client
from qnd_operator.companions import Companions, all_of
from qnd_operator.events import Event, EventWriter, transitions
from qnd_operator.inspector import Inspector
from qnd_operator.obstacles import ObstacleError
from qnd_operator.pods import PodBuilder
from qnd_operator.settings import Settings
from qnd_operator.store import JobKey
from qnd_operator.view import View

logger = logging.getLogger(__name__)

# A large job takes several turns, so that small ones get theirs in between.
PODS_PER_TURN = 16
# How often a job that waits for something unwatched, or for a pod to go, looks again.
RECHECK_SECONDS = 5.0
FIRST_OBSTACLE_RETRY_SECONDS = 0.5


@dataclass
class _Memo:
    """What saves requests for one job. All of it can be lost."""

    uid: str
    obstacle: Cause | None = None
    obstacle_generation: int = 0
    retry_at: float = 0
    retry_delay: float = FIRST_OBSTACLE_RETRY_SECONDS
    provided_for: tuple[object, ...] | None = None
    output_is_shared: bool = False
    side_obstacle: Cause | None = None
    recheck_at: float | None = None


class Reconciler:
    def __init__(
        self,
        client: Client,
        settings: Settings,
        view: View,
        inspector: Inspector,
        events: EventWriter,
    ) -> None:
        self._client, self._settings, self._view = client, settings, view
        self._inspector, self._events = inspector, events
        self._memos: dict[JobKey, _Memo] = {}

    async def reconcile(self, key: JobKey) -> float | None:
        """Returns in how many seconds to come back, even if nothing changes."""
        body = self._view.job(key)
        if body is None or "deletionTimestamp" in body["metadata"]:
            self._memos.pop(key, None)
            return None
        try:
            job = Job.model_validate(body)
        except ValidationError as error:
            await self._report_unreadable(key, body, error)
            return None
        memo = self._memos.get(key)
        if memo is None or memo.uid != job.metadata.uid:
            memo = self._memos[key] = _Memo(job.metadata.uid)
        if memo.obstacle_generation != job.metadata.generation:
            memo.obstacle, memo.retry_at = None, 0

        tasks, strangers = await self._observe(key, job, memo)
        # They may be those of a deleted job of this name, whose leader is still saving.
        blocked = obstacles.name_taken("Pod", strangers[0]).cause if strangers else None
        decided = plan(job, tasks, datetime.now(UTC), obstacle=blocked or memo.obstacle)
        before, job.status = job.status, decided.status
        first = [self._write_status(key, body, job, before, tasks)]
        if not (before.observed_generation or blocked):
            first.append(self._start_companions(job, before, memo))
        await all_of(first)

        await self._stop(key, job, decided)
        if decided.delete_job:
            await self._client.delete(JOBS.path(*key), uid=job.metadata.uid)
            return None
        if blocked:
            memo.obstacle = memo.side_obstacle = None
        elif await self._provide(key, job, before, decided.start, memo):
            return 0
        return _next_visit(decided, memo)

    async def _observe(
        self, key: JobKey, job: Job, memo: _Memo
    ) -> tuple[list[TaskState], list[str]]:
        """The job's tasks, and the names of pods that carry its label but are not its own."""
        tasks, strangers = self._read_pods(key, job)
        ledger = job.status.ledger
        accounted = {*ledger.finished, *ledger.stopped}
        accounted.update(task.name for task in tasks if task.attempt == job.status.attempt)
        seems_lost = not job.status.ended and not accounted.issuperset(ledger.created)
        # A watch that was down when a pod went never tells of it.
        now = time.monotonic()
        overdue = memo.recheck_at is not None and now >= memo.recheck_at
        if seems_lost or overdue:
            await self._view.refresh_pods(key)
            tasks, strangers = self._read_pods(key, job)
        if not (strangers or any(task.stopping for task in tasks)):
            memo.recheck_at = None
        elif memo.recheck_at is None or overdue:
            memo.recheck_at = now + RECHECK_SECONDS
        return tasks, strangers

    def _read_pods(self, key: JobKey, job: Job) -> tuple[list[TaskState], list[str]]:
        tasks, strangers = [], []
        for pod in self._view.pods.of(key):
            if pod.state and pod.owner_uid == job.metadata.uid:
                tasks.append(self._inspector.complete(pod.state))
            else:
                strangers.append(pod.name)
        return tasks, sorted(strangers)

    async def _write_status(
        self, key: JobKey, body: Json, job: Job, old: JobStatus, tasks: list[TaskState]
    ) -> None:
        status = job.status
        status.default_images = status.default_images or DefaultImages(
            cpu=self._settings.trainer_image, gpu=self._settings.trainer_gpu_image
        )
        if status == old:
            return
        if (failure := status.last_failure) and failure != old.last_failure:
            tail = await self._inspector.log_tail(key.namespace, failure.pod)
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
        self._view.jobs.learned(await self._client.replace(path, body | {"status": status}))

    async def _report_unreadable(self, key: JobKey, body: Json, error: ValidationError) -> None:
        problem = error.errors()[0]
        message = f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}"
        old = body.get("status", {})
        status = {"phase": "Pending"} | old | {"reason": "InvalidSpec", "message": message}
        if status != old:
            logger.warning("%s: %s", key, message)
            await self._put_status(key, body, status)

    async def _stop(self, key: JobKey, job: Job, decided: Plan) -> None:
        async def delete(task: TaskState, *, force: bool) -> None:
            name = job.pod_name(task.name)
            path = PODS.path(key.namespace, name)
            if pod := await self._client.delete(path, uid=task.uid, force=force):
                self._view.pods.learned(pod)
            else:
                self._view.pods.remove(key, name, task.uid)

        # Each deletion changes the view, and so earns the job another turn.
        doomed = [(t, False) for t in decided.stop] + [(t, True) for t in decided.abandon]
        await all_of(delete(task, force=force) for task, force in doomed[: 4 * PODS_PER_TURN])

    async def _provide(
        self, key: JobKey, job: Job, before: JobStatus, start: tuple[TaskId, ...], memo: _Memo
    ) -> bool:
        """Create what is missing. Returns whether the obstacle to that has changed."""
        if time.monotonic() < memo.retry_at:
            return False
        obstacle = None
        try:
            await self._provide_companions(job, before, memo)
            await self._create_pods(key, job, start[:PODS_PER_TURN], memo)
        except ObstacleError as error:
            obstacle = error.cause
        if obstacle or memo.side_obstacle:
            memo.retry_at = time.monotonic() + memo.retry_delay
            memo.retry_delay = min(2 * memo.retry_delay, RECHECK_SECONDS)
        changed = obstacle != memo.obstacle
        memo.obstacle, memo.obstacle_generation = obstacle, job.metadata.generation
        return changed

    async def _start_companions(self, job: Job, before: JobStatus, memo: _Memo) -> None:
        """Only pods must wait for the status. `_provide` will report any obstacle."""
        with suppress(ObstacleError):
            await self._provide_companions(job, before, memo)

    async def _provide_companions(self, job: Job, before: JobStatus, memo: _Memo) -> None:
        status, board = job.status, job.spec.tensorboard.enabled
        # Each recovery checks them again, in case that one was deleted.
        node = board and status.ledger.leader_node
        need = (job.metadata.generation, status.attempt, status.restarts, node)
        untouched = before.observed_generation == job.metadata.generation
        if (need == memo.provided_for and not memo.side_obstacle) or (
            status.ended and untouched and not board
        ):
            return
        companions = Companions(
            self._client, self._settings, job, job_is_new=not before.observed_generation
        )
        await companions.provide_for_tasks()
        memo.provided_for, memo.output_is_shared = need, companions.output_is_shared
        # Training goes on without these, so their trouble is only an event.
        known, memo.side_obstacle = memo.side_obstacle, None
        try:
            await all_of([companions.provide_tensorboard(), companions.grow_output()])
        except ObstacleError as error:
            memo.side_obstacle = error.cause
            if error.cause != known:
                self._events.post(job, Event(*error.cause, is_warning=True))
        except ApiError:
            memo.provided_for = None
            raise

    async def _create_pods(
        self, key: JobKey, job: Job, tasks: tuple[TaskId, ...], memo: _Memo
    ) -> None:
        if not tasks:
            return
        builder = PodBuilder(job, self._settings, output_is_shared=memo.output_is_shared)

        async def create(task: TaskId) -> None:
            name, path = job.pod_name(task.name), PODS.path(key.namespace)
            try:
                # Strict, so that a misspelt field of a template is refused and not dropped.
                pod = await self._client.create(path, builder.build(task), fieldValidation="Strict")
            except ApiError as error:
                if error.code != 409:
                    raise obstacles.explain(error, "Pod", name) from None
                await self._view.refresh_pods(key)
                if all(pod.name != name for pod in self._view.pods.of(key)):
                    raise obstacles.name_taken("Pod", name) from None
            else:
                self._view.pods.learned(pod)

        # While they are being refused, one refusal says as much as many.
        if memo.obstacle:
            await create(tasks[0])
        await all_of(map(create, tasks[1:] if memo.obstacle else tasks))


def _next_visit(decided: Plan, memo: _Memo) -> float | None:
    now = time.monotonic()
    delays = []
    if decided.wake_at:
        delays.append((decided.wake_at - datetime.now(UTC)).total_seconds())
    if memo.recheck_at is not None:
        delays.append(memo.recheck_at - now)
    if memo.obstacle or memo.side_obstacle:
        delays.append(memo.retry_at - now)
    return min(delays, default=None)
