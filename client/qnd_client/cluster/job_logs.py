"""The merged logs of jobs' tasks."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from qnd_api import names
from qnd_api.errors import Error
from qnd_api.kube.protocol import ApiError
from qnd_api.kube.resources import PODS
from qnd_api.model import Json
from qnd_api.task_logs.segments import LogStream, source_of
from qnd_api.tasks import Role
from qnd_client import console
from qnd_client.cluster import kept_logs, waiting
from qnd_client.cluster.api import Api
from qnd_client.cluster.log_follower import LogFollower
from qnd_client.cluster.pod_log import PodLog
from qnd_client.merged_log import MergedLog, TaskLines, by_task, has_role

# After the job's end, for the last lines of tasks that end with it.
_LAST_LINES_SECONDS = 3


def _started_pods(
    api: Api, jobs: Sequence[Json], roles: Sequence[str]
) -> Iterator[tuple[str, Json, bool]]:
    """Each with its prefix, and whether its program has ended."""
    selector = f"{names.JOB_LABEL} in ({','.join(job['metadata']['name'] for job in jobs)})"
    for pod in api.items(PODS, labelSelector=f"{selector},{names.INDEX_LABEL}"):
        metadata, statuses = pod["metadata"], pod["status"].get("containerStatuses", ())
        role = metadata["labels"].get(names.ROLE_LABEL)
        state: Json = next((s["state"] for s in statuses if s["name"] == names.CONTAINER), {})
        is_own = any(_owns(job, pod) for job in jobs)
        if is_own and role in (roles or [role]) and state.keys() & {"running", "terminated"}:
            task = f"{role}-{metadata['labels'][names.INDEX_LABEL]}"
            yield metadata["name"] if len(jobs) > 1 else task, pod, "terminated" in state


def _owns(job: Json, pod: Json) -> bool:
    owners = pod["metadata"].get("ownerReferences", ())
    return any(owner["uid"] == job["metadata"]["uid"] for owner in owners)


def _tasks_of(job: Json, pods: Sequence[Json]) -> list[str]:
    return [pod["metadata"]["name"].removeprefix(f"{job['metadata']['name']}-") for pod in pods]


def _attempts_of(job: Json, pods: Sequence[Json]) -> dict[str, int]:
    numbers = (int(pod["metadata"]["labels"][names.ATTEMPT_LABEL]) for pod in pods)
    return dict(zip(_tasks_of(job, pods), numbers, strict=True))


def _merged_log(jobs: Sequence[Json], into: list[str] | None = None) -> MergedLog:
    has_evaluator = any(job["spec"]["evaluator"]["replicas"] for job in jobs)
    longest = "evaluator-0" if has_evaluator else "master-0"
    pods = [f"{job['metadata']['name']}-{longest}" for job in jobs]
    return MergedLog(pods if len(jobs) > 1 else [longest], into)


def print_logs(
    api: Api, job: Json, *, roles: Sequence[str], tail: int | None, into: list[str] | None = None
) -> None:
    merged_log, status = _merged_log([job], into), job.get("status", {})
    live: TaskLines = {}
    unread, sources, has_gone = [], set(), False
    for task, pod, _ in _started_pods(api, [job], roles):
        lines = live[task] = []
        try:
            lines.extend(PodLog(api, pod, tail=tail).read_all())
        except ApiError as error:
            if error.code == 404:
                del live[task]
                has_gone = True
                continue
            if not error.may_pass:
                raise
            # One lost node must not hide the other tasks' logs.
            unread.append(f"the log of {task} could not be read to its end: {error.message}")
        if lines:
            sources.add(source_of(pod["metadata"]["uid"]))
    logs: TaskLines = {}
    count = sum(job["spec"][role]["replicas"] for role in roles or Role)
    is_enough = tail is not None and sum(len(each) >= tail for each in live.values()) >= count
    if not is_enough and (unread or has_gone or kept_logs.has_lost_pods(job, list(live), roles)):
        logs = by_task(
            kept_logs.read(api, job, lambda s: has_role(s.task, roles) and s.source not in sources)
        )
    for task, lines in live.items():
        logs.setdefault(task, []).extend(lines)
    merged_log.relay_all(logs, tail)
    if unread:
        console.warn(*unread[:-1])
        raise Error(unread[-1])
    if not logs:
        console.warn(f"no such task has a log now; the job is {status.get('phase', 'Pending')}")
        _relay_last_failure(merged_log, job, {})


class _GonePods:
    """Shows from a job's output what was not seen of its pods before they went."""

    def __init__(
        self, api: Api, job: Json, roles: Sequence[str], merged_log: MergedLog, prefix: str
    ) -> None:
        self._api, self._roles, self._merged_log, self._prefix = api, roles, merged_log, prefix
        # By the source of each one's stream.
        self.followers: dict[str, LogFollower] = {}
        # The tasks whose last lines have come from the output.
        self.completed: set[str] = set()
        self._shown: set[LogStream] = set()
        # For each task, the last attempt that has been followed or shown.
        before = job.get("status", {}).get("attempt", 1) - 1
        self._attempts: dict[str, int] = defaultdict(lambda: before)
        self._saw_it_run = not waiting.has_ended(job)
        self._since = datetime.fromisoformat(job["metadata"]["creationTimestamp"])

    def show_past(self, job: Json, pods: Sequence[Json], tail: int | None) -> None:
        present = _tasks_of(job, pods)
        sources = {source_of(pod["metadata"]["uid"]) for pod in pods}
        self._attempts |= _attempts_of(job, pods)

        def wanted(stream: LogStream) -> bool:
            is_replaced = tail is not None and stream.task in present
            return has_role(stream.task, self._roles) and not (
                is_replaced or stream.source in sources
            )

        if tail is not None:
            self._since = datetime.now(UTC)
        if tail != 0 and kept_logs.has_lost_pods(job, present, self._roles):
            kept = kept_logs.read(self._api, job, wanted)
            # A pod that has started since the listing will be followed.
            sources = {
                source_of(p["metadata"]["uid"]) for _, p, _ in _started_pods(self._api, [job], ())
            }
            kept = {stream: lines for stream, lines in kept.items() if stream.source not in sources}
            self._shown |= kept.keys()
            for stream in kept:
                self._attempts[stream.task] = max(self._attempts[stream.task], stream.attempt)
            self.completed |= {stream.task for stream in kept}
            logs = {self._prefix + task: lines for task, lines in by_task(kept).items()}
            self._merged_log.relay_all(logs, tail)

    def show_missed(self, job: Json, pods: Sequence[Json]) -> None:
        """Once the job has ended, or a pod has gone whose log was cut off or never read."""
        sources = {source_of(pod["metadata"]["uid"]) for pod in pods}
        gone = {s: f for s, f in self.followers.items() if s not in sources and not f.is_done}
        has_ended, attempts = waiting.has_ended(job), _attempts_of(job, pods)
        if has_ended:
            present = _tasks_of(job, pods)
            is_due = bool(gone) or (
                self._saw_it_run and kept_logs.has_lost_pods(job, present, self._roles)
            )
        else:
            is_due = any(follower.has_missed_lines() for follower in gone.values())
            is_due |= any(number > self._attempts[task] + 1 for task, number in attempts.items())
            self._attempts |= attempts
        if not is_due:
            return

        def wanted(stream: LogStream) -> bool:
            if stream.source in self.followers:
                return stream.source in gone and (has_ended or not gone[stream.source].is_busy)
            is_new = stream.is_since(self._since) and stream not in self._shown
            is_over = has_ended or stream.attempt < max(attempts.values(), default=0)
            return is_over and is_new and has_role(stream.task, self._roles)

        for follower in gone.values() if has_ended else ():
            follower.join()
        for stream, lines in kept_logs.read(self._api, job, wanted).items():
            self.completed.add(stream.task)
            self._shown.add(stream)
            if known := gone.get(stream.source):
                for line in kept_logs.after(lines, known.shown):
                    known.show(line.text)
            else:
                for line in lines:
                    self._merged_log.relay(self._prefix + stream.task, line.text)
        for follower in gone.values():
            follower.is_done |= not follower.is_busy


