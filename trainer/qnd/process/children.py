"""Forks a child that cannot outlive its parent, and ends the parent as the child has ended."""

import ctypes
import gc
import os
import signal
import sys
from typing import NoReturn

from qnd_api import exit_codes

_PR_SET_PDEATHSIG = 1


def fork() -> int:
    """As `os.fork`."""
    parent = os.getpid()
    sys.stdout.flush()
    # The collector would touch every object, and so copy the parent's memory.
    gc.freeze()
    if not (pid := os.fork()) and sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(exit_codes.FAILURE)
    return pid


def exit_as(code: int) -> NoReturn:
    if code == -signal.SIGKILL:
        os.kill(os.getpid(), signal.SIGKILL)
    os._exit(exit_codes.as_in_a_shell(code))
