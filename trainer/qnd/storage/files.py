"""Reading and writing where storage can fail. An error never passes for a missing file.

Local files go through Python, since TensorFlow takes a folder that it cannot read for none.
A store's URL goes through `bucket`, and any other URL through TensorFlow.
"""

import errno
import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeVar

import tensorflow as tf

from qnd.process import logs, network, supervisor_link, watchdog
from qnd.process.errors import (
    DiskFullError,
    QndError,
    StorageError,
    StorageOutageError,
    describe_op_error,
)
from qnd.storage import background, bucket, fence
from qnd_api import stores
from qnd_api.stores.client import PIECE_BYTES

T = TypeVar("T")

# Outlasts a file server's failover, and ends well before a stall would be declared.
RETRY_SECONDS = 60.0
_RETRY_POLL_SECONDS = 0.5
UNFINISHED = "unfinished-"
# A SavedModel counts once it has this file.
MODEL_GRAPH = "saved_model.pb"
ERRORS = (OSError, tf.errors.OpError)
# TensorFlow and HDF5 keep only the text of an errno.
_FULL = tuple(map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)))
# These are about the path itself, so no wait helps.
_WRONG_PATH = tuple(
    os.strerror(getattr(errno, name))
    for name in ("ENOTDIR", "EISDIR", "EEXIST", "ENAMETOOLONG", "EINVAL", "EILSEQ")
)
_LASTING = (
    *_WRONG_PATH,
    *map(os.strerror, (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTSUP)),
)
# Leaves room for what TensorFlow appends, within the 255 bytes of a name.
_LONGEST_UNFINISHED = 200


def on_disk(path: str) -> str | None:
    """The path as Python takes it. None if it is not on this machine."""
    local = path.removeprefix("file://")
    return None if "://" in local else local or os.curdir


def cause_of(error: BaseException) -> str:
    if isinstance(error, tf.errors.OpError):
        return describe_op_error(error)
    return getattr(error, "strerror", None) or str(error).strip().partition("\n")[0]


def failure(doing: str, error: BaseException) -> StorageError:
    cause = cause_of(error)
    if full := next((text for text in _FULL if text in str(error)), None):
        return DiskFullError(
            f"cannot {doing} ({full}): free some space or enlarge the volume, and run again. "
            "A lower --keep_checkpoint_max needs less"
        )
    # TensorFlow words some of these in its own way.
    if isinstance(error, tf.errors.PermissionDeniedError) or any(
        text.lower() in cause.lower() for text in _LASTING
    ):
        return StorageError(f"cannot {doing} ({cause}): check the path, its owner and its mount")
    return StorageOutageError(f"cannot {doing} ({cause}): check the storage, and run again")


def retrying(
    path: str, read: Callable[[], T], concerns: Callable[[Exception], bool] = lambda _: True
) -> T:
    """What `read` returns, once it raises no error that `concerns` the storage."""
    values: list[T] = []
    errors: list[Exception] = []

    def has_worked() -> bool:
        try:
            values.append(read())
        except ERRORS as error:
            if not concerns(error):
                raise
            if any(text in cause_of(error) for text in _WRONG_PATH):
                raise failure(f"read {path}", error) from None
            if not errors:
                logs.warn(f"cannot read {path} ({cause_of(error)}): trying for {RETRY_SECONDS:g} s")
            errors.append(error)
            watchdog.beat(f"reading {path}")
        return bool(values)

    if network.wait_for(path, has_worked, timeout=RETRY_SECONDS, poll=_RETRY_POLL_SECONDS):
        return values[0]
    raise failure(f"read {path}", errors[-1])


@contextmanager
def writing(path: str) -> Iterator[None]:
    """Explain a failure to write at or under `path`. Others, such as a lost ps, pass through."""
    try:
        yield
    except QndError:
        raise
    except Exception as error:
        # The user's own code may run here too, and fail on files of its own.
        text = cause_of(error) if isinstance(error, tf.errors.OpError) else str(error)
        names_it = isinstance(error, ERRORS) and os.path.basename(path.rstrip("/")) in text
        is_full = any(each in str(error) for each in _FULL)
        if is_full or names_it or getattr(error, "errno", None) in (errno.EIO, errno.ESTALE):
            raise failure(f"write {path}", error) from None
        raise


def names(folder: str) -> list[str]:
    """What the folder holds. Nothing, if it is known not to exist."""
    if stores.is_url(folder):
        return bucket.names(folder)

    def listed() -> list[str]:
        with suppress(FileNotFoundError, tf.errors.NotFoundError):
            if local := on_disk(folder):
                return os.listdir(local)
            with suppress(tf.errors.NotFoundError):
                return [name.rstrip("/") for name in tf.io.gfile.listdir(folder)]
            # `listdir` says "not found" after any error, and `stat` only when that is so.
            if tf.io.gfile.stat(folder).is_directory:
                raise OSError(errno.EAGAIN, "it exists, but was not listed")
        return []

    return retrying(folder, listed)


def exists(path: str) -> bool:
    return os.path.basename(path) in names(os.path.dirname(path))


