"""A trainer's end of the one channel for membership, which runs through the supervisors."""

import dataclasses
import json
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from qnd.contracts.cluster import Cluster
from qnd.contracts.membership import MemberState, Notice, View
from qnd.distributed.port import in_background
from qnd.process import supervisor_link
from qnd.process.errors import PeerLostError


class Membership:
    """Without a supervisor the only view is that of the cluster, and nobody hears the state."""

    def __init__(self, cluster: Cluster, *, is_linked: bool = True) -> None:
        self.state, self._lock = MemberState(), threading.Lock()
        self._socket = supervisor_link.connect() if cluster.addresses and is_linked else None
        if not self._socket:
            self.notice = Notice(task=str(cluster.task), view=view_of(cluster), may_survive=False)
            return
        self._lines = self._socket.makefile("rb")
        self.tell()
        if not (line := self._lines.readline()):
            raise PeerLostError(cluster.task, "its supervisor")
        self._take(line)

    @property
    def is_supervised(self) -> bool:
        return self._socket is not None

    def listen(self, on_notice: Callable[[], None]) -> None:
        def keep_listening() -> None:
            with suppress(OSError):
                for line in self._lines:
                    self._take(line)
                    on_notice()

        if self._socket:
            in_background(keep_listening)

    def tell(self, **changes: Any) -> None:
        with self._lock, suppress(OSError):  # Its supervisor's death ends it anyway.
            self.state = dataclasses.replace(self.state, **changes)
            if self._socket:
                self._socket.sendall(json.dumps(vars(self.state)).encode() + b"\n")

    def _take(self, line: bytes) -> None:
        if line.strip():
            fields = json.loads(line)
            self.notice = Notice(**fields | {"view": View(**fields["view"])})
            supervisor_link.note_crashes(self.notice.crashes)


def view_of(cluster: Cluster) -> View:
    addresses = {str(task): str(cluster.addresses.get(task, "")) for task in cluster.trainers}
    return View(
        number=1, id="fixed", addresses=addresses, tasks=list(addresses), needed=len(addresses)
    )
