"""How a task that arrives gets the state of an all-reduce training, and how the others give it."""

from collections.abc import Callable, Mapping
from typing import Any

from qnd.distributed.group import Group, RegroupedError
from qnd.distributed.state_transfer import Answer, Donor, JoinPoint, Received, Receiver, Request
from qnd.keras_model import state

Describe = Callable[[], Mapping[str, Any]]
# Is told whether all values are wanted, or only those that a trace needs.
Read = Callable[[bool], state.Values]


class Rejoining:
    """Between calls, each member has all that another needs."""

    def __init__(self, tasks: Group, describe: Describe, read: Read) -> None:
        self._tasks, self._describe, self._read = tasks, describe, read
        self._donor, self._receiver = Donor(tasks), Receiver(tasks)

    def wants_pause(self) -> bool:
        """For each member's word before a call."""
        is_first = self._tasks.survives and self._tasks.rank == 0
        is_wanted = is_first and (self._donor.is_asked or self._donor.is_short())
        return is_wanted and self._donor.wants_pause(self._point())

    def pause(self) -> None:
        """In all members at once. It raises, since the group may have changed."""
        self._donor.stand_by(self._point())
        raise RegroupedError

    def ask(self, *, is_ready: bool) -> Received:
        return self._receiver.ask(is_ready=is_ready)

    def catch_up(self, read_up_to: Callable[[Mapping[str, Any]], None]) -> Received:
        """Follow the others while they train, until it is close enough for them to pause."""
        is_close = False
        while not is_close:
            read_up_to(self.ask(is_ready=False).facts)
            is_close = self._receiver.is_close()
        return self.ask(is_ready=True)

    def join(self, received: Received) -> None:
        self._receiver.join(received)
        self._donor.stand_by(self._point())

    def _point(self) -> JoinPoint:
        facts = self._describe()

        def answer(_: Request, is_paused: bool) -> Answer:
            return Answer(facts, self._read(is_paused))

        return JoinPoint(
            ticket=f"{facts['step']} {facts['position']}",
            pauses_for=lambda request: bool(request["is_ready"]),
            answer=answer,
        )
