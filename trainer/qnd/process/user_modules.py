"""The user's own modules, as far as they are loaded, and the calls that their source makes."""

import ast
import functools
import os
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

_NOT_OWN = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]) + os.sep)


def own_modules() -> list[ModuleType]:
    return [each for name, each in list(sys.modules.items()) if _file_of(each) and is_own(name)]


def is_own(name: str) -> bool:
    """The main module, its package even if that is installed, and whatever is not installed."""
    main, module = sys.modules["__main__"], sys.modules.get(name)
    if module is main or name.partition(".")[0] == (main.__package__ or "-").partition(".")[0]:
        return True
    return bool((file := _file_of(module)) and not _is_library(file))


def calls(module: ModuleType, *names: str) -> Iterator[tuple[str, ast.Call]]:
    """Each call of a function or method of one of these names, whether or not it has run."""
    for call in _calls_in(_file_of(module)):
        name = getattr(call.func, "attr", None) or getattr(call.func, "id", None)
        if name in names:
            yield name, call


def _file_of(module: object) -> str:
    # Asking a lazy module for an attribute would load it.
    if issubclass(type(module), ModuleType):
        return str(object.__getattribute__(module, "__dict__").get("__file__") or "")
    return ""


@functools.cache
def _is_library(file: str) -> bool:
    installed = f"-packages{os.sep}"
    # The packages of a job's `pip` are reached through a link.
    return file.startswith(_NOT_OWN) or installed in file or installed in os.path.realpath(file)


@functools.cache
def _calls_in(file: str) -> list[ast.Call]:
    try:
        tree = ast.parse(Path(file).read_bytes())
    except (OSError, SyntaxError, ValueError):  # No source: compiled, zipped or typed in.
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
