"""What a task prints, and what TensorFlow is kept from printing."""

import ctypes
import functools
import logging
import mmap
import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

_LEVEL_VARIABLE = "TF_CPP_MIN_LOG_LEVEL"
# A crash still shows. Lesser errors reach Python as exceptions anyway.
_FATAL = 3
# absl::SetMinLogLevel, whose mangled name holds Abseil's release.
_SET_LEVEL = re.compile(rb"_ZN4absl12lts_\d{8}14SetMinLogLevelENS0_18LogSeverityAtLeastE")


def line(text: object) -> None:
    # One write, so that lines stay whole when tasks share a terminal.
    sys.stdout.write(f"{text}\n")
    sys.stdout.flush()


def say(text: str) -> None:
    line(f"qnd: {text}")


@functools.cache
def say_once(text: str) -> None:
    say(text)


def warn(text: str) -> None:
    print(f"qnd: warning: {text}", file=sys.stderr, flush=True)


def silence_tensorflow() -> None:
    """Turn TensorFlow's own logs off, unless the user chose a level. Never touches stderr."""
    imported = "tensorflow" in sys.modules
    # Importing TensorFlow sets the variable to 1 when it is unset.
    if os.environ.get(_LEVEL_VARIABLE) not in (None, str(_FATAL), "1" if imported else None):
        return
    os.environ[_LEVEL_VARIABLE] = str(_FATAL)
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    logging.getLogger("tensorflow").addFilter(_is_worth_showing)
    sys.unraisablehook = functools.partial(_report_unraisable, sys.unraisablehook)
    if imported:
        _silence_loaded_library()


def _report_unraisable(report: Callable[[Any], object], unraisable: Any) -> None:
    # TensorFlow's destructors raise again for a lost peer, which has been reported already.
    if not unraisable.exc_type.__module__.startswith("tensorflow."):
        report(unraisable)


def _is_worth_showing(record: logging.LogRecord) -> bool:
    # Graph models are what qnd runs, so notices that they are old help nobody.
    if record.module == "basic_session_run_hooks":  # The user asked for it, with a hook.
        return True
    if record.module == "cluster_coordinator":  # What it cannot recover from, it also raises.
        return False
    return record.levelno >= logging.WARNING and "deprecated" not in record.getMessage()


def _silence_loaded_library() -> None:
    """The library has read the variable already, and Python has no call to change its level."""
    folder = Path(sys.modules["tensorflow"].__file__ or "").parent
    for path in folder.glob("libtensorflow_framework.so.?"):
        with (
            suppress(OSError, AttributeError),
            path.open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
        ):
            if match := _SET_LEVEL.search(content):
                ctypes.CDLL(str(path))[match[0].decode()](_FATAL)
