"""A list of work that the leader hands out an item at a time, and whose results only it keeps.

So only the leader needs the output, and an item whose task is lost is simply handed out again.
"""

import os
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from typing import IO

from qnd.contracts.cluster import Cluster
from qnd.distributed.port import Connection, Port, call
from qnd.process import authentication, network, supervisor_link
from qnd.process.errors import PeerLostError, UserError

# Writes an item's result to the file. Keeps one, which is given from its start.
Do = Callable[[int, IO[bytes]], None]
Keep = Callable[[int, IO[bytes]], None]

_PURPOSE = "work"
_PIECE_BYTES = 1 << 20
_DONE, _OTHER_WORK = b"done", b"other work"
# For a worker that has not come by the end, so that it too hears of it.
_SHUTDOWN_SECONDS = 5


def _scratch() -> IO[bytes]:
    return tempfile.TemporaryFile(dir=supervisor_link.scratch())


def lead(cluster: Cluster, identity: str, items: Iterable[int], do: Do, keep: Keep) -> None:
    """Until each item has been kept once. Workers must have the same `identity`."""
    assignments = _Assignments(items, keep)
    if len(cluster.trainers) == 1:
        assignments.work(do)
        return
    port, told = Port(cluster), list[bool]()

    def serve(worker: Connection) -> None:
        if worker.receive() != identity.encode():
            worker.send(_OTHER_WORK)
            return
        assignments.work(lambda item, file: _ask(worker, item, file), may_fail=(OSError,))
        if assignments.is_done:
            worker.send(_DONE)
            told.append(True)

    with closing(port):
        port.serve(_PURPOSE, serve)
        assignments.work(do)
        workers = len(cluster.trainers) - 1
        network.wait_for("the workers", lambda: len(told) >= workers, timeout=_SHUTDOWN_SECONDS)


def _ask(worker: Connection, item: int, file: IO[bytes]) -> None:
    worker.send(b"%d" % item)
    while piece := worker.receive():
        file.write(piece)


class _Assignments:
    def __init__(self, items: Iterable[int], keep: Keep) -> None:
        self._open, self._keep = deque(items), keep
        self._left = len(self._open)
        self._changed, self._keeping = threading.Condition(), threading.Lock()
        self._failure: BaseException | None = None

    @property
    def is_done(self) -> bool:
        return not self._left

    def work(self, do: Do, may_fail: tuple[type[Exception], ...] = ()) -> None:
        """A worker's thread just ends on what it `may_fail` with. The leader's raises the rest."""
        while (item := self._take()) is not None:
            is_kept = False
            try:
                with _scratch() as file:
                    try:
                        do(item, file)
                    except may_fail:
                        return
                    file.seek(0)
                    with self._keeping:
                        self._keep(item, file)
                    is_kept = True
            except BaseException as error:
                self._failure = self._failure or error
            finally:
                with self._changed:
                    self._left -= is_kept
                    self._open.extend([] if is_kept else [item])
                    self._changed.notify_all()
        if self._failure and not may_fail:
            raise self._failure

    def _take(self) -> int | None:
        with self._changed:
            self._changed.wait_for(lambda: self._open or self.is_done or self._failure)
            return self._open.popleft() if self._open and not self._failure else None


def follow(cluster: Cluster, identity: str, do: Do) -> None:
    address, lines = cluster.addresses[cluster.trainers[0]], []
    authentication.require_secret([address.host])

    def has_connected() -> bool:
        with suppress(OSError):
            lines.append(call(address, _PURPOSE))
        return bool(lines)

    def told(send: Callable[[], None]) -> bytes:
        try:
            send()
            return leader.receive()
        except OSError:
            raise PeerLostError(cluster.task, "the leader") from None

    def send_result() -> None:
        file.seek(0, os.SEEK_SET)
        while piece := file.read(_PIECE_BYTES):
            leader.send(piece)
        leader.send(b"")

    network.wait_for(f"the leader at {address}", has_connected, poll=0.2)
    with lines[0] as leader:
        order = told(lambda: leader.send(identity.encode()))
        while order.isdigit():
            with _scratch() as file:
                do(int(order), file)
                order = told(send_result)
    if order != _DONE:
        raise UserError(
            f"{cluster.task} sees other files or another checkpoint than the leader: give all "
            "tasks the same, and wait for the model's job to end or give --checkpoint STEP"
        )
