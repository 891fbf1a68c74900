"""How a task that arrives gets the state from a live peer.

It asks the first member of the latest view, the donor, how far the group has come, and prepares
while the others train. Once it is ready they pause at a join point, until it has the state there.
"""

import json
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qnd.distributed import broadcast
from qnd.distributed.group import Group
from qnd.distributed.port import Connection, call
from qnd.process import logs, network, watchdog
from qnd.process.errors import QndError
from qnd.process.network import Address

Request = Mapping[str, Any]
_PURPOSE = "state"
_POLL_SECONDS = 0.02
# A newcomer is ready once it takes no longer to catch up, or gains no more by doing so again.
_CLOSE_SECONDS = 0.2


@dataclass(frozen=True)
class Answer:
    facts: Mapping[str, Any]
    values: broadcast.Values = field(default_factory=dict)
    # The pieces of each, by its name.
    files: Mapping[str, Iterable[bytes]] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class JoinPoint:
    """Where all members have a state that can be handed on."""

    # Names that state.
    ticket: str
    pauses_for: Callable[[Request], bool]
    # Is also told whether the group has paused for it. None leaves it for a later point.
    answer: Callable[[Request, bool], Answer | None]
    # Otherwise the group goes on as long as it has its leader.
    needs_all: bool = True
    # Whether the state can be handed on after all. It is asked only if that is wanted.
    is_open: Callable[[], bool] = lambda: True


@dataclass(eq=False)
class _Pending:
    request: Request
    answer: "Future[tuple[Answer, str | None]]" = field(default_factory=Future)
    is_joining: bool = False


class Donor:
    """Each member is one, and only the first is asked."""

    def __init__(self, group: Group) -> None:
        self._group, self._pending = group, list[_Pending]()
        # From a connection's thread: the answer to what needs nothing of the step under way.
        self.at_once: Callable[[Request], Answer | None] = lambda _: None
        if group.is_shared:
            group.port.serve(_PURPOSE, self._serve)

    @property
    def is_asked(self) -> bool:
        return bool(self._pending)

    def is_short(self, point: JoinPoint | None = None) -> bool:
        view = self._group.view
        return not (view.is_enough if not point or point.needs_all else view.has_leader)

    def wants_pause(self, point: JoinPoint) -> bool:
        """Between steps, in the first member. It answers what needs no pause."""
        if not ((self._pending or self.is_short(point)) and point.is_open()):
            return False
        self.answer(point)
        asks = (x.is_joining or point.pauses_for(x.request) for x in self._unanswered_or_joining())
        return self.is_short(point) or any(asks)

    def answer(self, point: JoinPoint, *, is_paused: bool = False) -> None:
        for each in [x for x in list(self._pending) if not x.answer.done()]:
            joins = point.pauses_for(each.request)
            if (is_paused or not joins) and (answer := point.answer(each.request, joins)):
                each.is_joining = joins
                each.answer.set_result((answer, point.ticket if joins else None))

    def stand_by(self, point: JoinPoint) -> None:
        """In all members at once: until there are enough of them, and no newcomer is joining."""
        group = self._group

        def answer() -> None:
            watchdog.extend()
            if self._pending and point.is_open():
                self.answer(point, is_paused=True)

        def waits() -> bool:
            # A new leader may have become the first while another newcomer has this one's answer.
            is_joined = any(each.is_joining for each in list(self._pending))
            return self.wants_pause(point) if group.rank == 0 else is_joined

        group.stand_by(point.ticket, waits, answer)

    def _unanswered_or_joining(self) -> list[_Pending]:
        return [each for each in list(self._pending) if each.is_joining or not each.answer.done()]

    def _serve(self, connection: Connection) -> None:
        pending = _Pending(json.loads(connection.receive()))
        try:
            while not pending.answer.done():
                if answer := self.at_once(pending.request):
                    _send(connection, answer, None)
                    return
                if self._group.rank or connection.has_news():
                    return
                if pending not in self._pending:
                    self._pending.append(pending)
                with suppress(TimeoutError):
                    pending.answer.result(_POLL_SECONDS)
            _send(connection, *pending.answer.result())
            while pending.is_joining and not connection.has_news(1):
                pass
        except QndError as error:  # A save cannot be read.
            self._group.end(error)
        finally:
            with suppress(ValueError):
                self._pending.remove(pending)


def _send(connection: Connection, answer: Answer, ticket: str | None) -> None:
    connection.send(json.dumps([answer.facts, ticket, list(answer.files)]).encode())
    for pieces in answer.files.values():
        for piece in filter(None, pieces):
            connection.send(piece)
        connection.send(b"")
    for label, piece in (pair for x in broadcast.encoded(answer.values) for pair in _pairs(x)):
        connection.send(label)
        connection.send(piece)
    connection.send(b"")


def _pairs(message: list[bytes]) -> Iterator[tuple[bytes, bytes]]:
    return zip(message[::2], message[1::2], strict=True)


@dataclass(frozen=True)
class Received:
    facts: Mapping[str, Any]
    values: broadcast.Values
    # The donor's address.
    donor: str
    # Set if the group has paused, which it does as long as the connection lasts.
    ticket: str | None
    connection: Connection


class Receiver:
    def __init__(self, group: Group, folder: str | None = None) -> None:
        """The files of each answer go in the folder."""
        self._group, self._folder = group, folder
        self._answered_at: float | None = None
        self._gap = float("inf")

    def is_close(self) -> bool:
        """For a task that has caught up with the last answer: whether to ask for the pause."""
        if self._answered_at is None:
            return False
        before, self._gap = self._gap, time.monotonic() - self._answered_at
        return self._gap < _CLOSE_SECONDS or self._gap > before / 2

    def ask(self, **request: Any) -> Received:
        received: list[Received] = []

        def has_answer() -> bool:
            if self._group.has_ended or self._group.must_leave:
                raise self._group.loss
            try:
                received.append(self._try(request))
            except OSError:
                if self._group.has_joined:
                    self._group.note_broken()
            return bool(received)

        with self._group.waiting():
            network.wait_for("the state of the other tasks", has_answer, poll=_POLL_SECONDS)
        self._answered_at = time.monotonic()
        return received[0]

    def join(self, received: Received) -> None:
        """Once this task has put that state in place. It must then stand by with the others."""
        assert received.ticket
        with received.connection:
            self._group.join(received.ticket)
        logs.say("going on with the state of the tasks that kept running")

    def _try(self, request: Request) -> Received:
        group = self._group
        task, address = next(iter(group.announced.addresses.items()))
        connection = call(Address.parse(address), _PURPOSE)
        try:
            connection.send(json.dumps(request).encode())
            while not connection.has_news(_POLL_SECONDS):
                is_there = group.announced.addresses.get(task) == address
                if not is_there or group.must_leave:
                    raise ConnectionResetError
            facts, ticket, names = json.loads(connection.receive())
            for name in names:
                self._store(name, iter(connection.receive, b""))
            labels = iter(connection.receive, b"")
            values = broadcast.decoded([label, connection.receive()] for label in labels)
        except BaseException:
            connection.close()
            raise
        if not ticket:
            connection.close()
        return Received(facts, values, address, ticket, connection)

    def _store(self, name: str, pieces: Iterable[bytes]) -> None:
        assert self._folder
        path = Path(self._folder, os.path.basename(name))
        path.parent.mkdir(exist_ok=True)
        with (unfinished := path.with_name("unfinished")).open("wb") as file:
            file.writelines(pieces)
        unfinished.replace(path)
