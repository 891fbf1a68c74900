"""The command line and the environment of a task whose program qnd starts itself."""

import re
from collections.abc import Mapping, Sequence

from qnd_api import fit, notebooks

_SUPERVISOR = ["-P", "-m", "qnd.host"]
# Python's own options, of which -W and -X take a value.
_OPTION = re.compile(r"-[bBdEIOPqRsSuv]+|-[WX].*")
_PROGRAMS = (".py", notebooks.SUFFIX)


def is_python(program: str) -> bool:
    return bool(re.fullmatch(r"(.*/)?python[0-9.]*", program))


def run_by(module: str, command: list[str], args: list[str]) -> dict[str, list[str]] | None:
    """The fields of a container in which a module runs the script. None if it has no script."""
    words = [*command, *args]
    if not command or (start := _program_start(words)) is None:
        return None
    changed = {"command": [*words[:start], "-m", module, *command[start:]]}
    return changed | {"args": words[start:]} if start > len(command) else changed


def _program_start(words: list[str]) -> int | None:
    if not is_python(words[0]):
        return None
    start = 1
    while start < len(words) and _OPTION.fullmatch(words[start]):
        start += 2 if words[start] in ("-W", "-X") else 1
    match words[start:]:
        case ["-m", _, *_]:
            return start
        case [script, *_] if script.endswith(_PROGRAMS) and not script.startswith("-"):
            return start
    return None


def supervised(command: Sequence[str]) -> list[str]:
    """The command under a supervisor, which runs on the same Python if the command names one."""
    return [command[0] if is_python(command[0]) else "python", *_SUPERVISOR, *command]


def is_supervised(argv: Sequence[str]) -> bool:
    return list(argv[1 : 1 + len(_SUPERVISOR)]) == _SUPERVISOR


def environment(argv: Sequence[str], env: Mapping[str, str]) -> dict[str, str]:
    """With what the trainer would set for itself, too late for a process that is forked."""
    hashing = {"PYTHONHASHSEED": "0"} if fit.runs_fit({"command": argv}) else {}
    return {"TF_CPP_MIN_LOG_LEVEL": "3", **hashing, **env}
