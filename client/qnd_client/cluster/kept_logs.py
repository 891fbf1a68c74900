"""The logs of a job's pods that are gone, from its output."""

from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from qnd_api.errors import Error
from qnd_api.job import TFQndJob
from qnd_api.model import Json
from qnd_api.status import Phase
from qnd_api.task_logs.in_pods import keeps_logs
from qnd_api.task_logs.reading import KeptLine, KeptLogReader
from qnd_api.task_logs.segments import LogStream
from qnd_client import console
from qnd_client.cluster.api import Api
from qnd_client.merged_log import has_role
from qnd_client.transfer import output_files

Kept = dict[LogStream, list[KeptLine]]

# Only so much of a line is compared, since long ones are cut.
COMPARED = 80
# The disk may be on a lost node, and the pods' own logs must not wait for it.
_HELPER_SECONDS = 45


class Shown(NamedTuple):
    """How far a pod's own log has been followed."""

    at: datetime
    text: str | None
    lines: int


def _parsed(body: Json) -> TFQndJob | None:
    try:
        return TFQndJob.model_validate(body)
    except ValueError:  # A later release's, or one that the operator has refused.
        return None


def has_lost_pods(body: Json, present: Sequence[str], roles: Sequence[str]) -> bool:
    """Whether the output may know more than the pods of the `present` tasks do."""
    if not (job := _parsed(body)):
        return False
    status = job.status
    has_stopped = status.ended or status.phase in (Phase.SUSPENDED, Phase.RESTARTING)
    tasks = [task.name for task in job.spec.tasks if has_role(task.name, roles)]
    lacks_some = has_stopped and bool(set(tasks) - set(present))
    return lacks_some or status.attempt > 1 or bool(status.restarts or status.resumed_from_step)


def read(api: Api, body: Json, wanted: Callable[[LogStream], bool]) -> Kept:
    """What cannot be read is only warned of."""
    job = _parsed(body)
    if not (job and any(keeps_logs(job, role) for role in {task.role for task in job.spec.tasks})):
        return {}
    status = job.status
    # A helper would tie a claim that has no disk yet to its own node.
    if not (
        status.planner_state.has_run
        or status.last_failure
        or status.progress
        or status.phase == Phase.SUCCEEDED
    ):
        return {}
    try:
        with output_files.of_job(api, job.metadata.name, body, patience=_HELPER_SECONDS) as folder:
            kept = KeptLogReader(folder).new_lines(wanted)
    except Error as error:
        console.warn(f"the logs of pods that are gone are left out: {error.message}")
        return {}
    _add_last_words(job, kept)
    return kept


def _add_last_words(job: TFQndJob, kept: Kept) -> None:
    """A kernel that kills all of a container's processes leaves no time for a last upload."""
    failure = job.status.last_failure
    if not (failure and failure.reason == "OOMKilled" and failure.log_tail):
        return
    # Its time is in whole seconds.
    end = failure.time + timedelta(seconds=1)
    own = [lines for stream, lines in kept.items() if job.pod_name(stream.task) == failure.pod]
    for lines in [each for each in own if each and each[0].at <= end][-1:]:
        if (last := lines[-1]).at <= end:
            tail = failure.log_tail.removesuffix("\n").split("\n")
            known = max((n for n, text in enumerate(tail, 1) if _same(text, last.text)), default=0)
            lines += (
                KeptLine(last.at, n, text) for n, text in enumerate(tail[known:], last.number + 1)
            )


def after(lines: Sequence[KeptLine], shown: Shown) -> Sequence[KeptLine]:
    """The keeper's time of a line is close to the node's, but not the same."""
    latest = shown.at + timedelta(seconds=1)
    same = [
        (line.number != shown.lines, abs(line.at - shown.at), index)
        for index, line in enumerate(lines)
        if shown.text is not None and line.at <= latest and _same(line.text, shown.text)
    ]
    return lines[min(same)[2] + 1 :] if same else [line for line in lines if line.at > shown.at]


def _same(one: str, other: str) -> bool:
    return one[:COMPARED].rstrip() == other[:COMPARED].rstrip()
