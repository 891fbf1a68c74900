"""Carries each task's figures to the leader, in datagrams that are signed with the job's secret.

A ps and an evaluator share no connection with the leader. A datagram needs none, cannot hold its
sender up, and outlives any restart. One that is lost is made up for by the next.
"""

import hmac
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from qnd.process import authentication, network
from qnd.process.network import Address
from qnd_api.usage import UsageFigures

_MAX_BYTES = 1024


class Reading(NamedTuple):
    task: str
    # Among the trainers of that task.
    trainer: int
    whole: UsageFigures
    latest: UsageFigures


def send(reading: Reading, leader: Address) -> None:
    body = "\n".join(map(str, reading)).encode()
    with suppress(OSError):  # Each time by its name, since a new pod has a new address.
        family, kind, _, _, place = socket.getaddrinfo(
            leader.host, leader.port, type=socket.SOCK_DGRAM
        )[0]
        with socket.socket(family, kind) as sock:
            sock.sendto(authentication.signature(body) + body, place)


class ReadingReceiver:
    def __init__(self, address: Address) -> None:
        self._socket = network.bind(address, socket.SOCK_DGRAM)

    def receive(self, seconds: float) -> Iterator[Reading]:
        """All that comes within that time."""
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            self._socket.settimeout(left)
            with suppress(TimeoutError):
                if reading := _decode(self._socket.recv(_MAX_BYTES)):
                    yield reading


def _decode(datagram: bytes) -> Reading | None:
    size = authentication.SIGNATURE_BYTES
    if not hmac.compare_digest(datagram[:size], authentication.signature(body := datagram[size:])):
        return None
    with suppress(ValueError):
        task, trainer, *texts = body.decode().split("\n")
        whole, latest = map(UsageFigures.parse, texts)
        if whole and latest:
            return Reading(task, int(trainer), whole, latest)
    return None
