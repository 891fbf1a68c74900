"""IPython's shell, for a job that nobody watches."""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import traceback
import warnings
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from IPython.core.compilerop import CachingCompiler
from IPython.core.error import UsageError as MagicError
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from qnd.fit.notebook import display
from qnd.process import logs, main_module
from qnd.process.errors import QndError, ScriptError
from qnd_api import notebooks, variables
from qnd_api.notebooks import Cell

# These are about a notebook's page, or start a server that nobody would see.
_PAGE_MAGICS = ("matplotlib", "tensorboard", "tensorflow_version", "autosave", "gui", "debug")
_CONDA_MAGICS = ("conda", "mamba", "micromamba")
_HOSTED_FOLDERS = ("/content/", "/kaggle/")


def run(cells: Sequence[Cell], edit: main_module.Edit | None = None) -> None:
    """Until one raises. Its error then has a last note that says where."""
    config = Config(HistoryManager={"enabled": False})
    shell = _JobShell.instance(
        config=config,
        user_module=main_module.new_module(),
        ipython_dir=tempfile.mkdtemp(dir=os.environ[variables.SCRATCH]),
        compiler_class=_CellCompiler,
        display_pub_class=display.FilePublisher,
        displayhook_class=display.LastValueHook,
        display_page=True,
    )
    if edit:
        shell.ast_transformers.append(SimpleNamespace(visit=edit))
    warnings.filterwarnings("ignore", "To exit: use")
    if importlib.util.find_spec("matplotlib"):
        shell.enable_matplotlib("inline")
    figures = Path(display.FOLDER).absolute()
    for cell in cells:
        shell.display_pub.begin(figures, cell.number)
        if error := shell.run_one(cell):
            if not cell.may_raise or isinstance(error, QndError | SystemExit):
                raise _explained(error, cell)
            traceback.print_exception(error, limit=0)


class _CellCompiler(CachingCompiler):  # type: ignore[misc]
    cell: Cell

    def get_code_name(self, raw_code: str, transformed_code: str, number: int) -> str:
        return f"<{self.cell}>"


class _JobShell(InteractiveShell):  # type: ignore[misc]
    _error: BaseException | None

    def run_one(self, cell: Cell) -> BaseException | None:
        self.compile.cell, self._error = cell, None
        self.run_cell(cell.text, store_history=True)
        return self._error

    def transform_cell(self, raw_cell: str) -> str:
        """With each line where the notebook has it."""
        blank = "\n" * int(self.compile.cell.lines_before(raw_cell))
        return blank + str(super().transform_cell(raw_cell))

    def showtraceback(self, *_: Any, **__: Any) -> None:
        """Also for an error that a magic such as `%%time` would only show."""
        self._error = self._error or sys.exception()

    showsyntaxerror = showindentationerror = showtraceback

    def ask_exit(self) -> None:
        raise SystemExit

    def enable_gui(self, gui: str | None = None) -> None:
        pass

    def init_virtualenv(self) -> None:
        """It would add the packages of the shell's virtual environment to this Python's."""

    def system(self, cmd: str) -> None:
        command = notebooks.without_installs(self.var_expand(cmd, depth=1))
        sys.stdout.flush()
        self.user_ns["_exit_code"] = subprocess.call(
            command, shell=True, executable=shutil.which("bash"), stdin=subprocess.DEVNULL
        )

    def getoutput(self, cmd: str, split: bool = True, depth: int = 0) -> Any:
        return super().getoutput(notebooks.without_installs(cmd), split, depth + 1)

    def run_line_magic(self, magic_name: str, line: str, _stack_depth: int = 1) -> Any:
        if magic_name in ("pip", "uv"):
            return self.system(f"{magic_name} {line}")
        if magic_name in _CONDA_MAGICS:
            raise MagicError(f"%{magic_name} would change this machine: use %pip, or an --image")
        is_for_a_page = magic_name.endswith("load_ext") and line.strip() in _PAGE_MAGICS
        if magic_name == "tensorboard":
            logs.say_once("%tensorboard is left out: `qnd tensorboard` shows a job's curves")
        if is_for_a_page or magic_name in _PAGE_MAGICS:
            return None
        return super().run_line_magic(magic_name, line, _stack_depth + 1)

    def run_cell_magic(self, magic_name: str, line: str, cell: str) -> Any:
        if magic_name in notebooks.SHELL_MAGICS:
            cell = notebooks.without_installs(cell)
        # Colab's name for it.
        return super().run_cell_magic("bash" if magic_name == "shell" else magic_name, line, cell)


def _explained(error: BaseException, cell: Cell) -> BaseException:
    if isinstance(error, SystemExit):
        return error
    place = _place_of(error, cell)
    if isinstance(error, QndError):
        error.args = (f"{place}: {error}",)
    elif isinstance(error, MagicError):
        return ScriptError(f"{place}: {error}")
    elif isinstance(error, SyntaxError) and error.filename == f"<{cell}>":
        return ScriptError(f"{place}: {type(error).__name__}: {error.msg}")
    elif advice := _advice_on(error):
        return ScriptError(f"{place}: {error}: {advice}")
    else:
        error.add_note(place)
    return error


def _advice_on(error: BaseException) -> str | None:
    if isinstance(error, ModuleNotFoundError) and error.name:
        install = "add a line `%pip install PACKAGE` to the notebook, or give --requirements"
        return notebooks.hosted_advice(error.name) or install
    if isinstance(error, OSError) and str(error.filename).startswith(_HOSTED_FOLDERS):
        return "only Colab or Kaggle has that folder: use a relative path, or --data on a cluster"
    if isinstance(error, EOFError) and str(error) == "EOF when reading a line":
        return "nobody can answer a job, so write the answer in the notebook"
    return None


def _place_of(error: BaseException, cell: Cell) -> str:
    """The innermost line that is the notebook's. It may be in a function of an earlier cell."""
    frames = [
        (frame.f_code.co_filename, frame.f_code.co_name, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    if isinstance(error, SyntaxError):
        frames.append((error.filename or "", "<module>", error.lineno or 1))
    for file, function, line in reversed(frames):
        if file.startswith(f"<{cell.notebook}, cell "):
            return f"{file[1:-1]}, line {line}"
        if file.startswith("<timed") and function == "<module>":
            return f"{cell}, line {line}"
    return str(cell)
