"""TensorFlow's format of a checkpoint, for tensors whose bytes qnd writes itself.

The data file is the tensors, one after another. The index is a LevelDB table, from each name to
the place and the CRC-32C of that tensor. The host is taken to be little-endian.
"""

import functools
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from fastcrc import crc32
from tensorflow.core.protobuf.tensor_bundle_pb2 import BundleEntryProto, BundleHeaderProto

DATA_SUFFIX, INDEX_SUFFIX = ".data-00000-of-00001", ".index"

_MASK_DELTA = 0xA282EAD8
_UNCOMPRESSED = b"\0"
_FOOTER = struct.Struct("<40sQ")
_MAGIC = 0xDB4775248B80FB57


@dataclass(frozen=True)
class BundleEntry:
    # A `tf.TensorSpec`.
    spec: Any
    offset: int
    size: int
    # None if it is simply that of its bytes.
    checksum: int | None = None


def encode_strings(strings: Sequence[bytes]) -> tuple[bytes, int]:
    """A tensor's bytes in the data file, and its checksum, in which a length has 32 bits."""
    lengths = list(map(len, strings))
    of_lengths = crc32.iscsi(np.array(lengths, "<u4").data)
    rest = b"".join([_fixed(_masked(of_lengths)), *strings])
    return b"".join([*map(_varint, lengths), rest]), crc32.iscsi(rest, of_lengths)


def encode_index(entries: Mapping[str, BundleEntry], checksums: Mapping[str, int]) -> bytes:
    header = BundleHeaderProto(num_shards=1, version={"producer": 1})
    records = {b"": header.SerializeToString()}
    for name, entry in entries.items():
        records[name.encode()] = BundleEntryProto(
            dtype=entry.spec.dtype.as_datatype_enum,
            shape=entry.spec.shape.as_proto(),
            offset=entry.offset,
            size=entry.size,
            crc32c=_masked(checksums[name]),
        ).SerializeToString()
    table = bytearray()
    data = _add_block(table, records)
    metadata = _add_block(table, {})
    index = _add_block(table, {max(records): data})
    return bytes(table + _FOOTER.pack(metadata + index, _MAGIC))


def _add_block(table: bytearray, records: Mapping[bytes, bytes]) -> bytes:
    """Returns its handle. No key shares a prefix with the last, so a reader can start at any."""
    block, starts = bytearray(), []
    for key, value in sorted(records.items()):
        starts.append(len(block))
        block += b"".join([*map(_varint, (0, len(key), len(value))), key, value])
    starts = starts or [0]
    block += b"".join(map(_fixed, [*starts, len(starts)]))
    handle = _varint(len(table)) + _varint(len(block))
    block += _UNCOMPRESSED
    table += block + _fixed(_masked(crc32.iscsi(block)))
    return handle


def _masked(checksum: int) -> int:
    return ((checksum >> 15 | checksum << 17) + _MASK_DELTA) % 2**32


def _fixed(number: int) -> bytes:
    return number.to_bytes(4, "little")


@functools.lru_cache(256)  # A vocabulary has a million lengths, and few that differ.
def _varint(number: int) -> bytes:
    rest, low = divmod(number, 0x80)
    return bytes([low | 0x80]) + _varint(rest) if rest else bytes([low])
