"""The merged logs of jobs' tasks."""

import contextlib
import heapq
import signal
import threading
import time
from collections.abc import Iterator, Sequence

from qnd_api import exit_codes, names
from qnd_api.model import Json
from qnd_api.resources import PODS
from qnd_cli import display
from qnd_cli.cluster import waiting
from qnd_cli.cluster.api import Api, ApiError
from qnd_cli.transcript import Transcript

# After the job's end, for the last lines of tasks that end with it.
_LAST_LINES_SECONDS = 3


class _Log:
    """One pod's log, which goes on where it was after a broken connection."""

    def __init__(self, api: Api, pod: Json, *, tail: int | None) -> None:
        self._api, self._pod, self._tail = api, pod["metadata"]["name"], tail
        self._last_time = ""
        self._lines_at_last_time = 0

    def read(self, *, follow: bool) -> Iterator[tuple[str, str]]:
        """Each new line, with its time."""
        query = {"container": names.CONTAINER, "timestamps": "true", "follow": str(follow).lower()}
        if self._last_time:
            query["sinceTime"] = f"{self._last_time[:19]}Z"
        elif self._tail is not None:
            query["tailLines"] = str(self._tail)
        repeats = self._lines_at_last_time
        for line in self._api.lines(self._api.path(PODS, self._pod, "log"), patience=None, **query):
            at, _, text = line.partition(" ")
            # The kubelet's own complaints about a container that is gone have no time.
            if not at[:4].isdecimal() or at < self._last_time:
                continue
            if at == self._last_time and repeats:
                repeats -= 1
                continue
            self._lines_at_last_time = self._lines_at_last_time + 1 if at == self._last_time else 1
            self._last_time, repeats = at, 0
            yield at, text


def _started_pods(
    api: Api, jobs: Sequence[Json], roles: Sequence[str]
) -> Iterator[tuple[str, Json, bool]]:
    """Each with its prefix, and whether its program has ended."""
    selector = f"{names.JOB_LABEL} in ({','.join(job['metadata']['name'] for job in jobs)})"
    owners = {job["metadata"]["uid"] for job in jobs}
    for pod in api.items(PODS, labelSelector=f"{selector},{names.INDEX_LABEL}"):
        metadata, statuses = pod["metadata"], pod["status"].get("containerStatuses", ())
        role, index = (
            metadata["labels"].get(names.ROLE_LABEL),
            metadata["labels"][names.INDEX_LABEL],
        )
        state: Json = next((s["state"] for s in statuses if s["name"] == names.CONTAINER), {})
        is_own = any(owner["uid"] in owners for owner in metadata.get("ownerReferences", ()))
        if is_own and role in (roles or [role]) and state.keys() & {"running", "terminated"}:
            yield (
                metadata["name"] if len(jobs) > 1 else f"{role}-{index}",
                pod,
                "terminated" in state,
            )


def _transcript(jobs: Sequence[Json]) -> Transcript:
    longest = (
        "evaluator-0" if any(job["spec"]["evaluator"]["replicas"] for job in jobs) else "master-0"
    )
    return Transcript(
        f"{job['metadata']['name']}-{longest}" if len(jobs) > 1 else longest for job in jobs
    )


def print_logs(api: Api, job: Json, *, roles: Sequence[str], tail: int | None) -> None:
    transcript, status = _transcript([job]), job.get("status", {})
    logs = [
        [(at, prefix, text) for at, text in _Log(api, pod, tail=tail).read(follow=False)]
        for prefix, pod, _ in _started_pods(api, [job], roles)
    ]
    for _, prefix, text in heapq.merge(*logs, key=lambda line: line[0]):
        transcript.relay(prefix, text)
    if not logs:
        display.warn(f"no such task has a log now; the job is {status.get('phase', 'Pending')}")
        _relay_last_failure(transcript, job, shown=set())


def follow(
    api: Api, jobs: Sequence[Json], *, roles: Sequence[str] = (), tail: int | None = None
) -> int:
    """Until the jobs have ended. Returns their result as an exit code."""
    transcript, news = _transcript(jobs), waiting.News()
    logs: dict[str, _Log] = {}
    readers: dict[str, threading.Thread] = {}
    complete: set[str] = set()
    shown: set[str] = set()

    def relay(prefix: str, pod: Json, is_last_read: bool) -> None:
        uid = pod["metadata"]["uid"]
        with contextlib.suppress(ApiError):
            for _, text in logs[uid].read(follow=not is_last_read):
                transcript.relay(prefix, text)
                shown.add(pod["metadata"]["name"])
            if is_last_read:
                complete.add(uid)

    latest, give_up_at = jobs, float("inf")
    for latest in waiting.track(api, jobs):
        for text in filter(None, map(news.of, latest)):
            transcript.say(text)
        try:
            pods = list(_started_pods(api, latest, roles))
        except ApiError as error:
            if not error.may_pass and not logs:
                raise
            continue
        for prefix, pod, has_exited in pods:
            uid = pod["metadata"]["uid"]
            if uid not in complete and not (uid in readers and readers[uid].is_alive()):
                logs.setdefault(uid, _Log(api, pod, tail=tail))
                readers[uid] = threading.Thread(
                    target=relay, args=(prefix, pod, has_exited), daemon=True
                )
                readers[uid].start()
        tail = None  # Pods that start from now on are shown whole.
        if transcript.is_closed:
            return exit_codes.SIGNAL_BASE + signal.SIGPIPE
        if all(map(waiting.has_ended, latest)):
            give_up_at = min(give_up_at, time.monotonic() + _LAST_LINES_SECONDS)
            if all(has_exited for *_, has_exited in pods) or time.monotonic() > give_up_at:
                for _, pod, has_exited in pods:
                    readers[pod["metadata"]["uid"]].join(None if has_exited else 0)
                break
    for job in latest:
        if job["status"]["phase"] == "Failed":
            _relay_last_failure(transcript, job, shown)
        transcript.say(display.describe_ending(job["metadata"]["name"], job["status"]))
    return waiting.exit_code(latest)


def _relay_last_failure(transcript: Transcript, job: Json, shown: set[str]) -> None:
    failure = job.get("status", {}).get("lastFailure")
    if failure and failure["pod"] not in shown:
        for line in failure.get("logTail", "").splitlines():
            transcript.relay(failure["pod"].removeprefix(f"{job['metadata']['name']}-"), line)
