"""A plan while it is being made."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta

from qnd_api.job import TFQndJob
from qnd_api.status import JobStatus, Phase
from qnd_api.tasks import Role, TaskId, TaskState

# A node that has not killed a pod this long after it was due to is taken to be gone.
NODE_PATIENCE = timedelta(seconds=60)
MAX_MESSAGE_LENGTH = 500


@dataclass(frozen=True, kw_only=True)
class Plan:
    status: JobStatus
    start: tuple[TaskId, ...]
    # Ask these to exit, and remove them when they have.
    stop: tuple[TaskState, ...]
    # Remove these without waiting: their node will never answer.
    abandon: tuple[TaskState, ...]
    delete_job: bool
    # Plan again at this time, even if nothing has happened.
    wake_at: datetime | None


class PlanBuilder:
    def __init__(
        self, job: TFQndJob, tasks: Iterable[TaskState], now: datetime, *, fenced: bool
    ) -> None:
        self.job = job
        self.spec = job.spec
        self.policy = job.spec.run_policy
        self.now = now
        self.status = job.status.model_copy(deep=True)
        self.state = self.status.planner_state
        self.tasks = sorted(tasks, key=lambda task: task.id)
        self.start: list[TaskId] = []
        self.delete_job = False
        self._fenced = fenced
        self._stop: dict[str, TaskState] = {}
        self._abandon: dict[str, TaskState] = {}
        self._wake_at: datetime | None = None

    def current(self) -> dict[str, TaskState]:
        """The tasks that belong to this attempt, by name."""
        return {task.name: task for task in self.tasks if not self.is_retired(task)}

    def is_retired(self, task: TaskState) -> bool:
        return task.attempt != self.status.attempt or task.uid in self.state.replaced

    def retire(self, tasks: Iterable[TaskState], *gone: str) -> None:
        """Have these tasks, and those named, made anew in this attempt."""
        state, uids = self.state, {task.uid: task.name for task in tasks}
        names = {*uids.values(), *gone}
        state.replaced += uids
        state.created = [name for name in state.created if name not in names]
        state.stopped = [name for name in state.stopped if name not in names]
        state.finished = [name for name in state.finished if name not in names]

    def is_on_lost_node(self, task: TaskState) -> bool:
        if task.exited and not task.lingers:
            return False
        if task.stop_deadline is not None:
            return task.node_unreachable or self.has_passed(task.stop_deadline + NODE_PATIENCE)
        since = self.state.unreachable_since.get(task.uid)
        patience = timedelta(seconds=self.policy.node_lost_seconds)
        return task.node_unreachable and since is not None and self.has_passed(since + patience)

    def may_write(self, task: TaskState) -> bool:
        """Whether the task, if it lives on unheard, could write where a later leader does."""
        return task.leads and not task.exited and not self._fenced

    def has_passed(self, moment: datetime) -> bool:
        """Whether `moment` has come. If not, the runtime is asked to plan again when it does."""
        if self.now >= moment:
            return True
        self._wake_at = min(moment, self._wake_at or moment)
        return False

    def set_phase(self, phase: Phase, reason: str, message: str) -> None:
        self.status.phase, self.status.reason = phase, reason
        line = " ".join(message.split())
        too_long = len(line) > MAX_MESSAGE_LENGTH
        self.status.message = line[: MAX_MESSAGE_LENGTH - 3] + "..." if too_long else line

    def stop(self, tasks: Iterable[TaskState]) -> None:
        told = set(self.state.stopped)
        for task in tasks:
            if not self.is_retired(task):
                told.add(task.name)
            if not task.stopping:
                self._stop[task.uid] = task
            # A leader on a lost node may still be writing, so its name must stay taken.
            elif self.is_on_lost_node(task) and not self.may_write(task):
                self._abandon[task.uid] = task
        self.state.stopped = sorted(told)

    def stop_leader_first(self, tasks: list[TaskState]) -> None:
        """Keep the others until the leader has saved, unless a lost ps has made that moot."""
        live_ps = {
            task.name
            for task in self.current().values()
            if task.id.role == Role.PS and task.running and not self.is_on_lost_node(task)
        }
        can_save = all(name in live_ps for name in self.state.created if name.startswith(Role.PS))
        saving = [t for t in tasks if t.leads and t.running and not self.is_on_lost_node(t)]
        self.stop(saving if saving and can_save else tasks)

    def to_plan(self) -> Plan:
        return Plan(
            status=self.status,
            start=tuple(self.start),
            stop=tuple(self._stop.values()),
            abandon=tuple(self._abandon.values()),
            delete_job=self.delete_job,
            wake_at=self._wake_at,
        )
