"""What a store's refusal means, in words that name the cause and never hold a key."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

_NO_STORE = "{endpoint} does not answer as an object store does: check {variable}"
_DENIED = "access is denied: let these keys, or this role, list, read, write and delete there"
# The library gives most of these one type, so its text must tell them apart. The first match holds.
_LASTING = {
    "NoSuchBucket|ContainerNotFound": (
        "{endpoint} has no {kind} {bucket}: make it, or check the URL"
    ),
    "InvalidBucketName|InvalidResourceName": "{bucket} cannot be a {kind}'s name: check the URL",
    "RequestTimeTooSkewed": "this machine's clock differs too much from the store's: set it",
    "StorageFull|QuotaExceeded": "the store is full: free some space, or raise its quota",
    "AccessDenied|40[13] (Forbidden|Unauthorized)": _DENIED,
    "[Cc]ertificate": "the certificate of {endpoint} is not trusted: give its CA in SSL_CERT_FILE",
    "InvalidContentType": "{endpoint} does not speak TLS: write http:// in {variable}",
    "501 Not Implemented": "{endpoint} lacks what qnd needs of a store, such as conditional writes",
    "InvalidPath|not parse": "a name there has an empty or an illegal part: rename it",
    "invalid list response|InvalidListResponse": _NO_STORE,
}
_SIGN_IN = re.compile(
    r"latest/api/token|token request|token response|AssumeRoleWithWebIdentity|'az account"
    r"|CryptoProvider|credential error|[Ff]ederated"
)
_STATUS = re.compile(r"status code: (\d{3})[\w ]*")
_PASSING = re.compile(r"408|409|429|5..")
# An upload is unknown if it was completed, and the answer to that was lost.
_PASSING_CODES = ("RequestTimeout", "IncompleteBody", "NoSuchUpload", "InvalidBlockList")
_CODE = re.compile(r"<Code>(\w+)</Code>")
_NETWORK = re.compile(r"dns error|Connection refused|timed out|TimedOut|unreachable|No route")
_PLAINER = {"dns error": "unknown host", "TimedOut": "timed out"}


class StoreError(Exception):
    def __init__(self, message: str, may_pass: bool = False) -> None:
        super().__init__(message)
        self.may_pass = may_pass


class NoKeysError(StoreError):
    """None were given, and the machine's metadata service has none just now."""


class GoneError(Exception):
    """An object was removed or replaced after it had been listed."""


@dataclass(frozen=True, kw_only=True)
class Vocabulary:
    """One cloud's."""

    service: str
    bucket: str = "bucket"
    endpoint_variable: str
    how_to_sign_in: str
    # Like _LASTING, and tried before it.
    causes: Mapping[str, str]


def status_in(error: Exception | str) -> int | None:
    found = _STATUS.search(_without_names(str(error)))
    return int(found[1]) if found else None


def _without_names(text: str) -> str:
    """A file's name must not pass for an error's."""
    return re.sub(r"https?://\S+|<(Key|Resource|Details)>.*?</\1>|path:? \S+", "", text)


def diagnose(
    text: str, cloud: Vocabulary, bucket: str, endpoint: str, *, has_keys: bool
) -> StoreError:
    words, variable = _without_names(text), cloud.endpoint_variable
    status, code, network = _STATUS.search(words), _CODE.search(words), _NETWORK.search(words)
    may_pass = bool(status and _PASSING.fullmatch(status[1]))
    if "/latest/api/token" in text or (not code and _SIGN_IN.search(words)):
        if not has_keys:
            advice = f"{cloud.how_to_sign_in}, or use a service account"
            return NoKeysError(f"no keys were found: {advice}", may_pass=True)
        if may_pass or network:
            return StoreError("the service that gives tokens is away: check the network", True)
        return StoreError(f"the credentials give no token: {cloud.how_to_sign_in}")
    names = {"bucket": bucket, "kind": cloud.bucket, "endpoint": endpoint, "variable": variable}
    for pattern, cause in (*cloud.causes.items(), *_LASTING.items()):
        if re.search(pattern, words):
            return StoreError(cause.format(**names))
    if not status:
        why = _PLAINER.get(network[0], network[0]) if network else "broken connection"
        return StoreError(f"{endpoint} cannot be reached ({why.lower()}): check {variable}", True)
    if may_pass or (code and code[1] in _PASSING_CODES):
        return StoreError(f"{endpoint} answers {(code or status)[1]}: check the store", True)
    if code:
        return StoreError(f"{endpoint} answers {code[1]}: check the URL and {variable}")
    return StoreError(_NO_STORE.format(**names))
