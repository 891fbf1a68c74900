"""The trainers that add up together, through losses and arrivals.

Each sum gives the same total in all members that survive it, or else raises `RegroupedError` in all
of them. So all that decide only by their sums stay in step, whenever a fault comes.
"""

import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import numpy as np

from qnd.contracts.cluster import Cluster
from qnd.contracts.membership import Standing, View
from qnd.distributed import forming, messages
from qnd.distributed.history import History
from qnd.distributed.membership import Membership
from qnd.distributed.port import Connection, Port, call, in_background
from qnd.distributed.ring import Ring
from qnd.process import signals, watchdog
from qnd.process.errors import PeerLostError, QndError, StalledError
from qnd.process.network import Address

_POLL_SECONDS = 0.01
_PING = "ping"

_groups: dict[Address, "Group"] = {}


class RegroupedError(Exception):
    """The group has other members now, and no survivor has this sum's total."""


class Group:
    """`view`, `rank` and `size` change only as a sum raises. A newcomer is alone until it joins."""

    def __init__(
        self,
        cluster: Cluster,
        patience: float = 0,
        *,
        membership: Membership | None = None,
        listener: socket.socket | None = None,
    ) -> None:
        """A neighbour whose Python does not run for `patience` seconds is lost. 0 is for ever."""
        self.membership = membership or Membership(cluster)
        notice = self.membership.notice
        self.task, self._address = notice.task, str(cluster.addresses.get(cluster.task, ""))
        # Whether the job has other trainers, or may get some.
        self.is_shared = len(notice.view.tasks) > 1
        self.is_leader = self.task == notice.view.tasks[0]
        self.view = self._alone = View(addresses={self.task: self._address}, tasks=[self.task])
        self.rank, self.size = 0, 1
        # It `has_ended` at once, and `is_over` from the sum that raises for that.
        self.has_joined = self.has_ended = self.is_over = False
        # The id of the last view that has brought a member. What was agreed before, it lacks.
        self.arrival = ""
        self._changed = threading.Condition()
        self._ring: Ring | None = Ring(0, 1)
        self._forming: Ring | None = None
        # What has been decided for this task's next sums: totals, and views.
        self._outcomes: deque[bytes | View] = deque()
        self._history, self._last_sum = History(), bytes(0)
        self._wanted: View | None = None
        # Why it has ended.
        self.loss: QndError = PeerLostError(self.task)
        self._waiting_since: float | None = None
        self._on_break: list[Callable[[], None]] = []
        self._on_end: list[Callable[[], None]] = []
        self._summing = threading.Lock()
        if not self.is_shared:
            self.has_joined = True
            return
        self.port = Port(cluster, listener)
        self.port.serve(_PING, lambda _: None)
        self.membership.listen(self._hear)
        watchdog.excuse(lambda: self._waiting_since is not None)
        in_background(self._keep_forming)
        if patience:
            in_background(self._watch_neighbours, patience)
        if self._is_in(notice.view):
            self._enter(History())
        else:
            self.membership.tell(standing=Standing.PREPARING)

    @property
    def announced(self) -> View:
        """The latest view, which this task may not be in, or not yet."""
        return self.membership.notice.view

    @property
    def survives(self) -> bool:
        return self.membership.state.standing in (Standing.SURVIVING, Standing.PREPARING)

    @property
    def must_leave(self) -> bool:
        """A signal's handler cannot run while a graph waits, so the supervisor says so too."""
        return self.membership.notice.is_leaving or signals.is_stop_pending()

    @property
    def is_linked(self) -> bool:
        """Whether the ring of `view` still stands, as far as is known."""
        return bool(self._ring) and not self._outcomes

    @property
    def place(self) -> tuple[int, int]:
        """The rank and the size. For a newcomer, those that it expects."""
        if self.has_joined:
            return self.rank, self.size
        tasks = list(self.announced.tasks)
        return tasks.index(self.task) if self.task in tasks else 0, len(tasks)

    def declare(self, standing: Standing) -> None:
        """All members say the same at the same point."""
        if standing == Standing.SURVIVING and not self.membership.notice.may_survive:
            standing = Standing.FIXED
        if self.membership.state.standing != Standing.GIVING_UP:
            self.membership.tell(standing=standing)
        if standing == Standing.FIXED and not self.view.is_enough:
            self.end()

    @contextmanager
    def saving_if_over(self) -> Iterator[None]:
        """For a block in which the leader has steps to save. Elsewhere it would be killed."""
        self.membership.tell(saves=True)
        try:
            yield
        finally:
            self.membership.tell(saves=False)

    def on_break(self, act: Callable[[], None]) -> None:
        """Have it called, from another thread, whenever the present ring is given up."""
        self._on_break.append(act)

    def on_end(self, act: Callable[[], None]) -> None:
        self._on_end.append(act)

    def call(self, task: str, kind: str) -> Connection:
        """To another member of the present view."""
        return call(Address.parse(self.view.addresses[task]), forming.purpose(self.view, kind))

    def sum(self, own: Any, label: int, ticket: str | None = None) -> Any:
        """With a `ticket`, a total other than 0 leaves all waiting where a newcomer may join."""
        with self.waiting():
            while True:
                with self._summing:
                    if self._outcomes:
                        return self._next_outcome(own)
                    if self.is_over:
                        return np.array(own)
                    if ring := self._ring:
                        try:
                            total = ring.sum(own, label)
                        except OSError:
                            self._ring = None
                            ring.close()
                        else:
                            waits_at = ticket if ticket and total else None
                            self._history = self._history.after_sum(waits_at)
                            self._last_sum = total.data
                            return total
                if ring:
                    self.note_broken()
                self._await_outcome()

    def check(self) -> None:
        """Between sums: raises if the group has changed."""
        if self._outcomes:
            self._next_outcome(None)

    def await_change(self) -> NoReturn:
        """Between sums, once another connection to a member has failed."""
        self.note_broken()
        with self.waiting():
            while not (self._outcomes or self.is_over):
                self._await_outcome(is_for_a_view=True)
        self.check()
        raise RegroupedError

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """For a block that waits for peers, which is no stall of this task's."""
        self._waiting_since = began = time.monotonic()
        try:
            yield
        finally:
            watchdog.postpone(time.monotonic() - began)
            self._waiting_since = None

    def stand_by(self, ticket: str, waits: Callable[[], bool], then: Callable[[], None]) -> None:
        """Until no member `waits`. Whenever all are known to be here, `then` is called."""
        while not self.is_over:
            if self.must_leave:
                self.end()
            with suppress(RegroupedError):
                if not self.sum(np.int64(waits()), messages.LABEL, ticket):
                    return
                then()
                time.sleep(_POLL_SECONDS)

    def join(self, ticket: str) -> None:
        """For a newcomer that has the state which the members have as they stand by there."""
        self.membership.tell(standing=Standing.SURVIVING)
        self._enter(History(ticket=ticket, is_newcomer=True))

    def note_broken(self, suspect: str | None = None) -> None:
        if not self.membership.is_supervised:
            stall = StalledError(f"{self.task} lost {suspect}, which has stalled")
            self.end(stall if suspect else None)
        elif self._history.view_id == self.announced.id:  # Else the next view is on its way.
            self.membership.tell(broken=self._history.view_id, suspect=suspect)

    def give_up(self, why: str) -> None:
        """Have all start again from the leader's save."""
        self.membership.tell(standing=Standing.GIVING_UP)
        self.end(StalledError(f"all tasks start again, since {why}"))

    def end(self, cause: QndError | None = None) -> None:
        """From any thread: go on alone, only as far as a save."""
        with self._changed:
            if self.has_ended:
                return
            self.has_ended, self.loss = True, cause or self.loss
        for act in self._on_end:
            act()
        self._drop_ring()
        with self._summing, self._changed:
            self._outcomes.append(self._alone)
            self._changed.notify_all()

    def _is_in(self, view: View) -> bool:
        return view.addresses.get(self.task) == self._address

    def _enter(self, history: History) -> None:
        with self._summing:
            self._ring, self._history, self.has_joined = None, history, True
        self._hear()
        with suppress(RegroupedError):
            self.sum(np.int64(0), messages.LABEL)  # It waits for the view, and raises.
        if self.is_over:
            raise self.loss

    def _next_outcome(self, own: Any) -> Any:
        if not isinstance(outcome := self._outcomes.popleft(), View):
            return np.frombuffer(outcome, own.dtype).reshape(np.shape(own)).copy()
        if outcome.addresses.items() - self.view.addresses.items() or not self.arrival:
            self.arrival = outcome.id
        self.view, self.is_over = outcome, outcome is self._alone
        self.rank, self.size = list(outcome.addresses).index(self.task), len(outcome.addresses)
        raise RegroupedError

    def _await_outcome(self, *, is_for_a_view: bool = False) -> None:
        if self.must_leave:
            self.end()
        with self._changed:
            self._changed.wait_for(
                lambda: self._outcomes or (self._ring and not is_for_a_view), 10 * _POLL_SECONDS
            )

    def _hear(self) -> None:
        notice = self.membership.notice
        if notice.is_over:
            self.end()
        with self._changed:
            is_new = not self._wanted or self._wanted.id != notice.view.id
            if is_new and self.has_joined and self._is_in(notice.view):
                self._wanted = notice.view
                if self._forming:
                    self._forming.abort()
                self._changed.notify_all()

    def _drop_ring(self) -> None:
        for each in filter(None, (self._ring, self._forming)):
            each.abort()
        with self._summing:
            ring, self._ring = self._ring, None
        for act in self._on_break:
            act()
        if ring:
            ring.close()

    def _keep_forming(self) -> None:
        """Beside the script, which may be far from its next sum."""
        view = None
        while True:
            with self._changed:
                while self._wanted is view and not self.has_ended:
                    self._changed.wait()
                if self.has_ended or not (view := self._wanted):
                    return
            try:
                self._form(view)
            except forming.LeftBehindError:
                self.end(StalledError(f"the other tasks have gone on without {self.task}"))
            except OSError as error:
                if not self.membership.is_supervised:
                    self.end(PeerLostError(self.task, how=" as the job started"))
                self.membership.tell(broken=view.id, suspect=getattr(error, "task", None))

    def _form(self, view: View) -> None:
        def is_cancelled() -> bool:
            return self._wanted is not view or self.has_ended

        self._drop_ring()
        self._forming = ring = forming.link_up(self.port, view, self.task, is_cancelled)
        try:
            if is_cancelled():
                raise ConnectionResetError
            best, last_sum, missed = forming.reconcile(ring, self._history, self._last_sum)
        except BaseException:
            ring.abort()
            ring.close()
            raise
        finally:
            self._forming = None
        with self._summing, self._changed:
            if self.has_ended:
                ring.close()
                return
            self._outcomes += [bytes(last_sum)] if missed.last_sum else []
            self._outcomes += [*missed.views, view]
            self._history, self._last_sum, self._ring = best.after_forming(view), last_sum, ring
            self._changed.notify_all()

    def _watch_neighbours(self, patience: float) -> None:
        """One that is busy or stuck answers, and has its own watchdog. A frozen one cannot."""
        while not self.has_ended:
            time.sleep(min(patience, 1))
            since, view = self._waiting_since, self.view
            if since is None or time.monotonic() - since < 1 or view.id != self.announced.id:
                continue
            for task in set(forming.neighbours(view, self.task)) - {self.task}:
                try:
                    call(Address.parse(view.addresses[task]), _PING, patience).close()
                except TimeoutError:
                    if view.id == self.announced.id and time.monotonic() - since > patience:
                        self.note_broken(task)
                except OSError:  # It has gone, which the ring shows.
                    pass


def of_process(cluster: Cluster, patience: float) -> Group:
    """The same for each training of a script, since it holds the task's port."""
    if not cluster.addresses:
        return Group(cluster)
    if (address := cluster.addresses[cluster.task]) not in _groups:
        _groups[address] = Group(cluster, patience)
    return _groups[address]
