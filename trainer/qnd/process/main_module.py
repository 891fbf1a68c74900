"""Runs a program as `__main__`, so that it lives until Python ends, as it does under `python`."""

import ast
import builtins
import ctypes
import functools
import importlib.machinery
import importlib.util
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any

Edit = Callable[[ast.Module], ast.Module]


def run_module(name: str, edit: Edit | None = None) -> None:
    new_module()
    if edit and (spec := spec_of_main(name)) and spec.origin:
        sys.argv[0] = spec.origin
        run_path(spec.origin, edit, __spec__=spec, __package__=spec.parent)
    else:
        # What `python -m` calls. The public function would run it in a module that is soon gone.
        vars(runpy)["_run_module_as_main"](name)


def spec_of_main(name: str) -> importlib.machinery.ModuleSpec | None:
    """Of the file that `python -m` runs. It imports the packages above."""
    spec = importlib.util.find_spec(name)
    if spec and spec.submodule_search_locations is not None:
        spec = importlib.util.find_spec(f"{name}.__main__")
    return spec


def run_text(source: str) -> None:
    exec(compile(source, "<string>", "exec"), vars(new_module()))


def run_path(path: str, edit: Edit | None = None, **names: Any) -> None:
    scope, loader = vars(new_module()), importlib.machinery.SourceFileLoader("__main__", path)
    scope.update(__file__=path, __cached__=None, __loader__=loader, **names)
    source = Path(path).read_bytes()
    exec(compile(edit(ast.parse(source, path)) if edit else source, path, "exec"), scope)


def hide_own_frames() -> None:
    """From the traceback that Python is about to print: those that have started the program."""
    sys.excepthook = functools.partial(_report, sys.excepthook)


def _report(
    hook: Callable[..., object],
    kind: type[BaseException],
    error: BaseException,
    trace: TracebackType | None,
) -> None:
    ours, later = str(Path(__file__).parents[1]), trace
    # `python -m` shows runpy's frames, so those after the last of ours stay.
    while later and (file := later.tb_frame.f_code.co_filename).startswith((ours, "<frozen runpy")):
        later = later.tb_next
        trace = later if file.startswith(ours) else trace
    hook(kind, error.with_traceback(trace), trace)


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
