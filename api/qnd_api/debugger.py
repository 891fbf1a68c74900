"""`breakpoint()` under `qnd run`, whose tasks have no terminal of their own."""

import functools
import os
import pdb
import sys
from typing import Any, TextIO

from qnd_api import run_marks, variables

HOOK = f"{__name__}.set_trace"


def set_trace(*_: Any, header: str | None = None, **__: Any) -> None:
    """The leader stops at the terminal of `qnd run`, and the others wait for it."""
    if os.environ.get(variables.IS_LEADER) != "1" or not (streams := _terminal()):
        return
    run_marks.mark(run_marks.DEBUGGED, os.environ[variables.RUN_FOLDER])
    debugger = pdb.Pdb(stdin=streams[0], stdout=streams[1], nosigint=True)
    debugger.use_rawinput = False
    if header is not None:
        debugger.message(header)
    debugger.set_trace(sys._getframe(1))


@functools.cache
def _terminal() -> tuple[TextIO, TextIO] | None:
    try:
        # The task leads a session, and must not take the terminal for that.
        keys = os.open(path := os.environ[variables.TERMINAL], os.O_NOCTTY | os.O_NONBLOCK)
    except (KeyError, OSError):
        print(
            "qnd: breakpoint() is skipped: it needs the terminal of `qnd run` to itself",
            flush=True,
        )
        return None
    os.set_blocking(keys, True)
    screen = os.open(path, os.O_WRONLY | os.O_NOCTTY) if os.isatty(keys) else os.dup(1)
    return os.fdopen(keys), os.fdopen(screen, "w", buffering=1)
