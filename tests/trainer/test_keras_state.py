"""What `model.save` keeps comes back from a checkpoint, and a changed script has its say."""

from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import qnd
from qnd.keras_model import state
from qnd.process.errors import UserError
from training import run_in_process, weights

pytestmark = pytest.mark.thorough

layers = keras.layers
NUMBERS = np.linspace(400, 600, 32, dtype=np.float32)[:, None]
WORDS = np.array([["ant"], ["bee"], ["ant"], ["cat\x0cdog"]] * 8, object)
LABELS = np.linspace(-1, 1, 32, dtype=np.float32)[:, None] + (WORDS == "bee").astype(np.float32)


@keras.saving.register_keras_serializable()
class Hooked(layers.Layer):
    """Keeps what it has learnt through each of the ways that Keras offers."""

    def __init__(self, shift=0.0, **options):
        super().__init__(**options)
        self.shift, self.scale, self.bias = shift, 1.0, 0.0

    def adapt(self, data):
        self.shift, self.scale, self.bias = float(data.mean()), float(data.std()), data.max() / 600

    def call(self, x):
        return (x - self.shift) / self.scale + self.bias

    def get_config(self):
        return super().get_config() | {"shift": self.shift}

    def save_own_variables(self, store):
        store["scale"] = self.scale

    def load_own_variables(self, store):
        self.scale = float(np.asarray(store["scale"]))

    def save_assets(self, folder):
        Path(folder, "bias").write_text(str(self.bias))

    def load_assets(self, folder):
        self.bias = float(Path(folder, "bias").read_text())


def adapted(layer, data):
    layer.adapt(data)
    return layer


def embedded(lookup):
    return [lookup, layers.Embedding(9, 2), layers.Flatten()]


LEARNERS = {
    "normalization": (NUMBERS, lambda x: [adapted(layers.Normalization(), x)]),
    "given moments": (NUMBERS, lambda x: [layers.Normalization(mean=x.mean(), variance=x.var())]),
    "bins": (NUMBERS, lambda x: embedded(adapted(layers.Discretization(num_bins=4), x))),
    "hooks": (NUMBERS, lambda x: [adapted(Hooked(), x)]),
    "lookup": (WORDS, lambda x: embedded(adapted(layers.StringLookup(), x))),
    "given words": (WORDS, lambda x: embedded(layers.StringLookup(vocabulary=sorted({*x.flat})))),
    "tf-idf": (
        WORDS,
        lambda x: [
            adapted(layers.TextVectorization(5, output_mode="tf_idf", pad_to_max_tokens=True), x)
        ],
    ),
}


def estimator_of(folder, build):
    return qnd.Estimator(qnd.from_keras(build), folder, qnd.RunConfig(tf_random_seed=1))


def batches(x=NUMBERS / 600):
    return lambda: tf.data.Dataset.from_tensors((x, LABELS)).repeat()


@pytest.mark.parametrize("name", LEARNERS)
def test_what_layers_have_learnt_outlives_a_change_of_the_data(name, tmp_path):
    x, make = LEARNERS[name]
    grown = np.concatenate([x, x[:1] * 3 if x is NUMBERS else [["aardvark"]] * 50])

    def builder(data):
        def build():
            inputs = keras.Input([1], dtype="float32" if x is NUMBERS else "string")
            model = keras.Sequential([inputs, *make(data), layers.Dense(1)])
            model.compile(keras.optimizers.SGD(0.1), "mse")
            return model

        return build

    keras.utils.set_random_seed(1)
    judge = builder(x)()
    judge.fit(batches(x)(), steps_per_epoch=10, shuffle=False, verbose=0)
    expected = judge(tf.constant(x)).numpy()

    estimator_of(tmp_path, builder(x)).train(batches(x), steps=5)
    later = estimator_of(tmp_path, builder(grown)).train(batches(x), steps=5)

    loss = later.evaluate(batches(x), steps=1)["loss"]
    assert loss == pytest.approx(np.mean((expected - LABELS) ** 2), rel=1e-4)
    export = tf.saved_model.load(later.export_saved_model(tmp_path / "export").decode())
    found = [list(later.predict(lambda: batches(x)().take(1))), export.serve(x)["output"]]
    if name != "lookup":  # Keras' own file splits a word at a form feed.
        found.append(keras.models.load_model(tmp_path / "model.keras")(tf.constant(x)))
    for predictions in found:
        np.testing.assert_allclose(predictions, expected, atol=1e-4)


