"""Takes an incident from its first sign to a replaced task, a new attempt or a failed job."""

from datetime import timedelta

from qnd_api.planner import blame, completion, nodes
from qnd_api.planner.builder import PlanBuilder
from qnd_api.status import Failure, Incident, Phase, TaskLoss
from qnd_api.tasks import Cause, Role

# How long an exit that a lost peer could explain waits for news of that peer.
PEER_NEWS_DELAY = timedelta(seconds=5)
MAX_BACKOFF_SECONDS = 300
# Keeps a node that turns pods away from driving a hot loop.
REJECTION_DELAY = timedelta(seconds=5)

_EDITED = Cause("SpecChanged", "the spec changed")
_SUSPENDING = Cause("Suspending", "saving and stopping, to suspend")


def handle_incident(draft: PlanBuilder) -> None:
    incident = _update_incident(draft)
    if incident is None:
        return
    verdict = _verdict(draft, incident.blame) if incident.blame else None
    planned = _planned_stop(draft)
    if verdict or planned or not all(_is_replaceable(draft, n, incident) for n in incident.lost):
        incident.stops_all = True

    if not incident.stops_all:
        _replace_lost_tasks(draft, incident)
    elif not _wind_down(draft, incident, failing=verdict is not None):
        _describe_wind_down(draft, incident, verdict, planned)
    else:
        _count(draft, incident, recovers=verdict is None)
        if verdict:
            completion.end(draft, Phase.FAILED, *verdict)
        else:
            _begin_next_attempt(draft, incident)


def count_crashes(draft: PlanBuilder) -> None:
    """The supervisors have recovered from these already, unless the policy now says otherwise."""
    if draft.state.incident:
        return
    for loss in blame.uncounted_crashes(draft):
        incident = Incident(since=draft.now, blame=loss)
        if _verdict(draft, loss):
            incident.stops_all = True
            draft.state.incident = incident
            return
        waits_until = draft.state.not_before
        _count(draft, incident, recovers=True)
        draft.state.not_before = waits_until


def _update_incident(draft: PlanBuilder) -> Incident | None:
    state = draft.state
    incident = state.incident
    if incident and incident.blame is None:
        # In a planned restart every task is about to end, and none is to blame for it.
        return incident
    losses = blame.find_losses(draft)
    if draft.spec.leader.name in state.finished:
        # Training is over, so only the evaluator still matters.
        losses = [loss for loss in losses if loss.task.startswith(Role.EVALUATOR)]
    if incident is None and (losses or _planned_stop(draft)):
        incident = state.incident = Incident(since=draft.now)
    if incident and losses:
        known = [incident.blame] if incident.blame else []
        # What the cluster says of a task outdates what its exit code suggested.
        current = draft.current()
        known = [k for k in known if not ((task := current.get(k.task)) and task.overuse)]
        incident.blame = blame.first_cause([*known, *losses])
        incident.lost = sorted({*incident.lost, *(loss.task for loss in losses)})
        state.stopped = sorted({*state.stopped, *incident.lost})
    return incident


def _planned_stop(draft: PlanBuilder) -> Cause | None:
    if draft.spec.suspend and draft.state.created:
        return _SUSPENDING
    return _EDITED if draft.state.revision != draft.spec.revision else None


def _verdict(draft: PlanBuilder, loss: TaskLoss) -> Cause | None:
    """Why the job fails on this loss, or None if it recovers."""
    policy = draft.policy
    if policy.restart_policy == "Never":
        return Cause(loss.reason, loss.message)
    if loss.exit_code is None:
        return None
    would_recur = loss.reason in (blame.ERROR, blame.OUT_OF_MEMORY, blame.OUT_OF_DISK)
    if would_recur and policy.restart_policy != "OnFailure":
        return Cause(loss.reason, loss.message)
    if draft.status.failures >= policy.backoff_limit:
        message = f"more failures than backoffLimit ({policy.backoff_limit}); {loss.message}"
        return Cause("BackoffLimitExceeded", message)
    return None


def _is_replaceable(draft: PlanBuilder, name: str, incident: Incident) -> bool:
    if name.startswith(Role.EVALUATOR):
        return True
    spec = draft.spec
    # Kueue keeps a lost pod until its replacement exists, and the replacement needs its name.
    if spec.scheduling.gang == "Kueue":
        return False
    # A supervisor exits 75 when restarts in place have not helped.
    if spec.restarts_in_place:
        return not (incident.blame and incident.blame.reason == blame.TRANSIENT)
    return name.startswith(Role.WORKER) and name != spec.leader.name and spec.ps.replicas > 0