def is_folder(path: str) -> bool:
    if stores.is_url(path):
        return bool(names(path))

    def is_one() -> bool:
        with suppress(tf.errors.NotFoundError):
            return bool(tf.io.gfile.stat(path).is_directory)
        return False

    return retrying(path, is_one)


def modified_at(path: str) -> float:
    if stores.is_url(path):
        return max((part.modified for part in bucket.parts_of(path) or ()), default=0)
    return float(retrying(path, lambda: tf.io.gfile.stat(path)).mtime_nsec / 1e9)


def _opened(path: str, mode: str) -> Any:
    """Of a path that is not in a store."""
    if local := on_disk(path):
        return open(local, mode)
    file = tf.io.gfile.GFile(path, mode)
    if "w" in mode:
        # It makes the file only on the first write, and an empty one has none.
        file.write(b"")
    return file


def read_piece(path: str, start: int) -> bytes:
    """Up to PIECE_BYTES. Nothing, if the file is missing or ends before."""
    if stores.is_url(path):
        return bucket.read_piece(path, start)

    def read() -> bytes:
        try:
            with _opened(path, "rb") as file:
                file.seek(start)
                return bytes(file.read(PIECE_BYTES))
        except (FileNotFoundError, tf.errors.NotFoundError, tf.errors.OutOfRangeError):
            return b""

    return retrying(path, read)


def download(path: str, local: str) -> None:
    def copy() -> None:
        with writing(os.path.dirname(local)):
            if stores.is_url(path):
                bucket.download(path, local)
            else:
                tf.io.gfile.copy(path, local, overwrite=True)

    retrying(path, copy)


def read_bytes(path: str) -> bytes | None:
    """None if the file is known not to exist."""
    if stores.is_url(path):
        return bucket.read(path)

    def content() -> bytes | None:
        with suppress(FileNotFoundError, tf.errors.NotFoundError), _opened(path, "rb") as file:
            return bytes(file.read())
        return None

    return retrying(path, content)


@contextmanager
def replacing(
    path: str, *, waits: bool = True, final: Callable[[], str] | None = None
) -> Iterator[str]:
    """Gives a path to write a file or folder at, which becomes `path` only if all goes well.

    `final` gives another path, for one that is known only then. An upload that is not waited for
    goes on beside the caller, and `background.wait` tells how it went.
    """
    folder, name = os.path.split(path)
    scratch = supervisor_link.temporary_folder() if stores.is_url(path) else None
    if len(os.fsencode(name)) > _LONGEST_UNFINISHED:
        name = hashlib.sha256(os.fsencode(name)).hexdigest()
    unfinished = os.path.join(scratch.name if scratch else folder, UNFINISHED + name)
    with writing(unfinished if scratch else path):
        try:
            yield unfinished
            path = final() if final else path
            if not scratch:
                tf.io.gfile.rename(unfinished, path, overwrite=True)
                return
        except BaseException:
            with suppress(StorageError, *ERRORS):
                remove(unfinished)
            raise

    def upload() -> None:
        with scratch:
            bucket.upload(Path(unfinished), path, last=MODEL_GRAPH)

    if waits:
        upload()
    else:
        background.later(path, upload)


@contextmanager
def created(path: str, **options: Any) -> Iterator[IO[bytes]]:
    """A file to write, in a folder that need not exist. It takes the options of `replacing`."""
    make_folder(os.path.dirname(path))
    with replacing(path, **options) as unfinished, _opened(unfinished, "wb") as file:
        yield file


def make_folder(path: str) -> None:
    # TensorFlow would take a file in the way for the folder.
    if local := on_disk(path):
        try:
            os.makedirs(local, exist_ok=True)
        except OSError as error:
            raise failure(f"make the folder {path}", error) from None
    elif not stores.is_url(path):
        with writing(path):
            tf.io.gfile.makedirs(path)


@contextmanager
def probing(folder: str) -> Iterator[None]:
    """Make a folder that is not in a store, and after the block a file in it. Raises `ERRORS`."""
    tf.io.gfile.makedirs(folder)
    yield
    with tf.io.gfile.GFile(probe := os.path.join(folder, f"{UNFINISHED}write-test"), "w") as file:
        file.write("")
    remove(probe)


def replace_text(path: str, text: str) -> None:
    """Readers see the old text or the new, never a part."""
    if stores.is_url(path):
        fence.write(path, text.encode())
        return
    with replacing(path) as unfinished, _opened(unfinished, "wb") as file:
        file.write(text.encode())


def rename(path: str, name: str) -> None:
    if stores.is_url(path):
        bucket.rename(path, name)
        return
    with writing(path):
        tf.io.gfile.rename(path, os.path.join(os.path.dirname(path), name), overwrite=True)


def remove(path: str) -> None:
    """A file or a folder, which another task may have removed already."""
    if stores.is_url(path):
        bucket.remove(path)
        return
    with writing(path), suppress(tf.errors.NotFoundError):
        (tf.io.gfile.rmtree if tf.io.gfile.isdir(path) else tf.io.gfile.remove)(path)
