"""Submit, follow and fetch qnd jobs from Python, on a cluster or as processes on this machine.

    job = qnd_client.submit("train.py", fit=True, workers=2, args=["--rate", "0.01"])
    print(job.wait().metrics)
    job.pull("model")

Keyword arguments are the command's options. A mistake raises `Error`, and nothing exits.
"""

# ruff: noqa: F403, F405
import importlib
from typing import TYPE_CHECKING, Any

from qnd_api.errors import Error, TimedOutError

if TYPE_CHECKING:
    from qnd_client.functions import *

__all__ = [
    "Error",
    "Job",
    "Row",
    "Status",
    "Sweep",
    "TimedOutError",
    "compare",
    "doctor",
    "dry_run",
    "get",
    "get_sweep",
    "list_jobs",
    "logs",
    "pull",
    "push",
    "run",
    "submit",
]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that the command's `--help` stays quick.
    if name in __all__:
        return getattr(importlib.import_module("qnd_client.functions"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
