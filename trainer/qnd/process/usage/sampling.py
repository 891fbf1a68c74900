"""Turns one process's counters into its figures: those of the whole training, and the latest."""

import dataclasses
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from qnd.process.usage import processes
from qnd_api.usage import MeterSettings, UsageFigures

ReadGpus = Callable[[], tuple[float | None, int | None]]


@dataclass(frozen=True, kw_only=True)
class Sample:
    """All but the peaks only grow, so any two give a mean."""

    time: float
    cpu_seconds: float
    peak_memory: int
    gpu_shares: float = 0
    gpu_readings: int = 0
    peak_gpu_memory: int | None = None
    # From the first step to the latest, and how much of that went on each kind of wait.
    training_seconds: float = 0
    waits: Mapping[str, float] = field(default_factory=dict)


class Sampler:
    """`stepped` is for the thread that trains, and `sample` for another. It takes no lock."""

    def __init__(
        self,
        settings: MeterSettings,
        *,
        clock: Callable[[], float] = time.monotonic,
        measure: Callable[[], tuple[float, int]] = processes.measure,
    ) -> None:
        self._settings, self._clock, self._measure = settings, clock, measure
        self._has_begun = False
        self._first_step: float | None = None
        self._counters: Mapping[str, float] = {}
        self._training: tuple[float, Mapping[str, float]] = 0, {}
        self._first = self._previous = self._last = self._take(None, None)
        self._first_in_training: Sample | None = None

    def stepped(self, counters: Mapping[str, float]) -> None:
        """With the seconds waited so far. They start again with each call of an Estimator."""
        if not self._has_begun:  # The step that follows may be the one that is traced.
            self._has_begun = True
            return
        now, before, totals = self._clock(), self._counters, dict(self._training[1])
        if self._first_step is None:
            self._first_step = now
        for name, seconds in counters.items():
            totals[name] = totals.get(name, 0) + max(0, seconds - before.get(name, seconds))
        self._counters, self._training = counters or before, (now - self._first_step, totals)

    def sample(self, read_gpus: ReadGpus | None) -> tuple[UsageFigures, UsageFigures]:
        """The figures of the whole, and those since the sample before."""
        has_stepped = self._first_step is not None
        self._previous, self._last = self._last, self._take(self._last, read_gpus)
        whole = self._whole(self._last)[1]
        if has_stepped and not self._first_in_training:
            self._first_in_training = self._last
        return whole, self._between(self._previous, self._last)

    def so_far(self, *, afresh: bool) -> tuple[float, UsageFigures]:
        """The seconds that the whole covers, and its figures. It leaves the GPUs alone."""
        return self._whole(self._take(self._last, None) if afresh else self._last)

    def _whole(self, last: Sample) -> tuple[float, UsageFigures]:
        """What came before the first step is left out, as soon as there is anything else."""
        first = self._first_in_training
        first = first if first and last.time - first.time >= 1 else self._first
        first = dataclasses.replace(first, training_seconds=0, waits={})
        return last.time - first.time, self._between(first, last)

    def _take(self, last: Sample | None, read_gpus: ReadGpus | None) -> Sample:
        cpu_seconds, memory = self._measure()
        last = last or Sample(time=0, cpu_seconds=0, peak_memory=0)
        share, size = read_gpus() if read_gpus else (None, None)
        sizes = (each for each in (size, last.peak_gpu_memory) if each is not None)
        training_seconds, waits = self._training
        return Sample(
            time=self._clock(),
            # A child that nobody reaps takes its seconds with it.
            cpu_seconds=max(cpu_seconds, last.cpu_seconds),
            peak_memory=max(memory, last.peak_memory),
            gpu_shares=last.gpu_shares + (share or 0),
            gpu_readings=last.gpu_readings + (share is not None),
            peak_gpu_memory=max(sizes, default=None),
            training_seconds=training_seconds,
            waits=waits,
        )

    def _between(self, old: Sample, new: Sample) -> UsageFigures:
        def share(name: str) -> float | None:
            seconds = new.training_seconds - old.training_seconds
            if name not in new.waits or seconds <= 0:
                return None
            return min(1, (new.waits[name] - old.waits.get(name, 0)) / seconds)

        readings = new.gpu_readings - old.gpu_readings
        return UsageFigures(
            cpu=(new.cpu_seconds - old.cpu_seconds) / max(new.time - old.time, 0.01),
            peak_memory=new.peak_memory,
            cpu_requested=self._settings.cpu_requested,
            memory_requested=self._settings.memory_requested,
            gpu=(new.gpu_shares - old.gpu_shares) / readings if readings else None,
            peak_gpu_memory=new.peak_gpu_memory,
            input=share("input"),
            exchange=share("exchange"),
        )
