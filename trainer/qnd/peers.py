"""Notices that a peer has gone, where no call to it is under way that would fail."""

import socket
import time

from qnd.cluster import Address

_PROBE_SECONDS = 0.5
_CONNECT_SECONDS = 2
# A refusal is certain. Silence may be a busy network.
_SILENCE_SECONDS = 30


class Peer:
    """Make one only for a task that is known to have been up."""

    def __init__(self, address: Address) -> None:
        self._host, self._port = address.host, address.port
        self._next_probe = 0.0
        self._heard_at = time.monotonic()
        self._is_gone = False

    def is_gone(self) -> bool:
        if not self._is_gone and time.monotonic() >= self._next_probe:
            self._is_gone = self._probe_fails()
            self._next_probe = time.monotonic() + _PROBE_SECONDS
        return self._is_gone

    def _probe_fails(self) -> bool:
        try:
            with socket.create_connection((self._host, self._port), _CONNECT_SECONDS) as sock:
                # From here on, trouble with DNS cannot look like a lost peer.
                self._host = sock.getpeername()[0]
        except ConnectionRefusedError:
            return True
        except OSError:
            return time.monotonic() - self._heard_at > _SILENCE_SECONDS
        self._heard_at = time.monotonic()
        return False
