"""Sends the operator's requests to the API server, at a bounded rate."""

import asyncio
import socket
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Mapping
from functools import partial
from typing import Any, Protocol

import aiohttp
from aiohttp.connector import Connection
from aiolimiter import AsyncLimiter
from pydantic_core import to_json

from qnd_api.kube.credentials import Credentials
from qnd_api.kube.protocol import ApiError, ApiRequest, BaseClient, parse_object, refusal
from qnd_api.model import Json
from qnd_operator import metrics

REQUEST_TIMEOUT = aiohttp.ClientTimeout(total=30, sock_connect=5)
MAX_CONNECTIONS = 64
MAX_THROTTLED_TRIES = 5
MAX_RETRY_AFTER_SECONDS = 60
# The pods of a 500-task job are 50 KB each.
PAGE_SIZE = 200
# The kernel would else deliver a write from before a network cut after it, minutes later.
UNSENT_SECONDS = 3


class Throttle:
    """A token bucket that holds one second's requests, and that the server can close."""

    def __init__(self, per_second: float) -> None:
        burst = max(per_second, 1)
        self._bucket = AsyncLimiter(burst, burst / per_second) if per_second else None
        self._closed_until = 0.0

    async def wait(self) -> None:
        if self._bucket:
            await self._bucket.acquire()
        while (pause := self._closed_until - time.monotonic()) > 0:
            await asyncio.sleep(pause)

    def close_for(self, seconds: float) -> None:
        self._closed_until = max(self._closed_until, time.monotonic() + seconds)


class Permit(Protocol):
    @property
    def may_write(self) -> bool: ...

    async def until_may_write(self) -> None: ...


class _FencedConnector(aiohttp.TCPConnector):
    """Asks for the permit last of all, after any wait for the rate limit or for a connection."""

    def __init__(self, permit: Permit, **options: Any) -> None:
        super().__init__(**options)
        self._permit = permit

    async def connect(self, req: aiohttp.ClientRequest, *args: Any, **kwargs: Any) -> Connection:
        connection = await super().connect(req, *args, **kwargs)
        while req.method != "GET" and not self._permit.may_write:
            connection.release()
            await self._permit.until_may_write()
            connection = await super().connect(req, *args, **kwargs)
        line = connection.transport and connection.transport.get_extra_info("socket")
        if line and sys.platform == "linux":
            line.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, UNSENT_SECONDS * 1000)
        return connection


class ApiClient(BaseClient[Awaitable[Json], Awaitable[Json | None]]):
    def __init__(
        self, credentials: Credentials, *, qps: float, permit: Permit | None = None
    ) -> None:
        """With a permit, writes wait while it has lapsed."""
        self._server = credentials.server
        self._throttle = Throttle(qps)
        self._session = open_session(credentials, limit=MAX_CONNECTIONS, permit=permit)

    async def close(self) -> None:
        await self._session.close()

    async def pages(self, path: str, **query: str) -> AsyncIterator[Json]:
        query["limit"] = str(PAGE_SIZE)
        while True:
            yield (page := await self.read(path, **query))
            if not (token := page["metadata"].get("continue")):
                return
            query["continue"] = token

    async def text(self, path: str, **query: str) -> str:
        return (await self._content(ApiRequest("GET", path, query))).decode(errors="replace")

    async def _json(self, request: ApiRequest) -> Any:
        try:
            return parse_object(await self._content(request), self._server)
        except ApiError as error:
            if error.code not in request.absent:
                raise

    async def _content(self, request: ApiRequest) -> bytes:
        for _ in range(MAX_THROTTLED_TRIES):
            await self._throttle.wait()
            metrics.API_REQUESTS.labels(request.method).inc()
            response, content = await self._send(request)
            if response.ok:
                return content
            if response.status not in (404, 409):
                metrics.API_ERRORS.labels(response.status).inc()
            if response.status == 429 or "Retry-After" in response.headers:
                self._throttle.close_for(_retry_after(response.headers))
            if response.status != 429:
                break
        raise refusal(response.status, content)

    async def _send(self, request: ApiRequest) -> tuple[aiohttp.ClientResponse, bytes]:
        try:
            async with self._session.request(
                request.method,
                self._server + request.path,
                params=request.query,
                data=None if request.body is None else to_json(request.body),
                headers={"Content-Type": request.content_type},
            ) as response:
                return response, await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            metrics.API_ERRORS.labels(0).inc()
            raise ApiError(0, f"no answer from the API server: {error or 'timed out'}") from error


def open_session(
    login: Credentials, *, limit: int = 0, permit: Permit | None = None
) -> aiohttp.ClientSession:
    """For our requests and for kopf's alike."""

    async def log_in(
        request: aiohttp.ClientRequest, handler: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        request.headers.update(login.headers())
        request.server_hostname = login.server_name
        return await handler(request)

    connector = partial(_FencedConnector, permit) if permit else aiohttp.TCPConnector
    return aiohttp.ClientSession(
        connector=connector(ssl=login.ssl_context, limit=limit),
        timeout=REQUEST_TIMEOUT,
        headers={"User-Agent": "qnd-operator", "Accept-Encoding": "identity"},
        middlewares=[log_in],
    )


def _retry_after(headers: Mapping[str, str]) -> int:
    seconds = headers.get("Retry-After", "")
    return min(int(seconds), MAX_RETRY_AFTER_SECONDS) if seconds.isdecimal() else 1
