"""Copies a snapshot aside, so that it can be written while training goes on, with little CPU.

TensorFlow's writer copies each byte twice, the second time into new pages of the kernel's cache,
and the next step then copies each variable to new memory. Here a save makes one copy, into memory
that it has used before, and the disk reads it from there.
"""

import dataclasses
import errno
import mmap
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np
import tensorflow as tf
from fastcrc import crc32

from qnd.contracts.engine import Snapshot
from qnd.storage import files, tensor_bundle
from qnd.storage.tensor_bundle import BundleEntry

# A few threads fill the memory's bandwidth.
_COPYING_THREADS = 4
_COPY_BYTES = 32 << 20
_SPARE_BYTES = 256 << 20
# So much stays in the processor's cache, from its checksum to its search for a NaN.
_CHECK_BYTES = 512 << 10
_IS_LINUX = sys.platform == "linux"


class StagingBuffer:
    """It holds one snapshot at a time."""

    def __init__(self) -> None:
        self._memory: mmap.mmap | None = None
        self._reserving: threading.Thread | None = None
        self._stops_reserving = threading.Event()

    def reserve(self, size: int) -> None:
        """Takes memory in the background. A first write to a page costs ten times a later one."""
        pages = self._pages_for(size)

        def touch() -> None:
            for piece in _pieces(pages):
                if self._stops_reserving.is_set():
                    return
                piece[:: mmap.PAGESIZE] = 1
            self.release()

        self._reserving = threading.Thread(target=touch, name="qnd-reserve", daemon=True)
        self._reserving.start()

    def _stop_reserving(self) -> None:
        self._stops_reserving.set()
        if self._reserving:
            self._reserving.join()

    def stage(self, snapshot: Snapshot, *, is_read_soon: bool) -> Snapshot:
        """The same, with no hold on the model. One that `is_read_soon` stays in the cache."""
        self._stop_reserving()
        entries, contents = _laid_out(snapshot.values)
        size = sum(map(len, contents))
        pages = self._pages_for(size)
        places = (pages[x.offset : x.offset + x.size] for x in entries.values())
        with ThreadPoolExecutor(_COPYING_THREADS, "qnd-stage") as threads:
            pieces = ([y for x in each for y in _pieces(x)] for each in (places, contents))
            list(threads.map(np.copyto, *pieces))
        poisoned: list[str] = []

        def write(checkpoint: str) -> None:
            checksums = {}
            for name, entry in entries.items():
                checksums[name], has_nan = _scan(pages, entry)
                poisoned.extend([name] * has_nan)
            path = checkpoint + tensor_bundle.DATA_SUFFIX
            if is_read_soon or not _has_written_directly(path, pages, size):
                _write(path, pages[:size])
            index = tensor_bundle.encode_index(entries, checksums)
            _write(checkpoint + tensor_bundle.INDEX_SUFFIX, np.frombuffer(index, np.uint8))

        return dataclasses.replace(
            snapshot, write=write, nan_variable=lambda: next(iter(poisoned), None), values={}
        )

    def release(self) -> None:
        """Once the snapshot is written: the kernel may take the memory back, if it runs short."""
        if _IS_LINUX and (memory := self._memory):
            _advise(memory, mmap.MADV_FREE)

    def close(self) -> None:
        """A write that is under way still holds the memory."""
        self._stop_reserving()
        self._memory = None

    def _pages_for(self, size: int) -> Any:
        size += -size % mmap.PAGESIZE
        if not self._memory or len(self._memory) < size:
            # With room for records and vocabularies. Pages that are never written cost nothing.
            self._memory = mmap.mmap(-1, size + _SPARE_BYTES, mmap.MAP_PRIVATE)
            if _IS_LINUX:
                _advise(self._memory, mmap.MADV_HUGEPAGE)
        return np.frombuffer(self._memory, np.uint8, size)


def _advise(memory: mmap.mmap, advice: int) -> None:
    with suppress(OSError):  # Not every kernel takes it.
        memory.madvise(advice)


def _laid_out(values: Mapping[str, Any]) -> tuple[dict[str, BundleEntry], list[Any]]:
    """Also each one's bytes, of which numbers are not copied."""
    with tf.device("CPU:0"):
        tensors = {name: tf.convert_to_tensor(value) for name, value in values.items()}

    def width(name: str) -> int:
        return 1 if tensors[name].dtype == tf.string else int(tensors[name].dtype.size)

    entries, contents, offset = {}, [], 0
    # The widest first, so that every number is aligned.
    for name in sorted(tensors, key=width, reverse=True):
        tensor, checksum = tensors[name], None
        if tensor.dtype == tf.string:
            encoded, checksum = tensor_bundle.encode_strings(tf.reshape(tensor, [-1]).numpy())
            contents.append(np.frombuffer(encoded, np.uint8))
        else:
            contents.append(np.asarray(tensor).reshape(-1).view(np.uint8))
        spec = tf.TensorSpec(tensor.shape, tensor.dtype)
        entries[name] = BundleEntry(spec, offset, len(contents[-1]), checksum)
        offset += entries[name].size
    return entries, contents


def _pieces(content: Any, size: int = _COPY_BYTES) -> Iterator[Any]:
    return (content[at : at + size] for at in range(0, len(content), size))


def _scan(pages: Any, entry: BundleEntry) -> tuple[int, bool]:
    """Its checksum, and whether it holds a NaN."""
    if entry.checksum is not None:
        return entry.checksum, False
    checksum, has_nan, dtype = 0, False, entry.spec.dtype
    for piece in _pieces(pages[entry.offset : entry.offset + entry.size], _CHECK_BYTES):
        # First, since it reads from memory faster than the search does.
        checksum = crc32.iscsi(piece, checksum)
        if dtype.is_floating:
            numbers = piece.view(dtype.as_numpy_dtype)
            # A NaN is the maximum, which NumPy finds sooner, though not in half precision.
            has_nan |= bool(np.isnan(numbers.max() if dtype.size > 2 else numbers).any())
    return checksum, has_nan


def _has_written_directly(path: str, pages: Any, size: int) -> bool:
    """Past the kernel's cache. That takes whole pages, and not every file system can."""
    if not (_IS_LINUX and (local := files.on_disk(path))):
        return False
    try:
        with open(local, "wb", 0, opener=lambda x, how: os.open(x, how | os.O_DIRECT, 0o666)) as to:
            while len(pages):
                pages = pages[to.write(pages[:_COPY_BYTES]) :]
            to.truncate(size)
    except OSError as error:
        if error.errno == errno.EINVAL:
            return False
        error.filename = path  # By which `files.writing` knows it.
        raise
    return True


def _write(path: str, content: Any) -> None:
    with tf.io.gfile.GFile(path, "wb") as file:
        for piece in _pieces(content, _CHECK_BYTES):
            file.write(piece.tobytes())
