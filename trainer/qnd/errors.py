"""Failures that qnd can explain. A command prints their message, and no traceback."""

from qnd_api import exit_codes


class QndError(Exception):
    exit_code = exit_codes.FAILURE


class UserError(QndError):
    """A mistake in the user's flags, files or functions."""


class UsageError(UserError):
    """A mistake on the command line or in TF_CONFIG."""

    exit_code = exit_codes.USAGE


class PeerLostError(QndError):
    """Another task went away. A new attempt may well succeed."""

    exit_code = exit_codes.TRANSIENT


class StalledError(QndError):
    """The work has stopped advancing. A new attempt may well succeed."""

    exit_code = exit_codes.TRANSIENT
