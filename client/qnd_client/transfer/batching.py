"""What `push` and `pull` share: they move files in batches, and repeat one that broke off."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import tenacity

from qnd_api.errors import Error
from qnd_api.kube.protocol import ApiError
from qnd_client import console

CHUNK_BYTES = 256 * 1024
# A batch lies beside the files that it replaces until it is whole, so it needs this much room.
BATCH_BYTES = 128 * 1024 * 1024
BATCH_FILES = 2000
_PAUSES = (0, 2, 5, 10)

T = TypeVar("T")


def batches(files: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    batch: list[T] = []
    size = 0
    for file in files:
        if batch and (size + size_of(file) > BATCH_BYTES or len(batch) == BATCH_FILES):
            yield batch
            batch, size = [], 0
        batch.append(file)
        size += size_of(file)
    if batch:
        yield batch


def reconnecting(action: Callable[..., T], *arguments: object) -> T:
    def warn(state: tenacity.RetryCallState) -> None:
        console.warn(f"{state.outcome and state.outcome.exception()}; trying again")

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda e: isinstance(e, ApiError) and e.may_pass),
        wait=tenacity.wait_chain(*map(tenacity.wait_fixed, _PAUSES)),
        stop=tenacity.stop_after_attempt(len(_PAUSES) + 1),
        before_sleep=warn,
        reraise=True,
    )(action, *arguments)


@contextmanager
def repeatable(verb: str) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if not error.may_pass:
            raise
        raise Error(f"{error.message}; no file is half written, so {verb} again") from None
