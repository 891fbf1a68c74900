"""Turns a private member that is missing into an error that says what qnd cannot do."""

import inspect
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, TypeVar, cast

from qnd.process.errors import UserError
from qnd_api import versions

Function = TypeVar("Function", bound=Callable[..., Any])


@contextmanager
def reporting_missing(capability: str) -> Iterator[None]:
    """`capability` completes "qnd cannot ..."."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__package__") != __package__:  # The user's own code has raised it.
            raise
        raise UserError(
            f"qnd cannot {capability} with {versions.describe(versions.installed())} ({error}): "
            f"it is tested with {versions.SUPPORTED}, so install those or a newer qnd"
        ) from None


def needed_to(capability: str) -> Callable[[Function], Function]:
    """A decorator for each function of a capability's module."""

    def decorate(function: Function) -> Function:
        @wraps(function)
        def call(*positional: Any, **named: Any) -> Any:
            with reporting_missing(capability):
                return function(*positional, **named)

        @wraps(function)
        def generate(*positional: Any, **named: Any) -> Iterator[Any]:
            with reporting_missing(capability):
                yield from function(*positional, **named)

        wrapper = generate if inspect.isgeneratorfunction(function) else call
        vars(wrapper)["autograph_info__"] = None  # AutoGraph leaves it as it is.
        return cast(Function, wrapper)

    return decorate
