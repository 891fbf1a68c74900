"""What a leader and its evaluator tell each other about checkpoints, through the output folder.

The leader marks a checkpoint, and keeps it until the evaluator has taken the marker off.
"""

import os
import re
import time

from qnd.storage import files
from qnd.storage.checkpoints import Checkpoints

# The evaluator must evaluate one that is requested, and may pass over one that is offered.
REQUESTED, OFFERED = "requested", "offered"
_MARKER = re.compile(rf"model\.ckpt-([0-9]+)\.({REQUESTED}|{OFFERED})")
_HEARTBEAT = ".qnd-evaluating"


def add(checkpoints: Checkpoints, step: int, kind: str) -> None:
    files.replace_text(f"{checkpoints.path(step)}.{kind}", "")


def pending(checkpoints: Checkpoints) -> set[tuple[int, str]]:
    matches = map(_MARKER.fullmatch, files.names(checkpoints.folder))
    return {(int(match[1]), match[2]) for match in matches if match}


def remove(checkpoints: Checkpoints, step: int, kind: str) -> None:
    files.remove(f"{checkpoints.path(step)}.{kind}")


def write_heartbeat(folder: str) -> None:
    files.replace_text(os.path.join(folder, _HEARTBEAT), str(time.time_ns()))


def read_heartbeat(folder: str) -> bytes | None:
    """It changes while the evaluator works. No clocks are compared."""
    return files.read_bytes(os.path.join(folder, _HEARTBEAT))
