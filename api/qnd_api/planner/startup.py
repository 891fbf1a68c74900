"""Keeps track of an attempt's tasks, starts the missing ones, and says what holds them up."""

from datetime import timedelta

from qnd_api.planner import nodes
from qnd_api.planner.builder import PlanBuilder
from qnd_api.status import Phase
from qnd_api.tasks import Cause, Role

SHORT_HANDED = "ShortHanded"
WAITING_FOR_SWEEP = "WaitingForSweep"
# A leader's supervisor exits a moment after it has let the others go.
FAREWELL = timedelta(seconds=15)
_NOT_QUEUED = Cause(
    "NotQueued",
    "Kueue did not take the pods, so they run outside its queue and quota: turn on its pod"
    " integration for this namespace",
)


def wait_for_sweep(draft: PlanBuilder) -> None:
    """No time limit runs meanwhile."""
    draft.set_phase(Phase.PENDING, WAITING_FOR_SWEEP, "waiting for other jobs of its sweep to end")


def record_tasks(draft: PlanBuilder) -> None:
    status, state = draft.status, draft.state
    if not state.revision or status.phase == Phase.SUSPENDED:
        state.revision = draft.spec.revision
    if status.start_time is None and not draft.spec.suspend:
        status.start_time = draft.now

    existing = {task.uid for task in draft.tasks}
    state.replaced = [uid for uid in state.replaced if uid in existing]
    current, told = draft.current(), set(state.stopped)
    state.created = sorted({*state.created, *current})
    finished = (
        name
        for name, task in current.items()
        if task.exit_code == 0
        and not (name in told or task.stopping or task.disruption or task.overuse)
    )
    state.finished = sorted({*state.finished, *finished})
    _drop_spare_workers(draft)
    _recall_followers(draft)
    _record_leader_node(draft)


def _drop_spare_workers(draft: PlanBuilder) -> None:
    """The job has been scaled down in place."""
    if draft.state.revision == draft.spec.revision:
        spare = set(draft.state.created) - {task.name for task in draft.spec.tasks}
        draft.retire((task for name, task in draft.current().items() if name in spare), *spare)


def _recall_followers(draft: PlanBuilder) -> None:
    """A leader that is lost in its very last moment has a successor that needs them."""
    spec, finished, current = draft.spec, draft.state.finished, draft.current()
    if not spec.restarts_in_place or spec.leader.name in finished:
        return
    for name in [name for name in finished if not name.startswith(Role.EVALUATOR)]:
        task = current.get(name)
        if not (task and task.exited_at) or draft.has_passed(task.exited_at + FAREWELL):
            draft.retire([task] if task else [], name)


def _record_leader_node(draft: PlanBuilder) -> None:
    state, current = draft.state, draft.current().values()
    if draft.spec.leader.name not in state.finished:
        state.leader_node = next((t.node for t in current if t.leads), None) or state.leader_node
    elif state.leader_node:
        # The leader has let go of its disk, and its node may soon be gone.
        state.leader_node = None
        draft.retire(t for t in current if t.id.role == Role.EVALUATOR and t.blocker and not t.node)


