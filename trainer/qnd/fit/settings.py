"""What a job tells its tasks. The command line is the script's, so it comes by the environment."""

import os
from dataclasses import dataclass

from qnd.contracts.config import DEFAULT_STALL_SECS
from qnd.process.errors import UsageError
from qnd.storage import paths
from qnd_api import variables

SAVE_SECS, STALL_SECS, ALL_OUTPUT = "QND_SAVE_SECS", "QND_STALL_SECS", "QND_ALL_OUTPUT"
LAZY_UPDATES, ALWAYS_SPLIT = "QND_LAZY_UPDATES", "QND_ALWAYS_SPLIT"


@dataclass(frozen=True, kw_only=True)
class FitSettings:
    output_dir: str
    # The least time between two saves of a `fit` that goes on.
    save_secs: float | None
    stall_secs: float
    shows_all_output: bool
    lazy_updates: bool
    always_splits: bool
    # Whether it may go on from a run that has finished, or whose script has changed since.
    resumes: bool

    @classmethod
    def from_environment(cls) -> "FitSettings":
        folder = os.environ.get(variables.OUTPUT_DIR) or "output"
        is_url = paths.check_scheme(folder, variables.OUTPUT_DIR)
        stall_secs = _seconds(STALL_SECS)
        return cls(
            output_dir=folder if is_url else os.path.abspath(folder),
            save_secs=_seconds(SAVE_SECS),
            stall_secs=DEFAULT_STALL_SECS if stall_secs is None else stall_secs,
            shows_all_output=_is_on(ALL_OUTPUT),
            lazy_updates=_is_on(LAZY_UPDATES),
            always_splits=_is_on(ALWAYS_SPLIT),
            resumes=_is_on(variables.RESUME),
        )


def _is_on(name: str) -> bool:
    return os.environ.get(name, "").strip().lower() not in ("", "0", "false", "no", "off")


def _seconds(name: str) -> float | None:
    if not (text := os.environ.get(name, "").strip()):
        return None
    if not text.replace(".", "", 1).isdecimal():
        raise UsageError(f"{name}={text} is not a number of seconds")
    return float(text)
