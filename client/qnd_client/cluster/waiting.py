"""Waiting for jobs to end."""

import time
from collections.abc import Iterator, Sequence

from qnd_api import exit_codes
from qnd_api.errors import Error, TimedOutError
from qnd_api.kube.protocol import ApiError, parse_event
from qnd_api.kube.resources import JOBS
from qnd_api.model import Json
from qnd_client import console
from qnd_client.cluster.api import Api

_OPERATOR_PATIENCE_SECONDS = 15
# The server ends each watch after a second, so a longer silence is a dead connection.
_WATCH_PATIENCE_SECONDS = 10


def has_ended(job: Json) -> bool:
    return job.get("status", {}).get("phase") in ("Succeeded", "Failed")


def exit_code(jobs: Sequence[Json]) -> int:
    """After following them. Only a reader that has gone ends that while they run."""
    phases = {job.get("status", {}).get("phase") for job in jobs}
    if phases - {"Succeeded", "Failed", "Suspended"}:
        return exit_codes.BROKEN_PIPE
    succeeded = phases == {"Succeeded"}
    return exit_codes.SUCCESS if succeeded else exit_codes.FAILURE


def track(api: Api, jobs: Sequence[Json]) -> Iterator[list[Json]]:
    """The jobs as they are, at least every second or so, also while the API server is away.

    A watch, because a job with a short TTL may be gone before a poll has seen it end.
    """
    latest = {job["metadata"]["uid"]: job for job in jobs}
    version = min((job["metadata"]["resourceVersion"] for job in jobs), key=int)
    only = (
        {"fieldSelector": f"metadata.name={jobs[0]['metadata']['name']}"} if len(jobs) == 1 else {}
    )
    is_cut_off = False
    while True:
        yield list(latest.values())
        try:
            query = {"watch": "true", "resourceVersion": version, "timeoutSeconds": "1", **only}
            for line in api.client.lines(api.path(JOBS), _WATCH_PATIENCE_SECONDS, **query):
                kind, job = parse_event(line)
                if kind == "ERROR":  # The version is too old, so start again from what there is.
                    version = ""
                    _check_existence(api, latest)
                    break
                version = job["metadata"]["resourceVersion"]
                old = latest.get(job["metadata"]["uid"])
                if old and int(version) >= int(old["metadata"]["resourceVersion"]):
                    latest[job["metadata"]["uid"]] = job
                    if kind == "DELETED" and not has_ended(job):
                        raise _deleted(job)
            is_cut_off = False
        except ApiError as error:
            # An API server that is starting refuses everyone for a moment.
            if not (error.may_pass or error.code == 410 or is_cut_off):
                raise
            if not is_cut_off:
                console.warn(f"{error.message}; trying again")
            is_cut_off = True
            time.sleep(1)


def _check_existence(api: Api, jobs: dict[str, Json]) -> None:
    existing = {job["metadata"]["uid"] for job in api.items(JOBS)}
    for uid, job in jobs.items():
        if uid not in existing and not has_ended(job):
            raise _deleted(job)


def _deleted(job: Json) -> Error:
    return Error(f"{job['metadata']['name']} was deleted before it ended")


class StatusChanges:
    """Says each change of a job's phase or message once."""

    def __init__(self) -> None:
        self._said: dict[str, set[str]] = {}
        self._since = time.monotonic()

    def of(self, job: Json) -> str | None:
        name, status = job["metadata"]["name"], job.get("status")
        if status:
            text = f"{name} is {status['phase']}: {status.get('message', '')}".rstrip(": ")
        elif time.monotonic() - self._since > _OPERATOR_PATIENCE_SECONDS:
            text = f"no operator has taken up {name}: is one running for this namespace?"
        else:
            return None
        said = self._said.get(name, set())
        if has_ended(job) or text in said:
            return None
        # A job that keeps giving its pods back goes round the same few messages.
        is_pending = status and status["phase"] == "Pending"
        earlier = {each for each in said if is_pending and each.startswith(f"{name} is Pending")}
        self._said[name] = earlier | {text}
        return text


def wait(states: Iterator[list[Json]], timeout: float | None) -> Sequence[Json]:
    """`states` are the same jobs again and again."""
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    news, latest = StatusChanges(), next(states)
    with console.progress_bar(of_bytes=False) as bars:
        rows = [bars.add_task(job["metadata"]["name"], total=None) for job in latest]
        while True:
            for row, job in zip(rows, latest, strict=False):
                progress = job.get("status", {}).get("progress", {})
                bars.update(row, completed=progress.get("step", 0), total=progress.get("steps"))
                if text := news.of(job):
                    bars.console.out(text, highlight=False)
            if all(map(has_ended, latest)):
                break
            if time.monotonic() >= deadline:
                waited_for = ", ".join(
                    job["metadata"]["name"] for job in latest if not has_ended(job)
                )
                raise TimedOutError(f"timed out waiting for {waited_for}")
            latest = next(states)
    return latest
