"""A step that is split into shares, in one process, gives what plain Keras' own step gives."""

import dataclasses

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import layer_zoo
from layer_zoo import ROWS, floats, public
from qnd.adapter import tf_functions
from qnd.keras_model.step import propagation, rules
from qnd.keras_model.step.function import WHOLE, SplitFunction
from qnd.keras_model.step.layouts import Split
from qnd.keras_model.step.partition import Reach
from qnd.keras_model.step.shards import LocalShares
from qnd.runtime import memory, operations

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ALL = int(Reach.LOOPS | Reach.GUESSES)
# These need the rows of other tasks, or use an operation that has no rule. Any other is split.
GATHERING_LAYERS = {
    *("AugMix", "CutMix", "MixUp", "Mosaic", "RandomElasticTransform", "MelSpectrogram"),
    *("ContrastLimitedAdaptiveHistogramEqualization", "Embedding", "ReversibleEmbedding"),
}
GATHERING_LOSSES = {"Circle", "CTC"}
GATHERING_METRICS = {"BinaryIoU", "IoU", "MeanIoU", "OneHotIoU", "OneHotMeanIoU"}


@pytest.fixture(autouse=True)
def _same_data_whichever_tests_ran_before():
    layer_zoo.RNG.seed(0)


def traced(step, batch, *, is_static=True):
    specs = [
        tf.TensorSpec([x.shape[0] if is_static else None, *x.shape[1:]], x.dtype) for x in batch
    ]
    split = SplitFunction(tf.function(step, autograph=False).get_concrete_function(tuple(specs)))
    inputs = [*batch, *split.function.captured_inputs]
    split.find_batch(inputs)
    return split, inputs


def compare(model, *batch, is_static=True, steps=1):
    """Takes the steps both ways from one state. Returns what the split one gathers by rows."""
    batch = tuple(map(tf.constant, batch))
    split, inputs = traced(model.train_step, batch, is_static=is_static)
    split.adopt(ALL)
    variables = list(split.function.variables)
    before = [each.numpy() for each in variables]

    def in_shares(given):
        return split.emit_split(
            given, LocalShares([split.even_share(given, n, 3) for n in range(3)])
        )

    results = []
    for function in (split.function, split.traced(in_shares)):
        for variable, value in zip(variables, before, strict=True):
            variable.assign(value)
        with tf_functions.unoptimised():
            outputs = [tf_functions.call_flat(function, inputs, []) for _ in range(steps)]
        results.append([*tf.nest.flatten(outputs), *(each.numpy() for each in variables)])
    for whole, shared in zip(*results, strict=True):
        np.testing.assert_allclose(shared, whole, rtol=1e-4, atol=1e-5, equal_nan=False)
    facts = split.partition.plan.facts
    exchanged = split.partition.steps.exchanged()
    return [each.node.name for each in exchanged if isinstance(facts[each].layout, Split)]


class Around(keras.Model):
    """A layer between two that are costly, so that it gets shares and passes gradients back."""

    def __init__(self, layer, call, x):
        super().__init__()
        self.layer, self.calling, self.last = layer, call, layers.Dense(1)
        self.first = None
        if x.dtype == np.float32:
            near_one = keras.initializers.Identity(0.9)
            self.first = layers.Dense(x.shape[-1], kernel_initializer=near_one)

    def call(self, x, training=False):
        y = keras.ops.cast(self.calling(self.first(x) if self.first else x), "float32")
        return self.last(keras.ops.reshape(y, [keras.ops.shape(y)[0], -1]))


LAYERS = sorted(public(layers, keras.Layer).keys() - layer_zoo.NOT_BUILT)
# These, and variants of a layer that CI has, are left to --thorough. A new layer is not.
SLOW_TO_TRACE = (
    *("AugMix", "Bidirectional", "ContrastLimited", "ConvLSTM", "Equalization", "GRU"),
    *("Rand", "SimpleRNN", "TimeDistributed"),
)


