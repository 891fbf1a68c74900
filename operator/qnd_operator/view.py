"""Keeps the stores true where a watch alone cannot: at the start, and for deletions it missed."""

from collections.abc import Callable
from typing import Any

from qnd_api import names
from qnd_api.model import Json
from qnd_api.resources import JOBS, PODS
from qnd_operator.client import Client
from qnd_operator.settings import Settings
from qnd_operator.store import JobKey, Store, job_store, pod_store

# TensorBoard's pods carry the job's label too, but no index.
TASK_PODS = f"{names.JOB_LABEL},{names.INDEX_LABEL}"


class View:
    def __init__(
        self, client: Client, settings: Settings, on_change: Callable[[JobKey], None]
    ) -> None:
        self._client = client
        self._namespaces = settings.namespaces
        self.jobs = job_store(on_change)
        self.pods = pod_store(on_change, gpu_resource=settings.gpu_resource)

    def job(self, key: JobKey) -> Json | None:
        return next(iter(self.jobs.of(key)), None)

    async def resync(self) -> None:
        for namespace in self._namespaces or (None,):
            for store, path, selector in (
                (self.pods, PODS.path(namespace), TASK_PODS),
                (self.jobs, JOBS.path(namespace), ""),
            ):
                keys = [key for key in store.job_keys() if namespace in (None, key.namespace)]
                await self._list_into(store, path, selector, keys)
                store.forget_old_tombstones()

    async def refresh_pods(self, key: JobKey) -> None:
        selector = f"{names.JOB_LABEL}={key.name},{names.INDEX_LABEL}"
        await self._list_into(self.pods, PODS.path(key.namespace), selector, [key])

    async def _list_into(
        self, store: Store[Any], path: str, selector: str, keys: list[JobKey]
    ) -> None:
        uids: set[str] = set()
        version = 0
        async for page in self._client.pages(path, labelSelector=selector):
            version = int(page["metadata"]["resourceVersion"])
            for body in page["items"]:
                uids.add(body["metadata"]["uid"])
                store.learned(body)
        store.keep_only(uids, among=keys, version=version)
