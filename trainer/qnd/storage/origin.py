"""`origin.json`: what has made an output, for each run that differed from the one before."""

import functools
import json
import os
import platform
import shlex
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from qnd.contracts.cluster import Cluster
from qnd.process import logs, notebook
from qnd.process.errors import UserError
from qnd.storage.records import RecordFile
from qnd_api import topology, variables

# A file of another format is left as it is, and is no reason to stop.
_FILE = RecordFile("origin.json", format=None, indent=1)
_FORMAT = 1
# A job adds these, and they differ from one start to the next.
_ADDED = tuple(f"--{flag}=" for flag in (*topology.FLAGS, "output_dir", "num_cores"))


def record(folder: str, cluster: Cluster, arguments: Sequence[str] | None = None) -> None:
    """For the leader, before it writes anything else."""
    words = [*sys.argv[:1], *notebook.command_line()] if arguments is None else arguments
    run: dict[str, Any] = {
        "arguments": [word for word in words[1:] if not word.startswith(_ADDED)],
        "program": os.path.basename(words[0]) if words else "",
        "tasks": dict(Counter(task.role for task in cluster.addresses or [cluster.task])),
        "versions": versions(),
    }
    with suppress(TypeError, ValueError):
        run |= json.loads(os.environ.get(variables.ORIGIN, "{}"))
    if path := os.environ.get(variables.REQUIREMENTS):
        run["requirements"] = json.loads(Path(path).read_bytes())
    if not (stored := _read(folder)):
        return
    last = {key: value for key, value in (stored["runs"] or [{}])[-1].items() if key != "time"}
    if run == last:
        return
    if (before := last.get("sweep")) and (now := run.get("sweep")) and before != now:
        raise UserError(
            f"{folder} is the output of another sweep's job, with {_flags(before)} and not "
            f"{_flags(now)}: give this sweep another --name, or start again with --fresh"
        )
    if last and last["arguments"] != run["arguments"]:
        logs.say(
            f"{folder} was last run with other arguments: {shlex.join(last['arguments']) or 'none'}"
        )
    stored["runs"].append({"time": datetime.now(UTC).isoformat(timespec="seconds"), **run})
    _FILE.write(folder, stored)


def versions_in(folder: str) -> list[dict[str, str]]:
    """Of each run so far."""
    return [run["versions"] for run in (_read(folder) or {}).get("runs", ())]


def _read(folder: str) -> dict[str, Any] | None:
    """None if the file is the user's own, or a later release's."""
    stored = _FILE.read(folder) or {"format": _FORMAT, "runs": []}
    return stored if isinstance(stored, dict) and stored.get("format") == _FORMAT else None


def _flags(setting: dict[str, str]) -> str:
    return " ".join(f"--{flag}={value}" for flag, value in setting.items())


@functools.cache
def versions() -> dict[str, str]:
    found = {
        "python": platform.python_version(),
        "tensorflow": tf.__version__,
        "keras": keras.__version__,
    }
    with suppress(metadata.PackageNotFoundError):
        found["qnd"] = metadata.version("tfqnd")
    return found
