"""Tells which words of a command line belong to which flags, without judging their values."""

import argparse
import math
import re
from collections.abc import Callable, Sequence

_NEGATIVE_NUMBER = re.compile(r"-\d*\.?\d+")


def is_option(word: str) -> bool:
    name = word.partition("=")[0]
    return (
        len(name) > 1 and name[0] == "-" and not (" " in name or _NEGATIVE_NUMBER.fullmatch(word))
    )


def match_flags(words: Sequence[str], find: Callable[[str], argparse.Action | None]) -> list[bool]:
    """For each word, whether it is a flag that `find` knows by name, or a value of one."""
    claimed: list[bool] = []
    room = 0.0
    for word in words:
        if word == "--":
            break
        if is_option(word):
            name, equals, _ = word.partition("=")
            action = find(name)
            room = _most_values(action) if action and not equals else 0
            claimed.append(action is not None)
        else:
            claimed.append(room > 0)
            room -= 1
    return claimed + [False] * (len(words) - len(claimed))


def partition(words: Sequence[str], claimed: Sequence[bool]) -> tuple[list[str], list[str]]:
    """The claimed words, and the others."""
    pairs = list(zip(words, claimed, strict=True))
    return [word for word, yes in pairs if yes], [word for word, yes in pairs if not yes]


def _most_values(action: argparse.Action) -> float:
    if isinstance(action.nargs, int):
        return action.nargs
    return 1 if action.nargs in (None, argparse.OPTIONAL) else math.inf
