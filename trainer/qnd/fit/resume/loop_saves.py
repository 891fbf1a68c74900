"""How the journal of the script's own loop is saved, and reaches each task after a restart."""

import functools
import socket
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, NoReturn

from qnd.fit import ending
from qnd.fit.reporting import Reporter, StepCount
from qnd.fit.resume.checkpoint import Checkpointer
from qnd.fit.workdir.blobs import Blobs
from qnd.process import logs
from qnd.process.errors import PeerLostError, StalledError

_SIZE_BYTES, _PIECE_BYTES = 8, 1 << 20


def fetch(path: Path, blobs: Blobs, blob: str | None) -> None:
    with path.open("wb") as file:
        file.writelines(blobs.read(blob, "the script's own loop") if blob else ())


def share(path: Path, links: Sequence[socket.socket], task: object, *, is_leader: bool) -> None:
    """Over the connections that the tasks have met by, since TensorFlow must not start yet."""
    try:
        for link in links:
            link.settimeout(None)
            if is_leader:
                _send(path, link)
            else:
                _receive(path, link)
    except OSError:
        raise PeerLostError(task, how=" as the job started") from None


def _send(path: Path, link: socket.socket) -> None:
    link.sendall(path.stat().st_size.to_bytes(_SIZE_BYTES))
    with path.open("rb") as file:
        link.sendfile(file)


def _receive(path: Path, link: socket.socket) -> None:
    def exactly(count: int) -> bytes:
        if len(content := link.recv(count, socket.MSG_WAITALL)) < count:
            raise ConnectionResetError
        return content

    size = int.from_bytes(exactly(_SIZE_BYTES))
    with path.open("wb") as file:
        file.writelines(
            exactly(min(_PIECE_BYTES, size - at)) for at in range(0, size, _PIECE_BYTES)
        )


class LoopSaves:
    """The leader's `LoopKeeper`. The loop's steps count as `fit`'s do."""

    def __init__(self, checkpointer: Checkpointer, reporter: Reporter, steps: StepCount) -> None:
        self._checkpointer, self._reporter, self._steps = checkpointer, reporter, steps

    def stepped(self, *, is_replayed: bool) -> None:
        self._steps.value += 1
        if not is_replayed:
            self._reporter.stepped(self._steps.value, 0, {}, ())

    def resumed(self) -> None:
        logs.say(f"the script's own loop goes on from step {self._steps.value}")
        self._reporter.resumed(self._steps.value, None)

    def is_save_due(self) -> bool:
        return self._checkpointer.schedule.is_due(self._steps.value)

    def save(self, write: Callable[[], IO[bytes]]) -> None:
        report = functools.partial(self._reporter.progress.saved, self._steps.value)
        self._checkpointer.save_loop(self._steps.value, write, report)

    def start_again(self) -> NoReturn:
        self._checkpointer.schedule.wait()
        self._checkpointer.run.note_loop(None)
        ending.end(
            StalledError(
                "the script's own loop has not repeated what it did before the restart, so it "
                "starts again from the script's top. To have it resumed, give its data a seed"
            )
        )
