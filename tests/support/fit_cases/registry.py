"""Finds the cases."""

import importlib
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Case:
    function: Callable
    tasks: Sequence[int] = (3,)
    tolerance: float = 2e-5
    # A part of each line in which several tasks say what they do not split. Any other fails.
    whole: Sequence[str] = ()
    # Whether it makes calls outside `fit` that must be split.
    shares_calls: bool = False
    # Whether each task must decode only its own rows.
    has_own_rows: bool = False
    is_thorough: bool = False


_cases: dict[str, Case] = {}


def case(**options):
    def register(function):
        assert function.__name__ not in _cases, f"two cases are called {function.__name__}"
        _cases[function.__name__] = Case(function, **options)
        return function

    return register


def all_cases() -> dict[str, Case]:
    for module in pkgutil.iter_modules([Path(__file__).parent]):
        importlib.import_module(f"{__package__}.{module.name}")
    return _cases