def check_layer(name, *, is_static):
    keras.utils.set_random_seed(0)
    layer, call, x = layer_zoo.make(name)
    call(tf.constant(x))
    model = Around(layer, call, x)
    model(tf.constant(x))
    model.compile("sgd", "mse")

    gathered = compare(model, x, floats(1), is_static=is_static)

    assert bool(gathered) == (name in GATHERING_LAYERS), gathered


def in_ci_unless_slow(name):
    is_slow = name.startswith(SLOW_TO_TRACE) or name.endswith(("1D", "3D", "Cell", "Cells"))
    return pytest.param(name, marks=[pytest.mark.thorough] * is_slow)


@pytest.mark.parametrize("name", list(map(in_ci_unless_slow, LAYERS)))
def test_each_public_layer(name):
    check_layer(name, is_static=True)


@pytest.mark.thorough(after=0)
@pytest.mark.parametrize("name", LAYERS)
def test_each_public_layer_with_any_number_of_rows(name):
    check_layer(name, is_static=False)


def classifier(loss="mse", optimizer="sgd", shape=(4,), **options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input(shape), layers.Dense(3, "softmax")])
    model.compile(optimizer, loss, **options)
    return model


def labels_for(name):
    classes = np.arange(ROWS) % 3
    is_sparse = "Sparse" in name or name in ("Circle",)
    return classes if is_sparse else np.eye(3, dtype=np.float32)[classes]


@pytest.mark.parametrize("name", sorted(public(keras.losses, keras.Loss)))
def test_each_public_loss(name):
    x, y = floats(4), labels_for(name)
    if name == "CTC":
        x, y = floats(4, 4), np.ones([ROWS, 2], np.int32)
    y = y.argmax(1) if name == "CategoricalGeneralizedCrossEntropy" else y
    weights = [] if name in ("Dice", "Tversky") else [floats()]

    gathered = compare(classifier(getattr(keras.losses, name)(), shape=x.shape[1:]), x, y, *weights)

    assert bool(gathered) == (name in GATHERING_LOSSES), gathered


@pytest.mark.parametrize("name", sorted(public(keras.metrics, keras.Metric)))
def test_each_public_metric(name):
    given = {"IoU": [3, [0, 1]], "OneHotIoU": [3, [0, 1]], "MeanIoU": [3], "OneHotMeanIoU": [3]}
    given |= {"MeanMetricWrapper": [keras.losses.huber]}
    metric = getattr(keras.metrics, name)(*given.get(name, [0.5] * ("At" in name)))

    class Scored(keras.Sequential):
        def compute_metrics(self, x, y, y_pred, sample_weight=None):
            metric.update_state(*([y_pred] if name in ("Mean", "Sum") else [y, y_pred]))
            return {"score": metric.result()}

    model = Scored([keras.Input([4]), layers.Dense(3, "softmax")])
    model.compile("sgd", lambda _, predicted: predicted[:, 0])

    gathered = compare(model, floats(4), labels_for(name), steps=2)

    assert bool(gathered) == (name in GATHERING_METRICS), gathered


@pytest.mark.parametrize("name", sorted(public(keras.optimizers, keras.Optimizer)))
def test_each_public_optimizer_with_a_dense_and_a_sparse_gradient(name):
    optimizers = keras.optimizers
    wrappers = {
        "LossScaleOptimizer": lambda: optimizers.LossScaleOptimizer(optimizers.SGD()),
        "MultiOptimizer": lambda: optimizers.MultiOptimizer(
            optimizers.OptimizerMap(optimizers.SGD(), {".*embeddings": optimizers.Adagrad()})
        ),
    }
    keras.utils.set_random_seed(0)
    model = keras.Sequential([layers.Embedding(6, 2), layers.Flatten(), layers.Dense(2)])
    model.build([None, 3])
    model.compile(wrappers.get(name, getattr(optimizers, name))(), "mse")

    compare(model, layer_zoo.IDS, floats(2), steps=3)


