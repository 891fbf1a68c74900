"""Keeps TensorFlow's own logs out of a task's, unless the user has chosen a level for them."""

import functools
import logging
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_LEVEL_VARIABLE = "TF_CPP_MIN_LOG_LEVEL"
# A crash still shows. Lesser errors reach Python as exceptions anyway.
_FATAL = "3"
_STDERR = 2
_FILTER = """
import os, re, sys
for line in sys.stdin.buffer:
    if not re.search(rb"before absl::InitializeLog|] oneDNN custom operations are on", line):
        os.write(2, line)
"""


def silence_tensorflow() -> None:
    """Its native libraries read the level once, as they load, so this must come before them."""
    if os.environ.setdefault(_LEVEL_VARIABLE, _FATAL) != _FATAL:
        return
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    logging.getLogger("tensorflow").addFilter(_is_worth_showing)
    sys.unraisablehook = functools.partial(_report_unraisable, sys.unraisablehook)
    sys.meta_path.insert(0, _QuietImport())


class _QuietImport:
    """Some of TensorFlow's libraries announce oneDNN as they load, whatever the level."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != "tensorflow":
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, _QuietImport))
        spec: Any = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
        if spec and spec.loader:
            spec.loader.exec_module = filtering_stderr()(spec.loader.exec_module)
        return spec


@contextmanager
def filtering_stderr() -> Iterator[None]:
    # A process of its own, so that the last words of a library that aborts are still passed on.
    child = subprocess.Popen([sys.executable, "-ISc", _FILTER], stdin=subprocess.PIPE)
    assert child.stdin
    with child:
        original = os.dup(_STDERR)
        os.dup2(child.stdin.fileno(), _STDERR)
        try:
            yield
        finally:
            os.dup2(original, _STDERR)
            os.close(original)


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
