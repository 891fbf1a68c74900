"""What the operator knows of all jobs, their pods and their dependents."""

import dataclasses
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from pydantic import ValidationError

from qnd_api import names
from qnd_api.kube.resources import DEPLOYMENTS, JOBS, NETWORK_POLICIES, PODS, SERVICES, Resource
from qnd_api.model import Json
from qnd_api.status import Shortage
from qnd_operator.client import ApiClient
from qnd_operator.pod_states import VANISHED
from qnd_operator.settings import Settings
from qnd_operator.store import JobKey, Pod, Store, dependent_store, job_store, pod_store
from qnd_operator.sweeps import Sweeps

# TensorBoard's pods carry the job's label too, but no index.
_TASK_PODS = f"{names.JOB_LABEL},{names.INDEX_LABEL}"


class Cache:
    def __init__(
        self, client: ApiClient, settings: Settings, on_change: Callable[[JobKey], None]
    ) -> None:
        self._client = client
        self._namespaces = settings.namespaces
        self._on_change = on_change
        self.sweeps = Sweeps(on_change)
        self.jobs = job_store(self._job_changed)
        self.pods = pod_store(
            on_change, gpu_resource=settings.gpu_resource, on_remove=self._pod_removed
        )
        self.dependents = {
            resource: dependent_store(on_change, lambda key, _: self._lost_dependents.add(key))
            for resource in (SERVICES, NETWORK_POLICIES, DEPLOYMENTS)
        }
        # Each with the labels that select its objects.
        self.kinds: list[tuple[Resource, Store[Any], str]] = [
            (PODS, self.pods, _TASK_PODS),
            *((resource, store, names.JOB_LABEL) for resource, store in self.dependents.items()),
            (JOBS, self.jobs, ""),
        ]
        self.shortages: dict[JobKey, Shortage] = {}
        # By UID: pods that were told why they must go, and went before a plan could learn it.
        self.departed: dict[JobKey, dict[str, Pod]] = {}
        self._lost_dependents: set[JobKey] = set()

    def job(self, key: JobKey) -> Json | None:
        return next(iter(self.jobs.of(key)), None)

    def take_news_of_deletion(self, key: JobKey) -> bool:
        """Whether one of the job's dependents has gone since this was last asked."""
        bereft = key in self._lost_dependents
        self._lost_dependents.discard(key)
        return bereft

    def forget_departed(self, key: JobKey, uids: Iterable[str]) -> None:
        for uid in uids:
            del self.departed[key][uid]
            self._on_change(key)
        if not self.departed.get(key):
            self.departed.pop(key, None)

    def forget(self, key: JobKey) -> None:
        self.departed.pop(key, None)
        self._lost_dependents.discard(key)

    def _job_changed(self, key: JobKey) -> None:
        body = self.job(key)
        self.sweeps.note(key, body)
        shortage = body and body.get("status", {}).get("ledger", {}).get("shortage")
        if body and shortage and "deletionTimestamp" not in body["metadata"]:
            with suppress(ValidationError):
                self.shortages[key] = Shortage.model_validate(shortage)
        else:
            self.shortages.pop(key, None)
        self._on_change(key)

    def _pod_removed(self, key: JobKey, pod: Pod) -> None:
        if (state := pod.state) and (state.disruption or state.overuse):
            state = dataclasses.replace(
                state,
                exit_code=state.exit_code if state.exited else VANISHED,
                lingers=False,
                stop_deadline=state.stop_deadline or datetime.now(UTC),
            )
            self.departed.setdefault(key, {})[state.uid] = dataclasses.replace(pod, state=state)

    async def resync(self) -> None:
        """A watch alone does not say when all is known, and misses deletions while it is down."""
        for namespace in self._namespaces or (None,):
            for resource, store, selector in self.kinds:
                keys = [key for key in store.job_keys() if namespace in (None, key.namespace)]
                await self._list_into(store, resource.path(namespace), selector, keys)
                store.forget_old_tombstones()

    async def refresh_pods(self, key: JobKey) -> None:
        selector = f"{names.JOB_LABEL}={key.name},{names.INDEX_LABEL}"
        await self._list_into(self.pods, PODS.path(key.namespace), selector, [key])

    async def _list_into(
        self, store: Store[Any], path: str, selector: str, keys: list[JobKey]
    ) -> None:
        uids, version = set(), 0
        async for page in self._client.pages(path, labelSelector=selector):
            version = int(page["metadata"]["resourceVersion"])
            for body in page["items"]:
                uids.add(body["metadata"]["uid"])
                store.learned(body)
        store.keep_only(uids, among=keys, version=version)
