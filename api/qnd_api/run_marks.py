"""What all tasks under one `qnd run` are to know, as empty files in a folder that they share."""

import os
from pathlib import Path

from qnd_api import variables

# The leader has stopped in the debugger, so from now on a pause is no stall.
DEBUGGED = "debugged"
# The job has been told to stop, so a leader that goes is no fault.
STOPPING = "stopping"


def mark(name: str, folder: str | Path) -> None:
    Path(folder, name).touch()


def is_marked(name: str) -> bool:
    folder = os.environ.get(variables.RUN_FOLDER)
    return bool(folder and os.path.exists(os.path.join(folder, name)))
