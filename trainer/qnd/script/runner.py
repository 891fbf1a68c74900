"""`python -m qnd.script`, which a job puts before a program that is no `--fit` script."""

import functools
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from qnd.process import exits, main_module
from qnd.process.errors import QndError, UsageError
from qnd.script import values


def main(words: Sequence[str]) -> None:
    try:
        _run(words)
    except QndError as error:
        exits.fail(error)
    except BaseException:
        main_module.hide_own_frames()
        raise


def _run(words: Sequence[str]) -> None:
    match words:
        case ["-m", module, *arguments]:
            sys.argv = ["-m", *arguments]
            with values.applied(module, functools.partial(values.source_of_module, module)) as edit:
                main_module.run_module(module, edit)
        case [script, *_] if not script.startswith("-"):
            if not os.path.isfile(script):
                raise UsageError(f"cannot read {script}: no such file")
            sys.argv = list(words)
            if not sys.flags.safe_path:
                sys.path[0] = os.path.dirname(os.path.realpath(script))
            with values.applied(script, Path(script).read_bytes) as edit:
                main_module.run_path(os.path.abspath(script), edit)
        case _:
            raise UsageError(
                "a constant can be set only where the command is `python SCRIPT.py` or"
                " `python -m MODULE`: give the Python script itself, or set env:NAME"
            )
