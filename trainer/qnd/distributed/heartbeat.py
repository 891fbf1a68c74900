"""How an all-reduce follower tells a leader that is busy from one that hangs.

Both leave it waiting in a sum. So the leader keeps saying that it is there, whatever it is doing,
until its own watchdog gives up or its Python stops running.
"""

import socket
import threading
import time
from collections.abc import Collection
from contextlib import suppress

from qnd.contracts.cluster import Task
from qnd.process import watchdog

# Well under the shortest stall timeout, which is a second.
_PERIOD_SECONDS = 0.25
# The leader exits first, or it would blame its stall on a lost peer.
_LAST_WORDS_SECONDS = 1.0
_WELL, _STALLED = b".", b"!"


def send(followers: Collection[socket.socket]) -> None:
    """For as long as the process lives."""

    def tell(word: bytes) -> None:
        for follower in followers:
            with suppress(OSError):  # It is gone or frozen, which the next sum will show.
                follower.send(word)

    def keep_telling() -> None:
        while True:
            tell(_WELL)
            time.sleep(_PERIOD_SECONDS)

    for follower in followers:
        follower.setblocking(False)
    watchdog.on_stall(lambda: tell(_STALLED))
    threading.Thread(target=keep_telling, name="qnd-heartbeat", daemon=True).start()


def receive(connection: socket.socket, leader: Task) -> None:
    """Have the leader's heartbeat count as this task's progress."""

    def keep_listening() -> None:
        with connection, suppress(OSError):
            while words := connection.recv(4096):
                if _STALLED in words:
                    time.sleep(_LAST_WORDS_SECONDS)
                    # The cause may be here, where only this task's stacks can show it.
                    watchdog.give_up(f"{leader} has stalled: see the stacks in each task's log")
                watchdog.beat(f"the wait for {leader}")

    threading.Thread(target=keep_listening, name="qnd-heartbeat", daemon=True).start()
