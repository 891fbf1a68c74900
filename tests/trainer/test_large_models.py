"""Tables that are updated by rows, and values that are held and sent without whole copies."""

from contextlib import nullcontext

import keras
import numpy as np
import pytest
import tensorflow as tf

import qnd
from fitting import start_fit, succeed
from qnd.distributed import all_reduce, broadcast
from qnd.engines.keras import engine
from qnd.engines.keras.stepping import Stepper
from qnd.inputs.epochs import ReaderState
from qnd.inputs.source_fn import SourceFn
from qnd.inputs.training_input import TrainingInput
from qnd.keras_model.step import fused_adam
from qnd.runtime import large_tables
from training import command_line, run_in_process, weights

pytestmark = pytest.mark.thorough

v1, optimizers = tf.compat.v1, keras.optimizers
ROWS = 50
RNG = np.random.RandomState(0)
# Rows come twice, and from the end. Most never come.
BATCHES = [(RNG.randint(-3, 9, [6, 4]), RNG.normal(size=[6, 1]).astype("f")) for _ in range(4)]
EVERY_ROW = [(RNG.permutation(ROWS).reshape(-1, 2), np.ones([ROWS // 2, 1], "f"))] * 4


@pytest.fixture(autouse=True)
def every_table_is_large(monkeypatch):
    monkeypatch.setattr(large_tables, "LARGE_BYTES", 0)


def build(optimizer, *, dtype=None, regularizer=None, **options):
    keras.utils.set_random_seed(1)
    table = keras.layers.Embedding(
        ROWS, 3, name="table", dtype=dtype, embeddings_regularizer=regularizer
    )
    mean = keras.layers.Lambda(lambda x: tf.reduce_mean(x, 1), output_shape=(3,))
    model = keras.Sequential([table, mean, keras.layers.Dense(1)])
    model.build([None, None])
    model.compile(optimizer, "mse", **options)
    return model


def by_keras(model, batches):
    step = tf.function(model.train_step)
    for batch in batches:
        step(tf.nest.map_structure(tf.identity, batch))
    return model.get_weights()


def by_qnd(model, batches, **options):
    """Its weights, and whether its step reads the whole table."""
    stepper = Stepper(model, None, **options)
    step = tf.function(stepper.step, autograph=False)
    for batch in batches:
        step(batch := tf.nest.map_structure(tf.identity, batch))
    stepper.say_remarks()
    operations = step.get_concrete_function(batch).graph.get_operations()
    shapes = [op.outputs[0].shape for op in operations if op.type == "ReadVariableOp"]
    return model.get_weights(), [ROWS, 3] in shapes


def assert_same(ours, theirs):
    for our, their in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(our, their, atol=1e-6)


@pytest.mark.parametrize(
    ("optimizer", "is_by_rows"),
    [
        (lambda: optimizers.Adagrad(0.3), True),
        (lambda: optimizers.Adam(0.1), False),
        (lambda: optimizers.SGD(0.3), True),
        (lambda: optimizers.SGD(0.3, global_clipnorm=0.01), True),
        (lambda: optimizers.Adagrad(0.3, clipnorm=0.01), True),
        (lambda: optimizers.Adagrad(0.3, clipvalue=0.01), True),
        (lambda: optimizers.SGD(0.3, momentum=0.9), False),
        (lambda: optimizers.Adagrad(0.3, weight_decay=0.1), False),
        (lambda: optimizers.Adagrad(0.3, use_ema=True), False),
        (lambda: optimizers.SGD(0.3, gradient_accumulation_steps=2), False),
    ],
)
def test_a_table_steps_as_in_keras_and_says_if_that_costs_all_rows(optimizer, is_by_rows, capsys):
    found, reads_all = by_qnd(build(optimizer()), BATCHES)

    assert_same(found, by_keras(build(optimizer()), BATCHES))
    assert not (is_by_rows and reads_all)
    assert ("updates all 50 rows of" in "".join(capsys.readouterr())) != is_by_rows


@pytest.mark.parametrize(
    ("options", "is_whole"),
    [({}, False), ({"regularizer": "l2"}, True), ({"dtype": "mixed_bfloat16"}, False)],
)
def test_the_log_says_when_a_gradient_leaves_nothing_to_be_lazy_about(options, is_whole, capsys):
    found, _ = by_qnd(build("sgd", **options), BATCHES, is_lazy=True)

    assert_same(found, by_keras(build("sgd", **options), BATCHES))
    assert ("table/embeddings has all 50 rows" in "".join(capsys.readouterr())) == is_whole


@pytest.mark.parametrize("kind", ["ragged", "mixed_bfloat16", "scaled"])
def test_so_does_one_with_ragged_input_half_precision_or_a_scaled_loss(kind):
    def model():
        own = optimizers.Adagrad(0.3)
        own = optimizers.LossScaleOptimizer(own, 8) if kind == "scaled" else own
        return build(own, dtype=kind if "16" in kind else None)

    ragged = [(tf.RaggedTensor.from_tensor(x, [1, 4, 2, 3, 4, 1]), y) for x, y in BATCHES]
    batches = ragged if kind == "ragged" else BATCHES

    assert_same(by_qnd(model(), batches)[0], by_keras(model(), batches))


@pytest.mark.parametrize(
    "name", ["AdamW", "Adadelta", "Adam", "Adamax", "Ftrl", "Lion", "Nadam", "RMSprop", "SGD"]
)
def test_lazy_updates_are_keras_own_for_a_batchs_rows_and_leave_the_others(name):
    def model():
        return build(getattr(optimizers, name)(0.1, weight_decay=0.1))

    found, reads_all = by_qnd(model(), EVERY_ROW, is_lazy=True)
    assert_same(found, by_keras(model(), EVERY_ROW))
    assert not reads_all

    moved = (by_qnd(model(), BATCHES, is_lazy=True)[0][0] != model().get_weights()[0]).any(1)
    assert set(np.flatnonzero(moved)) == {row % ROWS for x, _ in BATCHES for row in x.flat}


@pytest.mark.parametrize(
    ("optimizer", "is_fused"),
    [
        (lambda: optimizers.AdamW(optimizers.schedules.CosineDecay(0.1, 5), use_ema=True), True),
        (lambda: optimizers.Adam(0.1, beta_1=0.5, epsilon=0.01), True),
        (lambda: optimizers.Adam(0.1, amsgrad=True), False),
        (lambda: optimizers.Adam(0.1, beta_2=0.99999), False),
    ],
)
def test_adam_in_one_pass_is_keras_own(optimizer, is_fused):
    stepper = Stepper(build(optimizer()), None)
    step = tf.function(stepper.step, autograph=False)

    for batch in BATCHES:
        step(batch := tf.nest.map_structure(tf.identity, batch))

    assert_same(stepper.model.get_weights(), by_keras(build(optimizer()), BATCHES))
    operations = step.get_concrete_function(batch).graph.get_operations()
    assert any(op.type == "ResourceApplyAdam" for op in operations) == is_fused


def test_adam_computes_its_coefficients_once_in_each_update():
    def weights_after(patch):
        weights, adam = [keras.Variable([1.0, n]) for n in range(3)], optimizers.Adam(0.1)
        adam.build(weights)

        def step():
            for _ in range(2):
                adam.apply([each * each for each in weights], weights)
            adam.update_step(weights[0] * 3, weights[0], adam.learning_rate)

        with patch:
            traced = tf.function(step, autograph=False).get_concrete_function()
        traced()
        return [each.numpy() for each in weights], traced.graph.get_operations()

    found, made = weights_after(fused_adam.in_one_pass())

    assert_same(found, weights_after(nullcontext())[0])
    kernels = [op for op in made if op.type == "ResourceApplyAdam"]
    assert (len(kernels), len({op.inputs[5].op for op in kernels})) == (7, 3)


def test_gradients_go_last_first_and_large_ones_by_themselves():
    sizes = [10, 2**19, 2**18, 3, 2**18, 5]
    tensors = [tf.TensorSpec([size]) for size in sizes] + [tf.TensorSpec([], tf.int64)]

    assert all_reduce._buckets(tensors) == [[5, 4, 3, 2], [1], [0], [6]]


def rows():
    return tuple(np.concatenate(parts) for parts in zip(*BATCHES, strict=True))


def train(folder, model, *args, read=rows):
    args = [f"--output_dir={folder}", "--batch_size=4", "--seed=1", *args]
    return run_in_process(args, qnd.from_keras(model), read, read, prepare_filename_queues=False)


def test_the_flag_asks_for_lazy_updates(tmp_path):
    train(tmp_path, lambda: build(optimizers.AdamW(0.1)), "--train_steps=2", "--lazy_updates")

    first = build("sgd").get_weights()[0]
    moved = (weights(tmp_path)["table/embeddings"] != first).any(1)
    assert moved[:9].any()
    assert not moved[9:-3].any()


def test_a_graph_models_adam_says_what_it_costs_and_is_lazy_if_asked(tmp_path, capsys):
    def model(ids, labels):
        table = v1.get_variable("table", initializer=tf.ones([ROWS, 1]))
        loss = tf.reduce_mean((tf.gather(table, ids) - labels) ** 2)
        return ids, loss, v1.train.AdamOptimizer(0.1).minimize(loss, v1.train.get_global_step())

    def table(name, *args):
        # Row 0 is in each batch, once or twice, and row 1 only in the first.
        batches = np.int64([[0, 1], [0, 0], [0, 0]]), np.zeros([3, 2, 1], "f")
        own = [f"--output_dir={tmp_path / name}", "--train_steps=3", *args]
        run_in_process(
            own,
            model,
            lambda: tf.data.Dataset.from_tensor_slices(batches),
            batch_inputs=False,
            prepare_filename_queues=False,
        )
        return weights(tmp_path / name)["table"][:, 0], "".join(capsys.readouterr())

    (lazy, quiet), (dense, said) = table("lazy", "--lazy_updates"), table("dense")

    assert "updates all" not in quiet
    assert "AdamOptimizer, as it is set, updates all 50 rows of table" in said
    assert lazy[:3] == pytest.approx([dense[0], 0.9, 1])
    assert dense[1] < 0.8


LAZY_FIT = """
import keras, numpy as np
keras.utils.set_random_seed(1)
layers = [keras.layers.Embedding(2**20, 1, "ones"), keras.layers.Flatten()]
model = keras.Sequential(layers)
model.compile(keras.optimizers.Adam(0.1), "mse", jit_compile=JIT)
model.fit(np.int64([[0], [1], [0], [2], [0], [2]]), np.zeros([6, 1]), 2, shuffle=False)
np.save("rows.npy", model.get_weights()[0][:4, 0])
"""


@pytest.mark.parametrize(("workers", "jit"), [(0, True), (1, False), (0, False)])
def test_fit_says_what_adam_costs_and_is_lazy_if_asked(tasks, tmp_path, workers, jit):
    (script := tmp_path / "table.py").write_text(LAZY_FIT.replace("JIT", str(jit)))

    def run(lazy):
        output, env = tmp_path / f"output-{lazy}", {"QND_LAZY_UPDATES": lazy}
        job = start_fit(tasks, script, output=output, workers=workers, env=env, name=lazy)
        return succeed(job).log, np.load(output / "files/rows.npy")

    (said, dense), (quiet, lazy) = run("false"), run("1")

    assert said.count("QND_LAZY_UPDATES=1 does that") == (not jit)
    assert "updates all" not in quiet
    assert lazy[[0, 1, 3]] == pytest.approx([dense[0], 0.9, 1], abs=1e-5)
    assert dense[1] < 0.8


@pytest.mark.parametrize("length", [None, 4])
def test_xla_is_not_used_for_batches_of_varying_length(length, capsys):
    stepper = Stepper(build(optimizers.SGD(0.1), jit_compile=True), None)
    spec = tf.TensorSpec([None, length], tf.int64), tf.TensorSpec([None, 1])
    step = tf.function(lambda batch: stepper.step(batch, may_compile=True), autograph=False)

    graph = step.get_concrete_function(spec).graph.as_graph_def()
    stepper.say_remarks()

    assert ("_XlaMustCompile" in str(graph)) == bool(length)
    assert ("not using XLA" in "".join(capsys.readouterr())) != bool(length)


def test_arrays_are_in_a_ps_workers_function_once(tmp_path):
    table = np.random.rand(50_000, 5).astype("f")
    with command_line():
        feed = TrainingInput(
            SourceFn(function=lambda: (table, table[:, 0]), batch_size=4), qnd.RunConfig(), {}, None
        )
        position = feed.position(8)
        read = tf.function(
            lambda worker: (
                feed.stream(
                    ReaderState(position=position, reader=worker, offset=0 * worker)
                ).dataset
            ),
            autograph=False,
        )
        graph = read.get_concrete_function(tf.TensorSpec([], tf.int64)).graph

    assert 1.2 * table.nbytes < graph.as_graph_def().ByteSize() < 1.5 * table.nbytes


@pytest.mark.parametrize("use_ema", [False, True])
def test_a_large_model_is_saved_as_it_stands_only_if_that_is_its_result(
    tmp_path, monkeypatch, use_ema
):
    made = []

    def model():
        made.append(keras.Sequential([keras.layers.Embedding(ROWS, 1), keras.layers.Flatten()]))
        made[-1].compile(optimizers.Adagrad(0.3, use_ema=use_ema), "mse")
        return made[-1]

    train(tmp_path / "small", model, "--train_steps=3")
    before = len(made)
    monkeypatch.setattr(engine, "_MAX_KEPT_BYTES", 0)
    train(tmp_path / "large", model, "--train_steps=3")

    assert len(made) == 2 * before - (not use_ema)
    ours, theirs = (
        keras.models.load_model(tmp_path / x / "model.keras") for x in ("large", "small")
    )
    assert_same(
        ours.weights + ours.optimizer.variables, theirs.weights + theirs.optimizer.variables
    )


def test_evaluation_makes_no_slots(tmp_path):
    made = []

    def model():
        made.append(build(optimizers.Adam(0.1)))
        return made[-1]

    results = train(tmp_path, model, "--train_steps=1")
    with command_line(f"--output_dir={tmp_path}"):
        evaluate = qnd.def_evaluate(prepare_filename_queues=False)
        assert evaluate(qnd.from_keras(model), rows) == pytest.approx(results)

    assert len(made[-1].optimizer.variables) == 2 < len(made[0].optimizer.variables)


def test_values_arrive_whole_and_in_small_messages(monkeypatch):
    monkeypatch.setattr(broadcast, "PIECE_BYTES", 64)
    values = {
        "table": tf.constant(RNG.normal(size=[41, 7]), tf.float32),
        "half": tf.constant(RNG.normal(size=99), tf.bfloat16),
        "words": np.array([b"a\0", b"\xff"] * 9, object),
        "text": b"ends in \0",
        "step": np.int64(3),
        "nothing": np.zeros([0, 2]),
    }

    sent = list(broadcast.encoded(values))
    assert max(sum(map(len, message)) for message in sent) < 64 * 6
    received = broadcast.decoded(sent)

    assert list(received) == list(values)
    for name, value in values.items():
        np.testing.assert_array_equal(received[name], value, strict=True)
    assert received["text"] == values["text"]
