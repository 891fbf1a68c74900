"""Lets only so many jobs of a sweep run at once, the oldest first."""

from collections.abc import Callable

from qnd_api.model import Json
from qnd_api.planner.startup import WAITING_FOR_SWEEP
from qnd_api.status import Phase
from qnd_operator.store import JobKey


class Sweeps:
    def __init__(self, on_change: Callable[[JobKey], None]) -> None:
        self._on_change = on_change
        # By namespace and name: the jobs that run, or would like to.
        self._members: dict[tuple[str, str], dict[JobKey, Json]] = {}
        self._sweep_of: dict[JobKey, tuple[str, str]] = {}
        # The UIDs of those that have been let in, whose status may not say so yet.
        self._admitted: dict[JobKey, str] = {}

    def note(self, key: JobKey, body: Json | None) -> None:
        """For each change of a job."""
        before = self._sweep_of.pop(key, None)
        if before:
            del self._members[before][key]
        if body and _takes_part(body):
            sweep = self._sweep_of[key] = (key.namespace, body["spec"]["sweep"]["name"])
            self._members.setdefault(sweep, {})[key] = body
        if before and before != self._sweep_of.get(key):
            self._admitted.pop(key, None)
            for other in self._members[before]:
                self._on_change(other)
            if not self._members[before]:
                del self._members[before]

    def holds(self, key: JobKey) -> bool:
        members = self._members.get(self._sweep_of.get(key, ("", "")), {})
        if key not in members or self._runs(key, members[key]):
            return False

        def age(job: JobKey) -> tuple[str, JobKey]:
            return members[job]["metadata"].get("creationTimestamp", ""), job

        ahead = sum(
            self._runs(other, body) or age(other) < age(key) for other, body in members.items()
        )
        if ahead >= members[key]["spec"]["sweep"]["maxParallel"]:
            return True
        self._admitted[key] = members[key]["metadata"]["uid"]
        return False

    def _runs(self, key: JobKey, body: Json) -> bool:
        return self._admitted.get(key) == body["metadata"]["uid"] or _has_begun(body)


def _takes_part(body: Json) -> bool:
    spec, status = body["spec"], body.get("status", {})
    if "sweep" not in spec or "deletionTimestamp" in body["metadata"]:
        return False
    has_ended = status.get("phase") in (Phase.SUCCEEDED, Phase.FAILED)
    return not has_ended and (_has_begun(body) or not spec.get("suspend"))


def _has_begun(body: Json) -> bool:
    status = body.get("status", {})
    is_at_rest = status.get("phase") in (None, Phase.SUSPENDED)
    return not is_at_rest and status.get("reason") != WAITING_FOR_SWEEP
