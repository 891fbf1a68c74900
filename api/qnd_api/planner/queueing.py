"""Jobs that cannot be whole take turns, so that they never deadlock over quota or GPUs.

All that are short of the same thing form a line by age. The first may hold pods, and the others
give theirs back. One that nothing will help lets the others pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

from qnd_api.planner.builder import PlanBuilder
from qnd_api.status import Lack, Phase, Shortage

# A quota counts a deleted pod for a moment longer.
QUOTA_PATIENCE = timedelta(seconds=5)
# Longer than the scheduler's back-off and an autoscaler's scan, which both take up to 10 s.
PATIENCE = timedelta(seconds=15)
# Ends a deadlock with what is not in the line. Long enough for an autoscaler to add a GPU node.
LONGEST_TURN = timedelta(minutes=10)
# The first and the longest pause, in seconds, after a turn that came to nothing.
QUOTA_REST = (1, 60)
NODES_REST = (30, 300)


@dataclass(frozen=True, kw_only=True)
class Competitor:
    """Another job that is short of something."""

    shortage: Shortage
    older: bool
    # Some of its pods still take up room.
    holds: bool


@dataclass(frozen=True, kw_only=True)
class Capacity:
    """What the runtime knows of the room for a job."""

    # What a quota has just refused it, or is kept for an older job.
    refusal: Lack | None = None
    # The rest concerns the shortage in the job's status.
    competitors: Sequence[Competitor] = ()
    # False if the quota is known to have too little room for all training tasks.
    fits: bool = True
    # A whole job has some of what is lacking, and its end may make enough room.
    will_free: bool = False


def are_competitors(one: Lack, other: Lack) -> bool:
    if one.quota or other.quota:
        return (one.quota, one.resource) == (other.quota, other.resource)
    # Between priorities the scheduler decides, by preemption.
    return (one.resource, one.priority_class) == (other.resource, other.priority_class) and all(
        other.node_selector.get(key, value) == value for key, value in one.node_selector.items()
    )


def is_ahead(competitor: Competitor) -> bool:
    return competitor.older and not competitor.shortage.passed_over


def take_turns(draft: PlanBuilder, capacity: Capacity, *, held_up: bool) -> None:
    """`held_up` says that the runtime could not start tasks when it last tried."""
    state = draft.state
    shortage = state.shortage
    if _needs_no_turn(draft):
        state.shortage = None
    elif shortage and shortage.gave_back:
        _wait(draft, shortage, capacity)
    elif lack := _lack_of_quota(draft, capacity) or _lack_of_nodes(draft):
        if shortage and are_competitors(shortage.lack, lack):
            _hold_on(draft, shortage, capacity)
        else:
            # With no pods it has nothing to give back, and waits at once.
            state.shortage = Shortage(lack=lack, since=draft.now, gave_back=not draft.tasks)
    elif shortage and (held_up or _has_had_its_turn(draft, shortage)):
        state.shortage = None
    if state.shortage and state.shortage.gave_back:
        draft.retire(draft.current().values())
        state.leader_node = None


def _needs_no_turn(draft: PlanBuilder) -> bool:
    spec = draft.spec
    if spec.suspend or spec.scheduling.gang or draft.status.phase == Phase.RUNNING:
        return True
    if spec.can_train_with([name for name, task in draft.current().items() if task.node]):
        return True
    leader = draft.current().get(spec.leader.name)
    # With ps, a job trains without its last workers.
    trains = spec.ps.replicas and leader and leader.progress
    return bool(trains) or spec.leader.name in draft.state.finished


def _lack_of_quota(draft: PlanBuilder, capacity: Capacity) -> Lack | None:
    return None if draft.spec.can_train_with(draft.current()) else capacity.refusal


def _lack_of_nodes(draft: PlanBuilder) -> Lack | None:
    tasks, current = draft.spec.training_tasks, draft.current()
    # A single task holds nothing while it waits.
    states = (current.get(task.name) for task in tasks if len(tasks) > 1)
    lacks = [state.lack for state in states if state and state.lack]
    # GPUs first: their names have a domain.
    return min(lacks, key=lambda lack: "/" not in lack.resource, default=None)


def _has_had_its_turn(draft: PlanBuilder, shortage: Shortage) -> bool:
    current = draft.current()
    settled = [name for name, s in current.items() if shortage.lack.quota or s.node or s.blocker]
    return draft.spec.can_train_with(settled)


def _hold_on(draft: PlanBuilder, shortage: Shortage, capacity: Capacity) -> None:
    quota = shortage.lack.quota
    if any(map(is_ahead, capacity.competitors)):
        # Pods that only wait take nothing from anyone, and tell an autoscaler what is needed.
        holds = quota or any(task.node for task in draft.current().values())
        if holds or draft.has_passed(shortage.since + PATIENCE):
            shortage.gave_back = shortage.behind = True
        return
    if quota:
        returning = any(competitor.holds for competitor in capacity.competitors)
        patience = LONGEST_TURN if returning else QUOTA_PATIENCE
        if draft.has_passed(shortage.since + patience):
            _rest(draft, shortage, QUOTA_REST)
        return
    others_wait = any(not competitor.shortage.passed_over for competitor in capacity.competitors)
    hopeless = _is_hopeless(draft, shortage, capacity) and others_wait
    if hopeless or draft.has_passed(shortage.since + LONGEST_TURN):
        _rest(draft, shortage, NODES_REST)
        shortage.passed_over = True


def _rest(draft: PlanBuilder, shortage: Shortage, seconds: tuple[int, int]) -> None:
    first, longest = seconds
    pause = min(first * 2 ** min(shortage.turns, 16), longest)
    shortage.rests_until = draft.now + timedelta(seconds=pause)
    shortage.gave_back, shortage.turns = True, shortage.turns + 1


def _is_hopeless(draft: PlanBuilder, shortage: Shortage, capacity: Capacity) -> bool:
    if capacity.will_free or any(competitor.holds for competitor in capacity.competitors):
        shortage.stuck_since = None
        return False
    shortage.stuck_since = shortage.stuck_since or draft.now
    return draft.has_passed(shortage.stuck_since + PATIENCE)


def _wait(draft: PlanBuilder, shortage: Shortage, capacity: Capacity) -> None:
    shortage.behind = any(map(is_ahead, capacity.competitors))
    rested = shortage.rests_until is None or draft.has_passed(shortage.rests_until)
    if shortage.behind:
        shortage.stuck_since = None
    elif rested and capacity.fits and not draft.tasks:
        draft.state.shortage = Shortage(lack=shortage.lack, since=draft.now, turns=shortage.turns)
    elif not shortage.passed_over and not draft.tasks:
        shortage.passed_over = _is_hopeless(draft, shortage, capacity)
