"""Errors that the command shows without a traceback."""

import click


class UserError(click.ClickException):
    """Something that the user can put right. The message says what, and how."""

    # 1 is kept for a job that failed.
    exit_code = 2


class TimedOutError(UserError):
    exit_code = 3
