"""The API server's verbs and answers, with no I/O.

The command sends them by blocking, to start quickly, and the operator on an event loop.
"""

import abc
from collections.abc import Mapping
from typing import Generic, NamedTuple, TypeVar, cast

from pydantic_core import from_json

from qnd_api import records
from qnd_api.errors import Error
from qnd_api.model import Json

# An object, or a promise of one.
Reply = TypeVar("Reply")
OptionalReply = TypeVar("OptionalReply")


class ApiError(Error):
    """`code` is the HTTP status, or 0 if there was no answer. `reason` is the server's word."""

    def __init__(self, code: int, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.code, self.reason = code, reason

    @property
    def is_about_a_taken_name(self) -> bool:
        return self.reason == "AlreadyExists"

    @property
    def is_about_a_change(self) -> bool:
        """Another writer came first: to the object, or to a quota that counts it."""
        return self.reason == "Conflict"

    @property
    def may_pass(self) -> bool:
        return self.code in (0, 429) or self.code >= 500


class ApiRequest(NamedTuple):
    method: str
    path: str
    query: Mapping[str, str] = {}
    body: Json | list[Json] | None = None
    # The statuses that mean "no such object", and give None.
    absent: tuple[int, ...] = ()

    @property
    def content_type(self) -> str:
        patch = "json-patch+" if isinstance(self.body, list) else "merge-patch+"
        return f"application/{patch * (self.method == 'PATCH')}json"


class BaseClient(abc.ABC, Generic[Reply, OptionalReply]):
    @abc.abstractmethod
    def _json(self, request: ApiRequest) -> Reply: ...

    def get(self, path: str) -> OptionalReply:
        return cast(OptionalReply, self._json(ApiRequest("GET", path, absent=(404,))))

    def read(self, path: str, **query: str) -> Reply:
        return self._json(ApiRequest("GET", path, query))

    def create(self, path: str, body: Json, **query: str) -> Reply:
        return self._json(ApiRequest("POST", path, query, body))

    def replace(self, path: str, body: Json) -> Reply:
        return self._json(ApiRequest("PUT", path, body=body))

    def patch(self, path: str, change: Json | list[Json]) -> Reply:
        """A merge patch, or a list of JSON Patch operations."""
        return self._json(ApiRequest("PATCH", path, body=change))

    def delete(self, path: str, *, uid: str, force: bool = False) -> OptionalReply:
        """Delete just the object with this UID. None means that it was gone already."""
        options: Json = {"preconditions": {"uid": uid}, "propagationPolicy": "Background"}
        options |= {"gracePeriodSeconds": 0} if force else {}
        request = ApiRequest("DELETE", path, body=options, absent=(404, 409))
        return cast(OptionalReply, self._json(request))


def refusal(code: int, content: bytes) -> ApiError:
    status = records.parse(content) or {}
    message = status.get("message") or content.decode(errors="replace").strip()[:500]
    return ApiError(code, str(message), str(status.get("reason", "")))


def parse_object(content: bytes, server: str) -> Json:
    try:
        return dict(from_json(content))
    except (ValueError, TypeError):
        raise ApiError(0, f"{server} is no Kubernetes API server") from None


def parse_event(line: str) -> tuple[str, Json]:
    """A watch's line, as its type and its object. The type ERROR means: list again."""
    try:
        event = from_json(line)
    except ValueError:
        raise ApiError(0, "the connection to the cluster broke") from None
    return event["type"], event["object"]
