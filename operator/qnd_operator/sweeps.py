"""Knows each sweep's jobs, and lets only so many of them run at once, the oldest first."""

from collections.abc import Callable
from contextlib import suppress

from pydantic import ValidationError

from qnd_api.job import TFQndJob
from qnd_api.model import Json
from qnd_api.planner.startup import WAITING_FOR_SWEEP
from qnd_api.status import Phase
from qnd_operator.store import JobKey


class Sweeps:
    def __init__(self, on_change: Callable[[JobKey], None]) -> None:
        self._on_change = on_change
        # By namespace and name.
        self._members: dict[tuple[str, str], dict[JobKey, Json]] = {}
        self._sweep_of: dict[JobKey, tuple[str, str]] = {}
        # The UIDs of those that have been let in, whose status may not say so yet.
        self._admitted: dict[JobKey, str] = {}

    def note(self, key: JobKey, body: Json | None) -> None:
        """For each change of a job."""
        before = self._sweep_of.pop(key, None)
        old = self._members[before].pop(key) if before else None
        if body and "sweep" in body["spec"] and "deletionTimestamp" not in body["metadata"]:
            sweep = self._sweep_of[key] = (key.namespace, body["spec"]["sweep"]["name"])
            self._members.setdefault(sweep, {})[key] = body
        if not (before and old):
            return
        if _wants_a_turn(old) and not (key in self._members[before] and _wants_a_turn(body)):
            self._admitted.pop(key, None)
            for other, theirs in self._members[before].items():
                if _wants_a_turn(theirs):
                    self._on_change(other)
        if not self._members[before]:
            del self._members[before]

    def siblings(self, key: JobKey) -> list[TFQndJob]:
        """The other jobs of its sweep, also those that have ended."""
        found = []
        for other, body in self._of(key).items():
            with suppress(ValidationError):
                found += [TFQndJob.model_validate(body)] if other != key else []
        return found

    def holds(self, key: JobKey) -> bool:
        members = {other: body for other, body in self._of(key).items() if _wants_a_turn(body)}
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

    def _of(self, key: JobKey) -> dict[JobKey, Json]:
        return self._members.get(self._sweep_of.get(key, ("", "")), {})

    def _runs(self, key: JobKey, body: Json) -> bool:
        return self._admitted.get(key) == body["metadata"]["uid"] or _has_begun(body)


def _wants_a_turn(body: Json | None) -> bool:
    """Whether it runs, or would like to."""
    if not body or body.get("status", {}).get("phase") in (Phase.SUCCEEDED, Phase.FAILED):
        return False
    return _has_begun(body) or not body["spec"].get("suspend")


def _has_begun(body: Json) -> bool:
    status = body.get("status", {})
    is_at_rest = status.get("phase") in (None, Phase.SUSPENDED)
    return not is_at_rest and status.get("reason") != WAITING_FOR_SWEEP
