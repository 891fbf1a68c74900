"""Runs a program as `__main__`, so that it lives until Python ends, as it does under `python`."""

import builtins
import ctypes
import importlib.machinery
import runpy
import sys
from pathlib import Path
from types import ModuleType
from typing import Any


def run_module(name: str) -> None:
    new_module()
    # What `python -m` calls. The public function would run it in a module that is soon gone.
    vars(runpy)["_run_module_as_main"](name)


def run_text(source: str) -> None:
    exec(compile(source, "<string>", "exec"), vars(new_module()))


def run_path(path: str) -> None:
    scope, loader = vars(new_module()), importlib.machinery.SourceFileLoader("__main__", path)
    scope.update(__file__=path, __cached__=None, __loader__=loader)
    exec(compile(Path(path).read_bytes(), path, "exec"), scope)


def keep_for_clean_up() -> None:
    """At exit. Python then empties each module that is still alive, the newest first.

    A library may refer to the program's globals, and its open files must still be closed.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(list(sys.modules.values())))
    # Closing a file may need modules that the program has imported.
    sys.modules["__main__"] = sys.modules.pop("__main__")


def add_audit_hook(hook: Any) -> None:
    """It is called no more once Python has emptied its module, whose names it would miss."""
    scope = hook.__globals__
    sys.addaudithook(lambda event, arguments: scope["__name__"] and hook(event, arguments))


def new_module() -> ModuleType:
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    return main
