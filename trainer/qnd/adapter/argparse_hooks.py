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