def test_a_model_that_treats_each_row_by_itself_takes_one_exchange():
    model = classifier("sparse_categorical_crossentropy", "adam", metrics=["accuracy"])
    batch = tuple(map(tf.constant, (floats(4), labels_for("Sparse"), floats())))
    for is_static in (True, False):
        split, _ = traced(model.train_step, batch, is_static=is_static)
        split.adopt(ALL)

        assert [bool(each.exchanged) for each in split.partition.steps.waves] == [False, True]
        whole = [run.node for run in split.partition.steps.all_runs() if not run.placement]
        assert not list(filter(propagation.is_costly, whole))


@pytest.mark.parametrize("is_static", [True, False])
def test_batches_that_are_joined_by_rows_and_parted_again_are_not_gathered(is_static):
    class Critic(keras.Model):
        def __init__(self):
            super().__init__()
            self.generator = layers.Dense(4, trainable=False)
            self.critic = keras.Sequential(
                [layers.Dense(3), layers.Dropout(0.3), layers.BatchNormalization(), layers.Dense(1)]
            )

        def call(self, x):
            scores = self.critic(tf.concat([self.generator(x), x], 0), training=True)
            generated, real = tf.split(scores, 2)
            return generated - 2 * real

    keras.utils.set_random_seed(0)
    model = Critic()
    model(tf.constant(floats(4)))
    model.compile("sgd", "mse")

    assert compare(model, floats(4), floats(1), is_static=is_static, steps=2) == []


def written_out(split):
    """The kinds of the operations that a share's outputs and effects need."""
    shares = split.traced(lambda x: split.emit_split(x, LocalShares([split.even_share(x, 0, 3)])))
    graph = shares.graph
    needed = operations.ancestors(*graph.control_outputs, *(each.op for each in graph.outputs))
    return {op.type for op in needed if any(x.dtype.is_floating for x in op.outputs)}


@pytest.mark.parametrize("is_static", [True, False])
def test_batch_normalisation_writes_out_no_repeated_gradient(is_static):
    keras.utils.set_random_seed(0)
    hidden = [layers.Conv2D(3, 2), layers.BatchNormalization(), layers.ReLU(), layers.Flatten()]
    model = keras.Sequential([keras.Input([4, 4, 2]), *hidden, layers.Dense(1)])
    model.compile("sgd", lambda y, predicted: (y - predicted)[:, 0] ** 2)
    batch = tuple(map(tf.constant, (floats(4, 4, 2), floats(1))))

    assert compare(model, *batch, is_static=is_static, steps=2) == []

    split, _ = traced(model.train_step, batch, is_static=is_static)
    split.adopt(ALL)
    assert "Tile" in {each.type for each in split.graph.nodes}
    assert "Tile" not in written_out(split)


@pytest.mark.parametrize(
    ("after", "is_folded"),
    [
        (lambda x, norm: norm(x), True),
        (lambda x, norm: x * norm.gamma, True),
        (lambda x, norm: norm(x, training=True), False),
        (lambda x, norm: norm(x) + x, False),
        (lambda x, norm: x * norm.gamma[:, None], False),
    ],
)
def test_a_fixed_factor_for_each_channel_goes_into_the_filter(after, is_folded):
    convolution, norm = layers.Conv2D(3, 2, use_bias=False), layers.BatchNormalization()
    batch = (tf.constant(floats(4, 4, 2)),)
    norm(convolution(*batch))
    norm.set_weights([np.float32([1, 2, 3]) + n for n in range(4)])

    def step(batch):
        return tf.reduce_max(after(convolution(*batch), norm), 1)

    found, needed = in_three_shares(step, *batch)

    np.testing.assert_allclose(found, step(batch), rtol=1e-4, atol=1e-5)
    filters = [op.inputs[1].op.type for op in needed if op.type == "Conv2D"]
    assert (len(filters), "Mul" in filters) == (3, is_folded)


