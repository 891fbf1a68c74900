"""Makes calls into Python cheap for a thread that Python has not started."""

import ctypes
import threading

_own = threading.local()


def keep() -> None:
    """CPython would make this thread's state anew for each call, and map memory for its stack."""
    if not _own.__dict__:
        _own.is_kept = True
        ctypes.pythonapi.PyGILState_Ensure()  # The state lasts until each of these is released.
