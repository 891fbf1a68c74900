"""A trainer's one port, and the connections between trainers. Each has proved the job's secret."""

import os
import select
import socket
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from qnd.contracts.cluster import Cluster
from qnd.process import authentication, network
from qnd.process.network import Address

_LENGTH_BYTES = 8
_CONNECT_SECONDS = 2.0

_sockets: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


class Connection:
    """Carries messages of bytes. A lost peer is an OSError."""

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        network.keep_alive(sock)
        _sockets.add(sock)

    def send(self, message: bytes) -> None:
        self.socket.sendall(len(message).to_bytes(_LENGTH_BYTES) + message)

    def receive(self) -> bytes:
        length = int.from_bytes(network.receive(self.socket, _LENGTH_BYTES))
        return network.receive(self.socket, length)

    def has_news(self, seconds: float = 0) -> bool:
        """Whether a message has come, or the connection has ended."""
        watch = select.poll()
        with suppress(ValueError):  # It is closed.
            watch.register(self.socket, select.POLLIN)
            return bool(watch.poll(seconds * 1000))
        return True

    def has_ended(self) -> bool:
        with suppress(OSError):
            return self.has_news() and not self.socket.recv(1, socket.MSG_PEEK)
        return True

    def abort(self) -> None:
        """From any thread: have all that waits on it fail, here and at the other end."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.socket.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def call(
    address: Address, purpose: str, patience: float = authentication.PATIENCE_SECONDS
) -> Connection:
    sock = socket.create_connection((address.host, address.port), _CONNECT_SECONDS)
    try:
        connection = Connection(sock)
        sock.settimeout(patience)
        authentication.prove(sock, is_caller=True)
        connection.send(purpose.encode())
    except OSError:
        sock.close()
        raise
    sock.settimeout(None)
    return connection


class Port:
    """Gives each call to the handler for its purpose, or else keeps it until it is taken."""

    def __init__(self, cluster: Cluster, listener: socket.socket | None = None) -> None:
        """`listener` is this task's address, if that is bound already."""
        authentication.require_secret(each.host for each in cluster.addresses.values())
        try:
            self._listener = listener or network.bind(cluster.addresses[cluster.task])
            self._listener.listen(socket.SOMAXCONN)
        except OSError:
            raise cluster.port_in_use() from None
        _sockets.add(self._listener)
        self._handlers: dict[str, Callable[[Connection], object]] = {}
        self._kept: dict[str, list[Connection]] = {}
        self._changed, self._is_closed = threading.Condition(), False
        in_background(self._accept)

    def serve(self, purpose: str, handler: Callable[[Connection], object]) -> None:
        """Each call gets a thread, and is closed afterwards."""
        with self._changed:
            self._handlers[purpose] = handler
            for each in self._kept.pop(purpose, ()):
                in_background(_handle, handler, each)

    def take(self, purpose: str, seconds: float) -> Connection | None:
        with self._changed:
            self._changed.wait_for(lambda: purpose in self._kept, seconds)
            return self._kept.pop(purpose, [None])[-1]

    def forget(self, is_stale: Callable[[str], bool]) -> None:
        """Drop the calls with such a purpose that nobody has taken."""
        with self._changed:
            for purpose in list(filter(is_stale, self._kept)):
                for each in self._kept.pop(purpose):
                    each.close()

    def close(self) -> None:
        self._is_closed = True
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.forget(bool)

    def _accept(self) -> None:
        while not self._is_closed and self._listener.fileno() >= 0:
            try:
                in_background(self._admit, self._listener.accept()[0])
            except OSError:  # Such as too many open files, which strangers cannot keep up.
                time.sleep(network.POLL_SECONDS)

    def _admit(self, sock: socket.socket) -> None:
        try:
            connection = Connection(sock)
            sock.settimeout(authentication.PATIENCE_SECONDS)
            authentication.prove(sock, is_caller=False)
            purpose = connection.receive().decode()
        except OSError:
            sock.close()
            return
        sock.settimeout(None)
        with self._changed:
            if not (handler := self._handlers.get(purpose)):
                self._kept.setdefault(purpose, []).append(connection)
                self._changed.notify_all()
                return
        _handle(handler, connection)


def _handle(handler: Callable[[Connection], object], connection: Connection) -> None:
    with suppress(OSError), connection:
        handler(connection)


def in_background(function: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, name="qnd-peers", daemon=True)
    thread.start()
    return thread


def _close_all() -> None:
    for each in _sockets:
        each.close()


# A data loader's forked worker would hold the connections open after its parent's death.
os.register_at_fork(after_in_child=_close_all)
