"""The merged logs of jobs' tasks."""

import heapq
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from datetime import datetime

from qnd_api import names
from qnd_api.errors import Error
from qnd_api.kube.protocol import ApiError
from qnd_api.kube.resources import PODS
from qnd_api.model import Json
from qnd_client import console
from qnd_client.cluster import waiting
from qnd_client.cluster.api import Api
from qnd_client.cluster.pod_log import PodLog
from qnd_client.merged_log import MergedLog

# After the job's end, for the last lines of tasks that end with it.
_LAST_LINES_SECONDS = 3
# A status has fewer lines of a log than this, and cuts long ones.
_RECENT_LINES = 100
_COMPARED = 80


def _started_pods(
    api: Api, jobs: Sequence[Json], roles: Sequence[str]
) -> Iterator[tuple[str, Json, bool]]:
    """Each with its prefix, and whether its program has ended."""
    selector = f"{names.JOB_LABEL} in ({','.join(job['metadata']['name'] for job in jobs)})"
    owners = {job["metadata"]["uid"] for job in jobs}
    for pod in api.items(PODS, labelSelector=f"{selector},{names.INDEX_LABEL}"):
        metadata, statuses = pod["metadata"], pod["status"].get("containerStatuses", ())
        role = metadata["labels"].get(names.ROLE_LABEL)
        state: Json = next((s["state"] for s in statuses if s["name"] == names.CONTAINER), {})
        is_own = any(owner["uid"] in owners for owner in metadata.get("ownerReferences", ()))
        if is_own and role in (roles or [role]) and state.keys() & {"running", "terminated"}:
            task = f"{role}-{metadata['labels'][names.INDEX_LABEL]}"
            yield metadata["name"] if len(jobs) > 1 else task, pod, "terminated" in state


def _merged_log(jobs: Sequence[Json], into: list[str] | None = None) -> MergedLog:
    has_evaluator = any(job["spec"]["evaluator"]["replicas"] for job in jobs)
    longest = "evaluator-0" if has_evaluator else "master-0"
    pods = [f"{job['metadata']['name']}-{longest}" for job in jobs]
    return MergedLog(pods if len(jobs) > 1 else [longest], into)


def print_logs(
    api: Api, job: Json, *, roles: Sequence[str], tail: int | None, into: list[str] | None = None
) -> None:
    merged_log, status = _merged_log([job], into), job.get("status", {})
    logs: list[list[tuple[datetime, str, str]]] = []
    unread = []
    for prefix, pod, _ in _started_pods(api, [job], roles):
        logs.append([])
        try:
            for at, text in PodLog(api, pod["metadata"]["name"], tail=tail).read_all():
                logs[-1].append((at, prefix, text))
        except ApiError as error:
            if not error.may_pass:
                raise
            # One lost node must not hide the other tasks' logs.
            unread.append(f"the log of {prefix} could not be read to its end: {error.message}")
    for _, prefix, text in heapq.merge(*logs, key=lambda line: line[0]):
        merged_log.relay(prefix, text)
    if unread:
        console.warn(*unread[:-1])
        raise Error(unread[-1])
    if not logs:
        console.warn(f"no such task has a log now; the job is {status.get('phase', 'Pending')}")
        _relay_last_failure(merged_log, job, {})


class _LogFollower:
    """Relays one pod's log in the background."""

    def __init__(self, log: PodLog, prefix: str, merged_log: MergedLog) -> None:
        self._log, self._prefix, self._merged_log = log, prefix, merged_log
        self._thread: threading.Thread | None = None
        self._is_done = self.was_cut = False
        self._recent: deque[str] = deque(maxlen=_RECENT_LINES)

    def unshown(self, tail: list[str]) -> list[str]:
        """Of the log's last lines."""
        self.join()
        if self._recent and not self.was_cut:
            return []
        recent, starts = list(self._recent), [line[:_COMPARED].rstrip() for line in tail]
        counts = range(min(len(recent), len(tail)), 0, -1)
        return tail[next((n for n in counts if recent[-n:] == starts[:n]), 0) :]

    def go_on(self, *, has_exited: bool) -> None:
        if not (self._is_done or (self._thread and self._thread.is_alive())):
            self._thread = threading.Thread(target=self._relay, args=(has_exited,), daemon=True)
            self._thread.start()

    def join(self) -> None:
        if self._thread:
            self._thread.join()

    def _relay(self, has_exited: bool) -> None:
        try:
            for _, text in self._log.read_all() if has_exited else self._log.follow():
                self._merged_log.relay(self._prefix, text)
                self._recent.append(text[:_COMPARED].rstrip())
            self._is_done, self.was_cut = has_exited, False
        except ApiError as error:
            # A pod that has gone says nothing on whether its log was whole.
            self.was_cut |= error.may_pass


def follow(
    api: Api, jobs: Sequence[Json], *, roles: Sequence[str] = (), tail: int | None = None
) -> Sequence[Json]:
    """Until the jobs have ended, or nobody reads on. Returns them as they are then."""
    merged_log, news = _merged_log(jobs), waiting.StatusChanges()
    readers: dict[str, _LogFollower] = {}
    # A pod's name comes back with each attempt.
    newest: dict[str, _LogFollower] = {}

    latest, give_up_at = jobs, float("inf")
    for latest in waiting.track(api, jobs):
        for text in filter(None, map(news.of, latest)):
            merged_log.say(text)
        try:
            pods = list(_started_pods(api, latest, roles))
        except ApiError as error:
            if not error.may_pass and not readers:
                raise
            continue
        for prefix, pod, has_exited in pods:
            name, uid = pod["metadata"]["name"], pod["metadata"]["uid"]
            if uid not in readers:
                log = PodLog(api, name, tail=tail)
                readers[uid] = newest[name] = _LogFollower(log, prefix, merged_log)
            readers[uid].go_on(has_exited=has_exited)
        tail = None  # Pods that start from now on are shown whole.
        if merged_log.is_closed:
            return latest
        if all(map(waiting.has_ended, latest)):
            give_up_at = min(give_up_at, time.monotonic() + _LAST_LINES_SECONDS)
            if all(has_exited for *_, has_exited in pods) or time.monotonic() > give_up_at:
                _finish({p: readers[pod["metadata"]["uid"]] for p, pod, exited in pods if exited})
                break
    for job in latest:
        if job["status"]["phase"] == "Failed":
            _relay_last_failure(merged_log, job, newest)
        merged_log.say(console.describe_ending(job["metadata"]["name"], job["status"]))
    return latest


def _finish(readers: dict[str, _LogFollower]) -> None:
    """What was being followed may have ended with its connection, so each is asked for the rest."""
    for reader in readers.values():
        reader.join()
        reader.go_on(has_exited=True)
    for prefix, reader in readers.items():
        reader.join()
        if reader.was_cut:
            console.warn(f"the log of {prefix} could not be read to its end")


def _relay_last_failure(merged_log: MergedLog, job: Json, readers: dict[str, _LogFollower]) -> None:
    """What the status has kept of its log, and has not been shown: the pod may be gone."""
    failure = job.get("status", {}).get("lastFailure") or {}
    if not (text := failure.get("logTail")):
        return
    lines = text.removesuffix("\n").split("\n")
    if reader := readers.get(failure["pod"]):
        lines = reader.unshown(lines)
    for line in lines:
        merged_log.relay(failure["pod"].removeprefix(f"{job['metadata']['name']}-"), line)