def regression(optimizer, *, frozen=False, dropout=0.0, kind=keras.Sequential):
    def build():
        base = layers.Dense(3, "tanh", trainable=not frozen)
        model = kind([keras.Input([1]), base, layers.Dropout(dropout), layers.Dense(1)])
        model.compile(optimizer(), "mse")
        return model

    return build


def test_a_new_learning_rate_wins_and_momentum_stays(tmp_path, capsys):
    def sgd(rate):
        return regression(lambda: keras.optimizers.SGD(rate, momentum=0.9))

    keras.utils.set_random_seed(1)
    judge = sgd(0.1)()
    for rate in (0.1, 0.01):
        estimator_of(tmp_path, sgd(rate)).train(batches(), steps=4)
        judge.optimizer.learning_rate = rate
        judge.fit(batches()(), steps_per_epoch=4, shuffle=False, verbose=0)

    np.testing.assert_allclose(weights(tmp_path)["dense/kernel"], judge.get_weights()[0], atol=1e-6)
    assert "using the script's learning rate of 0.01, not the saved 0.1" in capsys.readouterr().out


def test_a_rate_that_the_step_itself_changes_goes_on(tmp_path, capsys):
    class Halving(keras.Sequential):
        def train_step(self, data):
            self.optimizer.learning_rate.assign(self.optimizer.learning_rate / 2)
            return super().train_step(data)

    build = regression(lambda: keras.optimizers.SGD(0.5), kind=Halving)
    for _ in range(2):
        estimator_of(tmp_path, build).train(batches(), steps=2)

    assert weights(tmp_path)["optimizer/sgd/learning_rate"] == 0.5 / 16
    assert "learning rate" not in capsys.readouterr().out


def test_new_slots_and_seeds_start_fresh(tmp_path, capsys):
    estimator_of(tmp_path, regression(keras.optimizers.Adam, frozen=True)).train(batches(), steps=3)
    frozen = weights(tmp_path)

    estimator_of(tmp_path, regression(keras.optimizers.Adam, dropout=0.1)).train(batches(), steps=3)

    tuned = weights(tmp_path)
    assert tuned["optimizer/adam/iteration"] == 6
    assert not np.array_equal(tuned["dense/kernel"], frozen["dense/kernel"])
    assert "dense_kernel_momentum, " in capsys.readouterr().out.partition("checkpoint lacks")[2]


@pytest.mark.parametrize("is_first_format", [False, True])
def test_averages_are_applied_as_fit_does(tmp_path, is_first_format):
    build = regression(lambda: keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.9))
    keras.utils.set_random_seed(1)
    judge = build()
    judge.fit(batches()(), steps_per_epoch=8, shuffle=False, verbose=0)
    estimator = estimator_of(tmp_path, build).train(batches(), steps=8)
    if is_first_format:
        old = {name: value for name, value in weights(tmp_path).items() if "qnd/" not in name}
        state.write(old, estimator.latest_checkpoint())

    loss = estimator.evaluate(batches(), steps=1)["loss"]

    assert loss == pytest.approx(judge.evaluate(batches()(), steps=1, verbose=0), rel=1e-5)
    assert not np.allclose(weights(tmp_path)["dense/kernel"], judge.get_weights()[0])


def test_an_evaluation_leaves_alone_the_layers_that_training_shares_with_it(tmp_path):
    def builder():
        body = layers.Dense(1, kernel_initializer="zeros")

        def build():
            model = keras.Sequential([keras.Input([1]), body])
            model.compile(keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.9), "mse")
            return model

        return build

    judge = builder()()
    judge.fit(batches()(), steps_per_epoch=6, shuffle=False, verbose=0)
    config = qnd.RunConfig(tmp_path, save_checkpoints_steps=2)
    specs = qnd.TrainSpec(batches(), 6), qnd.EvalSpec(batches(), 1, throttle_secs=0)

    found, _ = qnd.train_and_evaluate(
        qnd.Estimator(qnd.from_keras(builder()), config=config), *specs
    )

    assert found["loss"] == pytest.approx(judge.evaluate(batches()(), steps=1, verbose=0), rel=1e-5)


