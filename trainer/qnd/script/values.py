"""Gives a script the constants that its job has set."""

import functools
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from qnd.process import main_module
from qnd.process.errors import UsageError
from qnd.script import unread
from qnd_api import assignments
from qnd_api.assignments import Target
from qnd_api.constants import Constants, replace
from qnd_api.errors import Error


@contextmanager
def applied(name: str, source: Callable[[], bytes]) -> Iterator[main_module.Edit | None]:
    """For the block that runs the script, with `sys.argv` in place. Gives what changes its code."""
    edit = _apply(name, source)
    try:
        yield edit
    except SystemExit as exit_:
        if exit_.code not in (None, 0):
            raise
    unread.refuse_unread()


def _apply(name: str, source: Callable[[], bytes]) -> main_module.Edit | None:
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
    if not ((spec := main_module.spec_of_main(name)) and spec.origin):
        raise UsageError(f"there is no module {name}")
    with open(spec.origin, "rb") as file:
        return file.read()
