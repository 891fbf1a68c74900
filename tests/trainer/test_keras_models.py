"""Models as people write them: they train, and their metrics are exact."""

import re
from collections import Counter
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import qnd
from qnd.process.errors import UserError
from training import evaluation_lines, run_in_process, scalars, weights

layers = keras.layers
NOISY = Path(__file__).parent / "programs/noisy.py"
X = np.random.RandomState(0).normal(size=[23, 3]).astype(np.float32)
Y = X.sum(1, keepdims=True)


def run(folder, build, function, *flags, evaluate=True, **options):
    flags = [f"--output_dir={folder}", "--train_steps=6", "--batch_size=10", "--seed=1", *flags]
    functions = [function] * (1 + evaluate)
    return run_in_process(
        flags, qnd.from_keras(build), *functions, prepare_filename_queues=False, **options
    )


def compiled(model, loss="mse", **options):
    model.compile("sgd", loss, **options)
    return model


def test_each_heads_loss_is_a_mean_over_examples_and_each_class_has_its_metric(tmp_path, capsys):
    classes = np.eye(3, dtype=np.float32)[X.argmax(1)]

    def build():
        x = keras.Input([3])
        heads = {"a": layers.Dense(1, name="a")(x), "b": layers.Dense(3, "softmax", name="b")(x)}
        losses = {"a": "mse", "b": "categorical_crossentropy"}
        return compiled(keras.Model(x, heads), losses, metrics={"b": [keras.metrics.F1Score()]})

    found = run(tmp_path, build, lambda: (X, {"a": Y, "b": classes}))

    model = keras.models.load_model(tmp_path / "model.keras")
    expected = model.evaluate(X, {"a": Y, "b": classes}, len(X), verbose=0, return_dict=True)
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, rtol=1e-5, err_msg=name)
    assert "b_f1_score_2" in evaluation_lines(capsys.readouterr().out)[-1].metrics
    assert scalars(tmp_path, "b_f1_score_2")


def test_what_a_test_step_says_of_one_batch_is_averaged_and_a_metric_is_not(tmp_path):
    class Own(keras.Sequential):
        def test_step(self, data):
            self.seen.update_state(data[1])
            return {"plain": tf.reduce_mean(data[1]), "doubled": 2 * self.seen.result()}

    def build():
        model = Own([layers.Dense(1)])
        model.seen = keras.metrics.Mean()
        return compiled(model)

    found = run(tmp_path, build, lambda: (X, Y))

    assert [found["plain"], found["doubled"]] == pytest.approx([Y.mean(), 2 * Y.mean()], abs=1e-6)


class Gan(keras.Model):
    def __init__(self):
        super().__init__()
        self.generator = keras.Sequential([layers.Dense(3)], name="generator")
        self.critic = keras.Sequential([layers.Dense(1)], name="critic")
        self.seeds = keras.random.SeedGenerator(1)

    def compile(self):
        super().compile()
        self.optimizers = [keras.optimizers.Adam(0.01), keras.optimizers.Adam(0.02)]
        return self

    def train_step(self, real):
        logs = {}
        for network, optimizer, sign in zip(self.layers, self.optimizers, (-1, 1), strict=True):
            noise = keras.random.normal([tf.shape(real)[0], 2], seed=self.seeds)
            with tf.GradientTape() as tape:
                gap = tf.tanh(self.critic(self.generator(noise))) - tf.tanh(self.critic(real))
                logs[network.name] = loss = sign * tf.reduce_mean(gap)
            variables = network.trainable_weights
            optimizer.apply(tape.gradient(loss, variables), variables)
        return logs


@pytest.mark.thorough
def test_a_model_with_no_call_trains_resumes_and_has_curves(tmp_path):
    def build():
        return Gan().compile()

    run(tmp_path / "straight", build, lambda: X, evaluate=False)
    run(tmp_path / "resumed", build, lambda: X, "--train_steps=2", evaluate=False)
    run(tmp_path / "resumed", build, lambda: X, evaluate=False)

    np.testing.assert_equal(weights(tmp_path / "resumed"), weights(tmp_path / "straight"))
    assert weights(tmp_path / "resumed")["optimizer_2/adam_1/iteration"] == 6
    assert 6 in scalars(tmp_path / "resumed", "critic")
    assert (tmp_path / "resumed/model.keras").exists()


@pytest.mark.thorough
def test_a_model_with_no_call_is_evaluated_only_by_a_test_step(tmp_path):
    class Judged(Gan):
        def test_step(self, real):
            return {"score": tf.reduce_mean(self.critic(real))}

    found = run(tmp_path, lambda: Judged().compile(), lambda: X)

    saved = weights(tmp_path)
    expected = (X @ saved["dense_1/kernel"] + saved["dense_1/bias"]).mean()
    assert found["score"] == pytest.approx(expected, abs=1e-6)
    with pytest.raises(UserError, match="no call and no test_step"):
        qnd.Estimator(qnd.from_keras(lambda: Gan().compile()), tmp_path).evaluate(
            qnd.inputs.numpy_input_fn(X)
        )


