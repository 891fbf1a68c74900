"""Turn Fashion-MNIST's IDX files into the TFRecords that the examples read.

Debian's and Ubuntu's package dataset-fashion-mnist puts them in /usr/share/datasets/fashion-mnist.
"""

import argparse
import gzip
import os
import struct
import sys
from pathlib import Path

import numpy as np
import numpy.typing as npt

Bytes = npt.NDArray[np.uint8]


def read_idx(folder: Path, name: str) -> Bytes:
    packed, plain = folder / f"{name}.gz", folder / name
    if not (packed.exists() or plain.exists()):
        sys.exit(f"{folder} holds neither {packed.name} nor {plain.name}")
    data = gzip.decompress(packed.read_bytes()) if packed.exists() else plain.read_bytes()
    if data[:3] != b"\0\0\x08":
        sys.exit(f"{plain} is not an IDX file of bytes")
    shape = struct.unpack_from(f">{data[3]}I", data, 4)
    return np.frombuffer(data, np.uint8, offset=4 + 4 * len(shape)).reshape(shape)


def write_shards(prefix: Path, images: Bytes, labels: Bytes, shards: int) -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    import tensorflow as tf

    for shard in range(shards):
        with tf.io.TFRecordWriter(f"{prefix}-{shard}.tfrecords") as writer:
            for image, label in zip(images[shard::shards], labels[shard::shards], strict=True):
                example = tf.train.Example()
                example.features.feature["image_raw"].bytes_list.value.append(image.tobytes())
                example.features.feature["label"].int64_list.value.append(int(label))
                writer.write(example.SerializeToString(deterministic=True))
    print(f"wrote {len(labels)} examples to {prefix}-*.tfrecords")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("idx_dir", type=Path)
    parser.add_argument("out_dir", type=Path)
    parser.add_argument("--train_examples", type=int, help="keep only the first so many")
    parser.add_argument("--eval_examples", type=int, help="keep only the first so many")
    args = parser.parse_args()

    # Six files share out evenly between one, two, three or six training tasks.
    for name, source, limit, shards in (
        ("train", "train", args.train_examples, 6),
        ("eval", "t10k", args.eval_examples, 1),
    ):
        images = read_idx(args.idx_dir, f"{source}-images-idx3-ubyte")[:limit]
        labels = read_idx(args.idx_dir, f"{source}-labels-idx1-ubyte")[:limit]
        args.out_dir.mkdir(parents=True, exist_ok=True)
        write_shards(args.out_dir / name, images, labels, shards)


if __name__ == "__main__":
    main()
