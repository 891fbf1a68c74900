"""`status.usage`, and the one line of advice that follows from it."""

import dataclasses
import math
from collections.abc import Mapping

from qnd_api.launch import gpu_counts, trainer_container, user_template
from qnd_api.planner.builder import PlanBuilder
from qnd_api.quantities import format_size, parse_quantity
from qnd_api.status import RoleUsage
from qnd_api.tasks import Role

# A shorter time tells more of the start than of the training.
CLEAR_AFTER_SECONDS = 30
_NEARLY_FULL = 0.9
_HELD_UP = 0.5
_IDLE_GPU = 0.3
# A request is off if it is this many times too large or too small, and by a core or a gibibyte.
_OFF_BY = 2
_GIBIBYTE = 1 << 30
# --memory is a limit too, and the peak may be yet to come.
_HEADROOM = 1.5


def record(draft: PlanBuilder) -> None:
    """Last of all. New figures wait for other news, and so never cost a write of their own."""
    status, spec = draft.status, draft.spec
    if status == draft.job.status or draft.job.status.ended:
        return
    leader = next((task for task in draft.current().values() if task.leads), None)
    line = leader and (leader.result.usage or leader.usage)
    gpus = gpu_counts(spec) if line else {}
    if line:
        usage = {role: old for role, old in (status.usage or {}).items() if role in gpus}
        for role in (each for each in gpus if each in line.roles):
            new = RoleUsage(
                **dataclasses.asdict(line.roles[role]), gpus_requested=gpus[role] or None
            )
            # A restart must not hide the peak that may have caused it.
            new.peak_memory = max(new.peak_memory, usage.get(role, new).peak_memory)
            usage[role.value] = new
        status.usage = usage or None
    if status.progress and (needed := status.progress.tasks_needed):
        status.advice = f"fewer workers would do: {needed} task trains this model as fast"
    elif line and status.usage and line.seconds >= CLEAR_AFTER_SECONDS:
        status.advice = advice(status.usage, {role: _memory_limit(draft, role) for role in gpus})
    else:
        status.advice = None


def _memory_limit(draft: PlanBuilder, role: Role) -> int | None:
    resources = trainer_container(user_template(draft.spec, role)).get("resources", {})
    return int(parse_quantity(resources.get("limits", {}).get("memory", 0))) or None


def advice(usage: Mapping[str, RoleUsage], memory_limits: Mapping[str, int | None]) -> str | None:
    """What could end the job comes first, then what slows it, and then what only costs."""
    for role, used in usage.items():
        if (limit := memory_limits.get(role)) and used.peak_memory >= _NEARLY_FULL * limit:
            return (
                f"the {role} has used {format_size(used.peak_memory)} of its {format_size(limit)},"
                f" and is killed beyond that: give it {_memory_for(used.peak_memory)}"
            )
    for role, used in usage.items():
        if (share := used.input or 0) >= _HELD_UP:
            return (
                f"the {role} waits for its input {share:.0%} of the time: prepare the data"
                " beforehand, or read it in parallel"
            )
    # One that waits for a slower task gains nothing by a larger batch.
    shares = [used.exchange for used in usage.values() if used.exchange is not None]
    if (share := min(shares, default=0)) >= _HELD_UP:
        return (
            f"the tasks spend {share:.0%} of the time in the exchange: use fewer workers, or a"
            " larger batch"
        )
    for role, used in usage.items():
        if used.gpu is not None and used.gpu < _IDLE_GPU and role != Role.EVALUATOR:
            return (
                f"the {role}'s GPU works {used.gpu:.0%} of the time: use a larger batch, or a"
                " smaller GPU or none"
            )
    return _on_requests(usage)


def _on_requests(usage: Mapping[str, RoleUsage]) -> str | None:
    """--cpu and --memory are for all roles, so they must suit the one that needs the most."""
    busiest = max(usage, key=lambda role: usage[role].cpu)
    largest = max(usage, key=lambda role: usage[role].peak_memory)
    cpu, cores = usage[busiest].cpu, usage[busiest].cpu_requested
    peak, size = usage[largest].peak_memory, usage[largest].memory_requested
    found = {}
    if cores and _is_off(cpu, cores, by=1):
        found[f"the {busiest} uses {cpu:.1f} cores and requests {cores:g}"] = (
            f"--cpu {math.ceil(cpu) or 1}"
        )
    if size and _is_off(peak, size, by=_GIBIBYTE) and _memory_for(peak) != format_size(size):
        found[f"the {largest} has used {format_size(peak)} and requests {format_size(size)}"] = (
            f"--memory {_memory_for(peak)}"
        )
    return f"{'; '.join(found)}: give {' '.join(found.values())}" if found else None


def _is_off(used: float, requested: float, *, by: float) -> bool:
    less, more = sorted((used, requested))
    return more >= _OFF_BY * less and more - less >= by


def _memory_for(peak: int) -> str:
    return f"{math.ceil(_HEADROOM * peak / _GIBIBYTE)}Gi"
