"""Runs the workers that reconcile jobs, and the loops that keep them informed."""

import asyncio
import logging
from collections import Counter
from contextlib import suppress

from pydantic import ValidationError

from qnd_api.job import TFQndJob
from qnd_api.kube.protocol import ApiError
from qnd_api.metrics import as_text
from qnd_api.status import Phase
from qnd_operator import metrics
from qnd_operator.cache import Cache
from qnd_operator.client import ApiClient
from qnd_operator.events import Event, EventWriter
from qnd_operator.poller import Poller
from qnd_operator.reconciler import Reconciler
from qnd_operator.settings import Settings
from qnd_operator.store import JobKey
from qnd_operator.workqueue import WorkQueue

logger = logging.getLogger(__name__)

WORKERS = 8
RESYNC_SECONDS = 120
RESYNC_RETRY_SECONDS = 3
# Past kopf's own cure for a quiet connection, which is to open a new one after 70 s.
DEAF_SECONDS = 100
# The first of them may be bad luck.
FAILURES_BEFORE_EVENT = 4


class Controller:
    def __init__(self, client: ApiClient, settings: Settings) -> None:
        self._queue: WorkQueue[JobKey] = WorkQueue()
        self.cache = Cache(client, settings, self._queue.add)
        self._poller = Poller(client, self.cache, self._queue.add)
        self._events = EventWriter(client)
        self._reconciler = Reconciler(client, settings, self.cache, self._poller, self._events)
        self._failures: Counter[JobKey] = Counter()
        self.is_ready = False

    @property
    def is_deaf(self) -> bool:
        stores = (self.cache.jobs, self.cache.pods)
        return any(store.silent_seconds() > DEAF_SECONDS for store in stores)

    def update_gauges(self) -> None:
        jobs = [self.cache.job(key) or {} for key in self.cache.jobs.job_keys()]
        phases = Counter(job.get("status", {}).get("phase", Phase.PENDING) for job in jobs)
        for phase in Phase:
            metrics.JOBS.labels(phase).set(phases[phase])
        metrics.show_usage(jobs)
        metrics.QUEUE_DEPTH.set(len(self._queue))

    async def run(self) -> None:
        # A job must not be planned before all its pods are known.
        await self._resync()
        async with asyncio.TaskGroup() as loops:
            for _ in range(WORKERS):
                loops.create_task(self._work())
            loops.create_task(self._poller.run())
            loops.create_task(self._events.run())
            self.is_ready = True
            logger.info("ready, with %d jobs", len(self.cache.jobs.job_keys()))
            while True:
                await asyncio.sleep(RESYNC_SECONDS)
                await self._resync()

    async def _resync(self) -> None:
        while True:
            try:
                return await self.cache.resync()
            except ApiError as error:
                hint = " (is the TFQndJob CRD installed?)" if error.code == 404 else ""
                logger.warning("cannot list jobs and pods: %s%s", error, hint)
                await asyncio.sleep(RESYNC_RETRY_SECONDS)

    async def _work(self) -> None:
        while True:
            key = await self._queue.take()
            try:
                with metrics.RECONCILE_SECONDS.time():
                    delay = await self._reconciler.reconcile(key)
            except Exception as error:  # One bad job must never stop the others.
                self._report(key, error)
                self._queue.failed(key)
            else:
                self._failures.pop(key, None)
                self._queue.done(key, again_in=delay)
            # A reconcile with nothing to do never yields, and the probes must be answered.
            await asyncio.sleep(0)

    def _report(self, key: JobKey, error: Exception) -> None:
        from_api = isinstance(error, ApiError)
        is_outdated = isinstance(error, ApiError) and error.is_about_a_change
        if is_outdated or (isinstance(error, ApiError) and error.code == 404):
            logger.debug("%s changed meanwhile: %s", key, error)
        else:
            metrics.RECONCILE_ERRORS.inc()
            logger.warning("%s: %s", key, error, exc_info=not from_api and error)
        # A busy job may well change under several reconciles in a row.
        if is_outdated:
            return
        self._failures[key] += 1
        count = self._failures[key]
        # Ever more rarely, since each event is an object of its own.
        if count >= FAILURES_BEFORE_EVENT and count.bit_count() == 1:
            cause = as_text(str(error) if from_api else repr(error))[:500]
            message = f"the operator has failed {count} times on this job, and tries on: {cause}"
            with suppress(ValidationError):
                job = TFQndJob.model_validate(self.cache.job(key))
                self._events.post(job, Event("ReconcileFailed", message, is_warning=True))
