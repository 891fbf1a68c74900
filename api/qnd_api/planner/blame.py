"""Finds the tasks that were lost, and which loss caused the others."""

import re
import signal
from collections.abc import Iterable
from datetime import datetime

from qnd_api import exit_codes
from qnd_api.planner.builder import PlanBuilder
from qnd_api.status import TaskLoss
from qnd_api.tasks import Cause, TaskState

OUT_OF_MEMORY = "OOMKilled"
KILLED = "Killed"
TRANSIENT = "TransientError"
ERROR = "Error"
OUT_OF_DISK = "OutOfDisk"
SHUTDOWN = "NodeShutdown"
UNKNOWN_SIGNAL = exit_codes.SIGNAL_BASE + signal.SIGKILL
# More nodes than this do not shut down under a job that gets no further.
MAX_SHUTDOWNS = 8

_DELETED = Cause("Deleted", "was deleted")
_SHUT_DOWN = Cause(SHUTDOWN, "got SIGTERM from its node, which may be shutting down")
# What argparse says of the flags that every task gets.
_OUR_FLAGS_REFUSED = re.compile(r"unrecognized arguments: --(master_host|\w+_hosts|output_dir)=")
_NO_FLAGS = (
    "it does not take qnd's flags; add --fit for an ordinary Keras script,"
    " or else set injectFlags: false"
)


def find_losses(draft: PlanBuilder) -> list[TaskLoss]:
    current = draft.current()
    finished, told = set(draft.state.finished), set(draft.state.stopped)
    losses = (
        _loss_of(draft, name, current.get(name), told=name in told)
        for name in draft.state.created
        if name not in finished
    )
    return [loss for loss in losses if loss]


def first_cause(losses: Iterable[TaskLoss]) -> TaskLoss:
    return min(losses, key=_rank)


def _rank(loss: TaskLoss) -> tuple[int, datetime, int]:
    if loss.exit_code is None:
        return 0, loss.time, 0
    if loss.reason == TRANSIENT:
        return 2, loss.time, 0
    # Pods report whole seconds, so ties are common. No lost peer explains a full memory or disk.
    by_code = loss.reason in (KILLED, ERROR)
    return 1, loss.time, exit_codes.blame_rank(loss.exit_code) if by_code else -1


def _loss_of(
    draft: PlanBuilder, name: str, task: TaskState | None, *, told: bool
) -> TaskLoss | None:
    code, node, time = None, None, (task.exited_at if task else None) or draft.now
    if task and task.overuse:
        # However it answered the eviction, it was killed.
        cause, code = task.overuse, task.exit_code or UNKNOWN_SIGNAL
    elif disruption := _disruption_of(draft, task, told=told):
        cause, node, time = disruption, task.node if task else None, draft.now
    elif task and task.exit_code and (not told or _failed_by_itself(draft, task)):
        cause, code = _describe_exit(task, task.exit_code), task.exit_code
    else:
        return None
    reason, message = cause.reason, f"{name} {cause.message}"
    return TaskLoss(task=name, reason=reason, message=message, time=time, exit_code=code, node=node)


def _disruption_of(draft: PlanBuilder, task: TaskState | None, *, told: bool) -> Cause | None:
    if task and task.disruption:
        return task.disruption
    if task and not task.exited and draft.is_on_lost_node(task):
        return Cause("NodeLost", f"was on node {task.node}, which is unreachable")
    if told:
        return None
    if task is None or task.stopping:
        return _DELETED
    return _SHUT_DOWN if _was_shut_down(draft, task) else None


def _was_shut_down(draft: PlanBuilder, task: TaskState) -> bool:
    """A machine that powers off sends SIGTERM, often unknown to Kubernetes. It does so once."""
    earlier = draft.state.shut_down
    is_news = task.node is not None and task.node not in earlier and len(earlier) < MAX_SHUTDOWNS
    return task.exit_code == exit_codes.TERMINATED and is_news


def _failed_by_itself(draft: PlanBuilder, task: TaskState) -> bool:
    """Whether a task that was told to stop had in fact failed before the word reached it."""
    blame = draft.state.incident and draft.state.incident.blame
    if not blame or task.exit_code == exit_codes.TERMINATED:
        return False
    # The trainer answers a stop with 143, so an error that it reports is its own.
    reported = task.result.step is not None and task.result.error is not None
    return reported or (task.exited_at is not None and task.exited_at <= blame.time)


def _describe_exit(task: TaskState, code: int) -> Cause:
    if task.out_of_memory:
        advice = "raise its memory limit or lower --batch_size"
        return Cause(OUT_OF_MEMORY, f"ran out of memory: {advice}")
    return describe_code(code, task.result.error)


def describe_code(code: int, error: str | None = None) -> Cause:
    if code != exit_codes.TRANSIENT and exit_codes.is_transient(code):
        return Cause(KILLED, f"was killed by signal {code - exit_codes.SIGNAL_BASE}")
    detail = f": {error}" if error else ""
    if _OUR_FLAGS_REFUSED.search(detail):
        detail = f": {_NO_FLAGS}"
    reason = TRANSIENT if code == exit_codes.TRANSIENT else ERROR
    return Cause(reason, f"exited with code {code}{detail}")


def uncounted_crashes(draft: PlanBuilder) -> list[TaskLoss]:
    """Trainers that were started anew, as the leader has told since this was last asked."""
    state, leader = draft.state, draft.current().get(draft.spec.leader.name)
    if leader is None:
        return []
    lines = (leader.round, leader.progress, leader.result)
    total = max(line.crashes or 0 for line in lines if line)
    known = state.crashes.get(leader.uid, 0)
    if total <= known:
        return []
    state.crashes = {leader.uid: total}
    # Only the newest is told of in full, and even that line may have scrolled out of sight.
    line = leader.round if leader.round and leader.round.crashes == total else None
    if line and line.blame and line.exit_code:
        name, code = line.blame, line.exit_code
        reason, how = describe_code(code)
        message = f"{name}'s trainer {how}"
    else:
        name, code = leader.name, UNKNOWN_SIGNAL
        reason, message = KILLED, "a trainer crashed"
    loss = TaskLoss(task=name, reason=reason, message=message, time=draft.now, exit_code=code)
    return [loss] * min(total - known, draft.policy.backoff_limit + 1)
