"""The process of a task that has several trainers. It forks them, and ends as they do."""

import math
import os
import shutil
import signal
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import NoReturn

from qnd.contracts.cluster import Cluster
from qnd.fit.script_process import PASSED_ON
from qnd.fit.trainers import layout
from qnd.fit.trainers.trainer import Trainer
from qnd.process import children, logs, network, supervisor_link
from qnd.process.usage import meter
from qnd_api import exit_codes, variables
from qnd_api.quantities import parse_quantity

# After one has failed, the others usually end by themselves, and may have the same error to tell.
_NOTICE_SECONDS = 5.0
# From then on, for a follower to obey its stop, and for the leader to save and deliver its files.
_FOLLOWERS_SECONDS, _LEADERS_SECONDS = 10.0, 600.0
_STOPS = (signal.SIGTERM, signal.SIGINT)


def fork_trainers(tasks: Cluster, source: bytes) -> Trainer:
    """Returns in each trainer. A task's only trainer is this process itself."""
    count = layout.count(tasks, source, os.environ)
    if not layout.has_several(count):
        return Trainer(cluster=tasks, tasks=tasks)
    listeners = layout.bind(tasks, count)
    clusters = layout.clusters(tasks, [each.getsockname()[1] for each in listeners])
    trainers = [
        Trainer(cluster=cluster, tasks=tasks, number=number, count=count, listener=listener)
        for number, (cluster, listener) in enumerate(zip(clusters, listeners, strict=True))
    ]
    if count == 1:
        return trainers[0]
    logs.say(f"this task runs {count} of the job's {len(clusters[0].trainers)} trainers")
    folder, pids = Path(supervisor_link.new_folder()), list[int]()
    # A signal must wait until there is a handler that knows all trainers.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, (*_STOPS, *PASSED_ON))
    for trainer, listener in zip(trainers, listeners, strict=True):
        if not (pid := children.fork()):
            for each in listeners[trainer.number + 1 :]:
                each.close()
            _separate(trainer, folder)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            return trainer
        listener.close()
        pids.append(pid)
    running = _RunningTrainers(pids, has_leader=tasks.is_leader)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return _exit_as(*running.wait(), folder)


def _exit_as(number: int, code: int, folder: Path) -> NoReturn:
    if path := os.environ.get(variables.RESULT_FILE):
        with suppress(OSError):  # One that was killed has none.
            Path(path).write_bytes(_result_file(folder, number).read_bytes())
    shutil.rmtree(folder, ignore_errors=True)
    children.exit_as(code)


def _result_file(folder: Path, number: int) -> Path:
    return folder / f"result-{number}"


def _separate(trainer: Trainer, folder: Path) -> None:
    """Give it its own of what a task has only one of."""
    os.environ[variables.SCRATCH] = str(folder)
    meter.note_trainer(trainer.number)
    if variables.RESULT_FILE in os.environ:
        os.environ[variables.RESULT_FILE] = str(_result_file(folder, trainer.number))
    if trainer.number:
        os.environ.pop(variables.HOST_FOLDER, None)
    with suppress(KeyError, ValueError):  # The cache itself tells of a bad size.
        size = parse_quantity(os.environ[variables.CACHE_SIZE].strip())
        os.environ[variables.CACHE_SIZE] = str(int(size / trainer.count))


def blame(codes: Mapping[int, int], answers: Mapping[int, Sequence[int]]) -> int | None:
    """The trainer whose failure is the task's. `answers` are the exits that were asked of each."""
    own = {
        n: exit_codes.as_in_a_shell(x)
        for n, x in codes.items()
        if x and x not in answers.get(n, ())
    }
    return min(own, key=lambda n: (exit_codes.blame_rank(own[n]), n), default=None)


class _RunningTrainers:
    def __init__(self, pids: Sequence[int], *, has_leader: bool) -> None:
        self._running, self._has_leader = dict(enumerate(pids)), has_leader
        self._codes: dict[int, int] = {}
        self._answers: dict[int, list[int]] = {number: [] for number in self._running}
        self._stopped_by: int | None = None
        for number in _STOPS:
            signal.signal(number, self._stop)
        for number in PASSED_ON:
            signal.signal(number, self._pass_on)

    def wait(self) -> tuple[int, int]:
        """The trainer that speaks for the task, and the task's exit code or negated signal."""
        end_at = math.inf
        while self._running:
            # As a container's first process, it also gets the orphans.
            pid, status = os.waitpid(-1, os.WNOHANG)
            for number in [n for n, each in self._running.items() if each == pid]:
                del self._running[number]
                self._codes[number] = os.waitstatus_to_exitcode(status)
                if self._codes[number] or self._leads(number):
                    end_at = min(end_at, time.monotonic() + _NOTICE_SECONDS)
            if not pid:
                self._end_others(time.monotonic() - end_at)
                time.sleep(network.POLL_SECONDS)
        if self._has_leader and not self._codes[0]:
            return 0, exit_codes.SUCCESS
        if (culprit := blame(self._codes, self._answers)) is not None:
            return culprit, self._codes[culprit]
        if self._stopped_by and any(self._codes.values()):
            return 0, exit_codes.SIGNAL_BASE + self._stopped_by
        return 0, exit_codes.SUCCESS

    def _leads(self, number: int) -> bool:
        return self._has_leader and number == 0

    def _end_others(self, overdue: float) -> None:
        for number in self._running:
            if overdue > (_LEADERS_SECONDS if self._leads(number) else _FOLLOWERS_SECONDS):
                self._end(number, signal.SIGKILL)
            elif overdue > 0 and not self._answers[number]:
                self._end(number, signal.SIGTERM)

    def _stop(self, number: int, _: FrameType | None) -> None:
        # Whoever presses Ctrl-C twice does not want to wait.
        is_urgent = self._stopped_by == number == signal.SIGINT
        self._stopped_by = number
        for each in self._running:
            # A terminal has sent it the SIGINT as well, and it must not count two.
            self._end(each, signal.SIGKILL if is_urgent else signal.SIGTERM)
        # A signal to the whole process group may have ended one already.
        for answers in self._answers.values():
            answers += -number, exit_codes.SIGNAL_BASE + number

    def _end(self, trainer: int, number: int) -> None:
        self._answers[trainer] += -number, exit_codes.SIGNAL_BASE + number
        with suppress(ProcessLookupError):
            os.kill(self._running[trainer], number)

    def _pass_on(self, number: int, _: FrameType | None) -> None:
        for pid in self._running.values():
            with suppress(ProcessLookupError):
                os.kill(pid, number)
