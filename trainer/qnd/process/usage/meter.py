"""The thread that measures a task, and what the leader makes of all tasks' readings.

The thread prints and writes nothing: the leader tells of its figures along with its progress.
"""

import dataclasses
import os
import threading
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress

from qnd.process import logs
from qnd.process.network import Address
from qnd.process.usage import link
from qnd.process.usage.link import Reading
from qnd.process.usage.sampling import ReadGpus, Sampler
from qnd_api import records, usage, variables
from qnd_api.usage import MEBIBYTE, MeterSettings, UsageFigures, UsageLine

# The first samples come sooner, so that a short job has figures too.
FIRST_SECONDS, SECONDS = 0.25, 5.0
# However many processes and tasks there are, measuring and gathering take no more of a core.
MOST_OF_A_CORE = 0.002
_READINGS_PER_SECOND = 20
FIRST_LINE_SECONDS, LINE_SECONDS = 10.0, 30.0


class Meter:
    def __init__(self, settings: MeterSettings, *, trainer: int, leads: bool) -> None:
        self._settings, self._trainer, self.leads = settings, trainer, leads
        self.sampler = Sampler(settings)
        # By task and trainer, each with when it came.
        self._readings: dict[tuple[str, int], tuple[float, Reading]] = {}
        self._began = self._drawn_at = time.monotonic()
        self._line_at = self._began + FIRST_LINE_SECONDS
        self._pause = FIRST_SECONDS

    def run(self, *, has_gpus: bool) -> None:
        leader = Address.parse(self._settings.leader) if self._settings.leader else None
        receiver, read_gpus = None, _gpu_reader() if has_gpus else None
        if leader and self.leads:
            with suppress(OSError):  # Then it tells only of itself.
                receiver = link.ReadingReceiver(leader)
        while True:
            due = time.monotonic() + self._pause
            with suppress(OSError):  # A script may close every descriptor.
                for reading in receiver.receive(self._pause) if receiver else ():
                    self.hear(reading)
            time.sleep(max(0, due - time.monotonic()))
            cost = -time.thread_time()
            own = Reading(self._settings.task, self._trainer, *self.sampler.sample(read_gpus))
            if self.leads:
                self.hear(own)
            elif leader:
                link.send(own, leader)
            self._pause = self.pause_after(cost + time.thread_time())

    def pause_after(self, cost: float) -> float:
        usual = min(SECONDS, max(FIRST_SECONDS, (time.monotonic() - self._began) / 10))
        return max(usual, cost / MOST_OF_A_CORE, self._settings.tasks / _READINGS_PER_SECOND)

    def hear(self, reading: Reading) -> None:
        self._readings[reading.task, reading.trainer] = time.monotonic(), reading

    def line(self, *, afresh: bool) -> UsageLine:
        seconds, own = self.sampler.so_far(afresh=afresh)
        known = {key: reading.whole for key, (_, reading) in self._readings.copy().items()}
        known[self._settings.task, self._trainer] = own
        return UsageLine(seconds=round(seconds), roles=_by_role(known.items()))

    def line_if_due(self) -> UsageLine | None:
        if (now := time.monotonic()) < self._line_at:
            return None
        self._line_at = now + LINE_SECONDS
        return self.line(afresh=False)

    def curves(self) -> dict[str, float]:
        """Of the roles that there is news of since the last call."""
        since, self._drawn_at = self._drawn_at, time.monotonic()
        heard = self._readings.copy().items()
        roles = {_role(task) for (task, _), (at, _) in heard if at >= since}
        # A task that has left is no part of its role any more.
        oldest = min(since, self._drawn_at - 3 * max(self._pause, SECONDS))
        fresh = ((k, x.latest) for k, (at, x) in heard if at >= oldest and _role(k[0]) in roles)
        return {
            f"usage/{role}/{name}": value / MEBIBYTE if "memory" in name else value
            for role, figures in _by_role(fresh).items()
            for name, value in dataclasses.asdict(figures).items()
            if value is not None
        }


def _role(task: str) -> str:
    return task.partition("-")[0]


def _by_role(figures: Iterable[tuple[tuple[str, int], UsageFigures]]) -> dict[str, UsageFigures]:
    roles: dict[str, dict[str, list[UsageFigures]]] = {}
    for (task, _), each in figures:
        roles.setdefault(_role(task), {}).setdefault(task, []).append(each)
    return {
        role: usage.of_a_role(list(map(usage.of_a_task, tasks.values())))
        for role, tasks in roles.items()
    }


def _gpu_reader() -> ReadGpus:
    from qnd.process.usage.nvml import GpuReader

    return GpuReader().read


_meter: Meter | None = None
_trainer = 0


def note_trainer(number: int) -> None:
    """In a task that has several. The first reads the GPUs for all."""
    global _trainer
    _trainer = number


def start() -> None:
    """Once, in the process that does a task's work. Outside a job it does nothing."""
    global _meter
    # A program that the script starts must not report as this task.
    if not (fields := records.parse(os.environ.pop(variables.METER, ""))):
        return
    # A newer operator may say more.
    known = {each.name for each in dataclasses.fields(MeterSettings)}
    settings = MeterSettings(**{name: fields[name] for name in fields.keys() & known})
    _meter = Meter(settings, trainer=_trainer, leads=os.environ.get(variables.IS_LEADER) == "1")
    has_gpus = not _trainer and os.environ.get(variables.GPUS, "0") not in ("", "0")
    options = {"has_gpus": has_gpus}
    threading.Thread(target=_meter.run, kwargs=options, name="qnd-usage", daemon=True).start()


def stepped(waits: Mapping[str, float]) -> None:
    """With the seconds that this process has waited so far, by what for."""
    if _meter:
        _meter.sampler.stepped(waits)


def print_if_due() -> None:
    if _meter and _meter.leads and (line := _meter.line_if_due()):
        logs.line(line)


def curves() -> dict[str, float]:
    return _meter.curves() if _meter else {}


def result() -> UsageLine | None:
    return _meter.line(afresh=True) if _meter and _meter.leads else None