def follow(
    api: Api, jobs: Sequence[Json], *, roles: Sequence[str] = (), tail: int | None = None
) -> Sequence[Json]:
    """Until the jobs have ended, or nobody reads on. Returns them as they are then."""
    merged_log, news = _merged_log(jobs), waiting.StatusChanges()
    readers: dict[str, LogFollower] = {}
    # A pod's name comes back with each attempt.
    newest: dict[str, LogFollower] = {}

    gone = {
        job["metadata"]["uid"]: _GonePods(
            api, job, roles, merged_log, f"{job['metadata']['name']}-" * (len(jobs) > 1)
        )
        for job in jobs
    }

    latest, give_up_at, is_first = jobs, float("inf"), True
    for latest in waiting.track(api, jobs):
        for text in filter(None, map(news.of, latest)):
            merged_log.say(text)
        try:
            pods = list(_started_pods(api, latest, roles))
        except ApiError as error:
            if not error.may_pass and not readers:
                raise
            continue
        for job in latest:
            own = [(prefix, pod) for prefix, pod, _ in pods if _owns(job, pod)]
            past = gone[job["metadata"]["uid"]]
            if is_first:
                past.show_past(job, [pod for _, pod in own], tail)
            elif not waiting.has_ended(job):
                past.show_missed(job, [pod for _, pod in own])
            for prefix, pod in own:
                name, uid = pod["metadata"]["name"], pod["metadata"]["uid"]
                if uid not in readers:
                    since = datetime.min.replace(tzinfo=UTC) if tail is None else datetime.now(UTC)
                    follower = LogFollower(PodLog(api, pod, tail=tail), prefix, merged_log, since)
                    readers[uid] = newest[name] = past.followers[source_of(uid)] = follower
        for _, pod, has_exited in pods:
            readers[pod["metadata"]["uid"]].go_on(has_exited=has_exited)
        is_first = False
        tail = None  # Pods that start from now on are shown whole.
        if merged_log.is_closed:
            return latest
        if all(map(waiting.has_ended, latest)):
            give_up_at = min(give_up_at, time.monotonic() + _LAST_LINES_SECONDS)
            if all(has_exited for *_, has_exited in pods) or time.monotonic() > give_up_at:
                _finish({p: readers[pod["metadata"]["uid"]] for p, pod, exited in pods if exited})
                break
    for job in latest:
        past = gone[job["metadata"]["uid"]]
        past.show_missed(job, [pod for _, pod, _ in pods if _owns(job, pod)])
        blamed = (job["status"].get("lastFailure") or {}).get("pod", "")
        is_whole = blamed.removeprefix(f"{job['metadata']['name']}-") in past.completed
        if job["status"]["phase"] == "Failed" and not is_whole:
            _relay_last_failure(merged_log, job, newest)
        merged_log.say(console.describe_ending(job["metadata"]["name"], job["status"]))
    return latest


def _finish(readers: dict[str, LogFollower]) -> None:
    """What was being followed may have ended with its connection, so each is asked for the rest."""
    for reader in readers.values():
        reader.join()
        reader.go_on(has_exited=True)
    for prefix, reader in readers.items():
        reader.join()
        if reader.was_cut:
            console.warn(f"the log of {prefix} could not be read to its end")


def _relay_last_failure(merged_log: MergedLog, job: Json, readers: dict[str, LogFollower]) -> None:
    """What the status has kept of its log, and has not been shown: the pod may be gone."""
    failure = job.get("status", {}).get("lastFailure") or {}
    if not (text := failure.get("logTail")):
        return
    lines = text.removesuffix("\n").split("\n")
    if reader := readers.get(failure["pod"]):
        lines = reader.unshown(lines)
    for line in lines:
        merged_log.relay(failure["pod"].removeprefix(f"{job['metadata']['name']}-"), line)
