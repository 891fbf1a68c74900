"""line.py with a native library that aborts the process if it is ever torn down."""

import ctypes
import runpy
from pathlib import Path

libc = ctypes.CDLL(None)
libc.on_exit(libc.abort, None)
runpy.run_path(str(Path(__file__).with_name("line.py")), run_name="__main__")
