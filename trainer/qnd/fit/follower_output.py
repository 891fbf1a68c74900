"""A follower prints what its leader prints, so its output is shown only if it fails."""

import os
from contextlib import suppress
from pathlib import Path

from qnd.fit.settings import ALL_OUTPUT
from qnd.process import logs

_FILE = "output"
_STREAMS = (1, 2)
_SHOWN_BYTES = 16 * 1024


def hold_back(scratch: Path, *, says_so: bool) -> None:
    """In the script's process, for good. qnd's own lines are still shown."""
    if says_so:
        logs.say(f"this task's output is shown only if it fails, or with {ALL_OUTPUT}=1")
    logs.print_to(os.fdopen(os.dup(1), "w"))
    with (scratch / _FILE).open("ab") as file:
        for stream in _STREAMS:
            os.dup2(file.fileno(), stream)


def show(scratch: Path) -> None:
    with suppress(FileNotFoundError), (scratch / _FILE).open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _SHOWN_BYTES))
        os.write(2, file.read())
