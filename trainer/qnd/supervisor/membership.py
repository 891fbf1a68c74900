"""The one channel for membership: each supervisor is linked to the leader's, and to its trainer.

Both ends send their whole state as a line of JSON when it changes, and otherwise an empty line.
"""

import asyncio
import dataclasses
import json
import socket
import time
from contextlib import ExitStack, suppress
from typing import Any

from qnd.contracts.membership import MemberState, Notice
from qnd.process import authentication, network
from qnd.process.network import Address
from qnd.supervisor.reports import Order, Report
from qnd_api.line_buffer import LineBuffer

HEARTBEAT_SECONDS = 1.0
# TCP's fifth try of a lost packet leaves after 6 s, so a blip of that length goes unnoticed.
SILENCE_SECONDS = 10.0
_CONNECT_SECONDS = 1.5
_RETRY_SECONDS = 0.1
_CALL_AGAIN_SECONDS = 2 * _CONNECT_SECONDS
_MAX_LINE_BYTES = 2**20
_BROKEN = (
    *(OSError, ValueError, TypeError, KeyError),
    *(asyncio.IncompleteReadError, asyncio.LimitOverrunError),
)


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

    def __init__(self) -> None:
        self._connections: dict[str, _LineStream] = {}
        self._generations: dict[str, int] = {}
        self.reports: dict[str, Report] = {}
        # Known once a follower has called.
        self.own_ip: str | None = None
        self._rested_at = time.monotonic()

    async def listen(self, address: Address) -> None:
        sock = network.bind(address)
        self._server = await asyncio.start_server(self._serve, sock=sock, limit=_MAX_LINE_BYTES)

    def send(self, order: Order) -> None:
        for connection in self._connections.values():
            connection.send(order)

    async def rest(self, seconds: float) -> None:
        """Between two turns. Those that hung up while this process was frozen may call again."""
        while True:
            await asyncio.sleep(seconds)
            before, self._rested_at = self._rested_at, time.monotonic()
            if self._rested_at - before < SILENCE_SECONDS / 2:
                return
            seconds = _CALL_AGAIN_SECONDS

    async def until_alone(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._connections and time.monotonic() < deadline:
            await asyncio.sleep(_RETRY_SECONDS / 10)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection, task = _LineStream(reader, writer), ""
        with suppress(*_BROKEN, asyncio.CancelledError):
            await authentication.prove_on_stream(reader, writer, is_caller=False)
            said = await asyncio.wait_for(connection.receive(), SILENCE_SECONDS)
            task = said["task"]
            while self._admits(connection, task, said.pop("generation")):
                self.reports[task] = Report.decode(said)
                said = await connection.receive()
        connection.close()
        if self._connections.get(str(task)) is connection:
            del self._connections[task]
            self.reports.pop(task, None)

    def _admits(self, connection: _LineStream, task: str, generation: int) -> bool:
        """A pod that was given up for lost may come back, after another has taken its place."""
        if generation < self._generations.get(task, 0):
            return False
        if (earlier := self._connections.get(task, connection)) is not connection:
            earlier.close()
        self._connections[task], self._generations[task] = connection, generation
        self.own_ip = connection.own_ip
        return True


class FollowerLink:
    def __init__(self, leader: Address, generation: int) -> None:
        self._leader, self._generation = leader, generation
        self._connection: _LineStream | None = None
        # None while it is out of touch.
        self.order: Order | None = None

    @property
    def own_ip(self) -> str | None:
        return self._connection.own_ip if self._connection else None

    def send(self, report: Report) -> None:
        if self._connection:
            self._connection.send(report, generation=self._generation)

    async def keep_in_touch(self) -> None:
        while True:
            with suppress(*_BROKEN), ExitStack() as stack:
                leader = self._leader
                opening = asyncio.open_connection(leader.host, leader.port, limit=_MAX_LINE_BYTES)
                reader, writer = await asyncio.wait_for(opening, _CONNECT_SECONDS)
                stack.callback(writer.transport.abort)
                await authentication.prove_on_stream(reader, writer, is_caller=True)
                self._connection = _LineStream(reader, writer)
                while not (self.order and self.order.over):
                    self.order = Order.decode(await self._connection.receive())
            self._connection = None
            if self.order and self.order.over:
                return
            self.order = None
            await asyncio.sleep(_RETRY_SECONDS)


class TrainerLink:
    """The supervisor's end, for each turn of its loop. A command may run several programs."""

    def __init__(self, listener: socket.socket) -> None:
        self._listener, self._lines, self._calls = listener, LineBuffer(), 0
        self._socket: socket.socket | None = None
        self._sent: Notice | None = None
        self.state = MemberState()
        listener.setblocking(False)

    def hear(self) -> None:
        with suppress(BlockingIOError):
            caller = self._listener.accept()[0]
            self._hang_up()
            self._socket, self._lines, self._sent = caller, LineBuffer(), None
            self._calls += 1
        with suppress(OSError):
            while self._socket and (data := self._socket.recv(4096, socket.MSG_DONTWAIT)):
                for line in self._lines.feed(data):
                    self.state = MemberState(**json.loads(line))

    def tell(self, notice: Notice) -> None:
        notice = dataclasses.replace(notice, may_survive=self._calls == 1)
        if self._socket and notice != self._sent:
            self._sent = notice
            with suppress(OSError):  # It has ended, or has read nothing for very long.
                self._socket.settimeout(HEARTBEAT_SECONDS)
                self._socket.sendall(json.dumps(dataclasses.asdict(notice)).encode() + b"\n")
            self._socket.setblocking(False)

    def close(self) -> None:
        self._hang_up()
        self._listener.close()

    def _hang_up(self) -> None:
        if self._socket:
            self._socket.close()
