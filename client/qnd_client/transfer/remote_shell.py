"""Shell scripts that run in a pod."""

import io
import json
import os
import uuid
from typing import Any

from qnd_api.kube.protocol import ApiError
from qnd_client.cluster.channels import OUTCOME, STDERR, STDIN, STDOUT, Channels

_MAX_ERROR_BYTES = 2000
_CHUNK_BYTES = 256 * 1024


class Exec(io.RawIOBase):
    """A running script. Reading gives its standard output."""

    def __init__(self, channels: Channels) -> None:
        self._channels = channels
        self._frames = iter(channels)
        self._unread = self._errors = self._outcome = b""

    def send(self, data: bytes) -> bool:
        """False if it has ended."""
        return self._channels.send(STDIN, data)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._unread and (frame := next(self._frames, None)):
            channel, data = frame
            if channel == STDOUT:
                self._unread = data
            elif channel == STDERR:
                self._errors = (self._errors + data)[-_MAX_ERROR_BYTES:]
            elif channel == OUTCOME:
                self._outcome += data
        size = min(len(buffer), len(self._unread))
        buffer[:size], self._unread = self._unread[:size], self._unread[size:]
        return size

    def run(self, script: str) -> tuple[str, str]:
        """In a running `sh`: a script's output, and its errors in one line. Any bytes survive."""
        mark = uuid.uuid4().hex
        # The errors come after the output, on the same channel, so that none is late.
        wrapped = f"{{ errors=$({{ {script}\n}} 2>&1 >&4 4>&- </dev/null); }} 4>&1\n"
        self.send(os.fsencode(f'{wrapped}printf %s {mark} "$errors" {mark}.\n'))
        heard, end = bytearray(), f"{mark}.".encode()
        while not heard.endswith(end):
            if not (chunk := self.read(_CHUNK_BYTES)):
                raise ApiError(0, f"the helper pod's shell has ended: {self.failure()}")
            heard += chunk
        output, errors, _ = bytes(heard).split(mark.encode())
        return os.fsdecode(output), one_line(errors[:_MAX_ERROR_BYTES])

    def failure(self) -> str | None:
        """Wait for the script's end. If it failed, why. Raises if its end was not heard."""
        self.readall()
        if not self._outcome:
            raise ApiError(0, "the connection to the helper pod broke")
        outcome = json.loads(self._outcome)
        if outcome.get("status") == "Success":
            return None
        return one_line(self._errors) or outcome["message"]

    def close(self) -> None:
        self._channels.close()
        super().close()


def one_line(errors: bytes) -> str:
    return " ".join(errors.decode(errors="replace").split())
