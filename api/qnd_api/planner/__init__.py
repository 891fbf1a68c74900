"""Decides what happens next to a job. It has no I/O and no memory but the job's status.

A runtime must store `Plan.status` before it acts on the rest of the plan, and must be sure of a
task's absence before it leaves that task out.
"""

from collections.abc import Iterable
from datetime import datetime

from qnd_api.job import TFQndJob
from qnd_api.planner import completion, nodes, queueing, recovery, reporting, startup, trials
from qnd_api.planner.builder import Plan, PlanBuilder
from qnd_api.planner.queueing import Capacity
from qnd_api.status import PRUNED
from qnd_api.tasks import Cause, TaskState

__all__ = ["Capacity", "Plan", "plan"]


def plan(
    job: TFQndJob,
    tasks: Iterable[TaskState],
    now: datetime,
    *,
    blocker: Cause | None = None,
    capacity: Capacity | None = None,
    fenced: bool = False,
    held: bool = False,
    siblings: trials.Siblings = tuple,
) -> Plan:
    """`blocker` is why the runtime could not start tasks when it last tried.

    `fenced` says that a leader on a lost node cannot write where its successor does.
    `held` says that a job which has no tasks must wait for others of its sweep, the `siblings`.
    """
    draft = PlanBuilder(job, tasks, now, fenced=fenced)
    if held:
        startup.wait_for_sweep(draft)
    elif not draft.status.ended:
        trials.begin(draft, siblings)
        if not draft.status.ended:
            _advance(draft, blocker, capacity or Capacity(), siblings)
    if draft.status.reason == PRUNED:  # It trains on until the stop reaches it.
        reporting.record_step(draft)
    if draft.status.ended:
        completion.clean_up(draft)
    reporting.summarize(draft)
    return draft.to_plan()


def _advance(
    draft: PlanBuilder, blocker: Cause | None, capacity: Capacity, siblings: trials.Siblings
) -> None:
    startup.record_tasks(draft)
    nodes.record_silence(draft)
    reporting.record_progress(draft)
    recovery.count_crashes(draft)
    if trials.prune_if_hopeless(draft, siblings):
        return
    if completion.succeed_if_done(draft):
        trials.fail_without_goal(draft)
        return
    if completion.fail_if_past_deadline(draft):
        return
    recovery.handle_incident(draft)
    incident = draft.state.incident
    if not draft.status.ended and not (incident and incident.stops_all):
        queueing.take_turns(draft, capacity, held_up=blocker is not None)
        startup.start_tasks(draft, blocker)
        completion.fail_if_pending_too_long(draft)
