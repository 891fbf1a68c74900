"""Mistakes, which the command shows without a traceback."""


class Error(Exception):
    """Something that the user can put right. The message says what, and how."""

    # The command's. 1 is kept for a job that failed.
    exit_code = 2

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.message = message


class TimedOutError(Error):
    """A wait took longer than its timeout. The job goes on."""

    exit_code = 3
