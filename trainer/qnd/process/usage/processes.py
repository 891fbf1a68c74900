"""The CPU time and the memory of this process and of all that it has started.

A container's own counters would not do: a local task has none, and they count cached files.
"""

import os
import re
import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_PRIVATE = re.compile(rb"^Private_\w+: +(\d+) kB", re.MULTILINE)


def measure() -> tuple[float, int]:
    """CPU seconds so far, and bytes: this process's peak, and what the others add right now."""
    own, ended = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    seconds = own.ru_utime + own.ru_stime + ended.ru_utime + ended.ru_stime
    memory = own.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    for pid, ticks in _descendants() if _has_children() else ():
        seconds += ticks / os.sysconf("SC_CLK_TCK")
        with suppress(OSError):  # What a fork shares with its parent is counted once.
            sizes = _PRIVATE.findall(Path(f"/proc/{pid}/smaps_rollup").read_bytes())
            memory += 1024 * sum(map(int, sizes))
    return seconds, memory


def _has_children() -> bool:
    """Most have none, and need no look at each process of the machine. It reaps nothing."""
    if sys.platform != "linux":
        return False
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _descendants() -> Iterator[tuple[int, int]]:
    """Each one's id, and its clock ticks with those of the children that it has reaped."""
    children: dict[int, list[tuple[int, int]]] = {}
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb", buffering=0) as file:
            fields = file.read(1024).rpartition(b")")[2].split()
            ticks = sum(map(int, fields[11:15]))
            children.setdefault(int(fields[1]), []).append((int(name), ticks))
    pending = children.pop(os.getpid(), [])
    while pending:
        yield (child := pending.pop())
        pending += children.pop(child[0], [])
