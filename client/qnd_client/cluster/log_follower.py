"""Relays one pod's log in the background."""

import threading
from collections import deque
from datetime import datetime

from qnd_api.kube.protocol import ApiError
from qnd_client.cluster.kept_logs import COMPARED, Shown
from qnd_client.cluster.pod_log import PodLog
from qnd_client.merged_log import MergedLog

# A status has fewer lines of a log than this, and cuts long ones.
_RECENT_LINES = 100


class LogFollower:
    def __init__(self, log: PodLog, prefix: str, merged_log: MergedLog, since: datetime) -> None:
        self.shown = Shown(since, None, 0)
        self._log, self._prefix, self._merged_log = log, prefix, merged_log
        self._thread: threading.Thread | None = None
        self.is_done = self.was_cut = self._was_reached = False
        self._recent: deque[str] = deque(maxlen=_RECENT_LINES)

    def unshown(self, tail: list[str]) -> list[str]:
        """Of the log's last lines."""
        self.join()
        if self._recent and not self.was_cut:
            return []
        recent, starts = list(self._recent), [line[:COMPARED].rstrip() for line in tail]
        counts = range(min(len(recent), len(tail)), 0, -1)
        return tail[next((n for n in counts if recent[-n:] == starts[:n]), 0) :]

    @property
    def is_busy(self) -> bool:
        return bool(self._thread and self._thread.is_alive())

    def has_missed_lines(self) -> bool:
        """For a pod that is gone."""
        if not self._was_reached:
            self.join()
        return not self.is_busy and (self.was_cut or not self._was_reached)

    def go_on(self, *, has_exited: bool) -> None:
        if not (self.is_done or self.is_busy):
            self._thread = threading.Thread(target=self._relay, args=(has_exited,), daemon=True)
            self._thread.start()

    def join(self) -> None:
        if self._thread:
            self._thread.join()

    def show(self, text: str) -> None:
        self._merged_log.relay(self._prefix, text)
        self._recent.append(text[:COMPARED].rstrip())

    def _relay(self, has_exited: bool) -> None:
        try:
            for at, text in self._log.read_all() if has_exited else self._log.follow():
                self._was_reached = True
                self.show(text)
                self.shown = Shown(at, self._recent[-1], self.shown.lines + 1)
            self.is_done, self.was_cut, self._was_reached = has_exited, False, True
        except ApiError as error:
            # A pod that has gone says nothing on whether its log was whole.
            self.was_cut |= error.may_pass
