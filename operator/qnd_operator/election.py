"""Decides, through a Lease, which of the operator's replicas acts.

No clocks are compared. The holder writes for WRITE_SECONDS from the moment that it set out to
renew. A standby takes over once it has seen the Lease stand still for LEASE_SECONDS, which it
can only start to count after that moment.
"""

import asyncio
import contextlib
import logging
import socket
import time
import uuid
from collections.abc import Callable
from datetime import UTC, datetime

from qnd_api.kube.protocol import ApiError
from qnd_api.kube.resources import LEASES
from qnd_api.model import Json
from qnd_operator.client import ApiClient

logger = logging.getLogger(__name__)

LEASE_SECONDS = 13
# The rest of the Lease is for writes that are on their way: see client.UNSENT_SECONDS.
WRITE_SECONDS = 9
RENEW_SECONDS = 2
POLL_SECONDS = 1
# One request that hangs must leave time for another.
REQUEST_SECONDS = 4


class Election:
    def __init__(
        self,
        client: ApiClient,
        *,
        namespace: str,
        name: str,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._client, self._clock = client, clock
        self._namespace, self._name = namespace, name
        self._path = LEASES.path(namespace, name)
        # A container that starts again is another candidate.
        self.identity = f"{socket.gethostname()}_{uuid.uuid4().hex[:8]}"
        self.is_candidate = False
        self.has_won = False
        self.has_lost = False
        self._lease: Json | None = None
        self._write_until = float("-inf")
        self._renewed = asyncio.Event()
        self._patience = 0.0
        self._read_at: float | None = None
        self._trouble = ""

    @property
    def may_write(self) -> bool:
        return self._clock() < self._write_until

    async def until_may_write(self) -> None:
        while not self.may_write:
            self._renewed.clear()
            await self._renewed.wait()

    async def win(self) -> None:
        await self.step()
        while not self.has_won:
            await asyncio.sleep(POLL_SECONDS)
            await self.step()

    async def keep(self) -> None:
        """Renew until another has taken over. An absent API server only holds up writes."""
        while not self.has_lost:
            await asyncio.sleep(POLL_SECONDS if self._trouble else RENEW_SECONDS)
            await self.step()

    async def step(self) -> None:
        try:
            async with asyncio.timeout(REQUEST_SECONDS):
                await (self._renew() if self.has_won else self._stand_by())
            self._trouble = ""
        except (ApiError, TimeoutError) as error:
            # The holder could not renew during an outage either, so that time does not count.
            self._read_at = None
            trouble = str(error) or "no answer from the API server"
            if trouble != self._trouble:
                logger.warning("cannot use the Lease %s: %s", self._name, trouble)
            self._trouble = trouble

    async def resign(self) -> None:
        """Stop writing, and spare the next replica its wait."""
        self._write_until = float("-inf")
        with contextlib.suppress(ApiError, TimeoutError):
            async with asyncio.timeout(REQUEST_SECONDS):
                lease = await self._client.get(self._path)
                if lease and _holder(lease) == self.identity:
                    spec = lease["spec"] | {"holderIdentity": ""}
                    await self._client.replace(self._path, lease | {"spec": spec})

    async def _stand_by(self) -> None:
        lease = await self._client.get(self._path)
        now, holder = self._clock(), _holder(lease)
        if lease != self._lease:
            if holder not in ("", self.identity, _holder(self._lease)):
                logger.info("standing by for %s", holder)
            if lease is None:  # Its holder may not know yet.
                self._patience = LEASE_SECONDS
            elif holder in ("", self.identity):
                self._patience = 0
            else:
                self._patience = lease["spec"].get("leaseDurationSeconds", LEASE_SECONDS)
        elif self._read_at is not None:
            self._patience -= now - self._read_at
        self._lease, self._read_at = lease, now
        if self._patience <= 0 and await self._claim():
            self.has_won = True
            logger.info("holding the Lease %s as %s", self._name, self.identity)
        self.is_candidate = True

    async def _renew(self) -> None:
        if await self._claim():
            return
        # A renewal whose answer was lost also leaves our copy behind.
        lease = await self._client.get(self._path)
        if _holder(lease) == self.identity:
            self._lease = lease
            await self._claim()
        else:
            self.has_lost, self._write_until = True, float("-inf")

    async def _claim(self) -> bool:
        """Write our name over the Lease as last seen. False means that it has changed since."""
        started, stamp = self._clock(), f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%fZ}"
        spec = (self._lease or {}).get("spec", {})
        if _holder(self._lease) != self.identity:
            spec = {"acquireTime": stamp, "leaseTransitions": spec.get("leaseTransitions", -1) + 1}
        spec = spec | {
            "holderIdentity": self.identity,
            "leaseDurationSeconds": LEASE_SECONDS,
            "renewTime": stamp,
        }
        try:
            if self._lease:
                self._lease = await self._client.replace(self._path, self._lease | {"spec": spec})
            else:
                body = {"metadata": {"name": self._name}, "spec": spec}
                self._lease = await self._client.create(LEASES.path(self._namespace), body)
        except ApiError as error:
            is_gone = error.code == 404 and self._lease
            if is_gone or error.is_about_a_change or error.is_about_a_taken_name:
                return False
            raise
        self._write_until = started + WRITE_SECONDS
        self._renewed.set()
        return True


def _holder(lease: Json | None) -> str:
    return str((lease or {}).get("spec", {}).get("holderIdentity") or "")
