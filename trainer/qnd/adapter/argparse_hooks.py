"""argparse has no hook for what it parses."""

import argparse
from collections.abc import Callable
from typing import Any

from qnd.adapter.patching import for_good, intercepted

_METHODS = (
    *("parse_args", "parse_intermixed_args"),
    *("parse_known_args", "parse_known_intermixed_args"),
)


def parse_with(instead: Callable[..., Any]) -> None:
    """From now on each method that parses calls `instead(method, parser, args, namespace)`."""
    for name in _METHODS:
        for_good(intercepted(argparse.ArgumentParser, name, instead))


def stored_as(parser: argparse.ArgumentParser, flag: str) -> str | None:
    """The attribute that gets the flag's value, if that is all that the parser does with it."""
    action = parser._option_string_actions.get(flag)
    return action.dest if isinstance(action, argparse._StoreAction) else None


def on_reading_attributes(tell: Callable[[str], None]) -> None:
    """Of any parser's result, from now on."""

    def read(original: Callable[..., Any], namespace: Any, name: str) -> Any:
        tell(name)
        return original(namespace, name)

    for_good(intercepted(argparse.Namespace, "__getattribute__", read))