def start_tasks(draft: PlanBuilder, blocker: Cause | None) -> None:
    retired = [task for task in draft.tasks if draft.is_retired(task)]
    draft.stop(retired)
    state = draft.state
    if draft.spec.suspend:
        draft.status.start_time = state.not_before = state.restart_cause = None
        draft.set_phase(Phase.SUSPENDED, "Suspended", "set spec.suspend to false to resume")
        return

    if state.not_before and draft.has_passed(state.not_before):
        state.not_before = None
    # A task of the new attempt must never meet one of the old.
    old_attempt_remains = any(task.attempt != draft.status.attempt for task in retired)
    waits_its_turn = state.shortage and state.shortage.gave_back
    if not (old_attempt_remains or state.not_before or waits_its_turn):
        taken = {*state.created, *(task.name for task in retired)}
        training_over = draft.spec.leader.name in state.finished
        # Or spare workers might use up a quota that the job's needed tasks would fit in.
        goes_short = draft.spec.min_workers < draft.spec.worker.replicas
        needed_first = goes_short and not (training_over or draft.spec.can_train_with(taken))
        wanted = draft.spec.fewest_tasks if needed_first else draft.spec.tasks
        # The evaluator may have to share the leader's disk, and so its node.
        may_evaluate = state.leader_node or training_over
        draft.start = [
            task
            for task in wanted
            if task.name not in taken
            if (may_evaluate if task.role == Role.EVALUATOR else not training_over)
        ]
    _describe(draft, nodes.lost_leader(draft) or nodes.trouble(draft) or _turn(draft) or blocker)


def _turn(draft: PlanBuilder) -> Cause | None:
    shortage = draft.state.shortage
    if not (shortage and shortage.gave_back):
        return None
    waits_for = "older jobs go first" if shortage.behind else "waiting for room for all tasks"
    return Cause(shortage.lack.reason, f"{waits_for}; {shortage.lack.message}")


def _describe(draft: PlanBuilder, blocker: Cause | None) -> None:
    status, state, current = draft.status, draft.state, draft.current()
    up = {*state.finished, *(name for name, task in current.items() if task.running)}
    spec = draft.spec
    can_train = spec.can_train_with(up)
    for name, task in current.items():
        if not blocker and task.blocker and name not in up:
            blocker = Cause(task.blocker.reason, f"{name}: {task.blocker.message}")
    if not blocker and any(task.skipped_queue for task in current.values()):
        blocker = _NOT_QUEUED
    training_over = draft.spec.leader.name in state.finished
    needed = (t for t in draft.spec.tasks if t.role == Role.EVALUATOR or not training_over)
    if all(task.name in up for task in needed):
        state.restart_cause = None
    cause = state.incident.blame.message if state.incident and state.incident.blame else None
    cause = cause or state.restart_cause

    # On ps, a job that replaces one worker goes on training meanwhile.
    workers = {task.name for task in spec.tasks if task.role == Role.WORKER and task != spec.leader}
    goes_on = not spec.restarts_in_place or (spec.ps.replicas and spec.can_train_with(up | workers))
    # Nothing is lost while a job grows, and those that it has train on.
    grows = spec.resizes_in_place and not cause and spec.can_train_with(up | workers)
    if can_train or training_over or (status.phase == Phase.RUNNING and (goes_on or grows)):
        state.has_run = True
        there = sum(name.startswith(Role.WORKER) for name in up)
        if (can_train or grows) and there < spec.worker.replicas and not training_over:
            why = blocker.message if blocker else cause or "the others are starting"
            message = f"training with {there} of {spec.worker.replicas} workers; {why}"
            draft.set_phase(Phase.RUNNING, SHORT_HANDED, message)
        elif blocker:
            draft.set_phase(Phase.RUNNING, *blocker)
        elif cause:
            draft.set_phase(Phase.RUNNING, "Replacing", f"{cause}; replacing it")
        elif training_over:
            draft.set_phase(Phase.RUNNING, "Evaluating", "waiting for the evaluator")
        else:
            step = status.resumed_from_step
            draft.set_phase(Phase.RUNNING, "Training", f"resumed from step {step}" if step else "")
        return

    restarting = status.phase in (Phase.RESTARTING, Phase.RUNNING) and state.has_run
    phase = Phase.RESTARTING if restarting else Phase.PENDING
    if blocker:
        draft.set_phase(phase, *blocker)
    elif state.not_before:
        draft.set_phase(phase, "BackOff", f"{cause}; restarting at {state.not_before:%H:%M:%S} UTC")
    else:
        draft.set_phase(phase, "Starting", f"{cause}; restarting" if cause else "starting tasks")