@pytest.mark.parametrize("is_static", [True, False])
@pytest.mark.parametrize(
    "compute",
    [
        lambda x, small: -tf.tile(small, [1, 4, 1]) / 3,
        lambda x, small: x - tf.tile(small, [1, 4, 1]),
        lambda x, small: tf.tile(small, [1, 4, 1]) * (x * 2.0),
        lambda x, small: tf.tile(small, [1, 4, 1]) * x[:, :, :1],
        lambda x, small: tf.tile(small, [1, 4, 1]) + tf.tile(x[:, :, :1], [1, 1, 3]),
        lambda x, small: tf.broadcast_to(small[:, :, :1], [tf.shape(x)[0], 1, 3]) * x[:, :, :1],
        lambda x, small: tf.add_n([tf.add_n([x, y := tf.tile(small, [1, 4, 1])]), y, y, x]),
        lambda x, small: tf.add_n([tf.broadcast_to(small, tf.shape(x))] * 2),
        lambda x, small: tf.where(small[:, :, :1] > tf.reduce_mean(small[:, :, 0]), x, -x),
        lambda x, small: tf.where(small[:, :, :1] > tf.reduce_mean(small[:, :, 0]), x, small),
        lambda x, small: tf.where(small > 0, x, -x),
        # These repeat more than one element, which no broadcast does.
        lambda x, small: tf.tile(x[:, :2], [1, 2, 1]) * x,
    ],
)
def test_sums_products_and_choices_with_repeated_tensors_are_right(compute, is_static):
    dense = layers.Dense(3)
    dense.build([None, 2])

    def step(batch):
        return tf.cumsum(compute(x := dense(batch[0]), x[:, :1]), 1)

    found, _ = in_three_shares(step, x := floats(4, 2), is_static=is_static)

    np.testing.assert_allclose(found, step([x]), rtol=1e-5, atol=1e-6, strict=True)


def test_a_random_flip_copies_whole_rows():
    model = keras.Sequential([keras.Input([4, 4, 2]), layers.RandomFlip("horizontal", seed=1)])
    model.add(layers.Conv2D(1, 4))
    split, _ = traced(lambda x: model(x[0], training=True), (tf.constant(floats(4, 4, 2)),))
    split.adopt(ALL)

    assert "Select" in written_out(split)


def in_three_shares(step, *batch, is_static=True):
    """The result, and the operations that it has taken."""
    split, inputs = traced(step, tuple(map(tf.constant, batch)), is_static=is_static)
    split.adopt(ALL)

    def in_shares(given):
        shares = [split.even_share(given, n, 3) for n in range(3)]
        return split.emit_split(given, LocalShares(shares))

    function = split.traced(in_shares)
    (found,) = tf_functions.call_flat(function, inputs, [])
    return found, operations.ancestors(function.graph.outputs[0].op)


def through_a_convolution(images):
    """Which changes nothing, and has all before it computed in shares."""
    return tf.nn.conv2d(images, tf.eye(images.shape[-1])[None, None], 1, "VALID")


@pytest.mark.parametrize("is_static", [True, False])
@pytest.mark.parametrize(("axes", "rank"), [([2], 3), ([-2], 3), ([1], 4), ([1, 2], 4)])
def test_a_mirror_image_is_made_of_whole_pixels(axes, rank, is_static):
    def step(batch):
        return through_a_convolution(tf.reverse(batch[0], axes))

    found, taken = in_three_shares(step, images := floats(4, 6, 3), is_static=is_static)

    np.testing.assert_array_equal(found, np.flip(images, axes), strict=True)
    assert {op.outputs[0].shape.rank for op in taken if op.type == "ReverseV2"} == {rank}


