"""Reads the last lines of a task's log, however long they are."""

import asyncio

from qnd_api import names
from qnd_api.kube.resources import PODS
from qnd_operator.client import ApiClient

# A node that does not answer must not hold up the news of all other jobs.
TIMEOUT_SECONDS = 5
MAX_LINE_LENGTH = 4096
FIRST_LIMIT_BYTES = 256 * 1024
# The kubelet serves only a log's newest file, which it rotates at 10 MiB by default.
MAX_BYTES = 16 * 1024 * 1024
# Container runtimes store a long line in pieces of this size, and `tailLines` counts pieces.
PIECE_BYTES = 16 * 1024


class LogReader:
    def __init__(self, client: ApiClient) -> None:
        self._client = client
        self._long_reads = asyncio.Semaphore(2)

    async def last_lines(
        self, namespace: str, pod: str, count: int, *, unread_seconds: int | None = None
    ) -> list[str]:
        """Each with its line break, if it has one yet. Long lines are cut.

        Behind long lines it looks only as far back as `unread_seconds`.
        """
        path = PODS.path(namespace, f"{pod}/log")
        async with asyncio.timeout(TIMEOUT_SECONDS):
            text = await self._read(path, tailLines=count, limitBytes=FIRST_LIMIT_BYTES)
            if len(text.encode()) >= 2 * PIECE_BYTES:
                since = {"sinceSeconds": unread_seconds} if unread_seconds else {}
                async with self._long_reads:
                    pieces = count + MAX_BYTES // PIECE_BYTES
                    text = await self._read(path, tailLines=pieces, limitBytes=MAX_BYTES, **since)
        *lines, rest = (shortened(line, MAX_LINE_LENGTH) for line in text.split("\n"))
        ended = [f"{line}\n" for line in lines[-count:]]
        return [*ended, rest] if rest else ended

    async def _read(self, path: str, **limits: int) -> str:
        query = {name: str(limit) for name, limit in limits.items()}
        return await self._client.text(path, container=names.CONTAINER, **query)


def shortened(line: str, length: int) -> str:
    """The dots also keep a number that is cut from being read as another."""
    return f"{line[:length]}..." if len(line) > length else line
