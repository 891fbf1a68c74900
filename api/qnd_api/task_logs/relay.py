"""A task that does not mount the output sends its segments to the leader, which does."""

import socket
import struct
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import BinaryIO

from qnd_api import handshake
from qnd_api.task_logs.segments import MAX_SEGMENT_BYTES, Segment
from qnd_api.task_logs.writing import LogShipper, NotUpYetError

# The lengths of a segment's name and of what has been added to it.
_HEADER = struct.Struct("!HI")
_TAKEN = b"."
_CONNECT_SECONDS = 2
# A cluster's DNS remembers for 5 s that the leader had no address, or another.
FINDING_SECONDS = 8.0


class RelayClient:
    def __init__(self, address: tuple[str, int], key: str) -> None:
        self._address, self._key = address, key
        self._link: tuple[socket.socket, BinaryIO] | None = None
        # What this connection has carried of the present segment.
        self._sent = ("", 0)
        self.has_connected = False

    def grow(self, name: str, content: bytearray) -> None:
        try:
            sock, answers = self._link or self._connect()
            start = self._sent[1] if self._sent[0] == name else 0
            news = content[start:]
            sock.sendall(_HEADER.pack(len(name), len(news)) + name.encode() + news)
            if answers.read(1) != _TAKEN:
                raise ConnectionResetError("the leader has gone")
            self._sent = name, start + len(news)
        except OSError as error:
            self._hang_up()
            raise error if self.has_connected else NotUpYetError(str(error)) from None

    def sizes(self, folder: str) -> dict[str, int]:
        return {}

    def remove(self, names: Iterable[str]) -> None:
        """The leader sees to that."""

    def _connect(self) -> tuple[socket.socket, BinaryIO]:
        sock = socket.create_connection(self._address, _CONNECT_SECONDS)
        self._link = sock, answers = sock, sock.makefile("rb")
        sock.settimeout(handshake.PATIENCE_SECONDS)
        handshake.prove(self._key, sock.sendall, answers.read, is_caller=True)
        self.has_connected = True
        return self._link

    def _hang_up(self) -> None:
        for end in self._link or ():
            end.close()
        self._link, self._sent = None, ("", 0)


class RelayServer:
    def __init__(self, listener: socket.socket, key: str, shipper: LogShipper) -> None:
        self._listener, self._key, self._shipper = listener, key, shipper
        self._callers: set[socket.socket] = set()
        self._heard: set[str] = set()
        self._findable_at = time.monotonic() + FINDING_SECONDS
        threading.Thread(target=self._accept, daemon=True).start()

    def linger(self, seconds: float, others: int) -> None:
        """For the last lines of tasks that end with the leader, or that have yet to find it."""
        while len(self._heard) < others and time.monotonic() < self._findable_at:
            time.sleep(0.02)
        deadline = time.monotonic() + seconds
        while self._callers and time.monotonic() < deadline:
            time.sleep(0.02)

    def _accept(self) -> None:
        while self._listener.fileno() >= 0:
            try:
                sock, _ = self._listener.accept()
            except OSError:  # As when there are too many open files.
                time.sleep(1)
            else:
                threading.Thread(target=self._serve, args=(sock,), daemon=True).start()

    def _serve(self, sock: socket.socket) -> None:
        with suppress(OSError, struct.error), sock, sock.makefile("rb") as stream:
            sock.settimeout(handshake.PATIENCE_SECONDS)
            handshake.prove(self._key, sock.sendall, stream.read, is_caller=False)
            sock.settimeout(None)
            self._callers.add(sock)
            self._receive(sock, stream)
        self._callers.discard(sock)

    def _receive(self, sock: socket.socket, stream: BinaryIO) -> None:
        present, content = None, bytearray()
        while True:
            name_length, length = _HEADER.unpack(stream.read(_HEADER.size))
            segment = Segment.named(stream.read(name_length).decode(errors="replace"))
            if segment != present:
                present, content = segment, bytearray()
            if not segment or len(content) + length > MAX_SEGMENT_BYTES:
                return
            content += stream.read(length)
            self._shipper.put(segment, content)
            self._heard.add(segment.stream.task)
            sock.sendall(_TAKEN)
