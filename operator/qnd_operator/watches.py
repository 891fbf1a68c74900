"""kopf watches. Its handlers only hand each object to the cache."""

import asyncio
import itertools
import signal
from collections.abc import Sequence
from typing import Any

import kopf
from aiolimiter import AsyncLimiter

from qnd_api.kube.credentials import Credentials
from qnd_operator.cache import Cache
from qnd_operator.client import PAGE_SIZE, open_session
from qnd_operator.store import Store

WATCH_SECONDS = 600


class _NoDiffs(kopf.DiffBaseStorage):
    """kopf would copy the object of each event, to tell changes that no handler here asks for."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}

    def fetch(self, **_: Any) -> None:
        return None

    def store(self, **_: Any) -> None:
        return None


def _kopf_settings(cache: Cache) -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.persistence.diffbase_storage = _NoDiffs()
    # Needs no cluster-wide rights.
    settings.scanning.disabled = True
    for resource, _, selector in cache.kinds:
        if selector:
            settings.watching.label_selectors[resource.api_version, resource.plural] = selector
    settings.watching.server_timeout = WATCH_SECONDS
    settings.watching.client_timeout = WATCH_SECONDS + 30
    settings.watching.connect_timeout = 5
    settings.watching.chunk_size = PAGE_SIZE
    settings.networking.request_timeout = 30
    # kopf exits when its back-offs run out. An API server that is away should be waited for.
    settings.networking.error_backoffs = itertools.repeat(1.0)
    # kopf keeps a task for each object until it has been idle for this long.
    settings.queueing.idle_timeout = 0.1
    return settings


def cancel_on_signal(task: asyncio.Task[Any]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)


async def watch(
    cache: Cache, credentials: Credentials, namespaces: Sequence[str], *, during: asyncio.Task[None]
) -> None:
    """Watch until the task ends. On SIGTERM or SIGINT, cancel it."""
    stop = asyncio.Event()
    during.add_done_callback(lambda _: stop.set())
    registry = kopf.OperatorRegistry()
    # kopf logs in again at once after each refusal.
    logins = AsyncLimiter(1, 1)

    @kopf.on.login(registry=registry)
    async def login(**_: Any) -> kopf.AiohttpSession:
        await logins.acquire()
        session = open_session(credentials)
        return kopf.AiohttpSession(server=credentials.server, aiohttp_session=session)

    def forward(store: Store[Any], *resource: str) -> None:
        @kopf.on.event(*resource, id=resource[-1], registry=registry)
        async def record(event: kopf.RawEvent, **_: Any) -> None:
            store.heard(dict(event["object"]), deleted=event["type"] == "DELETED")

    for resource, store, _ in cache.kinds:
        forward(store, resource.api_version, resource.plural)
    ours = asyncio.all_tasks()
    tasks = await kopf.spawn_tasks(
        registry=registry,
        settings=_kopf_settings(cache),
        standalone=True,
        clusterwide=not namespaces,
        namespaces=namespaces,
        stop_flag=stop,
    )
    # kopf has just taken the signals, and its handler fails on a second one.
    cancel_on_signal(during)
    await kopf.run_tasks(tasks, ignored=ours)
