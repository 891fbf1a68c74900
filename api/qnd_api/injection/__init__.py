"""`spec.injectRuntime`: brings qnd from the trainer image into an image that has none.

An init container copies it to a volume, and the task's command starts through `enter.py` there.
"""

from collections.abc import Sequence

from qnd_api.supervision import is_python

MODULE = __name__
PATH = "/qnd/runtime"


def python_of(command: Sequence[str]) -> str:
    """Debian's and Ubuntu's Pythons have no other name than python3."""
    return command[0] if is_python(command[0]) and command[0] != "python" else "python3"


def entering(command: Sequence[str]) -> list[str]:
    return [python_of(command), f"{PATH}/enter.py", *command]
