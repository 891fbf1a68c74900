"""A link with a delay, for a kernel without netem: relay.py SECONDS HOST PORT TARGET_PORT.

It holds each chunk for that time, in both directions, and ends when its input closes.
"""

import queue
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

Chunks = queue.SimpleQueue[tuple[float, bytes] | None]

delay, host, port, target = float(sys.argv[1]), sys.argv[2], int(sys.argv[3]), int(sys.argv[4])


def start(function: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=function, args=arguments, daemon=True).start()


def take(source: socket.socket, chunks: Chunks) -> None:
    """Apart from `give`, so that chunks are under way together as on a wire."""
    with suppress(OSError):
        while chunk := source.recv(1 << 20):
            chunks.put((time.monotonic() + delay, chunk))
    chunks.put(None)


def give(chunks: Chunks, sink: socket.socket) -> None:
    with suppress(OSError):
        for due, chunk in iter(chunks.get, None):
            time.sleep(max(0, due - time.monotonic()))
            sink.sendall(chunk)
        sink.shutdown(socket.SHUT_WR)


def accept(listener: socket.socket) -> None:
    while True:
        ends = listener.accept()[0], socket.create_connection((host, target))
        for source, sink in (ends, ends[::-1]):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            start(take, source, chunks := Chunks())
            start(give, chunks, sink)


start(accept, socket.create_server((host, port)))
sys.stdin.read()
