"""How both ends of a connection between tasks prove that they have the job's secret."""

import hmac
import secrets
from collections.abc import Callable, Generator
from contextlib import suppress

# For a peer whose Python is busy. A stranger holds a connection no longer.
PATIENCE_SECONDS = 10.0
_BYTES = 32


class StrangerError(ConnectionError):
    """The other end does not have the secret."""


def steps(key: str, *, is_caller: bool) -> Generator[tuple[bytes, int], bytes, None]:
    """Yields what to send and how much to read. Whoever was called shows nothing to a stranger."""
    own = secrets.token_bytes(_BYTES)
    theirs = yield own, _BYTES
    challenge, secret = own + theirs if is_caller else theirs + own, key.encode(errors="replace")
    callers, answerers = (hmac.digest(secret, end + challenge, "sha256") for end in (b"c", b"a"))
    shown = yield callers if is_caller else b"", _BYTES
    if not hmac.compare_digest(shown, answerers if is_caller else callers):
        raise StrangerError
    yield b"" if is_caller else answerers, 0


def prove(
    key: str, send: Callable[[bytes], object], receive: Callable[[int], bytes], *, is_caller: bool
) -> None:
    own = steps(key, is_caller=is_caller)
    with suppress(StopIteration):
        message, count = next(own)
        while True:
            send(message)
            message, count = own.send(receive(count))
