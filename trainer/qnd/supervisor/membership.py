"""How supervisors keep in touch: each follower holds one connection to the leader's supervisor.

Both ends send their whole state as a line of JSON when it changes, and otherwise an empty line.
"""

import asyncio
import dataclasses
import json
import time
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from qnd.process import network
from qnd.process.network import Address
from qnd.supervisor.rounds import Order, Report

HEARTBEAT_SECONDS = 1.0
# TCP's fifth try of a lost packet leaves after 6 s, so a blip of that length goes unnoticed.
SILENCE_SECONDS = 10.0
_CONNECT_SECONDS = 1.5
_RETRY_SECONDS = 0.1
_MAX_LINE_BYTES = 2**20
_BROKEN = (OSError, ValueError, TypeError, KeyError, asyncio.IncompleteReadError)


class _LineStream:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._sent: object = None
        self._sent_at = self._heard_at = time.monotonic()
        self._checked_at = self._heard_at
        # This end's address on the way to the other.
        self.own_ip: str = writer.get_extra_info("sockname")[0]

    def send(self, state: Any, **more: object) -> None:
        now = time.monotonic()
        # If this process was frozen, the silence was its own.
        self._heard_at += max(0, now - self._checked_at - HEARTBEAT_SECONDS)
        self._checked_at = now
        if now - self._heard_at > SILENCE_SECONDS:
            self.close()
        elif state != self._sent or now - self._sent_at >= HEARTBEAT_SECONDS:
            text = "" if state == self._sent else json.dumps(dataclasses.asdict(state) | more)
            self._writer.write(f"{text}\n".encode())
            self._sent, self._sent_at = state, now

    async def receive(self) -> Any:
        while True:
            line = await self._reader.readuntil()
            self._heard_at = time.monotonic()
            if line.strip():
                return json.loads(line)

    def close(self) -> None:
        self._writer.transport.abort()


class LeaderLink:
    """The leader's end of all connections."""

    def __init__(self, followers: Collection[str], attempt: str) -> None:
        self._followers, self._attempt = followers, attempt
        self._connections: dict[str, _LineStream] = {}
        self._generations: dict[str, int] = {}
        self.reports: dict[str, Report] = {}
        self.own_ip = "127.0.0.1"

    async def listen(self, address: Address) -> None:
        host = address.host if network.is_loopback(address.host) else None
        self._server = await asyncio.start_server(self._serve, host, address.port)

    def send(self, order: Order) -> None:
        for connection in self._connections.values():
            connection.send(order)

    async def until_alone(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._connections and time.monotonic() < deadline:
            await asyncio.sleep(_RETRY_SECONDS / 10)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection, task = _LineStream(reader, writer), ""
        with suppress(*_BROKEN, asyncio.LimitOverrunError, asyncio.CancelledError):
            said = await asyncio.wait_for(connection.receive(), SILENCE_SECONDS)
            task = said["task"]
            while self._admits(connection, task, said.pop("attempt"), said.pop("generation")):
                self.reports[task] = Report(**said)
                said = await connection.receive()
        connection.close()
        if self._connections.get(str(task)) is connection:
            del self._connections[task]
            self.reports.pop(task, None)

    def _admits(self, connection: _LineStream, task: str, attempt: str, generation: int) -> bool:
        """A pod that was given up for lost may come back, after another has taken its place."""
        if attempt != self._attempt or task not in self._followers:
            return False
        if generation < self._generations.get(task, 0):
            return False
        if (earlier := self._connections.get(task, connection)) is not connection:
            earlier.close()
        self._connections[task], self._generations[task] = connection, generation
        self.own_ip = connection.own_ip
        return True


class FollowerLink:
    def __init__(self, leader: Address, attempt: str, generation: int) -> None:
        self._leader, self._identity = leader, {"attempt": attempt, "generation": generation}
        self._connection: _LineStream | None = None
        # With no leader, no round.
        self.order = Order()

    @property
    def own_ip(self) -> str | None:
        return self._connection.own_ip if self._connection else None

    def send(self, report: Report) -> None:
        if self._connection:
            self._connection.send(report, **self._identity)

    async def keep_in_touch(self) -> None:
        while not self.order.over:
            with suppress(*_BROKEN, asyncio.LimitOverrunError):
                leader = self._leader
                opening = asyncio.open_connection(leader.host, leader.port, limit=_MAX_LINE_BYTES)
                self._connection = _LineStream(*await asyncio.wait_for(opening, _CONNECT_SECONDS))
                while not self.order.over:
                    self.order = Order(**await self._connection.receive())
            if self._connection:
                self._connection.close()
                self._connection = None
            self.order = self.order if self.order.over else Order()
            await asyncio.sleep(_RETRY_SECONDS)