def test_ragged_input_is_exported_whole_and_in_dense_parts(tmp_path):
    class Bag(layers.Layer):
        def call(self, values):
            return tf.reduce_sum(values, axis=1)[:, None]

        def compute_output_shape(self, shape):
            return shape[0], 1

    def build():
        values = keras.Input([None], ragged=True)
        return compiled(keras.Model(values, layers.Dense(1)(Bag()(values))))

    lists = tf.ragged.constant([[1.0], [], [0.5, 0.25]])

    def batches():
        return tf.data.Dataset.from_tensors((lists, tf.ones([3, 1])))

    run(tmp_path, build, batches, "--export", batch_inputs=False)

    saved = weights(tmp_path)
    expected = np.float32([[1], [0], [0.75]]) @ saved["dense/kernel"] + saved["dense/bias"]
    export = tf.saved_model.load(str(next(tmp_path.glob("export/*"))))
    np.testing.assert_allclose(export.serve(lists)["output"], expected, rtol=1e-6)
    parts = {"inputs.values": lists.values, "inputs.row_lengths_0": lists.row_lengths()}
    found = export.signatures["serving_default"](**parts)
    np.testing.assert_allclose(found["output"], expected, rtol=1e-6)


def test_a_py_dataset_trains_as_under_fit(tmp_path):
    class Batches(keras.utils.PyDataset):
        def __len__(self):
            return 3

        def __getitem__(self, number):
            return X[10 * number :][:10].astype(np.float64), Y[10 * number :][:10]

    def build():
        return compiled(keras.Sequential([keras.Input([3]), layers.Dense(1)]))

    config = qnd.RunConfig(tf_random_seed=1)
    estimator = qnd.Estimator(qnd.from_keras(build), tmp_path, config).train(lambda: Batches())

    keras.utils.set_random_seed(1)
    judge = build()
    judge.fit(Batches(), shuffle=False, verbose=0)
    loss = estimator.evaluate(lambda: Batches())["loss"]
    assert loss == pytest.approx(judge.evaluate(Batches(), verbose=0), rel=1e-5)
    assert run(tmp_path / "command", build, lambda: Batches())["global_step"] == 6


def test_a_dataset_that_is_batched_already_gets_a_hint(tmp_path, capsys):
    def build():
        return compiled(keras.Sequential([keras.Input([3]), layers.Dense(1)]))

    with pytest.raises(SystemExit, match="1"):
        run(
            tmp_path, build, lambda: tf.data.Dataset.from_tensor_slices((X, Y)).batch(4).prefetch(1)
        )

    assert re.search("error: .* use batch_inputs=False", capsys.readouterr().err)


@pytest.mark.parametrize(
    "shape", [{"workers": 1}, {"ps": 1, "workers": 1}], ids=["all-reduce", "ps"]
)
@pytest.mark.thorough(after=1)
def test_replicas_share_a_vocabulary_and_each_row_has_its_own_noise(tasks, tmp_path, shape):
    flags = ["--seed=1", "--train_steps=3", "--batch_size=1", f"--seen={tmp_path}"]

    job = tasks.start_job(*flags, script=NOISY, **shape)

    assert [task.wait() for task in job.values()] == [0] * len(job), job["master-0"].log
    lines = Counter((tmp_path / "seen").read_text().splitlines())
    # Each replica writes down the whole batch. On ps, one graph has both of a worker's devices.
    rows, copies = (2, 1) if "ps" in shape else (4, 4)
    assert list(lines.values()) == [copies] * 3
    ids, dropped, drawn = zip(*(line.split("|") for line in lines), strict=True)
    assert len({*re.findall(r"\d", "".join(ids))}) == 1
    assert len({*re.findall(r"[01](?: [01]){39}", "".join(dropped))}) == 3 * rows
    assert len({*re.findall(r"\d\.\d+", "".join(drawn))}) == 3 * 4
    assert np.abs(weights(job["master-0"].folder / "output")["norm/moving_mean"]).max() > 0


@pytest.mark.parametrize(
    ("shape", "devices"), [({}, 2), ({"ps": 1, "workers": 1}, 1)], ids=["devices", "ps"]
)
def test_layers_from_outside_the_function_are_refused(tasks, tmp_path, shape, devices):
    script = tmp_path / "outside.py"
    script.write_text(
        "import qnd, keras, numpy as np, tensorflow as tf\n"
        f"devices = [tf.config.LogicalDeviceConfiguration()] * {devices}\n"
        "cpu = tf.config.list_physical_devices('CPU')[0]\n"
        "tf.config.set_logical_device_configuration(cpu, devices)\n"
        "body = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])\n"
        "def build():\n"
        "    model = keras.Sequential([body])\n"
        "    model.compile('sgd', 'mae')\n"
        "    return model\n"
        "rows = np.ones([8, 1], 'f4')\n"
        "qnd.def_run(prepare_filename_queues=False)(qnd.from_keras(build), lambda: (rows, rows))\n"
    )

    master = tasks.start_job("--train_steps=2", script=script, **shape)["master-0"]

    assert master.wait() == 1, master.log
    assert "inside the function" in master.result.error


@pytest.mark.thorough
def test_on_ps_each_loss_is_that_of_one_whole_batch(tasks, tmp_path):
    script = tmp_path / "constant.py"
    script.write_text(
        "import qnd, keras, numpy as np\n"
        "def build():\n"
        "    model = keras.Sequential([keras.layers.Dense(1, kernel_initializer='zeros')])\n"
        "    model.compile(keras.optimizers.SGD(0.0), 'mae')\n"
        "    return model\n"
        "rows = np.full([8, 1], 3, 'f4')\n"
        "qnd.def_run(prepare_filename_queues=False)(qnd.from_keras(build), lambda: (rows, rows))\n"
    )

    job = tasks.start_job(
        "--train_steps=600", "--save_summary_steps=4", script=script, ps=1, workers=2
    )

    assert [task.wait() for task in job.values()] == [0] * 4, job["master-0"].log
    losses = scalars(job["master-0"].folder / "output", "loss")
    assert (set(losses.values()), len(losses) > 30) == ({3}, True)