@pytest.mark.parametrize(
    ("between", "window", "padding", "width"),
    [(tf.identity, 2, "VALID", 3), (tf.identity, 3, "SAME", 4), (tf.negative, 2, "VALID", 7)],
)
def test_a_relu_before_max_pooling_masks_only_the_maxima(between, window, padding, width):
    def step(batch):
        with tf.GradientTape() as tape:
            tape.watch(batch[0])
            active = between(tf.nn.relu(through_a_convolution(batch[0])))
            results = tf.exp(tf.nn.max_pool2d(active, window, 2, padding))
        return tape.gradient(results, batch[0])

    found, taken = in_three_shares(step, images := floats(6, 7, 3) - 0.7)

    np.testing.assert_allclose(found, step([tf.constant(images)]), rtol=1e-6)
    assert np.any(found) or between is tf.negative
    assert {op.outputs[0].shape[2] for op in taken if op.type == "ReluGrad"} == {width}


# A turn, a shift by whole images, a zoom out, a shift by half a pixel, and one with a horizon.
TRANSFORMS = np.float32(
    [
        [0.8, -0.6, 20, 0.6, 0.8, -15, 0, 0],
        [1, 0, -500, 0, 1, 331, 0, 0],
        [3.1, 0, -70.3, 0, 2.7, -60.2, 0, 0],
        [1, 0, -0.5, 0, 1, 0.5, 0, 0],
        [1, 0, 0, 0, 1, 0, 0, -1 / 32],
    ]
)


@pytest.mark.parametrize(
    ("options", "shape", "is_static", "takes_kernel"),
    [
        ({"fill_mode": "REFLECT"}, (50, 70, 3), True, False),
        ({"fill_mode": "REFLECT"}, (1, 70, 1), False, False),
        ({"fill_mode": "NEAREST"}, (50, 70, 3), False, False),
        ({"fill_mode": "CONSTANT"}, (50, 70, 4), True, False),
        ({"fill_mode": "WRAP"}, (50, 70, 3), True, True),
        ({"interpolation": "NEAREST"}, (50, 70, 3), True, True),
        ({"output_shape": [8, 8]}, (50, 70, 3), True, True),
    ],
)
def test_a_warped_image_is_the_kernels(options, shape, is_static, takes_kernel):
    def step(batch):
        given = {"output_shape": [64, 80], "fill_value": 2.0, "interpolation": "BILINEAR"} | options
        warp = tf.raw_ops.ImageProjectiveTransformV3
        return through_a_convolution(warp(images=batch[0], transforms=batch[1], **given))

    found, taken = in_three_shares(step, images := floats(*shape), TRANSFORMS, is_static=is_static)

    np.testing.assert_allclose(found, step([images, TRANSFORMS]), atol=2e-4, strict=True)
    assert any("Projective" in op.type for op in taken) == takes_kernel


def test_large_images_train_through_warps_and_normalisation_of_few_channels():
    keras.utils.set_random_seed(0)
    warps = [layers.RandomRotation(0.2), layers.Conv2D(2, 1), layers.RandomZoom(0.2)]
    hidden = [layers.BatchNormalization(), layers.Activation("tanh"), layers.GlobalAvgPool2D()]
    model = keras.Sequential([keras.Input([64, 66, 3]), *warps, *hidden, layers.Dense(1)])
    model.compile("sgd", "mse")

    assert compare(model, floats(64, 66, 3), floats(1), steps=2) == []


@pytest.mark.parametrize("is_static", [True, False])
@pytest.mark.parametrize(
    ("compute", "is_in_lines"),
    [
        (lambda x: x - tf.reduce_mean(x, [0, 1, 2]), True),
        (lambda x: x * tf.reduce_mean(x, [0, 1, 2], keepdims=True), True),
        (lambda x: tf.reduce_mean(x, [0, 1, 2]) - x, False),
        (lambda x: x + tf.reduce_mean(x, [0, 1]), False),
        (lambda x: x + tf.reduce_mean(x, [1, 2], keepdims=True), None),
        (lambda x: x[..., :1] + tf.reduce_mean(x, [0, 1, 2]), False),
        (lambda x: x + tf.range(4.0), False),
    ],
)
def test_a_statistic_of_few_channels_is_repeated_for_a_line(compute, is_in_lines, is_static):
    def step(batch):
        return compute(through_a_convolution(batch[0]))

    found, taken = in_three_shares(step, images := floats(32, 40, 4), is_static=is_static)

    np.testing.assert_allclose(found, step([images]), atol=1e-5, strict=True)
    assert is_in_lines in (None, any(op.type == "Tile" for op in taken))


