"""Kubernetes events. They mark transitions, so they follow from two statuses."""

import asyncio
import logging
from datetime import UTC, datetime
from typing import NamedTuple

from qnd_api.job import TFQndJob
from qnd_api.kube.protocol import ApiError
from qnd_api.kube.resources import EVENTS
from qnd_api.status import JobStatus, Phase
from qnd_operator.client import ApiClient
from qnd_operator.rendering import render

logger = logging.getLogger(__name__)

MAX_BACKLOG = 2000
# All other reasons of a job that has not ended say what holds it up.
_ORDINARY = {
    *("Starting", "BackOff", "Training", "Evaluating", "Replacing"),
    *("Suspending", "Suspended", "Failing", "SpecChanged", "Queued"),
}


class Event(NamedTuple):
    reason: str
    message: str
    is_warning: bool = False


def transitions(old: JobStatus, new: JobStatus) -> list[Event]:
    events = []
    if new.restarts > old.restarts:
        reason = "TaskDisrupted" if new.disruptions > old.disruptions else "TaskFailed"
        events.append(Event(reason, new.restart_cause, True))
    elif new.attempt > old.attempt and new.planner_state.revision != old.planner_state.revision:
        events.append(Event("SpecChanged", "restarting all tasks with the new spec"))
    if old.phase == Phase.SUSPENDED and new.phase != Phase.SUSPENDED:
        events.append(Event("Resumed", "the job is no longer suspended"))
    if new.resumed_from_step and new.resumed_from_step != old.resumed_from_step:
        events.append(Event("Restored", f"resumed from step {new.resumed_from_step}"))

    if new.phase != old.phase and new.phase not in (Phase.PENDING, Phase.RESTARTING):
        message = new.message or "all tasks are running"
        events.append(Event(new.phase.value, message, new.phase == Phase.FAILED))
    elif (
        new.reason != old.reason and new.reason not in _ORDINARY and not new.planner_state.incident
    ):
        events.append(Event(new.reason, new.message, True))
    return events


class EventWriter:
    """Posts in the background: an event is never worth holding up a pod."""

    def __init__(self, client: ApiClient) -> None:
        self._client = client
        self._backlog: asyncio.Queue[tuple[TFQndJob, Event, str]] = asyncio.Queue(MAX_BACKLOG)

    def post(self, job: TFQndJob, event: Event) -> None:
        namespace, name = job.metadata.namespace, job.metadata.name
        logger.info("%s/%s: %s: %s", namespace, name, event.reason, event.message)
        if not self._backlog.full():
            self._backlog.put_nowait((job, event, f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"))

    async def run(self) -> None:
        while True:
            job, event, time = await self._backlog.get()
            namespace = job.metadata.namespace
            body = render("event", job, namespace=namespace, event=event, time=time)
            try:
                await self._client.create(EVENTS.path(namespace), body)
            except ApiError as error:
                logger.debug("could not post an event: %s", error)
