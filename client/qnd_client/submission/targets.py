"""Tells where in a program each name of `--set` and `--sweep` belongs."""

import functools
import re
from pathlib import Path

from qnd_api import assignments, notebooks
from qnd_api.assignments import Assignment, Target
from qnd_api.constants import Constants
from qnd_api.errors import Error
from qnd_client.submission import import_analysis

# A program with none of these words cannot know of its command line.
_OF_ARGUMENTS = re.compile(
    rb"argv|arg_?parse|parse_\w*args|optparse|getopt|docopt|flags|\bcli\b|\bqnd\b|absl"
    rb"|click|fire|typer|hydra|omegaconf|tyro|sacred|simple_parsing",
    re.IGNORECASE,
)


class Targets:
    def __init__(self, folder: Path | None, script: Path | None) -> None:
        """Without a Python script, only the program's run can tell."""
        is_python = script and script.suffix in (".py", notebooks.SUFFIX)
        self._folder, self._script = folder, script if folder and is_python else None
        self.warnings: list[str] = []

    def of_set(self, text: str) -> Assignment:
        if "=" not in text:
            raise Error(f"--set {text}: expected NAME=VALUE")
        name, _, value = text.partition("=")
        return self._checked(Assignment.parse(f"{name.strip()}={value}"), "--set")

    def of_sweep(self, name: str, value: str) -> Assignment:
        """A bare name is a flag if the script has one, or else a constant if it has that."""
        given = Assignment.parse(f"{name}={value}")
        if given.target == Target.CONSTANT and not self._is_only_a_constant(name):
            given = Assignment(Target.FLAG, name.lstrip("-"), value)
            self._refuse_without_arguments(name)
        return self._checked(given, "--sweep")

    def _checked(self, given: Assignment, option: str) -> Assignment:
        if not re.match(assignments.PATTERN, f"{given.key}="):
            raise Error(
                f"{option} {given}: expected NAME, --FLAG, env:NAME or arg:KEY before the ="
            )
        is_known = given.target == Target.CONSTANT and self._script
        if is_known and (count := self._constants.check(given.name, given.value)) > 1:
            self.warnings.append(
                f"the script assigns {given.name} {count} times, and {option} replaces all:"
                " rename those that should stay"
            )
        return given

    def _is_only_a_constant(self, name: str) -> bool:
        word = re.escape(name).replace("_", "[-_]").encode()
        declared = rb"""["']--?%s["'=]|(DEFINE_\w+|add_\w*flag)\(\s*["']%s["']""" % (word, word)
        declared += rb"|FLAGS\.%s\b" % word
        if not self._script or any(re.search(declared, source) for source in self._sources):
            return False
        return name in self._constants

    def _refuse_without_arguments(self, name: str) -> None:
        if self._script and not any(map(_OF_ARGUMENTS.search, self._sources)):
            raise Error(
                f"{self._script.name} would never read {name}, since it takes no flags and has no"
                f" such constant: write `{name} = ...` at its top level, and use that name below."
                f" {self._constants.describe()}. If a library parses the flag, give"
                f" --sweep=--{name}=..."
            )

    @functools.cached_property
    def _sources(self) -> list[bytes]:
        """The script's, and those of the project's modules that it imports."""
        assert self._folder
        assert self._script
        return import_analysis.texts(self._folder, self._script)

    @functools.cached_property
    def _constants(self) -> Constants:
        assert self._script
        return Constants(self._script.name, self._sources[0])
