"""What an unquoted YAML word means to kubectl, whose YAML 1.1 differs from PyYAML's."""

import math
import re

import yaml

from qnd_api.model import Json

_WORDS: dict[str, bool | None] = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
    **dict.fromkeys(
        ("y", "Y", "yes", "Yes", "YES", "true", "True", "TRUE", "on", "On", "ON"), True
    ),
    **dict.fromkeys(
        ("n", "N", "no", "No", "NO", "false", "False", "FALSE", "off", "Off", "OFF"), False
    ),
}
_NOT_FINITE = re.compile(r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_INTEGERS = (
    (re.compile(r"[-+]?0[xX][0-9a-fA-F]{1,16}"), 16),
    (re.compile(r"[-+]?0[oO]?[0-7]{1,22}"), 8),
    (re.compile(r"[-+]?0[bB][01]{1,64}"), 2),
    (re.compile(r"[-+]?(0|[1-9][0-9]{0,18})"), 10),
)


def resolve(word: str) -> str | float | bool | None:
    if word in _WORDS:
        return _WORDS[word]
    if _NOT_FINITE.fullmatch(word):
        raise ValueError(f"{word} is not a number that JSON has: put it in quotes")
    if word[0] not in "+-.0123456789":
        return word
    digits = word.replace("_", "")
    for pattern, base in _INTEGERS:
        if pattern.fullmatch(digits):
            return int(digits, base)
    if _FLOAT.fullmatch(digits) and math.isfinite(number := float(digits)):
        # On its way through JSON, 2.0 becomes 2.
        return int(number) if number.is_integer() else number
    return word


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def _represent_text(dumper: _Dumper, text: str) -> yaml.ScalarNode:
    # PyYAML quotes what it would itself misread. kubectl also misreads `n`, `08` and `1e-3`.
    try:
        is_safe = resolve(text) == text
    except ValueError:
        is_safe = False
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, None if is_safe else '"')


_Dumper.add_representer(str, _represent_text)


def to_yaml(value: Json) -> str:
    """That kubectl reads back as it was meant."""
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, width=1000)
