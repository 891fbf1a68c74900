"""Both ends of each connection prove that they have the job's secret, before anything else.

The key also depends on the attempt, so a task of an earlier one is a stranger too.
"""

import asyncio
import functools
import hmac
import os
import secrets
import socket
from collections.abc import Generator, Iterable
from contextlib import suppress

from qnd.process import network
from qnd.process.errors import UsageError
from qnd_api import variables

# For a peer whose Python is busy. A stranger holds a connection no longer.
PATIENCE_SECONDS = 10.0
SIGNATURE_BYTES = _BYTES = 32


class StrangerError(ConnectionError):
    """The other end does not have the secret."""


@functools.cache
def _secret() -> str:
    # Trackers record a script's environment, and its child processes get it.
    return os.environ.pop(variables.SECRET, "").strip()


def require_secret(hosts: Iterable[str]) -> None:
    """Only tasks that listen on loopback alone may do without."""
    if not _secret() and not all(map(network.is_loopback, hosts)):
        raise UsageError(
            f"tasks on several machines need a secret, or anyone could join them: give each the "
            f"same long random {variables.SECRET}. The operator does so, once it is upgraded"
        )


def _digest(message: bytes) -> bytes:
    key = f"{_secret()}/{os.environ.get(variables.ATTEMPT_ID, '')}".encode(errors="replace")
    return hmac.digest(key, message, "sha256")


def signature(datagram: bytes) -> bytes:
    """It starts with another letter than either end's proof, and so can stand for neither."""
    return _digest(b"d" + datagram)


def _handshake(is_caller: bool) -> Generator[tuple[bytes, int], bytes, None]:
    """Yields what to send and how much to read. Whoever was called shows nothing to a stranger."""
    own = secrets.token_bytes(_BYTES)
    theirs = yield own, _BYTES
    challenge = own + theirs if is_caller else theirs + own
    callers, answerers = (_digest(end + challenge) for end in (b"c", b"a"))
    shown = yield callers if is_caller else b"", _BYTES
    if not hmac.compare_digest(shown, answerers if is_caller else callers):
        raise StrangerError
    yield b"" if is_caller else answerers, 0


def prove(sock: socket.socket, *, is_caller: bool) -> None:
    """Within the socket's timeout."""
    steps = _handshake(is_caller)
    with suppress(StopIteration):
        message, count = next(steps)
        while True:
            sock.sendall(message)
            message, count = steps.send(network.receive(sock, count))


async def prove_on_stream(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, *, is_caller: bool
) -> None:
    steps = _handshake(is_caller)
    async with asyncio.timeout(PATIENCE_SECONDS):
        with suppress(StopIteration):
            message, count = next(steps)
            while True:
                writer.write(message)
                message, count = steps.send(await reader.readexactly(count))
