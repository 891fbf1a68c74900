"""A job as a trial of a sweep: its values are drawn, and it is pruned if it falls behind."""

from collections.abc import Callable, Sequence

from qnd_api.job import TFQndJob
from qnd_api.metrics import PREFIXES, TEST, Goal
from qnd_api.planner import completion
from qnd_api.planner.builder import PlanBuilder
from qnd_api.progress import EvaluationLine
from qnd_api.status import PRUNED, Phase, Trial

GOAL_NOT_REPORTED = "GoalNotReported"
# Pruning saves the most early on, and a status must stay small.
MAX_CURVE_POINTS = 200
_EPOCHS_PER_FIT = 1_000_000

# The sweep's other jobs. It is called only when there is something to decide.
Siblings = Callable[[], Sequence[TFQndJob]]


def _goal(draft: PlanBuilder) -> Goal | None:
    sweep = draft.spec.sweep
    return Goal.parse(sweep.goal) if sweep and sweep.goal else None


def begin(draft: PlanBuilder, siblings: Siblings) -> None:
    """The values stay in the status, so a trial has the same after any fault."""
    status, goal, sweep = draft.status, _goal(draft), draft.spec.sweep
    if not (goal and sweep) or draft.spec.suspend:
        return
    known = {each.key for each in draft.job.assignments}
    is_open = any(axis.name not in known for axis in sweep.search or ())
    if status.trial and not is_open:
        return
    others = siblings()
    lacking = [each.status for each in others if each.status.reason == GOAL_NOT_REPORTED]
    if lacking and not any(_is_scored(each, goal) for each in others):
        completion.end(draft, Phase.FAILED, GOAL_NOT_REPORTED, lacking[0].message)
        return
    status.trial = status.trial or Trial()
    if is_open:
        from qnd_api.search import study  # Optuna takes a second to load.

        drawn = study.draw(draft.job, goal, others)
        status.trial.values += [f"{name}={x}" for name, x in drawn.items() if name not in known]


def _is_scored(job: TFQndJob, goal: Goal) -> bool:
    return goal.value_in(job.status.metrics, job.status.metrics_source) is not None


def prune_if_hopeless(draft: PlanBuilder, siblings: Siblings) -> bool:
    status, goal, sweep = draft.status, _goal(draft), draft.spec.sweep
    if not (goal and sweep and status.trial) or len(status.trial.curve) >= MAX_CURVE_POINTS:
        return False
    # The script's own evaluation comes too late, so a validation stands in for it.
    early = goal._replace(metric=goal.metric.removeprefix(PREFIXES[TEST]))
    curve, before = status.trial.curve, dict(status.trial.curve)
    for line in filter(None, (t.evaluation for t in draft.current().values())):
        if (value := early.value_in(line.metrics, line.source)) is not None:
            curve[str(_place(line))] = value
    leader = draft.current().get(draft.spec.leader.name)
    if curve == before or not (sweep.prune and leader and leader.running) or draft.spec.suspend:
        return False
    from qnd_api.search import study

    if not study.is_hopeless(curve, goal, siblings()):
        return False
    message = f"its {early.metric} was behind the median of the earlier trials"
    completion.end(draft, Phase.SUCCEEDED, PRUNED, f"{message} at step {status.metrics_step}")
    return True


def _place(line: EvaluationLine) -> int:
    """Epochs compare across batch sizes, and steps do not."""
    if (source := line.source) and source.fit and source.epoch:
        return (source.fit - 1) * _EPOCHS_PER_FIT + source.epoch
    return line.step


def fail_without_goal(draft: PlanBuilder) -> None:
    """For a job that has just completed. A search without its goal would only draw at random."""
    status, goal = draft.status, _goal(draft)
    if goal and goal.value_in(status.metrics, status.metrics_source) is None:
        known = f"it has {', '.join(status.metrics)}" if status.metrics else "it has none"
        message = f"the result has no metric {goal.metric} ({known}): give another --goal, or"
        message += f" call qnd.report({goal.metric}=...)"
        completion.end(draft, Phase.FAILED, GOAL_NOT_REPORTED, message)