def _replace_lost_tasks(draft: PlanBuilder, incident: Incident) -> None:
    assert incident.blame is not None
    may_be_symptom = incident.blame.reason in (blame.TRANSIENT, blame.ERROR)
    if may_be_symptom and not draft.has_passed(incident.since + PEER_NEWS_DELAY):
        return
    if _awaits_last_word(draft, incident):
        return
    _count(draft, incident, recovers=True)
    lost = set(incident.lost)
    if draft.spec.leader.name in lost:
        draft.state.leader_node = None
        _forget_ephemeral_steps(draft)
        # It may be tied to the leader's node.
        lost |= {task.name for task in draft.spec.tasks if task.role == Role.EVALUATOR}
    draft.retire((task for name, task in draft.current().items() if name in lost), *lost)


def _wind_down(draft: PlanBuilder, incident: Incident, *, failing: bool) -> bool:
    """Stop the attempt's tasks, and say whether the blame can be closed."""
    # Tasks that have exited stay for now: the job may yet fail, and their logs say why.
    live = [task for task in draft.current().values() if not task.exited]
    if failing and draft.policy.clean_pod_policy == "None":
        return not live or draft.has_passed(incident.since + PEER_NEWS_DELAY)
    draft.stop_leader_first(live)
    return all(map(draft.is_on_lost_node, live)) and not _awaits_last_word(draft, incident)


def _awaits_last_word(draft: PlanBuilder, incident: Incident) -> bool:
    """A kubelet says that it has ended a pod, and why, only after it has reported the exit."""
    loss = incident.blame
    task = draft.current().get(loss.task) if loss else None
    if not (loss and task and task.lingers and loss.reason in (blame.KILLED, blame.SHUTDOWN)):
        return False
    return not draft.has_passed(incident.since + PEER_NEWS_DELAY)


def _describe_wind_down(
    draft: PlanBuilder, incident: Incident, verdict: Cause | None, planned: Cause | None
) -> None:
    if verdict:
        draft.set_phase(draft.status.phase, "Failing", verdict.message)
    elif planned == _SUSPENDING:
        draft.set_phase(draft.status.phase, *_SUSPENDING)
    elif silence := nodes.trouble(draft):
        draft.set_phase(Phase.RESTARTING, *silence)
    elif incident.blame:
        draft.set_phase(Phase.RESTARTING, incident.blame.reason, incident.blame.message)
    else:
        draft.set_phase(Phase.RESTARTING, _EDITED.reason, "saving and stopping, to restart")


def _count(draft: PlanBuilder, incident: Incident, *, recovers: bool) -> None:
    status, state, loss = draft.status, draft.state, incident.blame
    state.incident = None
    if loss is None:
        return
    status.restarts += recovers
    state.restart_cause = loss.message
    if loss.exit_code is None:
        status.disruptions += 1
        if loss.reason == blame.SHUTDOWN and loss.node:
            state.shut_down.append(loss.node)
        task = draft.current().get(loss.task)
        if task and task.exited and not task.started:
            state.not_before = draft.now + REJECTION_DELAY
    else:
        status.failures += 1
        backoff = min(2 ** min(status.failures - 1, 16), MAX_BACKOFF_SECONDS)
        state.not_before = incident.since + timedelta(seconds=backoff)
    if loss.exit_code is not None or not recovers:
        status.last_failure = Failure(
            pod=draft.job.pod_name(loss.task),
            reason=loss.reason,
            message=loss.message,
            exit_code=loss.exit_code,
            time=loss.time,
        )


def _forget_ephemeral_steps(draft: PlanBuilder) -> None:
    """The next leader begins at step 0, so its checkpoints only repeat what was done."""
    if draft.spec.output.ephemeral and draft.status.progress:
        state = draft.state
        state.highest_step = max(state.highest_step or 0, draft.status.progress.step)


def _begin_next_attempt(draft: PlanBuilder, incident: Incident) -> None:
    state = draft.state
    edited = state.revision != draft.spec.revision
    if edited:
        # The edit may be the cure, so it need not sit out a back-off.
        state.not_before = state.highest_step = None
    else:
        _forget_ephemeral_steps(draft)
    if incident.blame is None:
        state.restart_cause = _EDITED.message if edited else None
    draft.status.attempt += 1
    state.revision = draft.spec.revision
    state.created, state.finished, state.stopped, state.replaced = [], [], [], []
    state.leader_node = state.shortage = None
    if not draft.spec.suspend:
        draft.status.phase = Phase.RESTARTING