@pytest.mark.parametrize("source", [None, "old", "old/model.keras"])
def test_a_layer_gets_its_own_weights_when_another_of_its_kind_has_gone(tmp_path, source):
    def stack(*names):
        def build():
            cells = [layers.SimpleRNN(1, return_sequences=True, name=name) for name in names]
            model = keras.Sequential([keras.Input([1]), layers.Reshape([1, 1]), *cells])
            model.compile(keras.optimizers.SGD(0.0), "mse")
            return model

        return qnd.from_keras(build)

    def upper(folder):
        return keras.models.load_model(folder / "model.keras").get_layer("upper").get_weights()

    qnd.Estimator(stack("lower", "upper"), tmp_path / "old").train(batches(), steps=1)
    before, folder = upper(tmp_path / "old"), tmp_path / ("new" if source else "old")

    start = source and str(tmp_path / source)
    qnd.Estimator(stack("upper"), folder, warm_start_from=start).train(batches(), steps=1)

    np.testing.assert_equal(upper(folder), before)
    with pytest.raises(UserError, match="belongs to another layer"):
        qnd.Estimator(stack("other"), folder).train(batches(), steps=1)


def test_a_resumed_job_draws_new_noise(tmp_path):
    class Noisy(keras.Sequential):
        def train_step(self, data):
            self.weights[0].assign(tf.random.normal([1, 3]))
            return {}

    drawn = []
    for _ in range(2):
        estimator_of(tmp_path, regression(keras.optimizers.SGD, kind=Noisy)).train(
            batches(), steps=1
        )
        drawn.append(weights(tmp_path)["dense/kernel"])

    assert not np.array_equal(*drawn)


def test_the_keras_file_needs_no_qnd(tasks, tmp_path):
    estimator = estimator_of(tmp_path, regression(keras.optimizers.Adam)).train(batches(), steps=3)
    program = (
        "import sys; sys.modules['qnd'] = None; import keras\n"
        "model = keras.models.load_model('../model.keras')\n"
        "print(int(model.optimizer.iterations), float(model(keras.ops.ones([1, 1]))[0, 0]))"
    )

    loader = tasks.start("loader", program, script="-c")
    assert loader.wait() == 0, loader.log
    iterations, value = loader.log.split()

    (expected,) = estimator.predict(lambda: tf.data.Dataset.from_tensors([[1.0]]))
    assert (int(iterations), float(value)) == (3, pytest.approx(expected[0]))


def test_a_model_that_keras_cannot_serialise_gets_a_weights_file(tmp_path, capsys):
    class Opaque(keras.Sequential):
        def get_config(self):
            raise NotImplementedError("no config")

    build = regression(keras.optimizers.SGD, kind=Opaque)
    (tmp_path / "model.keras").write_text("from an earlier run")

    estimator_of(tmp_path, build).train(batches(), steps=2)

    assert "cannot save this model whole (no config)" in capsys.readouterr().err
    assert not (tmp_path / "model.keras").exists()
    model = build()
    model.optimizer.build(model.trainable_weights)
    model.load_weights(tmp_path / "model.weights.h5")
    np.testing.assert_array_equal(model.get_weights()[0], weights(tmp_path)["dense/kernel"])


def test_a_multi_optimizer_resumes_and_ends_with_its_averages(tmp_path):
    x = np.random.RandomState(0).normal(size=[10, 3]).astype(np.float32)
    y = x.sum(1, keepdims=True)

    def build():
        kernels = keras.optimizers.Adam(0.1, use_ema=True, ema_momentum=0.5)
        each = keras.optimizers.OptimizerMap(keras.optimizers.SGD(0.1, 0.9), {".*kernel": kernels})
        model = keras.Sequential(
            [keras.Input([3]), keras.layers.Dense(1, kernel_initializer="zeros")]
        )
        model.compile(keras.optimizers.MultiOptimizer(each), "mse")
        return model

    for steps in (2, 6):
        flags = [f"--output_dir={tmp_path}", f"--train_steps={steps}", "--batch_size=10"]
        functions = [lambda: (x, y)] * 2
        run_in_process(flags, qnd.from_keras(build), *functions, prepare_filename_queues=False)

    expected = build()
    expected.fit(x, y, epochs=6, verbose=0)
    found = keras.models.load_model(tmp_path / "model.keras", compile=False)
    for ours, theirs in zip(found.get_weights(), expected.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
