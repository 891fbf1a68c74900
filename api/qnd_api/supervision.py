"""The command line and the environment of a task that restarts in place."""

import re
from collections.abc import Mapping, Sequence

from qnd_api import fit

_SUPERVISOR = ["-P", "-m", "qnd.host"]


def is_python(program: str) -> bool:
    return bool(re.fullmatch(r"(.*/)?python[0-9.]*", program))


def supervised(command: Sequence[str]) -> list[str]:
    """The command under a supervisor, which runs on the same Python if the command names one."""
    return [command[0] if is_python(command[0]) else "python", *_SUPERVISOR, *command]


def is_supervised(argv: Sequence[str]) -> bool:
    return list(argv[1 : 1 + len(_SUPERVISOR)]) == _SUPERVISOR


def environment(argv: Sequence[str], env: Mapping[str, str]) -> dict[str, str]:
    """With what the trainer would set for itself, too late for a process that is forked."""
    hashing = {"PYTHONHASHSEED": "0"} if fit.runs_fit({"command": argv}) else {}
    return {"TF_CPP_MIN_LOG_LEVEL": "3", **hashing, **env}
