"""The client against a stand-in server, since a real one cannot be made to answer 429 at will."""

import asyncio
import time
from types import SimpleNamespace

from aiohttp import web
from aiohttp.test_utils import TestServer

from qnd_operator.client import Client


def arrivals(*, qps, requests, refusals=0):
    """When each request reached the server."""
    times = []

    async def answer(_):
        times.append(time.monotonic())
        if len(times) <= refusals:
            return web.json_response({}, status=429, headers={"Retry-After": "1"})
        return web.json_response({"kind": "Pod"})

    async def scenario():
        app = web.Application()
        app.add_routes([web.get("/pod", answer)])
        async with TestServer(app) as server:
            url = str(server.make_url(""))
            credentials = SimpleNamespace(
                server=url, server_name=None, ssl_context=lambda: True, headers=dict
            )
            client = Client(credentials, qps=qps)
            for _ in range(requests):
                assert await client.get("/pod") == {"kind": "Pod"}
            await client.close()

    asyncio.run(scenario())
    return times


def test_after_a_429_it_waits_as_long_as_it_is_told_and_tries_again():
    refused, accepted = arrivals(qps=0, requests=1, refusals=1)
    assert accepted - refused >= 1


def test_beyond_one_seconds_burst_it_keeps_to_its_rate():
    started = time.monotonic()
    assert arrivals(qps=20, requests=30)[-1] - started >= 10 / 20
