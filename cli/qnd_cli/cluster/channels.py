"""`exec` and `portforward`: byte streams that share one WebSocket, told apart by a first byte."""

import contextlib
import io
import json
from collections.abc import Iterator, Sequence
from typing import Any

import websocket
from kubernetes.stream.ws_client import create_websocket

from qnd_api.resources import PODS
from qnd_cli.cluster.api import Api, ApiError, explain

_STDIN, _STDOUT, _STDERR, _OUTCOME = range(4)
_MAX_ERROR_BYTES = 2000


class Channels:
    def __init__(self, api: Api, pod: str, part: str, query: Sequence[tuple[str, str]]) -> None:
        path = api.path(PODS, pod, part)
        url = api.url(path, query).replace("http", "ws", 1)
        headers = api.headers() | {"sec-websocket-protocol": "v4.channel.k8s.io"}
        try:
            self._socket = create_websocket(api.config, url, headers)
        except websocket.WebSocketBadStatusException as error:
            raise explain(error.status_code, error.resp_body or b"", path) from None
        except (websocket.WebSocketException, OSError) as error:
            raise ApiError(0, f"cannot reach pod {pod}: {error}") from None

    def send(self, channel: int, data: bytes) -> bool:
        """False if the other side has gone."""
        try:
            self._socket.send_binary(bytes([channel]) + data)
        except (websocket.WebSocketException, OSError):
            return False
        return True

    def __iter__(self) -> Iterator[tuple[int, bytes]]:
        with contextlib.suppress(websocket.WebSocketException, OSError):
            while (frame := self._socket.recv_data())[0] != websocket.ABNF.OPCODE_CLOSE:
                if len(frame[1]) > 1:
                    yield frame[1][0], frame[1][1:]

    def close(self) -> None:
        self._socket.abort()
        self._socket.shutdown()


class Exec(io.RawIOBase):
    """A shell script in a pod. Reading gives its standard output."""

    def __init__(self, api: Api, pod: str, script: str, *, takes_input: bool = False) -> None:
        query = [("command", word) for word in ("sh", "-c", script)]
        query += [("stdout", "true"), ("stderr", "true"), ("stdin", str(takes_input).lower())]
        self._channels = Channels(api, pod, "exec", query)
        self._frames = iter(self._channels)
        self._unread = self._errors = self._outcome = b""

    def send(self, data: bytes) -> bool:
        return self._channels.send(_STDIN, data)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._unread and (frame := next(self._frames, None)):
            channel, data = frame
            if channel == _STDOUT:
                self._unread = data
            elif channel == _STDERR:
                self._errors = (self._errors + data)[-_MAX_ERROR_BYTES:]
            elif channel == _OUTCOME:
                self._outcome += data
        size = min(len(buffer), len(self._unread))
        buffer[:size], self._unread = self._unread[:size], self._unread[size:]
        return size

    def failure(self) -> str | None:
        """Wait for the script's end. If it failed, why."""
        self.readall()
        self._channels.close()
        outcome = json.loads(self._outcome or b'{"message": "the connection broke"}')
        if outcome.get("status") == "Success":
            return None
        return " ".join(self._errors.decode(errors="replace").split()) or outcome["message"]
