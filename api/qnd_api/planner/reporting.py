"""The parts of a job's status that only inform: progress, counts and conditions."""

import dataclasses

from qnd_api.metrics import VALIDATION, MetricsSource, as_metrics, as_number
from qnd_api.planner import usage
from qnd_api.planner.builder import PlanBuilder
from qnd_api.progress import ProgressLine
from qnd_api.result import Result
from qnd_api.status import Condition, JobStatus, Phase, Progress, RoleCounts
from qnd_api.tasks import Role, TaskState

_CONDITIONS = (Phase.RUNNING, Phase.SUSPENDED, Phase.SUCCEEDED, Phase.FAILED)


def record_progress(draft: PlanBuilder) -> None:
    record_step(draft)
    tasks = draft.current().values()
    for task in tasks:
        if task.id.role == Role.EVALUATOR or (task.leads and not draft.spec.evaluator.replicas):
            _record_metrics(draft.status, task)
    for task in tasks:
        if task.leads and draft.spec.evaluator.replicas:
            _add_reported(draft.status, task.result)


def record_step(draft: PlanBuilder) -> None:
    for task in draft.current().values():
        if task.leads:
            _record_report(draft, task.result if task.result.step is not None else task.progress)


def _record_metrics(status: JobStatus, task: TaskState) -> None:
    result = task.result
    if result.metrics or result.metrics_source:
        status.metrics, status.metrics_source = dict(result.metrics) or None, result.metrics_source
        status.metrics_step = result.step if result.metrics_step is None else result.metrics_step
    elif line := task.evaluation:
        status.metrics, status.metrics_source = dict(line.metrics), line.source
        status.metrics_step = line.step


def _add_reported(status: JobStatus, result: Result) -> None:
    """What the leader has given `qnd.report`, beside an evaluator's metrics."""
    if names := result.metrics_source and result.metrics_source.reported:
        own = {name: value for name, value in result.metrics.items() if name in names}
        status.metrics = as_metrics(own | (status.metrics or {}) | own)
        source = status.metrics_source or MetricsSource(data=VALIDATION)
        status.metrics_source = dataclasses.replace(source, reported=names)


def _record_report(draft: PlanBuilder, report: ProgressLine | Result | None) -> None:
    if report is None or report.step is None:
        return
    status = draft.status
    old = status.progress or Progress(step=0)
    rate = report.examples_per_second if isinstance(report, ProgressLine) else None
    status.progress = Progress(
        step=report.step,
        steps=old.steps if report.steps is None else report.steps,
        # As many digits as the progress line has, to keep the column narrow.
        loss=None if report.loss is None else as_number(f"{report.loss:.4g}"),
        examples_per_second=old.examples_per_second if rate is None else rate,
        tasks_needed=(report if isinstance(report, ProgressLine) else old).tasks_needed,
    )
    if report.resumed_from is not None:
        status.resumed_from_step = report.resumed_from
    if report.checkpoint is not None:
        state = draft.state
        highest = max(state.highest_step or 0, status.checkpoint_step or 0)
        if report.checkpoint > highest:
            status.failures, state.shut_down = 0, []
        state.highest_step = max(highest, report.checkpoint)
        status.checkpoint_step = report.checkpoint


def summarize(draft: PlanBuilder) -> None:
    draft.status.observed_generation = draft.job.metadata.generation
    _count_tasks(draft)
    _set_conditions(draft)
    usage.record(draft)


def _count_tasks(draft: PlanBuilder) -> None:
    current, finished = draft.current(), set(draft.state.finished)
    roles: dict[str, RoleCounts] = {}
    for task_id in draft.spec.tasks:
        counts = roles.setdefault(task_id.role.value, RoleCounts())
        counts.desired += 1
        task = current.get(task_id.name)
        if task_id.name in finished or (task and task.exit_code == 0 and not task.stopping):
            counts.succeeded += 1
        elif task and task.running and not task.node_unreachable:
            counts.running += 1
        elif task and not task.exited:
            counts.pending += 1
        elif task and not task.stopping:
            counts.failed += 1
    draft.status.roles = roles
    running = sum(counts.running for counts in roles.values())
    draft.status.ready = f"{running}/{len(draft.spec.tasks)}"


def _set_conditions(draft: PlanBuilder) -> None:
    status = draft.status
    old = {condition.type: condition for condition in status.conditions}
    status.conditions = []
    for phase in _CONDITIONS:
        holds = status.phase == phase
        before = old.get(phase.value)
        if before is None and not holds:
            continue
        since = draft.now.replace(microsecond=0)
        if before and (before.status == "True") == holds:
            since = before.last_transition_time
        condition = Condition(
            type=phase.value,
            status="True" if holds else "False",
            reason=status.reason if holds else status.phase.value,
            message=status.message if holds else "",
            last_transition_time=since,
            observed_generation=status.observed_generation,
        )
        status.conditions.append(condition)
