"""Both ends of each connection prove that they have the job's secret, before anything else.

The key also depends on the attempt, so a task of an earlier one is a stranger too.
"""

import asyncio
import functools
import hmac
import os
import socket
from collections.abc import Iterable
from contextlib import suppress

from qnd.process import network
from qnd.process.errors import UsageError
from qnd_api import handshake, variables
from qnd_api.handshake import PATIENCE_SECONDS as PATIENCE_SECONDS
from qnd_api.handshake import StrangerError as StrangerError

SIGNATURE_BYTES = 32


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


def signature(datagram: bytes) -> bytes:
    """It starts with another letter than either end's proof, and so can stand for neither."""
    return hmac.digest(_key().encode(errors="replace"), b"d" + datagram, "sha256")


def _key() -> str:
    return f"{_secret()}/{os.environ.get(variables.ATTEMPT_ID, '')}"


def prove(sock: socket.socket, *, is_caller: bool) -> None:
    """Within the socket's timeout."""
    receive = functools.partial(network.receive, sock)
    handshake.prove(_key(), sock.sendall, receive, is_caller=is_caller)


async def prove_on_stream(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, *, is_caller: bool
) -> None:
    steps = handshake.steps(_key(), is_caller=is_caller)
    async with asyncio.timeout(PATIENCE_SECONDS):
        with suppress(StopIteration):
            message, count = next(steps)
            while True:
                writer.write(message)
                message, count = steps.send(await reader.readexactly(count))
