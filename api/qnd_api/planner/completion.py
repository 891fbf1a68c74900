"""When a job is over, and what is removed afterwards."""

import math
from datetime import timedelta

from qnd_api.metrics import for_json
from qnd_api.planner.builder import PlanBuilder
from qnd_api.status import PRUNED, Phase
from qnd_api.tasks import Role

# Lets ps and workers exit by themselves after a success, so that their logs stay.
EXIT_GRACE = timedelta(seconds=15)

DEADLINE_EXCEEDED = "DeadlineExceeded"
PENDING_TIMEOUT = "PendingTimeout"


def end(draft: PlanBuilder, phase: Phase, reason: str, message: str) -> None:
    draft.set_phase(phase, reason, message)
    draft.status.completion_time = draft.now
    draft.state.incident = draft.state.shortage = None


def succeed_if_done(draft: PlanBuilder) -> bool:
    spec, state = draft.spec, draft.state
    awaited = [spec.leader, *(task for task in spec.tasks if task.role == Role.EVALUATOR)]
    if (
        state.revision != spec.revision
        or (state.incident and state.incident.stops_all)
        or any(task.name not in state.finished for task in awaited)
    ):
        return False
    progress = draft.status.progress
    message = f"finished at step {progress.step}" if progress else "finished"
    if resumed_from := draft.status.resumed_from_step:
        message += f", resumed from step {resumed_from}"
    if progress and not math.isfinite(progress.loss or 0):
        message += f", with a training loss of {for_json(progress.loss or 0)}"
    elif draft.status.has_diverged:
        message += ", with a loss that is not finite"
    end(draft, Phase.SUCCEEDED, "Completed", message)
    return True


def fail_if_past_deadline(draft: PlanBuilder) -> bool:
    seconds, start = draft.policy.active_deadline_seconds, draft.status.start_time
    if seconds is None or start is None or draft.spec.suspend:
        return False
    if not draft.has_passed(start + timedelta(seconds=seconds)):
        return False
    end(draft, Phase.FAILED, DEADLINE_EXCEEDED, f"ran past activeDeadlineSeconds ({seconds})")
    return True


def fail_if_pending_too_long(draft: PlanBuilder) -> None:
    state, seconds = draft.state, draft.policy.pending_timeout_seconds
    if state.has_run or draft.spec.suspend or any(task.queued for task in draft.tasks):
        state.pending_since = None
        return
    state.pending_since = state.pending_since or draft.now
    if seconds and draft.has_passed(state.pending_since + timedelta(seconds=seconds)):
        message = f"did not start within pendingTimeoutSeconds ({seconds}); {draft.status.message}"
        end(draft, Phase.FAILED, PENDING_TIMEOUT, message)


def clean_up(draft: PlanBuilder) -> None:
    draft.start = []
    status, policy = draft.status, draft.policy
    ended_at = status.completion_time or draft.now
    if (ttl := policy.ttl_seconds_after_finished) is not None:
        draft.delete_job = draft.has_passed(ended_at + timedelta(seconds=ttl))

    # A time limit that left the tasks running would limit nothing.
    is_cut_short = status.reason in (DEADLINE_EXCEEDED, PENDING_TIMEOUT, PRUNED)
    if policy.clean_pod_policy == "None" and not is_cut_short:
        return
    live = [task for task in draft.tasks if task.lingers or not task.exited]
    has_completed = status.phase == Phase.SUCCEEDED and not is_cut_short
    if live and has_completed and not draft.has_passed(ended_at + EXIT_GRACE):
        return
    draft.stop_leader_first(draft.tasks if policy.clean_pod_policy == "All" else live)
