"""Classify Fashion-MNIST with a small network, alone or on a cluster.

python examples/mnist_simple.py --train_steps 5000 \
    --train_file 'examples/data/fashion-mnist/train-*' \
    --eval_file 'examples/data/fashion-mnist/eval-*'
"""

import qnd  # First, so that it can keep TensorFlow's start-up quiet.

# isort: split
import keras
import tensorflow as tf

v1 = tf.compat.v1

qnd.add_flag("hidden_units", type=int, default=64, help="width of the hidden layer")
qnd.add_flag("learning_rate", type=float, default=0.002, help="Adam's first learning rate")
run = qnd.def_run()


def read_file(filename_queue: tf.queue.QueueBase) -> tuple[tf.Tensor, tf.Tensor]:
    _, record = v1.TFRecordReader().read(filename_queue)
    example = tf.io.parse_single_example(
        record,
        {
            "image_raw": tf.io.FixedLenFeature([], tf.string),
            "label": tf.io.FixedLenFeature([], tf.int64),
        },
    )
    pixels = tf.reshape(tf.io.decode_raw(example["image_raw"], tf.uint8), [28 * 28])
    return tf.cast(pixels, tf.float32) / 255 - 0.5, example["label"]


def model(image: tf.Tensor, label: tf.Tensor) -> tuple:
    hidden = keras.layers.Dense(qnd.FLAGS.hidden_units, activation="relu")(image)
    logits = keras.layers.Dense(10)(hidden)
    predictions = tf.argmax(logits, axis=1)
    loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(label, logits))

    step = v1.train.get_global_step()
    # Workers apply slightly stale gradients. A falling rate lets the model settle all the same.
    rate = qnd.FLAGS.learning_rate / (1 + tf.cast(step, tf.float32) / 1000)
    train_op = v1.train.AdamOptimizer(rate).minimize(loss, global_step=step)

    return predictions, loss, train_op, {"accuracy": v1.metrics.accuracy(label, predictions)}


if __name__ == "__main__":
    run(model, read_file)