def by_hand(x, axes, keepdims):
    mean = tf.reduce_mean(x, axes, keepdims)
    return mean, tf.reduce_mean(tf.math.squared_difference(x, mean), axes, keepdims)


@pytest.mark.parametrize("is_static", [True, False])
@pytest.mark.parametrize("moments", [tf.nn.moments, by_hand])
@pytest.mark.parametrize("offset", [0, 10_000])
def test_a_variance_far_from_zero_keeps_its_digits(offset, moments, is_static):
    def step(batch):
        return tf.stack(moments(through_a_convolution(batch[0]), [0, 1, 2], keepdims=True))

    # Each share has a mean of its own.
    images = floats(32, 40, 4) + np.arange(ROWS, dtype="f")[:, None, None, None] + offset
    found, _ = in_three_shares(step, images, is_static=is_static)

    exact = [each(np.float64(images), (0, 1, 2), keepdims=True) for each in (np.mean, np.var)]
    np.testing.assert_allclose(found, exact, rtol=1e-5)


@pytest.mark.parametrize(
    "compute",
    [
        lambda x, mean: tf.reduce_mean(tf.square(x - mean), [0, 1], keepdims=True),
        lambda x, mean: tf.reduce_mean(tf.square(x - mean), [0, 1, 2]),
        lambda x, mean: tf.reduce_mean(tf.square(2 * x - mean), [0, 1, 2], keepdims=True),
        lambda x, mean: tf.reduce_mean(tf.square(tf.square(x - mean)), [0, 1, 2], keepdims=True),
        lambda x, mean: tf.reduce_mean(tf.abs(mean - x), [0, 1, 2], keepdims=True),
        lambda x, mean: tf.reduce_mean(y := tf.square(x - mean), [0, 1, 2], keepdims=True) + y,
    ],
)
def test_what_only_looks_like_a_variance_is_right(compute):
    def step(batch):
        x = through_a_convolution(batch[0])
        return compute(x, tf.reduce_mean(x, [0, 1, 2], keepdims=True))

    found, _ = in_three_shares(step, images := floats(3, 4, 2))

    np.testing.assert_allclose(found, step([images]), rtol=1e-5, strict=True)


def test_batch_normalisation_exchanges_once_each_way():
    hidden = [layers.Dense(3), layers.BatchNormalization(), layers.Dense(1)]
    model = keras.Sequential([keras.Input([4]), *hidden])
    model.compile("sgd", "mse")
    split, _ = traced(model.train_step, (tf.constant(floats(4)), tf.constant(floats(1))))

    split.adopt(ALL)

    assert sum(bool(each.exchanged) for each in split.partition.steps.waves) == 2 + 1


def test_a_loop_exchanges_nothing_though_its_weights_have_as_many_rows_as_the_batch():
    model = keras.Sequential([keras.Input([3, ROWS]), layers.LSTM(ROWS), layers.Dense(1)])
    model.compile("sgd", "mse")
    split, _ = traced(model.train_step, (tf.constant(floats(3, ROWS)), tf.constant(floats(1))))

    split.adopt(ALL)

    bodies = [body for run in split.partition.steps.all_runs() for body in run.bodies]
    assert [body.exchanged() for body in bodies] == [[]] * 4


