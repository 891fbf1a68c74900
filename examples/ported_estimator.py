"""A custom Estimator from TensorFlow 2.15, with `tf.estimator` renamed to `qnd` and no more.

python examples/ported_estimator.py MODEL_DIR STEPS

On a cluster it reads TF_CONFIG, so its job needs `injectFlags: false`.
"""

import sys

import qnd  # First, so that it can keep TensorFlow's start-up quiet.

# isort: split
import numpy as np
import tensorflow as tf

v1 = tf.compat.v1


def input_fn(mode: str) -> tf.data.Dataset:
    """Points in a square, which are of class 1 if they lie in a circle."""
    is_training = mode == qnd.ModeKeys.TRAIN
    points = np.random.RandomState(is_training).uniform(-1, 1, [2000, 2]).astype(np.float32)
    inside = (np.linalg.norm(points, axis=1) < 0.8).astype(np.int64)
    dataset = tf.data.Dataset.from_tensor_slices(({"point": points}, inside))
    return (dataset.shuffle(2000).repeat() if is_training else dataset).batch(50)


def model_fn(features: dict, labels: tf.Tensor, mode: str, params: dict) -> qnd.EstimatorSpec:
    hidden = tf.keras.layers.Dense(params["units"], activation="relu")(features["point"])
    logits = tf.keras.layers.Dense(2)(hidden)
    classes = tf.argmax(logits, axis=1)
    if mode == qnd.ModeKeys.PREDICT:
        return qnd.EstimatorSpec(mode, predictions={"inside": classes})

    loss = v1.losses.sparse_softmax_cross_entropy(labels, logits)
    if mode == qnd.ModeKeys.EVAL:
        metrics = {"accuracy": v1.metrics.accuracy(labels, classes)}
        return qnd.EstimatorSpec(mode, loss=loss, eval_metric_ops=metrics)

    train_op = v1.train.AdamOptimizer(0.02).minimize(loss, v1.train.get_global_step())
    return qnd.EstimatorSpec(
        mode, loss=loss, train_op=train_op, training_hooks=[qnd.NanTensorHook(loss)]
    )


def serving_input_fn() -> qnd.export.ServingInputReceiver:
    inputs = {"point": v1.placeholder(tf.float32, [None, 2])}
    return qnd.export.ServingInputReceiver(inputs, inputs)


def main(model_dir: str, steps: str) -> None:
    config = qnd.RunConfig(save_checkpoints_steps=500, tf_random_seed=1)
    estimator = qnd.Estimator(model_fn, model_dir, config, params={"units": 16})
    qnd.train_and_evaluate(
        estimator,
        qnd.TrainSpec(input_fn, max_steps=int(steps)),
        qnd.EvalSpec(input_fn, steps=None, exporters=qnd.FinalExporter("circle", serving_input_fn)),
    )


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
