"""The user's script and its arguments."""

import functools
import hashlib
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from qnd.process import main_module
from qnd.process.errors import UsageError
from qnd.process.supervisor_link import SCRATCH_PREFIX
from qnd.script import values
from qnd_api import assignments, notebooks
from qnd_api.errors import Error

_USAGE = "python -m qnd.fit SCRIPT [ARGUMENTS], or python -m qnd.fit -m MODULE [ARGUMENTS]"


@dataclass(frozen=True)
class Script:
    name: str
    arguments: Sequence[str]
    is_module: bool
    # Only a notebook has any.
    cells: Sequence[notebooks.Cell] = ()
    assigned: Sequence[assignments.Assignment] = field(
        default_factory=lambda: assignments.given(os.environ)
    )

    @classmethod
    def parse(cls, words: Sequence[str]) -> "Script":
        words = words[list(words[:1]) == [assignments.MARK] :]
        is_module = list(words[:1]) == ["-m"]
        if len(words) <= is_module or words[is_module].startswith("-"):
            raise UsageError(f"give the script to run: {_USAGE}")
        name, *arguments = words[is_module:]
        if not (is_module or os.path.isfile(name)):
            raise UsageError(f"cannot read {name}: no such file")
        if is_module or not notebooks.is_notebook(name):
            return cls(name, arguments, is_module)
        try:
            return cls(name, arguments, is_module, notebooks.read_cells(Path(name)))
        except Error as error:
            raise UsageError(error.message) from None

    def source(self) -> bytes:
        if self.cells:
            return notebooks.source_of(self.cells)
        path = Path(f"{self.name.replace('.', '/')}.py" if self.is_module else self.name)
        return path.read_bytes() if path.is_file() else b""

    def digest(self) -> str:
        # `qnd run` copies data from a store to another folder each time.
        arguments = re.sub(rf"{SCRATCH_PREFIX}\w+", "", repr(self.arguments))
        arguments += "".join(f"\0{each}" for each in self.assigned if not each.word)
        return hashlib.sha256(self.source() + arguments.encode()).hexdigest()

    def run(self, path: str) -> None:
        """`path` is where the script is, or the folder that a module is found from."""
        sys.argv = [self.name, *self.arguments]
        sys.path[0] = path if self.is_module else os.path.dirname(path)
        source = functools.partial(values.source_of_module, self.name)
        with values.applied(self.name, source if self.is_module else self.source) as edit:
            if self.is_module:
                main_module.run_module(self.name, edit)
            elif self.cells:
                self._run_cells(Path(path).parent, edit)
            else:
                main_module.run_path(path, edit)

    def _run_cells(self, folder: Path, edit: main_module.Edit | None) -> None:
        from qnd.fit.notebook import shell

        if folder.is_relative_to(Path.cwd()):  # As Jupyter does, unless that leaves the overlay.
            os.chdir(folder)
        shell.run(self.cells, edit)