def running_totals():
    totals = layers.Lambda(lambda x: keras.ops.cumsum(x, 0), output_shape=(3,), name="totals")
    model = keras.Sequential([keras.Input([4]), layers.Dense(3), totals, layers.Dense(1)])
    model.compile("sgd", "mse")
    return model, (tf.constant(floats(4)), tf.constant(floats(1)))


def test_the_self_check_names_a_layer_that_runs_whole_and_changes_nothing(capsys):
    model, batch = running_totals()
    split, inputs = traced(model.train_step, batch)
    before = [each.numpy() for each in split.function.variables]

    assert split.check(inputs, None, "the step") == ALL

    assert "/totals runs on the whole batch in every task: its Cumsum" in capsys.readouterr().out
    np.testing.assert_equal([each.numpy() for each in split.function.variables], before)


@pytest.mark.parametrize(
    ("compute", "finding"),
    [(None, "% off in"), (lambda inputs, *_: [inputs[0][:, :1]], "fails when it is split")],
)
def test_a_wrong_rule_ends_slow_and_right(monkeypatch, capsys, compute, finding):
    wrong = dataclasses.replace(rules.Sharding({0: 0}, [0]), compute=compute)
    monkeypatch.setitem(rules._rules, "Cumsum", lambda _: [wrong])
    model, batch = running_totals()
    split, inputs = traced(model.train_step, batch)

    assert split.check(inputs, None, "the step") == WHOLE

    said = capsys.readouterr()
    assert "warning: the step runs whole in every task" in said.out + said.err
    assert finding in said.out + said.err


def test_all_between_two_exchanges_is_one_call_of_xla_with_only_the_shares_noise():
    model = keras.Sequential([keras.Input([4]), layers.Dense(4), layers.Dropout(0.5)])
    model.compile("sgd", "mse")
    batch = tf.ones([6, 4]), tf.ones([6, 4])
    model.optimizer.build(model.trainable_weights)
    step = tf.function(model.train_step, jit_compile=True).get_concrete_function(batch)
    split, inputs = SplitFunction(step), [*batch, *step.captured_inputs]
    split.find_batch(inputs)
    split.may_compile = True

    assert split.check(inputs, None, "the step") == ALL | Reach.XLA

    share = LocalShares([split.even_share(inputs, 1, 3)])
    outside = split.traced(lambda x: split.emit_split(x, share)).graph.get_operations()
    calls = [each for each in outside if each.type.endswith("PartitionedCall")]
    assert [each.get_attr("_XlaMustCompile") for each in calls] == [True, True]
    assert not [each for each in outside if "MatMul" in each.type or "Variable" in each.type]
    draws = [x for x in split.partition.steps.all_runs() if "RandomUniform" in x.node.type]
    assert [each.placement.outputs for each in draws] == [[Split(0)]]


def test_python_in_the_forward_pass_is_not_called_by_the_self_check(capsys):
    calls = []

    def noted(x):
        return tf.ensure_shape(
            tf.numpy_function(lambda y: calls.append(1) or y, [x], x.dtype), x.shape
        )

    dense = layers.Dense(1)
    split, inputs = traced(lambda batch: dense(noted(batch[0])), (tf.constant(floats(4)),))

    assert (split.check(inputs, None, "the step"), calls) == (WHOLE, [])
    assert "PyFunc" in capsys.readouterr().out


def test_a_batch_that_does_not_fit_in_memory_is_checked_on_fewer_rows(monkeypatch):
    model, _ = running_totals()
    batch, asked = (tf.ones([64, 4]), tf.ones([64, 1])), []
    split, inputs = traced(model.train_step, batch)
    monkeypatch.setattr(memory, "available_bytes", lambda: 10_000)

    def retrace(rows):
        asked.append(rows)
        return traced(model.train_step, [each[:rows] for each in batch])

    assert split.check(inputs, retrace, "the step") == ALL
    assert [2 <= rows < 32 for rows in asked] == [True]
    assert split.partition.graph is split.graph
