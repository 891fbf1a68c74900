"""What /proc says about a job's processes, cheaply enough to aim a fault at a short moment."""

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

# As /proc/net/tcp gives them.
ESTABLISHED, LISTENING = "01", "0A"
# By then a process has the environment that it keeps.
_SETTLED_SECONDS = 2


class Marked:
    """The processes with this value in their environment."""

    def __init__(self, name: str, value: str) -> None:
        self._name, self._value = name, value
        # Those that need not be read again. None for another's.
        self._settled: dict[int, psutil.Process | None] = {}

    def find(self) -> list[psutil.Process]:
        """Those that live. Each has its `environ`, `cmdline` and `ppid` in `info`."""
        pids, found = psutil.pids(), []
        self._settled = {pid: self._settled[pid] for pid in pids if pid in self._settled}
        for pid in pids:
            with suppress(psutil.Error):
                process = self._settled[pid] if pid in self._settled else self._read(pid)
                if process and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def _read(self, pid: int) -> psutil.Process | None:
        process = psutil.Process(pid)
        process.info = process.as_dict(["environ", "cmdline", "ppid"])
        ours = process if (process.info["environ"] or {}).get(self._name) == self._value else None
        if time.time() - started_at(process) > _SETTLED_SECONDS:
            self._settled[pid] = ours
        return ours


def started_at(process: psutil.Process) -> float:
    """psutil counts from a time of boot that is rounded to a second."""
    booted_at = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    return float(process.create_time() - psutil.boot_time() + booted_at)


def open_files(pid: int) -> set[str]:
    found = set()
    with suppress(OSError):
        for number in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                found.add(os.readlink(f"/proc/{pid}/fd/{number}"))
    return found


def tcp_sockets(pids: Iterable[int], state: str) -> dict[str, int]:
    """The port of each that these processes of one network namespace hold, by its file's name."""
    pids, found = list(pids), {}
    held = {name for pid in pids for name in open_files(pid)}
    for table in ("tcp", "tcp6") if held else ():
        with suppress(OSError):
            for row in map(str.split, Path(f"/proc/{pids[0]}/net/{table}").read_text().split("\n")):
                if row and row[3] == state and (name := f"socket:[{row[9]}]") in held:
                    found[name] = int(row[1].rpartition(":")[2], 16)
    return found
