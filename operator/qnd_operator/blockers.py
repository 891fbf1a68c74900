"""Refusals by the API server that only a user can lift, and that a job's status should show."""

import re

from qnd_api.kube.protocol import ApiError
from qnd_api.status import Lack
from qnd_api.tasks import Cause


class BlockedError(Exception):
    def __init__(self, cause: Cause) -> None:
        super().__init__(cause.message)
        self.cause = cause
        self.lack: Lack | None = None


def name_taken(kind: str, name: str) -> BlockedError:
    advice = "waiting for it to go; delete it, or rename the job"
    return BlockedError(Cause("NameTaken", f"{kind} {name} is not this job's: {advice}"))


def explain(error: ApiError, kind: str, name: str) -> Exception:
    """The blocker behind a failed write, or the error itself if a retry may cure it."""
    message = str(error)
    if error.code == 403 and "quota" in message:
        detail = message.partition("is forbidden: ")[2] or message
        return BlockedError(Cause("QuotaExceeded", f"{kind} {name}: {detail}"))
    if error.code in (400, 403, 413, 422) or "failed calling webhook" in message:
        detail = re.sub(r'^\S+ "[^"]+" is (forbidden|invalid): ', "", message)
        return BlockedError(Cause("AdmissionRefused", f"{kind} {name} was refused: {detail}"))
    return error
