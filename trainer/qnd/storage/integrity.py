"""Tells a checkpoint that is damaged from one that cannot be read just now."""

import hashlib
import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import numpy as np
import tensorflow as tf

from qnd.process import supervisor_link
from qnd.process.errors import UserError
from qnd.storage import checkpoint_cache, files, tensor_slices
from qnd_api import stores
from qnd_api.stores.errors import GoneError

T = TypeVar("T")

# TensorFlow's words for bytes that were read and are wrong. Its reader hides the errors' types.
_WRONG_BYTES = re.compile(
    r"[Cc]hecksum (does not |mis)match|an sstable|Read less bytes than requested|EOF reached"
    r"|truncated block|bad (block|entry in block)|corrupted compressed block"
)
_PATTERN = re.compile(r"[*?[\\]")
_SHARD = re.compile(r"\.data-[0-9]+-of-([0-9]+)")


class DamagedError(UserError):
    def __init__(self, checkpoint: str, cause: str) -> None:
        super().__init__(f"{checkpoint} is damaged ({cause}): restore it, or use another")
        self.cause = cause


class MissingError(UserError):
    def __init__(self, checkpoint: str) -> None:
        super().__init__(f"{checkpoint} is no checkpoint: give a path like DIR/model.ckpt-100")


def read(checkpoint: str, read: Callable[[str], T]) -> T:
    """What `read` returns for a prefix that TensorFlow can open. It is retried if storage fails."""

    def prefix(afresh: bool) -> str:
        if not stores.is_url(checkpoint):
            return _without_patterns(checkpoint)
        try:
            return checkpoint_cache.fetch(checkpoint, afresh=afresh)
        except GoneError:
            _check_files(checkpoint)
            raise DamagedError(checkpoint, "a piece is missing or cut short") from None

    def concerns_it(error: Exception) -> bool:
        is_from_the_reader = type(error) is tf.errors.OpError
        return is_from_the_reader or os.path.basename(checkpoint) in files.cause_of(error)

    def attempt(afresh: bool) -> T:
        try:
            return read(prefix(afresh))
        except (tf.errors.OpError, IndexError, ValueError) as error:
            if _WRONG_BYTES.search(cause := files.cause_of(error)):
                raise DamagedError(checkpoint, cause) from None
            if concerns_it(error):
                _check_files(checkpoint)
            raise

    # Bytes can also go wrong on their way, so only a second finding is proof.
    with suppress(DamagedError):
        return files.retrying(checkpoint, lambda: attempt(afresh=False), concerns_it)
    return files.retrying(checkpoint, lambda: attempt(afresh=True), concerns_it)


def _without_patterns(checkpoint: str) -> str:
    """TensorFlow's readers take a prefix both for a pattern and for a path, so it gets links."""
    if not (_PATTERN.search(checkpoint) and (local := files.on_disk(checkpoint))):
        return checkpoint
    folder, prefix = os.path.split(os.path.abspath(local))
    links = supervisor_link.lasting_folder() / hashlib.sha256(os.fsencode(folder)).hexdigest()
    links.mkdir(exist_ok=True)
    plain = _PATTERN.sub(lambda found: f"%{ord(found[0]):X}", prefix)
    for name in files.names(folder):
        if name.startswith(f"{prefix}."):
            with suppress(FileExistsError):
                (links / (plain + name[len(prefix) :])).symlink_to(os.path.join(folder, name))
    return str(links / plain)


def _check_files(checkpoint: str) -> None:
    folder, prefix = os.path.split(checkpoint)
    own = [name[len(prefix) :] for name in files.names(folder) if name.startswith(f"{prefix}.")]
    if ".index" not in own:
        raise MissingError(checkpoint) from None
    totals = [int(match[1]) for suffix in own if (match := _SHARD.fullmatch(suffix))]
    if len(totals) < max(totals, default=1):
        raise DamagedError(checkpoint, "a data file is missing") from None


def find_damage(checkpoint: str) -> str | None:
    """Reads every tensor, which checks its length and its checksum."""

    def find_nan(prefix: str) -> str | None:
        reader = tf.train.load_checkpoint(prefix)
        shapes = reader.get_variable_to_shape_map()
        for name, dtype in reader.get_variable_to_dtype_map().items():
            spec = tf.TensorSpec(shapes[name], dtype)
            if tensor_slices.bytes_of(spec) > tensor_slices.SLICE_BYTES:
                slices = tensor_slices.read(prefix, name, spec)
                has_nan = any(tensor_slices.has_nan(rows) for _, rows in slices)
            else:
                tensor = reader.get_tensor(name) if dtype.is_numpy_compatible else None
                has_nan = dtype.is_floating and tensor is not None and np.isnan(tensor).any()
            if has_nan:
                return f"{name} holds NaN"
        return None

    try:
        return read(checkpoint, find_nan)
    except DamagedError as error:
        return error.cause
    except MissingError:
        return "it has been removed"
