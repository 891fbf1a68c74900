"""The client against a stand-in server, since a real one cannot be made to answer 429 at will."""

import asyncio
import contextlib
import time
from types import SimpleNamespace

from aiohttp import web
from aiohttp.test_utils import TestServer

from qnd_operator import client as client_module
from qnd_operator.client import ApiClient


@contextlib.asynccontextmanager
async def client_of(answer, **options):
    app = web.Application()
    app.add_routes([web.route("*", "/pod", answer)])
    async with TestServer(app) as server:
        url = str(server.make_url(""))
        credentials = SimpleNamespace(server=url, server_name=None, ssl_context=True, headers=dict)
        client = ApiClient(credentials, **options)
        yield client
        await client.close()


def arrivals(*, qps, requests, refusals=0):
    """When each request reached the server."""
    times = []

    async def answer(_):
        times.append(time.monotonic())
        if len(times) <= refusals:
            return web.json_response({}, status=429, headers={"Retry-After": "1"})
        return web.json_response({"kind": "Pod"})

    async def scenario():
        async with client_of(answer, qps=qps) as client:
            for _ in range(requests):
                assert await client.get("/pod") == {"kind": "Pod"}

    asyncio.run(scenario())
    return times


def test_after_a_429_it_waits_as_long_as_it_is_told_and_tries_again():
    refused, accepted = arrivals(qps=0, requests=1, refusals=1)
    assert accepted - refused >= 1


def test_beyond_one_seconds_burst_it_keeps_to_its_rate():
    started = time.monotonic()
    assert arrivals(qps=20, requests=30)[-1] - started >= 10 / 20


class Permit:
    def __init__(self):
        self.may_write, self.awaited, self.renewed = True, asyncio.Event(), asyncio.Event()

    async def until_may_write(self):
        self.awaited.set()
        await self.renewed.wait()
        self.may_write = True


def test_a_write_that_queued_while_the_permit_lapsed_waits_and_reads_go_on(monkeypatch):
    monkeypatch.setattr(client_module, "MAX_CONNECTIONS", 1)
    permit, seen = Permit(), []

    async def answer(request):
        seen.append(request.method)
        permit.may_write = False
        return web.json_response({})

    async def scenario():
        async with asyncio.timeout(30), client_of(answer, qps=0, permit=permit) as client:
            writes = asyncio.gather(client.create("/pod", {}), client.replace("/pod", {}))
            await permit.awaited.wait()
            await client.get("/pod")
            assert seen == ["POST", "GET"]
            permit.renewed.set()
            await writes
            assert seen == ["POST", "GET", "PUT"]

    asyncio.run(scenario())
