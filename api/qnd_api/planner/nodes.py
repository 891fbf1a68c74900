"""What to make of tasks whose node has stopped answering."""

from qnd_api.planner.builder import PlanBuilder
from qnd_api.tasks import Cause

UNREACHABLE = "NodeUnreachable"


def record_silence(draft: PlanBuilder) -> None:
    """By our own clock, which no skew between machines can upset."""
    known = draft.state.unreachable_since
    draft.state.unreachable_since = {
        task.uid: known.get(task.uid, draft.now)
        for task in draft.current().values()
        if task.node_unreachable and not task.exited
    }


def trouble(draft: PlanBuilder) -> Cause | None:
    for task in draft.tasks:
        if task.node_unreachable and not task.exited and not draft.is_on_lost_node(task):
            return Cause(
                UNREACHABLE,
                f"{task.name} is on node {task.node}, which is unreachable: it counts as lost after"
                f" nodeLostSeconds ({draft.policy.node_lost_seconds})",
            )
    return None


def lost_leader(draft: PlanBuilder) -> Cause | None:
    for task in draft.tasks:
        if draft.is_retired(task) and draft.is_on_lost_node(task) and draft.may_write(task):
            return Cause(
                "LeaderOnLostNode",
                f"{task.name} may still be writing on lost node {task.node}: waiting for the"
                " node to come back; delete the node if it is off for good",
            )
    return None
