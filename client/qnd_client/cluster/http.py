"""Sends the command's requests to the API server. Each failure becomes one line."""

import contextlib
import json
import urllib.parse
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tenacity
import urllib3
from kubernetes.client.rest import RESTClientObject

from qnd_api import names
from qnd_api.kube.credentials import Credentials
from qnd_api.kube.protocol import ApiError, ApiRequest, BaseClient, parse_object, refusal
from qnd_api.line_buffer import LineBuffer
from qnd_api.model import Json

_CONNECT_SECONDS = 5
_CONFLICT_TRIES = 8


def retrying(tries: int) -> tenacity.Retrying:
    """Tries again at once while there is no answer."""
    unanswered = tenacity.retry_if_exception(lambda e: isinstance(e, ApiError) and e.code == 0)
    return tenacity.Retrying(
        retry=unanswered, stop=tenacity.stop_after_attempt(tries), reraise=True
    )


def _past_quotas() -> tenacity.Retrying:
    """A new object can conflict only on a quota that others change too. Then nothing is made."""
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(
            lambda e: isinstance(e, ApiError) and e.is_about_a_change
        ),
        stop=tenacity.stop_after_attempt(_CONFLICT_TRIES),
        wait=tenacity.wait_random_exponential(0.05),
        reraise=True,
    )


class BlockingClient(BaseClient[Json, Json | None]):
    def __init__(self, credentials: Credentials, patience: int) -> None:
        self._credentials, self._patience, config = credentials, patience, credentials.config
        # A followed job has a connection for each task.
        config.connection_pool_maxsize, config.keep_alive = 600, True
        self._pool = RESTClientObject(config).pool_manager
        self._pool.connection_pool_kw.update(
            ssl_context=credentials.ssl_context, ca_certs=None, cert_file=None, key_file=None
        )
        urllib3.disable_warnings()

    def url(self, path: str, query: Mapping[str, str] | Sequence[tuple[str, str]]) -> str:
        return f"{self._credentials.server}{path}?{urllib.parse.urlencode(query)}"

    def lines(self, path: str, patience: float, /, **query: str) -> Iterator[str]:
        """A streamed answer. `patience` is how long it may be silent."""
        lines = LineBuffer()
        with (
            self._send(ApiRequest("GET", path, query), patience) as response,
            contextlib.closing(response),
        ):
            while chunk := response.read1(65536):
                yield from lines.feed(chunk)
        yield from lines.finish()

    def _json(self, request: ApiRequest) -> Any:
        # The connection may have died while it lay idle. Only a POST must not come twice.
        try:
            for attempt in _past_quotas() if request.method == "POST" else retrying(2):
                with attempt, self._send(request, self._patience) as response:
                    content = response.data
            return parse_object(content, self._credentials.server)
        except ApiError as error:
            if error.code not in request.absent:
                raise

    @contextlib.contextmanager
    def _send(self, request: ApiRequest, patience: float) -> Iterator[Any]:
        try:
            response = self._pool.request(
                request.method,
                self.url(request.path, request.query),
                body=None if request.body is None else json.dumps(request.body),
                headers={"Content-Type": request.content_type, **self._credentials.headers()},
                timeout=urllib3.Timeout(connect=_CONNECT_SECONDS, read=patience),
                retries=False,
                preload_content=False,
            )
            if response.status >= 300:
                raise explain(response.status, response.data, request.path)
            yield response
        except (urllib3.exceptions.HTTPError, OSError) as error:
            self._pool.clear()  # What has cut this connection has likely cut the idle ones too.
            cause = str(error).rpartition("] ")[2].rpartition(": ")[2]
            server = self._credentials.server
            raise ApiError(0, f"cannot reach the cluster at {server}: {cause}") from None


def explain(code: int, content: bytes, path: str) -> ApiError:
    refused = refusal(code, content)
    message = " ".join(refused.message.split())[:1000]
    is_of_a_name = message.startswith(("namespaces", names.PLURAL))
    if code == 404 and names.PLURAL in path and not is_of_a_name:
        message = "qnd's operator is not installed in this cluster: see docs/tasks/install.md"
    elif code == 401:
        message = "the cluster does not accept your credentials: log in again, or check --context"
    elif code == 403 and " cannot " in message:
        message = f"no permission: {message.partition('is forbidden: ')[2] or message}"
    return ApiError(code, message, refused.reason)
