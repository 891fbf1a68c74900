"""`EstimatorSpec(scaffold=...)` on a model that adds 1 to a weight in each step."""

import numpy as np
import pytest
import tensorflow as tf

import qnd
from qnd.process.errors import UserError
from training import drawn_nodes, weights

v1 = tf.compat.v1


def input_fn():
    data = np.zeros([100_000, 1], "float32")
    return tf.data.Dataset.from_tensor_slices({"x": data}).batch(1)


def estimator(folder, scaffold):
    """`scaffold` is given the mode and the variables, and returns the arguments for one."""

    def model_fn(features, mode):
        weight, other = (v1.Variable(x, name=n) for n, x in {"weight": 1.0, "other": 50.0}.items())
        local = v1.Variable(0.0, False, collections=[v1.GraphKeys.LOCAL_VARIABLES], name="local")
        step = tf.group(weight.assign_add(1), v1.train.get_global_step().assign_add(1))
        predictions = features["x"] + weight + local
        given = qnd.Scaffold(**scaffold(mode, weight, other, local))
        return qnd.EstimatorSpec(
            mode, predictions, tf.reduce_sum(predictions), step, scaffold=given
        )

    return qnd.Estimator(model_fn, folder)


def test_a_model_is_initialised_once_and_its_locals_in_each_session(tmp_path):
    calls = []

    def scaffold(mode, weight, other, local):
        doubling, given = weight.assign(2 * weight), v1.placeholder(tf.float32, [])
        step = v1.train.get_global_step()
        return {
            "init_op": tf.group(weight.assign(given), other.initializer, step.initializer),
            "init_feed_dict": {given: 5},
            "init_fn": lambda own, session: calls.append((session.run(doubling), bool(own.saver))),
            "local_init_op": local.assign(100),
        }

    model = estimator(tmp_path, scaffold)
    model.train(input_fn, steps=2).train(input_fn, steps=1)

    assert (calls, weights(tmp_path)["weight"]) == ([(10, True)], 13)
    assert model.evaluate(input_fn, 1)["loss"] == next(model.predict(input_fn)) == 113
    assert exported(model, tmp_path) == 113
    assert drawn_nodes(tmp_path)["weight"].op == "VarHandleOp"
    assert sum(each.stat().st_size for each in tmp_path.glob("events.*")) < 100_000


def exported(model, folder):
    receiver = qnd.export.build_raw_serving_input_receiver_fn({"x": tf.zeros([1, 1])})
    loaded = tf.saved_model.load(model.export_saved_model(folder / "export", receiver).decode())
    (value,) = loaded.signatures["serving_default"](x=tf.zeros([1, 1])).values()
    return float(value[0, 0])


def test_its_saver_names_what_is_written_and_read(tmp_path):
    def scaffold(mode, weight, other, _):
        pair = (weight, other) if mode == qnd.ModeKeys.TRAIN else (other, weight)
        named = dict(zip(["own", "average"], pair, strict=True))
        return {"saver": v1.train.Saver(named | {"global_step": v1.train.get_global_step()})}

    model = estimator(tmp_path, scaffold)
    model.train(input_fn, steps=2).train(input_fn, steps=1)

    assert weights(tmp_path) == {"own": 4, "average": 50, "global_step": 3}
    assert model.evaluate(input_fn, 1)["loss"] == exported(model, tmp_path) == 50


@pytest.mark.parametrize(
    ("scaffold", "message"),
    [
        (lambda weight: {"saver": v1.train.Saver([weight])}, "not ready to run.* other"),
        (lambda weight: {"saver": v1.train.Saver({"gone": weight})}, "whose gone .* missing"),
        (lambda _: {"saver": v1.train.Saver({"weight": v1.Variable([1.0, 2])})}, r"shape \(2,\)"),
        (lambda _: {"ready_op": tf.constant(["a table"])}, "for lack of a table"),
        (lambda _: {"saver": "mine"}, "must be a tf.compat.v1.train.Saver"),
    ],
)
def test_a_model_that_it_leaves_unready_does_not_run(tmp_path, scaffold, message):
    model = estimator(tmp_path, lambda mode, x, *_: scaffold(x) if mode == "eval" else {})
    model.train(input_fn, steps=1)

    with pytest.raises(UserError, match=message):
        model.evaluate(input_fn, 1)
