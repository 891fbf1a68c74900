"""Notices that a peer has gone, where no call to it is under way that would fail."""

import socket
import time

from qnd.process import network
from qnd.process.network import Address

# Long enough to send a lost first packet again.
_CONNECT_SECONDS = 1.5


class PeerMonitor:
    """Holds a connection to a task that is known to have been up.

    The kernel closes it when the task dies. Asking anew would not do: a pod's address goes
    silent moments after its process has ended. But gRPC also closes a connection that has been
    idle, so the peer is gone only if no new one can be made for longer than a blip.
    """

    def __init__(self, address: Address) -> None:
        self._host, self._port = address.host, address.port
        self._socket: socket.socket | None = None
        self._lost_at = time.monotonic()
        self._is_gone = False

    def is_gone(self, *, in_a_hurry: bool = False) -> bool:
        """In a hurry, one failure to connect is enough."""
        if self._socket and (error := _end_of(self._socket)):
            self.close()
            self._lost_at = time.monotonic()
            # The keep-alive probes have waited long enough.
            in_a_hurry |= isinstance(error, TimeoutError)
        if not (self._socket or self._is_gone):
            tried_at = time.monotonic()
            try:
                self._connect()
            except OSError:
                self._is_gone = in_a_hurry or tried_at - self._lost_at >= network.BLIP_SECONDS
        return self._is_gone

    def close(self) -> None:
        if self._socket:
            self._socket.close()
            self._socket = None

    def _connect(self) -> None:
        sock = socket.create_connection((self._host, self._port), _CONNECT_SECONDS)
        # From here on, trouble with DNS cannot look like a lost peer.
        self._host = sock.getpeername()[0]
        sock.setblocking(False)
        network.keep_alive(sock)
        self._socket = sock


def _end_of(sock: socket.socket) -> OSError | None:
    try:
        while sock.recv(4096):  # The server's greeting.
            pass
    except BlockingIOError:
        return None
    except OSError as error:
        return error
    return ConnectionResetError()
