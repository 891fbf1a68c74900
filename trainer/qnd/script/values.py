"""Gives a script the constants that its job has set."""

import functools
import os
from collections.abc import Callable, Mapping

from qnd.process import main_module
from qnd.process.errors import UsageError
from qnd.script import unread
from qnd_api import assignments
from qnd_api.assignments import Target
from qnd_api.constants import Constants, replace
from qnd_api.errors import Error


def apply(name: str, source: Callable[[], bytes]) -> main_module.Edit | None:
    """Just before the script runs, with `sys.argv` in place. Returns what changes its code."""
    if not (given := assignments.given(os.environ)):
        return None
    constants = {each.name: each.value for each in given if each.target == Target.CONSTANT}
    if constants:
        _check(name, source(), constants)
    unread.watch(given, name)
    return functools.partial(replace, given=constants) if constants else None


def _check(name: str, source: bytes, given: Mapping[str, str]) -> None:
    try:
        known = Constants(name, source)
        for constant, value in given.items():
            known.check(constant, value)
    except Error as error:
        raise UsageError(error.message) from None


def source_of_module(name: str) -> bytes:
    if not (path := main_module.path_of_module(name)):
        raise UsageError(f"there is no module {name}")
    with open(path, "rb") as file:
        return file.read()
