"""Learns what no watch tells: progress from logs, and why a pod has not started.

It takes the pods in turn at a fixed rate, so more jobs mean older news, never more requests.
"""

import asyncio
import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

from qnd_api import variables
from qnd_api.kube.protocol import ApiError
from qnd_api.kube.resources import EVENTS, NODES, POD_GROUPS
from qnd_api.progress import FIELDS, read_report
from qnd_api.tasks import Cause, Role, TaskState
from qnd_operator.cache import Cache
from qnd_operator.client import ApiClient
from qnd_operator.logs import TIMEOUT_SECONDS, LogReader, shortened
from qnd_operator.placement import UNREACHABLE_TAINT
from qnd_operator.store import JobKey, Pod

REQUESTS_PER_SECOND = 10
MIN_ROUND_SECONDS = 2
PROGRESS_LINES = 50
TAIL_LINES = 30
MAX_TAIL_LENGTH = 4096
# So that a few long lines cannot crowd the others out of the tail.
MAX_TAIL_LINE_LENGTH = 300

_VOLUME_TROUBLES = {"FailedAttachVolume": "VolumeAttachFailed", "FailedMount": "VolumeMountFailed"}

Findings = dict[str, Any]


class Poller:
    def __init__(
        self, client: ApiClient, cache: Cache, on_change: Callable[[JobKey], None]
    ) -> None:
        self._client, self._cache, self._on_change = client, cache, on_change
        self._logs = LogReader(client)
        self._may_read_nodes = True
        # Fields of a TaskState, by the pod's UID.
        self._findings: dict[str, Findings] = {}
        self._read_at: dict[str, float] = {}

    def complete(self, state: TaskState) -> TaskState:
        findings = self._findings.get(state.uid)
        if not findings:
            return state
        # The pod's own word, and any move that it has made since, outdate what we found.
        if not _is_silently_waiting(state) and not (findings.get("queued") and not state.node):
            findings = {k: v for k, v in findings.items() if k in FIELDS.values()}
        if state.node_unreachable:
            findings = findings | {"node_unreachable": True}
        return dataclasses.replace(state, **findings)

    async def log_tail(self, namespace: str, pod: str) -> str | None:
        with contextlib.suppress(ApiError, TimeoutError):
            lines = await self._logs.last_lines(namespace, pod, TAIL_LINES)
            if sum(map(len, lines)) > MAX_TAIL_LENGTH:
                lines = [f"{shortened(line.rstrip(), MAX_TAIL_LINE_LENGTH)}\n" for line in lines]
            return "".join(lines)[-MAX_TAIL_LENGTH:]
        return None

    async def run(self) -> None:
        async with asyncio.TaskGroup() as requests:
            while True:
                started = time.monotonic()
                subjects = list(self._subjects())
                pods = self._cache.pods
                existing = {p.state.uid for key in pods.job_keys() for p in pods.of(key) if p.state}
                self._findings = {u: f for u, f in self._findings.items() if u in existing}
                self._read_at = {u: t for u, t in self._read_at.items() if u in existing}
                for key, pod in subjects:
                    requests.create_task(self._inspect(key, pod))
                    await asyncio.sleep(1 / REQUESTS_PER_SECOND)
                await asyncio.sleep(started + MIN_ROUND_SECONDS - time.monotonic())

    def _subjects(self) -> Iterator[tuple[JobKey, Pod]]:
        for key in self._cache.pods.job_keys():
            waiting = None
            for pod in self._cache.pods.of(key):
                state = pod.state
                if state is None or state.exited:
                    continue
                if state.running and (state.leads or state.id.role == Role.EVALUATOR):
                    yield key, pod
                elif self._may_be_stuck(key, state) and (waiting is None or state.leads):
                    waiting = pod
            if waiting:
                yield key, waiting

    def _may_be_stuck(self, key: JobKey, state: TaskState) -> bool:
        if state.node:
            return _is_silently_waiting(state)
        spec = (self._cache.job(key) or {}).get("spec", {})
        return state.leads and spec.get("scheduling", {}).get("gang") == "Volcano"

    async def _inspect(self, key: JobKey, pod: Pod) -> None:
        assert pod.state is not None
        try:
            if pod.state.running:
                news = await self._read_progress(key, pod)
            elif pod.state.node:
                news = await self._read_volume_trouble(key, pod.state.uid)
                news |= await self._read_node(pod.state.node)
            else:
                news = await self._read_volcano_queue(key)
        except (ApiError, TimeoutError):
            return
        old = self._findings.get(pod.state.uid, {})
        if old | news != old:
            self._findings[pod.state.uid] = old | news
            self._on_change(key)

    async def _read_progress(self, key: JobKey, pod: Pod) -> Findings:
        assert pod.state is not None
        began, read_at = time.monotonic(), self._read_at.get(pod.state.uid)
        # The kubelet counts back from when it gets the request.
        unread = None if read_at is None else math.ceil(began - read_at) + TIMEOUT_SECONDS
        log = await self._logs.last_lines(
            key.namespace, pod.name, PROGRESS_LINES, unread_seconds=unread
        )
        self._read_at[pod.state.uid] = began
        uid = (self._cache.job(key) or {}).get("metadata", {}).get("uid")
        attempt = variables.attempt_id(uid, pod.state.attempt)
        lines = filter(None, (read_report(line, attempt) for line in log if line.endswith("\n")))
        return {FIELDS[type(line)]: line for line in lines}

    async def _read_volume_trouble(self, key: JobKey, uid: str) -> Findings:
        selector = f"involvedObject.uid={uid},type=Warning"
        page = await anext(self._client.pages(EVENTS.path(key.namespace), fieldSelector=selector))
        # In that order: a failed attachment makes the mount fail too.
        for event_reason, reason in _VOLUME_TROUBLES.items():
            for event in reversed(page["items"]):
                if event.get("reason") == event_reason:
                    return {"blocker": Cause(reason, event.get("message", event_reason))}
        return {}

    async def _read_node(self, name: str) -> Findings:
        """Kubernetes marks only those pods of a silent node that were ready."""
        try:
            node = await self._client.get(NODES.path(None, name)) if self._may_read_nodes else None
        except ApiError as error:
            # An operator for a few namespaces has no such right.
            self._may_read_nodes = error.code != 403
            return {}
        taints = (node or {}).get("spec", {}).get("taints", ())
        return {"node_unreachable": any(taint["key"] == UNREACHABLE_TAINT for taint in taints)}

    async def _read_volcano_queue(self, key: JobKey) -> Findings:
        group = await self._client.get(POD_GROUPS["Volcano"].path(key.namespace, key.name))
        queued = (group or {}).get("status", {}).get("phase") == "Pending"
        blocker = Cause("Queued", "waiting in a queue") if queued else None
        return {"queued": queued, "blocker": blocker}


def _is_silently_waiting(state: TaskState) -> bool:
    return bool(state.node) and not (state.started or state.exited or state.blocker)
