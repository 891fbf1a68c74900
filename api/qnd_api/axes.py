"""What a sweep varies: a name with its values, or with a range to draw them from."""

import math
import re
from dataclasses import dataclass

from qnd_api.errors import Error

_NUMBER = r"\s*([-+]?(?:[0-9]+(?:\.[0-9]+)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)\s*"
_RANGE = re.compile(rf"(log:)?{_NUMBER}\.\.{_NUMBER}")
# Quoted text, or any other single character. An apostrophe within a word opens nothing.
_PIECE = re.compile(r"""(?<!\w)(?:"[^"]*"|'[^']*')|.""", re.DOTALL)
_FORMS = "NAME=A,B,C, NAME=LOW..HIGH or NAME=log:LOW..HIGH"


@dataclass(frozen=True, kw_only=True)
class Axis:
    name: str
    values: tuple[str, ...] = ()
    # Integers if both were written as such.
    low: float | None = None
    high: float | None = None
    log: bool = False

    @classmethod
    def parse(cls, text: str) -> "Axis":
        name, _, rest = text.partition("=")
        name = name.strip()
        if not name.strip("-"):
            raise Error(f"--sweep {text}: expected {_FORMS}")
        if not (found := _RANGE.fullmatch(rest.strip())):
            return cls(name=name, values=_split(text, rest))
        ends = found.groups()[1:]
        kind = int if all(end.lstrip("+-").isdecimal() for end in ends) else float
        low, high = map(kind, ends)
        if not -math.inf < low < high < math.inf:
            raise Error(f"--sweep {text}: a range goes from a lower number to a higher one")
        if found[1] and low <= 0:
            raise Error(f"--sweep {text}: a log range must begin above 0")
        if (low, high, kind) == (0, 1, int):
            raise Error(f"--sweep {text}: write 0.0..1.0 for fractions, or 0,1 for just those two")
        return cls(name=name, low=low, high=high, log=bool(found[1]))


def _split(text: str, values: str) -> tuple[str, ...]:
    """At the commas that are in no brackets and no quotes."""
    parts, depth = [""], 0
    for piece in _PIECE.findall(values):
        depth += (piece in ("(", "[", "{")) - (piece in (")", "]", "}"))
        if piece == "," and not depth:
            parts.append("")
        else:
            parts[-1] += piece
    found = tuple(part.strip() for part in parts)
    if depth:
        raise Error(f"--sweep {text}: its brackets do not match")
    if not all(found) or values.startswith("log:") or any(map(_RANGE.fullmatch, found)):
        raise Error(f"--sweep {text}: expected {_FORMS}")
    return found
