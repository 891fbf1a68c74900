"""Runs local jobs in their turn: under `qnd run`, beside the Python client, or detached."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from qnd_api import exit_codes
from qnd_api.errors import Error
from qnd_api.planner import plan
from qnd_api.planner.startup import WAITING_FOR_SWEEP
from qnd_api.status import Phase
from qnd_client.local import records
from qnd_client.local.records import Record
from qnd_client.local.runner import LocalRun
from qnd_client.merged_log import MergedLog

# How soon a request to stop is seen.
_POLL_SECONDS = 0.1
# In a record's folder: what a detached driver itself prints, such as pip's output.
_OWN_LOG = "driver.log"


def enqueue(held: Sequence[Record]) -> None:
    """From now on they can be seen, and waited for."""
    for record in held:
        if record.sweep or len(held) > 1:
            record.job.status = plan(record.job, [], datetime.now(UTC), held=True).status
        record.save()


class Driver:
    """It is given records that are held, and releases each when its job is at rest."""

    def __init__(self, held: Sequence[Record], *, shows_logs: bool = False) -> None:
        self._waiting = list(held)
        self._running: dict[Record, LocalRun] = {}
        self._names_jobs = len(held) > 1 and held[0].settings.max_parallel > 1
        speakers = [self._prefix(each) + task.name for each in held for task in each.job.spec.tasks]
        self._screen = MergedLog(speakers) if shows_logs and held else None
        self._changed = threading.Event()
        self._signals: list[int] = []
        self._codes = [exit_codes.SUCCESS]
        self._errors: list[Exception] = []

    def run_in_background(self) -> None:
        threading.Thread(target=self._drive, name="qnd-driver", daemon=True).start()

    def run(self) -> int:
        """In the main thread, where a signal has the jobs save and stop. Returns the exit code."""
        is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        numbers = [signal.SIGINT, signal.SIGTERM, *[signal.SIGHUP] * (not is_under_nohup)]
        before = {n: signal.signal(n, lambda n, _: self._signals.append(n)) for n in numbers}
        try:
            self._drive()
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
        if self._errors:
            raise self._errors[0]
        return exit_codes.SIGNAL_BASE + self._signals[0] if self._signals else max(self._codes)

    def _drive(self) -> None:
        passed_on = 0
        while self._waiting or self._running:
            self._changed.clear()
            if self._screen and self._screen.is_closed and not self._signals:
                self._signals.append(signal.SIGPIPE)
            news = self._signals[passed_on:]
            passed_on += len(news)
            for record in [each for each in self._waiting if self._signals or each.must_stop]:
                self._waiting.remove(record)
                _lay_down(record, Phase.SUSPENDED, "Suspended", "")
            for record, run in list(self._running.items()):
                for number in news:
                    run.interrupt(number)
                if record.must_stop and not run.interrupted_by:
                    run.interrupt(signal.SIGTERM)
            # Neither pip nor a download has anything to save.
            if self._signals and not any(run.has_begun for run in list(self._running.values())):
                return
            if not (self._waiting and self._start_if_room(self._waiting[0])):
                self._changed.wait(_POLL_SECONDS)

    def _start_if_room(self, record: Record) -> bool:
        if len(self._running) >= (limit := record.settings.max_parallel):
            return False
        with records.taking_turns(record):
            # Jobs that were resumed have another driver.
            others = (each for each in records.of_sweep(record) if each.folder != record.folder)
            if sum(map(_has_turn, others)) >= limit:
                return False
            record.job.status.reason, record.job.status.message = "Starting", "starting tasks"
            with suppress(Error):  # The run will say so.
                record.save()
        self._waiting.remove(record)
        run = self._running[record] = LocalRun(record, self._screen, self._prefix(record))
        threading.Thread(target=self._execute, args=(record, run), daemon=True).start()
        return True

    def _execute(self, record: Record, run: LocalRun) -> None:
        try:
            self._codes.append(run.execute())
        except Exception as error:
            self._errors.append(error)
            message = error.message if isinstance(error, Error) else repr(error)
            _lay_down(record, Phase.FAILED, "CannotRun", message)
        finally:
            record.release()
            del self._running[record]
            self._changed.set()

    def _prefix(self, record: Record) -> str:
        return f"{record.name}-" * self._names_jobs


def _has_turn(record: Record) -> bool:
    return record.is_driven and record.job.status.reason != WAITING_FOR_SWEEP


def _lay_down(record: Record, phase: Phase, reason: str, message: str) -> None:
    record.job.status = records.at_rest(record.job.status, phase, reason, message)
    with suppress(Error):  # It then shows as interrupted.
        record.save()
    record.release()


def detach(held: Sequence[Record]) -> None:
    """Hands them to a driver in a session of its own."""
    locks = {each.lock: each.folder for each in held if each.lock is not None}
    with (held[0].folder / _OWN_LOG).open("wb") as log:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, *(f"{n}:{path}" for n, path in locks.items())],
            pass_fds=list(locks),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    threading.Thread(target=process.wait, daemon=True).start()
    for record in held:
        record.lock = None
    # The locks are never free meanwhile, so no job looks interrupted.
    for descriptor in locks:
        os.close(descriptor)


def _main(words: Sequence[str]) -> int:
    held = []
    for descriptor, _, folder in (word.partition(":") for word in words):
        if record := Record.read(Path(folder)):
            record.lock = int(descriptor)
            held.append(record)
    return Driver(held).run()


if __name__ == "__main__":
    sys.exit(_main(sys.argv[1:]))
