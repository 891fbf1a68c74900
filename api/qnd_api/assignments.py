"""The values that `--set` and a sweep give a program, and where each goes."""

import json
from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import NamedTuple

from qnd_api import variables

# Runs a program that is no `--fit` script with such values.
RUNNER = "qnd.script"
# Before a `--fit` script that has constants set.
MARK = "--set"
PATTERN = r"^((env:)?[A-Za-z_][A-Za-z0-9_]*|(--|arg:)[^=\s]+|[^-=:\s][^=:\s]*)="


class Target(StrEnum):
    """By what stands before the name."""

    FLAG = "--"
    ARGUMENT = "arg:"
    VARIABLE = "env:"
    CONSTANT = ""


class Assignment(NamedTuple):
    target: Target
    name: str
    value: str

    @classmethod
    def parse(cls, text: str) -> "Assignment":
        key, _, value = text.partition("=")
        target = next(each for each in Target if key.startswith(each))
        return cls(target, key.removeprefix(target), value)

    def __str__(self) -> str:
        return f"{self.key}={self.value}"

    @property
    def key(self) -> str:
        return self.target + self.name

    @property
    def label(self) -> str:
        """In tables and records, where a flag has no dashes."""
        return self.name if self.target == Target.FLAG else self.key

    @property
    def word(self) -> str | None:
        """On the command line."""
        words = {Target.FLAG: str(self), Target.ARGUMENT: f"{self.name}={self.value}"}
        return words.get(self.target)


def parse_all(texts: Iterable[str]) -> list[Assignment]:
    """Of two with one name, the last."""
    return list({each.key: each for each in map(Assignment.parse, texts)}.values())


def given(environment: Mapping[str, str]) -> list[Assignment]:
    """In a task."""
    return parse_all(json.loads(environment.get(variables.SET, "[]")))
