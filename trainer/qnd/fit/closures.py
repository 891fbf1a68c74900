"""The variables around a function, where a `LambdaCallback` keeps what it gathers."""

import dis
import functools
from collections.abc import Iterator
from contextlib import suppress
from types import CellType, CodeType, FunctionType
from typing import Any

_LIBRARIES = ("keras", "tensorflow", "qnd")


class ClosureVariables:
    """Has an attribute for each global and enclosing variable that the functions name."""

    def __init__(self, functions: list[Any], *, of_libraries: bool = False) -> None:
        """A library's function may enclose one of the script's. Its globals never count."""
        places: dict[str, Any] = {}
        for function in functions if of_libraries else filter(_is_the_scripts, functions):
            code = function.__code__
            if _is_the_scripts(function):
                places |= dict.fromkeys(_globals_in(code), function.__globals__)
            places |= zip(code.co_freevars, function.__closure__ or (), strict=True)
        object.__setattr__(self, "_places", places)

    def __getattr__(self, name: str) -> Any:
        with suppress(KeyError, ValueError):  # It may have no value yet.
            place = self._places[name]
            return place.cell_contents if isinstance(place, CellType) else place[name]
        raise AttributeError(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(place := self._places.get(name), CellType):
            place.cell_contents = value
        elif place is not None:
            place[name] = value

    def __delattr__(self, name: str) -> None:
        if isinstance(place := self._places.get(name), CellType):
            del place.cell_contents
        elif place is not None:
            place.pop(name, None)

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return ((name, getattr(self, name)) for name in self._places if hasattr(self, name))


def _is_the_scripts(function: Any) -> bool:
    is_function = isinstance(function, FunctionType)
    return is_function and str(function.__module__).partition(".")[0] not in _LIBRARIES


def instructions_in(code: CodeType) -> Iterator[tuple[CodeType, dis.Instruction]]:
    """Also those of the functions and comprehensions within it, each with its own code."""
    return ((each, x) for each in _nested(code) for x in dis.get_instructions(each))


@functools.cache
def names_in(code: CodeType) -> frozenset[str]:
    """Of the globals, attributes and modules that it uses, at any depth."""
    return frozenset(name for each in _nested(code) for name in each.co_names)


@functools.cache
def _globals_in(code: CodeType) -> list[str]:
    return [each.argval for _, each in instructions_in(code) if each.opname.endswith("_GLOBAL")]


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _nested(each)
