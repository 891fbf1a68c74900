"""Creates what one job lacks: its dependents first, then its pods."""

import time
from collections.abc import Sequence
from contextlib import suppress

from qnd_api.job import TFQndJob
from qnd_api.kube.protocol import ApiError
from qnd_api.kube.resources import DEPLOYMENTS, PODS, SECRETS
from qnd_api.model import Json
from qnd_api.status import JobStatus, Lack
from qnd_api.tasks import Cause, Role, TaskId, TaskState
from qnd_operator import blockers, peers, quotas
from qnd_operator.blockers import BlockedError
from qnd_operator.cache import Cache
from qnd_operator.client import ApiClient
from qnd_operator.dependents import Dependents, all_of
from qnd_operator.events import Event, EventWriter
from qnd_operator.pods import PodBuilder
from qnd_operator.settings import Settings
from qnd_operator.store import JobKey
from qnd_operator.volumes import Disks

# A large job takes several turns, so that small ones get theirs in between.
PODS_PER_TURN = 16
FIRST_RETRY_SECONDS = 0.5
MAX_RETRY_SECONDS = 5.0


class Provisioner:
    """What it remembers only saves requests and restarts, and may all be lost."""

    def __init__(
        self, client: ApiClient, settings: Settings, cache: Cache, events: EventWriter, key: JobKey
    ) -> None:
        self._client, self._settings, self._cache = client, settings, cache
        self._events, self._key = events, key
        # Why tasks could not start at the last try, and if a quota was the reason, which.
        self.blocker: Cause | None = None
        self.refusal: Lack | None = None
        self._side_blocker: Cause | None = None
        self._retry_at, self._retry_delay = 0.0, FIRST_RETRY_SECONDS
        self._provided_for: tuple[object, ...] | None = None
        self._disks = Disks()
        # The Secret, if this operator has made it. Running tasks know no other.
        self._secret: Json | None = None

    @property
    def retry_at(self) -> float | None:
        return self._retry_at if self.blocker or self._side_blocker else None

    def forget_blockers(self) -> None:
        self.blocker = self.refusal = None
        self._retry_at, self._retry_delay = 0, FIRST_RETRY_SECONDS

    async def begin(self, job: TFQndJob, before: JobStatus) -> None:
        """Only pods must wait for the first status. `provide` will report any blocker."""
        with suppress(BlockedError):
            await self._provide_dependents(job, before, ())

    async def provide(
        self, job: TFQndJob, before: JobStatus, tasks: Sequence[TaskState], start: Sequence[TaskId]
    ) -> bool:
        """Returns whether the blocker has changed."""
        if time.monotonic() < self._retry_at:
            return False
        known = (self.blocker, self.refusal)
        try:
            await self._provide_dependents(job, before, tasks)
            if start or any(peers.waits_for_secret(job, task) for task in tasks):
                await self._create_secret(job, tasks)
            await self._create_pods(job, start[:PODS_PER_TURN])
        except BlockedError as error:
            self.blocker, self.refusal = error.cause, error.lack
        else:
            self.blocker = self.refusal = None
        if self.blocker or self._side_blocker:
            self._retry_at = time.monotonic() + self._retry_delay
            self._retry_delay = min(2 * self._retry_delay, MAX_RETRY_SECONDS)
        return known != (self.blocker, self.refusal)

    async def _provide_dependents(
        self, job: TFQndJob, before: JobStatus, tasks: Sequence[TaskState]
    ) -> None:
        status, board = job.status, job.spec.tensorboard.enabled
        if self._cache.take_news_of_deletion(self._key):
            self._provided_for = None
        node = _node_of_output(tasks) if board else None
        board_is_up = any(self._cache.dependents[DEPLOYMENTS].of(self._key))
        placing = board and (node or board_is_up, _board_may_start(status))
        need = (job.metadata.generation, status.attempt, status.restarts, placing)
        untouched = before.observed_generation == job.metadata.generation
        if (need == self._provided_for and not self._side_blocker) or (
            status.ended and untouched and not board
        ):
            return
        self._provided_for = None
        dependents = Dependents(self._client, self._settings, self._cache, job, before)
        await dependents.provide_for_tasks()
        self._disks = dependents.disks
        if not before.observed_generation and len(job.spec.tasks) > 1:
            for claim in self._disks.one_node_data:
                self._events.post(job, _one_node(claim["metadata"]["name"]))
        # Training goes on without these, so their trouble is only an event.
        known, self._side_blocker = self._side_blocker, None
        try:
            tensorboard = dependents.provide_tensorboard(node, may_start=_board_may_start(status))
            await all_of([tensorboard, dependents.grow_output()])
        except BlockedError as error:
            self._side_blocker = error.cause
            if error.cause != known:
                self._events.post(job, Event(*error.cause, is_warning=True))
        self._provided_for = need

    async def _create_pods(self, job: TFQndJob, tasks: Sequence[TaskId]) -> None:
        if not tasks:
            return
        builder = PodBuilder(job, self._settings, self._disks)
        # While they are being refused, one refusal says as much as many.
        if self.blocker:
            await self._create_pod(job, builder, tasks[0])
        rest = tasks[1:] if self.blocker else tasks
        await all_of(self._create_pod(job, builder, task) for task in rest)

    async def _create_secret(self, job: TFQndJob, tasks: Sequence[TaskState]) -> None:
        """Only by trying can it tell whether somebody has deleted it."""
        if not peers.needs_secret(job):
            return
        body = self._secret or peers.secret(job)
        try:
            await self._client.create(SECRETS.path(self._key.namespace), body)
        except ApiError as error:
            # A quota is asked before the name is looked up, and may be full with this very one.
            state = job.status.planner_state
            may_exist = error.code == 403 and "quota" in str(error)
            if may_exist and (self._secret or state.has_run or state.created):
                return
            if not error.is_about_a_taken_name:
                raise blockers.explain(error, "Secret", body["metadata"]["name"]) from None
            return
        if not self._secret and any(task.running and not task.stopping for task in tasks):
            self._events.post(job, _new_secret(body["metadata"]["name"]))
        self._secret = body

    async def _create_pod(self, job: TFQndJob, builder: PodBuilder, task: TaskId) -> None:
        key, name = self._key, job.pod_name(task.name)
        try:
            # Strict, so that a misspelt field of a template is refused and not dropped.
            pod = await self._client.create(
                PODS.path(key.namespace), builder.build(task), fieldValidation="Strict"
            )
        except ApiError as error:
            if not error.is_about_a_taken_name:
                explained = blockers.explain(error, "Pod", name)
                # Training does not wait for the evaluator.
                if isinstance(explained, BlockedError) and task.role != Role.EVALUATOR:
                    explained.lack = quotas.lack_in(str(error), key.namespace)
                raise explained from None
            await self._cache.refresh_pods(key)
            if all(pod.name != name for pod in self._cache.pods.of(key)):
                raise blockers.name_taken("Pod", name) from None
        else:
            self._cache.pods.learned(pod)


def _node_of_output(tasks: Sequence[TaskState]) -> str | None:
    """Where a task that mounts the output runs: the leader, or after it the evaluator."""
    users = (t for t in tasks if t.leads or t.id.role == Role.EVALUATOR)
    live = [t for t in users if t.node and not (t.exited or t.stopping)]
    return max(live, key=lambda task: task.leads).node if live else None


def _board_may_start(status: JobStatus) -> bool:
    """Started first, it would take the disk to a node where the leader may not fit."""
    return bool(status.planner_state.leader_node or status.planner_state.has_run or status.ended)


def _new_secret(name: str) -> Event:
    trouble = "tasks that were running cannot meet new ones: delete their pods"
    return Event(
        "NewSecret", f"Secret {name} was gone and has a new value, so {trouble}", is_warning=True
    )


def _one_node(claim: str) -> Event:
    advice = "use a ReadWriteMany or ReadOnlyMany claim to spread them"
    return Event("OneNode", f"claim {claim} is ReadWriteOnce, so the tasks share a node: {advice}")
