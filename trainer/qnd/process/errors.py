"""Failures that qnd can explain. A command prints their message, and no traceback."""

import re
from typing import Any

from qnd_api import exit_codes


class ScriptError(Exception):
    """An error of the script's own, whose message says all. Its files count as after any other."""


class QndError(Exception):
    exit_code = exit_codes.FAILURE

    @property
    def is_transient(self) -> bool:
        return self.exit_code == exit_codes.TRANSIENT


class UserError(QndError):
    """A mistake in the user's flags, files or functions."""


class UsageError(UserError):
    """A mistake on the command line or in TF_CONFIG."""

    exit_code = exit_codes.USAGE


class NanError(UserError):
    def __init__(self, what: str, step: int) -> None:
        super().__init__(
            f"{what} became NaN by step {step}: lower the learning rate, "
            "and check the data and any log or division in the model"
        )


class PeerLostError(QndError):
    """Another task went away. A new attempt may well succeed."""

    exit_code = exit_codes.TRANSIENT

    def __init__(self, task: object, peer: object = "a peer", how: str = "") -> None:
        super().__init__(f"{task} lost {peer}{how}")


class StalledError(QndError):
    """The work has stopped advancing. A new attempt may well succeed."""

    exit_code = exit_codes.TRANSIENT


class StorageError(QndError):
    """A file cannot be read or written, and nothing is known to be wrong with its content."""


class DiskFullError(StorageError):
    """There is no room for a file."""


class StorageOutageError(StorageError):
    """The storage itself has failed. A new attempt may well succeed."""

    exit_code = exit_codes.TRANSIENT


def describe_op_error(error: Any) -> str:
    """The one line of a `tf.errors.OpError` that says what happened, without its stacks."""
    text = re.sub(r"\{\{[^}]*\}\} ?", "", str(error.message).partition("Original stack trace")[0])
    lines = [line for line in text.splitlines() if line.strip() and not line[0].isspace()]
    noise = ("Graph execution", "Detected at", "Node: ", "Errors may", "Input Source", "Additional")
    return next((line for line in lines if not line.startswith(noise)), type(error).__name__)[:300]
