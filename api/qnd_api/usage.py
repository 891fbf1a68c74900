"""What a job's tasks use, as its leader tells it in its log and in its result.

qnd: usage over 95 s: master cpu=1.62/2 memory=812Mi/4096Mi input=3%, worker cpu=1.48/2 ...
"""

import json
import math
import re
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

MEBIBYTE = 1 << 20

_ROLES = ("master", "worker", "ps", "evaluator")
_LINE = re.compile(r"(?:^|\s)qnd: usage over (?P<seconds>[0-9]{1,9}) s: (?P<roles>.*)")
_CORES, _WHOLE = r"[0-9]{1,6}(?:\.[0-9]{1,3})?", r"[0-9]{1,9}"
_FIGURES = re.compile(
    rf"cpu=(?P<cpu>{_CORES})(?:/(?P<cpu_requested>{_CORES}))?"
    rf" memory=(?P<peak_memory>{_WHOLE})Mi(?:/(?P<memory_requested>{_WHOLE})Mi)?"
    rf"(?: gpu=(?P<gpu>{_WHOLE})%)?(?: gpu_memory=(?P<peak_gpu_memory>{_WHOLE})Mi)?"
    rf"(?: input=(?P<input>{_WHOLE})%)?(?: exchange=(?P<exchange>{_WHOLE})%)?"
)


@dataclass(frozen=True, kw_only=True)
class UsageFigures:
    """Of one process, one task, or a role's typical task. In cores, bytes and shares of 1."""

    cpu: float
    peak_memory: int
    cpu_requested: float | None = None
    memory_requested: int | None = None
    gpu: float | None = None
    peak_gpu_memory: int | None = None
    input: float | None = None
    exchange: float | None = None

    def __str__(self) -> str:
        cores, size = self.cpu_requested, self.memory_requested
        words = [
            f"cpu={self.cpu:.2f}" + (f"/{round(cores, 3):g}" if cores else ""),
            f"memory={_mebibytes(self.peak_memory)}" + (f"/{_mebibytes(size)}" if size else ""),
            "" if self.gpu is None else f"gpu={self.gpu:.0%}",
            ""
            if self.peak_gpu_memory is None
            else f"gpu_memory={_mebibytes(self.peak_gpu_memory)}",
            "" if self.input is None else f"input={self.input:.0%}",
            "" if self.exchange is None else f"exchange={self.exchange:.0%}",
        ]
        return " ".join(filter(None, words))

    @classmethod
    def parse(cls, text: str) -> "UsageFigures | None":
        if not (match := _FIGURES.fullmatch(text.strip())):
            return None

        def size(name: str) -> int | None:
            return None if match[name] is None else int(match[name]) * MEBIBYTE

        def share(name: str) -> float | None:
            return None if match[name] is None else min(int(match[name]), 100) / 100

        return cls(
            cpu=float(match["cpu"]),
            cpu_requested=float(match["cpu_requested"] or 0) or None,
            peak_memory=size("peak_memory") or 0,
            memory_requested=size("memory_requested"),
            gpu=share("gpu"),
            peak_gpu_memory=size("peak_gpu_memory"),
            input=share("input"),
            exchange=share("exchange"),
        )


def _mebibytes(size: int) -> str:
    return f"{math.ceil(size / MEBIBYTE)}Mi"


def of_a_task(trainers: Sequence[UsageFigures]) -> UsageFigures:
    """A task may have a trainer for each of its GPUs."""
    return _combined(trainers, cpu=sum, memory=sum)


def of_a_role(tasks: Sequence[UsageFigures]) -> UsageFigures:
    """The mean task, with the memory of the largest, since all get the same."""
    return _combined(tasks, cpu=statistics.fmean, memory=max)


def _combined(
    parts: Sequence[UsageFigures],
    *,
    cpu: Callable[[list[float]], float],
    memory: Callable[[list[int]], int],
) -> UsageFigures:
    def mean(values: Iterable[float | None]) -> float | None:
        known = [value for value in values if value is not None]
        return statistics.fmean(known) if known else None

    on_gpus = (each.peak_gpu_memory for each in parts if each.peak_gpu_memory is not None)
    return UsageFigures(
        cpu=cpu([each.cpu for each in parts]),
        peak_memory=memory([each.peak_memory for each in parts]),
        cpu_requested=parts[0].cpu_requested,
        memory_requested=parts[0].memory_requested,
        gpu=mean(each.gpu for each in parts),
        peak_gpu_memory=max(on_gpus, default=None),
        input=mean(each.input for each in parts),
        exchange=mean(each.exchange for each in parts),
    )


@dataclass(frozen=True, kw_only=True)
class UsageLine:
    # For how long the leader has measured.
    seconds: int
    roles: Mapping[str, UsageFigures]

    def __str__(self) -> str:
        parts = (f"{role} {self.roles[role]}" for role in _ROLES if role in self.roles)
        return f"qnd: usage over {self.seconds} s: {', '.join(parts)}"

    @classmethod
    def parse(cls, line: str) -> "UsageLine | None":
        """Any program may have printed it, so a part that is ill-formed is dropped."""
        if not (match := _LINE.search(line)):
            return None
        parts = (part.partition(" ") for part in match["roles"].split(", "))
        roles = {r: x for r, _, text in parts if r in _ROLES and (x := UsageFigures.parse(text))}
        return cls(seconds=int(match["seconds"]), roles=roles) if roles else None


@dataclass(frozen=True, kw_only=True)
class MeterSettings:
    """What a task is told so that it can report. A restart in place changes none of it."""

    task: str
    tasks: int
    # HOST:PORT, in a job of several tasks.
    leader: str | None = None
    cpu_requested: float | None = None
    memory_requested: int | None = None

    def encode(self) -> str:
        return json.dumps({name: value for name, value in vars(self).items() if value})
