"""Waiting for peers, and keeping a local task's port to its machine."""

import ipaddress
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from qnd.process import logs

POLL_SECONDS = 0.05
# Failures to connect that last no longer are the network's, and say nothing of the peer.
BLIP_SECONDS = 3.0
# A peer whose machine says nothing for 30 s is gone.
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}
_FIRST_NOTICE_SECONDS = 5
_NOTICE_SECONDS = 30


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @classmethod
    def parse(cls, text: str) -> "Address":
        host, _, port = text.rpartition(":")
        return cls(host.strip("[]"), int(port))


def wait_for(
    what: str,
    is_ready: Callable[[], object],
    *,
    timeout: float = float("inf"),
    poll: float = POLL_SECONDS,
    notice: float = _FIRST_NOTICE_SECONDS,
) -> bool:
    """Poll in Python, where signals are answered, and say what takes so long."""
    started = time.monotonic()
    while not is_ready():
        waited = time.monotonic() - started
        if waited >= timeout:
            return False
        if waited >= notice:
            logs.say(f"waiting for {what}")
            notice += _NOTICE_SECONDS
        time.sleep(poll)
    return True


def is_listening(address: Address) -> bool:
    try:
        socket.create_connection((address.host, address.port), timeout=2).close()
    except OSError:
        return False
    return True


def receive(sock: socket.socket, count: int) -> bytes:
    """Exactly so many bytes."""
    pieces = []
    while count:
        if not (piece := sock.recv(count, socket.MSG_WAITALL)):
            raise ConnectionResetError
        pieces.append(piece)
        count -= len(piece)
    return b"".join(pieces)


def bind(address: Address, kind: socket.SocketKind = socket.SOCK_STREAM) -> socket.socket:
    """On every interface, unless the address is a loopback one."""
    host = address.host if is_loopback(address.host) else ""
    is_dual = not host and socket.has_dualstack_ipv6()
    sock = socket.socket(socket.AF_INET6 if is_dual or ":" in host else socket.AF_INET, kind)
    # While it does not listen, it keeps the port from all but those who are told of it.
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    if is_dual:
        sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    try:
        sock.bind((host, address.port))
    except OSError:
        sock.close()
        raise
    return sock


def keep_alive(sock: socket.socket) -> None:
    """Have the connection fail if the other machine goes silent."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _KEEPALIVE.items():
        with suppress(AttributeError):  # Not Linux.
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)


def is_loopback(host: str) -> bool:
    try:
        found = socket.getaddrinfo(host, None)
    except OSError:
        return False
    return all(_is_loopback_ip(str(entry[4][0])) for entry in found)


def keep_private(port: int) -> bool:
    """Tie this process's listeners on the port to the loopback device. False if that fails."""
    tied = False
    try:
        for sock in _own_sockets(port):
            if sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                # Only root may set it a second time.
                if not sock.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16):
                    sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
                tied = True
        # Somebody may have connected between listen() and now.
        for sock in _own_sockets(port):
            with suppress(OSError):
                if not _is_loopback_ip(sock.getpeername()[0]):
                    sock.shutdown(socket.SHUT_RDWR)
    except (OSError, AttributeError):  # Not Linux, or older than 5.7.
        return False
    return tied


def _is_loopback_ip(text: str) -> bool:
    ip = ipaddress.ip_address(text)
    return (getattr(ip, "ipv4_mapped", None) or ip).is_loopback


def _own_sockets(port: int) -> Iterator[socket.socket]:
    for name in os.listdir("/proc/self/fd"):
        try:
            if not os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                continue
            sock = socket.socket(fileno=os.dup(int(name)))
        except OSError:  # Closed since the listing.
            continue
        with sock:
            if sock.family in (socket.AF_INET, socket.AF_INET6) and sock.getsockname()[1] == port:
                yield sock
