"""Tell prose from Python by its characters: lines of any length, padded batch by batch.

python examples/text_lines.py --train_steps 300 \
    --train_file 'docs/*/*.md' 'trainer/qnd/*/*.py' --eval_file README.md 'api/qnd_api/*.py'
"""

import qnd  # First, so that it can keep TensorFlow's start-up quiet.

# isort: split
import random

import keras
import tensorflow as tf

MIN_LENGTH = 20
# A process may often open no more than 1,024.
OPEN_FILES = 64

run = qnd.def_run()


def read_files(filenames: list[str]) -> tf.data.Dataset:
    def lines_of(name: tf.Tensor) -> tf.data.Dataset:
        is_code = tf.cast(tf.strings.regex_full_match(name, r".*\.py"), tf.float32)
        lines = tf.data.TextLineDataset(name).map(tf.strings.strip)
        lines = lines.filter(lambda line: tf.strings.length(line) >= MIN_LENGTH)
        return lines.map(
            lambda line: (tf.cast(tf.io.decode_raw(line, tf.uint8), tf.int32), is_code)
        )

    # Mixes the two kinds, in an order that is the same in every task and after a restart.
    names = tf.data.Dataset.from_tensor_slices(random.Random(0).sample(filenames, len(filenames)))
    return names.interleave(lines_of, cycle_length=OPEN_FILES)


def build() -> keras.Model:
    characters = keras.Input([None], dtype="int32")
    # qnd pads with 0, which the mask keeps out of the average.
    vectors = keras.layers.Embedding(256, 16, mask_zero=True)(characters)
    logit = keras.layers.Dense(1)(keras.layers.GlobalAveragePooling1D()(vectors))
    model = keras.Model(characters, logit)
    model.compile(
        keras.optimizers.Adam(0.02),
        keras.losses.BinaryCrossentropy(from_logits=True),
        metrics=[keras.metrics.BinaryAccuracy("accuracy", threshold=0)],
    )
    return model


if __name__ == "__main__":
    run(qnd.from_keras(build), read_files)
