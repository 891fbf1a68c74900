"""How much memory this task may still take."""

from contextlib import suppress
from pathlib import Path

_GROUP = Path("/sys/fs/cgroup")
# Where there is no /proc.
_GUESS = 4 << 30


def available_bytes() -> int:
    """The machine's, or what the container's limit leaves."""
    found = []
    with suppress(OSError, ValueError):
        lines = Path("/proc/meminfo").read_text().splitlines()
        found += [int(x.split()[1]) << 10 for x in lines if x.startswith("MemAvailable:")]
    with suppress(OSError, ValueError):
        limit, used = (int((_GROUP / f"memory.{x}").read_text()) for x in ("max", "current"))
        found.append(limit - used + _inactive_file_bytes())
    return min(found, default=_GUESS)


def _inactive_file_bytes() -> int:
    """The kernel gives these up before it kills, and they grow with all that is read."""
    with suppress(OSError, ValueError, KeyError):
        counts = dict(map(str.split, (_GROUP / "memory.stat").read_text().splitlines()))
        return int(counts["inactive_file"])
    return 0
