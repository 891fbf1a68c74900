"""One model with dict inputs, and the four commands of its life.

python examples/fashion_serving.py train --train_steps 500 --export \
    --train_file 'examples/data/fashion-mnist/train-*'
python examples/fashion_serving.py evaluate --eval_file 'examples/data/fashion-mnist/eval-*'
python examples/fashion_serving.py infer --infer_file 'examples/data/fashion-mnist/eval-*'
python examples/fashion_serving.py serve --port 8000
"""

import sys

import qnd  # First, so that it can keep TensorFlow's start-up quiet.

# isort: split
import keras
import tensorflow as tf

v1 = tf.compat.v1

KINDS = "t-shirt trousers pullover dress coat sandal shirt sneaker bag boot"


def read_files(filenames: list[str]) -> tf.data.Dataset:
    def parse(record: tf.Tensor) -> tuple[dict, dict]:
        raw, label = tf.io.FixedLenFeature([], tf.string), tf.io.FixedLenFeature([], tf.int64)
        example = tf.io.parse_single_example(record, {"image_raw": raw, "label": label})
        pixels = tf.reshape(tf.io.decode_raw(example["image_raw"], tf.uint8), [28, 28])
        return {"pixels": pixels}, {"kind": example["label"]}

    return tf.data.TFRecordDataset(filenames).map(parse)


def model(pixels: tf.Tensor, kind: tf.Tensor, mode: str) -> dict | tuple:
    image = tf.reshape(tf.cast(pixels, tf.float32) / 255 - 0.5, [-1, 28 * 28])
    logits = keras.layers.Dense(10)(keras.layers.Dense(64, activation="relu")(image))
    predictions = {"kind": tf.argmax(logits, 1), "chance": tf.reduce_max(tf.nn.softmax(logits), 1)}
    if mode == qnd.ModeKeys.INFER:
        return predictions

    loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(kind, logits))
    train_op = v1.train.AdamOptimizer(0.002).minimize(loss, v1.train.get_global_step())
    # A plain tensor is averaged over all examples.
    accuracy = tf.cast(tf.equal(predictions["kind"], kind), tf.float32)
    return predictions, loss, train_op, {"accuracy": accuracy}


def in_words(prediction: dict) -> dict:
    return {"kind": KINDS.split()[prediction["kind"]], "chance": prediction["chance"]}


if __name__ == "__main__":
    match sys.argv.pop(1) if len(sys.argv) > 1 else None:
        case "train":
            qnd.def_train_and_evaluate()(model, read_files)
        case "evaluate":
            qnd.def_evaluate()(model, read_files)
        case "infer":
            for prediction in qnd.def_infer()(model, read_files):
                print(in_words(prediction)["kind"])
        case "serve":
            qnd.def_serve()(model, postprocess_fn=in_words)
        case _:
            sys.exit(__doc__)
