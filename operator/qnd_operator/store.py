"""The operator's cache of jobs and pods.

Watches, lists and the answers to our own writes all feed it, in any order, so it takes an
object only if that is newer than what it has.
"""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from qnd_api import names
from qnd_api.model import Json
from qnd_api.tasks import TaskState
from qnd_operator.pod_states import task_state

# Longer than any answer or event can be on its way.
TOMBSTONE_SECONDS = 600

Value = TypeVar("Value")


class JobKey(NamedTuple):
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


@dataclass(frozen=True, slots=True)
class Pod:
    name: str
    owner_uid: str | None
    state: TaskState | None
    # The extended resources, such as GPUs, that it takes.
    devices: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class _Entry(Generic[Value]):
    uid: str
    version: int
    value: Value


class Store(Generic[Value]):
    """Objects of one kind, grouped by the job they belong to."""

    def __init__(
        self,
        *,
        key_of: Callable[[Json], JobKey],
        read: Callable[[Json], Value],
        on_change: Callable[[JobKey], None],
        on_remove: Callable[[JobKey, Value], None] = lambda key, value: None,
    ) -> None:
        self._key_of, self._read = key_of, read
        self._on_change, self._on_remove = on_change, on_remove
        self._groups: dict[JobKey, dict[str, _Entry[Value]]] = {}
        self._tombstones: dict[str, float] = {}
        # Per namespace: since when we have known of a change that its watch has not told us.
        self._unheard_since: dict[str, float] = {}

    def job_keys(self) -> list[JobKey]:
        return list(self._groups)

    def of(self, key: JobKey) -> list[Value]:
        return [entry.value for entry in self._groups.get(key, {}).values()]

    def heard(self, body: Json, *, deleted: bool) -> None:
        """Take an event from the watch."""
        metadata = body["metadata"]
        self._unheard_since.pop(metadata["namespace"], None)
        self._put(body)
        if deleted:
            self.remove(self._key_of(metadata), metadata["name"], metadata["uid"])

    def learned(self, body: Json) -> None:
        """Take an object from an answer to a request."""
        if self._put(body):
            self._unheard_since.setdefault(body["metadata"]["namespace"], time.monotonic())

    def silent_seconds(self) -> float:
        """For how long a watch has owed us an event."""
        now = time.monotonic()
        return now - min(self._unheard_since.values(), default=now)

    def remove(self, key: JobKey, name: str, uid: str) -> None:
        self._tombstones[uid] = time.monotonic()
        group = self._groups.get(key, {})
        if name in group and group[name].uid == uid:
            self._on_remove(key, group.pop(name).value)
            if not group:
                del self._groups[key]
            self._on_change(key)

    def keep_only(self, uids: set[str], *, among: Iterable[JobKey], version: int) -> None:
        """Drop what a list, made at `version`, should have held and did not."""
        for key in among:
            for name, entry in list(self._groups.get(key, {}).items()):
                if entry.uid not in uids and entry.version <= version:
                    self.remove(key, name, entry.uid)

    def forget_old_tombstones(self) -> None:
        oldest = time.monotonic() - TOMBSTONE_SECONDS
        self._tombstones = {uid: at for uid, at in self._tombstones.items() if at > oldest}

    def _put(self, body: Json) -> bool:
        metadata = body["metadata"]
        if metadata["uid"] in self._tombstones:
            return False
        key, version = self._key_of(metadata), int(metadata["resourceVersion"])
        old = self._groups.get(key, {}).get(metadata["name"])
        if old and old.version >= version:
            return False
        value = self._read(body)
        self._groups.setdefault(key, {})[metadata["name"]] = _Entry(metadata["uid"], version, value)
        if old is None or old.value != value:
            self._on_change(key)
        return True


def job_store(on_change: Callable[[JobKey], None]) -> Store[Json]:
    def read(body: Json) -> Json:
        # Other annotations, and managed fields, each repeat the spec.
        kept = (
            *("name", "namespace", "uid", "generation", "resourceVersion"),
            *("creationTimestamp", "deletionTimestamp"),
        )
        metadata = {field: body["metadata"][field] for field in kept if field in body["metadata"]}
        annotations = body["metadata"].get("annotations", {})
        metadata["annotations"] = {k: v for k, v in annotations.items() if k in names.ANNOTATIONS}
        return body | {"metadata": metadata}

    return Store(
        key_of=lambda metadata: JobKey(metadata["namespace"], metadata["name"]),
        read=read,
        on_change=on_change,
    )


def pod_store(
    on_change: Callable[[JobKey], None],
    *,
    gpu_resource: str,
    on_remove: Callable[[JobKey, Pod], None] = lambda key, pod: None,
) -> Store[Pod]:
    def read(body: Json) -> Pod:
        state = task_state(body, gpu_resource=gpu_resource)
        limits = (c.get("resources", {}).get("limits", ()) for c in body["spec"]["containers"])
        devices = tuple(name for each in limits for name in each if "/" in name)
        return Pod(body["metadata"]["name"], controller_uid(body), state, devices)

    return Store(key_of=_labelled_job, read=read, on_change=on_change, on_remove=on_remove)


def dependent_store(
    on_change: Callable[[JobKey], None], on_remove: Callable[[JobKey, bool], None]
) -> Store[bool]:
    """It keeps only whether the object, if it is a Deployment, has a pod that serves."""
    return Store(
        key_of=_labelled_job,
        read=lambda body: bool(body.get("status", {}).get("availableReplicas")),
        on_change=on_change,
        on_remove=on_remove,
    )


def _labelled_job(metadata: Json) -> JobKey:
    return JobKey(metadata["namespace"], metadata.get("labels", {}).get(names.JOB_LABEL, ""))


def controller_uid(body: Json) -> str | None:
    owners = body["metadata"].get("ownerReferences", ())
    return next((owner["uid"] for owner in owners if owner.get("controller")), None)
