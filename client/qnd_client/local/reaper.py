"""Runs a program as a container would: when it ends, so does all that it has started.

It also ends them when its standard input closes, which the kernel sees to if `qnd run` is killed.
It is started in a session of its own, and imports only the standard library, to be quick.
"""

import contextlib
import ctypes
import glob
import os
import signal
import subprocess
import sys
import threading

# What a container runtime reports for a command that cannot be started.
START_ERROR = 128
_SIGNAL_BASE = 128
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None


def command(argv: list[str]) -> list[str]:
    return [sys.executable, "-I", "-S", __file__, *argv]


def _prctl(option: int, value: int) -> None:
    if _LIBC:
        _LIBC.prctl(option, value)


def _children() -> list[int]:
    found = []
    for path in glob.glob("/proc/[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError), open(path, "rb") as file:
            if int(file.read().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(path.split("/")[2]))
    return found


def _kill_descendants() -> None:
    """A generation at a time, since the children of each become ours."""
    with contextlib.suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
            killed = []
            for pid in _children():
                with contextlib.suppress(PermissionError):  # As after sudo.
                    os.kill(pid, signal.SIGKILL)
                    killed.append(pid)
            if not killed:
                return
            for pid in killed:
                os.waitpid(pid, 0)


def _main(argv: list[str]) -> int:
    # Orphans come to us, also those that have left the process group, as under `timeout`.
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    try:
        program = subprocess.Popen(
            argv,
            stdin=subprocess.DEVNULL,
            close_fds=False,
            preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )
    except OSError as error:
        print(f"cannot run {argv[0]}: {error.strerror}", file=sys.stderr)
        return START_ERROR
    # What is sent to the group is meant for the program.
    for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2"):
        signal.signal(getattr(signal, name), signal.SIG_IGN)

    def await_end_of_input() -> None:
        os.read(0, 1)
        with contextlib.suppress(ProcessLookupError):
            # Only on Linux can the rest be found afterwards.
            os.kill(program.pid if _LIBC else 0, signal.SIGKILL)

    threading.Thread(target=await_end_of_input, daemon=True).start()
    while (ended := os.wait())[0] != program.pid:
        pass
    _kill_descendants()
    code = os.waitstatus_to_exitcode(ended[1])
    return _SIGNAL_BASE - code if code < 0 else code


if __name__ == "__main__":
    sys.exit(_main(sys.argv[1:]))
