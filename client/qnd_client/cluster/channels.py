"""`exec` and `portforward`: byte streams that share one WebSocket, told apart by a first byte."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import websocket
from kubernetes.stream.ws_client import websocket_proxycare

from qnd_api.kube.protocol import ApiError
from qnd_api.kube.resources import PODS
from qnd_client.cluster.api import Api
from qnd_client.cluster.http import explain

STDIN, STDOUT, STDERR, OUTCOME, RESIZE = range(5)
_V4, _V5 = "v4.channel.k8s.io", "v5.channel.k8s.io"


class Channels:
    def __init__(
        self,
        api: Api,
        pod: str,
        part: str,
        query: Sequence[tuple[str, str]],
        *,
        closes: bool = False,
    ) -> None:
        """One that `closes` asks for the newer protocol, in which standard input can end."""
        path, credentials = api.path(PODS, pod, part), api.credentials
        config = credentials.config
        url = api.client.url(path, query).replace("http", "ws", 1)
        try:
            # The library turns TCP keep-alive on.
            self._socket: Any = websocket.create_connection(
                url,
                timeout=api.patience,
                header=credentials.headers()
                | {"sec-websocket-protocol": f"{_V5}, {_V4}" if closes else _V4},
                sslopt={
                    "context": credentials.ssl_context,
                    "server_hostname": credentials.server_name,
                },
                **(websocket_proxycare({}, config, url, None) if config.proxy else {}),
            )
        except websocket.WebSocketBadStatusException as error:
            raise explain(error.status_code, error.resp_body or b"", path) from None
        except (websocket.WebSocketException, OSError) as error:
            raise ApiError(0, f"cannot reach pod {pod}: {error}") from None

    @property
    def can_close(self) -> bool:
        return bool(self._socket.getheaders().get("sec-websocket-protocol") == _V5)

    def send(self, channel: int, data: bytes) -> bool:
        """False if the other side has gone."""
        try:
            self._socket.send_binary(bytes([channel]) + data)
        except websocket.WebSocketTimeoutException:
            self._socket.abort()  # Half a frame may be out, so nothing can follow it.
            return False
        except (websocket.WebSocketException, OSError):
            return False
        return True

    def __iter__(self) -> Iterator[tuple[int, bytes]]:
        """Until the other side has gone."""
        with contextlib.suppress(websocket.WebSocketException, OSError):
            while (frame := self._receive())[0] != websocket.ABNF.OPCODE_CLOSE:
                if frame[0] == websocket.ABNF.OPCODE_BINARY and len(frame[1]) > 1:
                    yield frame[1][0], frame[1][1:]

    def _receive(self) -> tuple[int, bytes]:
        try:
            kind, data = self._socket.recv_data(control_frame=True)
        except websocket.WebSocketTimeoutException:
            # A load balancer counts this as traffic, and only a dead connection gives no answer.
            self._socket.ping()
            kind, data = self._socket.recv_data(control_frame=True)
        return kind, data

    def close(self) -> None:
        self._socket.abort()
        self._socket.shutdown()
