"""A new job's first weights. It trains at a rate of 0, so that they can be seen afterwards."""

import runpy
from functools import partial
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import qnd
from qnd.contracts.model_function import as_model_fn
from qnd.process.errors import UserError
from training import run_in_process, weights

pytestmark = pytest.mark.thorough

PROGRAM = Path(__file__).parent / "programs/heads.py"
program = runpy.run_path(str(PROGRAM))
X, rows, graph_model, build = (program[name] for name in ("X", "rows", "graph_model", "build"))


def keras_model(**options):
    return qnd.from_keras(partial(build, **options))


def train(folder, model, *args, steps=1, data=rows):
    args = [f"--output_dir={folder}", f"--train_steps={steps}", *args]
    return run_in_process(args, model, data, data, prepare_filename_queues=False)


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """The folder, and each model's loss."""
    folder = tmp_path_factory.mktemp("old")
    models = {"graph": graph_model(), "keras": keras_model(use_ema=True, ema_momentum=0.5)}
    losses = {kind: train(folder / kind, model, steps=5)["loss"] for kind, model in models.items()}
    # Its layers are not the first of their kind in this process, so they are numbered from above 0.
    build()
    notebook = build()
    notebook.set_weights(keras.models.load_model(folder / "keras/model.keras").get_weights())
    notebook.save(folder / "notebook.keras")
    notebook.optimizer.build(notebook.trainable_variables)
    notebook.optimizer.iterations.assign(7)
    notebook.save_weights(folder / "plain.weights.h5")
    return folder, losses


def test_a_graph_model_gets_all_but_its_optimizer_and_its_new_head(old, tmp_path, capsys):
    source = old[0] / "graph"
    train(tmp_path, graph_model(width=3, rate=0.0), f"--init_from={source}")

    log = capsys.readouterr().out
    assert f"loaded 5 of 7 variables from {source}/model.ckpt-5" in log
    assert "starting fresh: head/kernel (shape (4, 3) here, (4, 2) there), head/bias" in log
    before, after = weights(source), weights(tmp_path)
    for name in ("body/kernel", "norm/gamma", "norm/moving_mean"):
        np.testing.assert_array_equal(after[name], before[name])
    assert (after["global_step"], after["beta1_power"]) == (1, pytest.approx(0.9**2))

    train(tmp_path, graph_model(width=3), "--init_from=/gone", steps=2)
    assert "not starting from /gone, since this job has a checkpoint" in capsys.readouterr().out


def test_settings_choose_and_rename_variables(old, tmp_path):
    source = old[0] / "graph"
    settings = partial(qnd.WarmStartSettings, source / "model.ckpt-5", ["trunk/", "head/bias:0"])
    model_fn = as_model_fn(graph_model(rate=0.0, scope="trunk"))

    def start(renames):
        warm = settings(var_name_to_prev_var_name=renames)
        estimator = qnd.Estimator(model_fn, tmp_path, warm_start_from=warm)
        estimator.train(qnd.inputs.numpy_input_fn(*rows()), steps=1)

    with pytest.raises(UserError, match=r"has no variable bdy/kernel: it has .*body/kernel"):
        start({"trunk/kernel": "bdy/kernel"})
    start({"trunk/kernel": "body/kernel"})

    before, after = weights(source), weights(tmp_path)
    np.testing.assert_array_equal(after["trunk/kernel"], before["body/kernel"])
    np.testing.assert_array_equal(after["head/bias"], before["head/bias"])
    assert after["norm/gamma"].tolist() == [1] * 4 != before["norm/gamma"].tolist()


@pytest.mark.parametrize(
    "name", ["keras", "keras/model.ckpt-5.index", "notebook.keras", "plain.weights.h5"]
)
def test_a_keras_model_starts_as_the_old_one_ended(old, tmp_path, name, capsys):
    folder, losses = old
    results = train(tmp_path, keras_model(rate=0.0, data=-X), f"--init_from={folder / name}")

    assert results == pytest.approx({"loss": losses["keras"], "global_step": 1}, rel=1e-5)
    assert "loaded 7 of 7 variables" in capsys.readouterr().out
    assert weights(tmp_path)["optimizer/adam/iteration"] == 1


@pytest.mark.parametrize("name", ["keras/model.keras", "plain.weights.h5"])
def test_a_keras_models_new_head_is_named_and_starts_fresh(old, tmp_path, name, capsys):
    train(tmp_path, keras_model(width=3, rate=0.0), f"--init_from={old[0] / name}")

    assert "starting fresh: dense_1/kernel (" in capsys.readouterr().out
    after = weights(tmp_path)
    expected = keras.models.load_model(old[0] / "keras/model.keras").layers[1].kernel
    np.testing.assert_array_equal(after["dense/kernel"], expected)
    assert after["dense_1/bias"].tolist() == [0, 0, 0]


def words():
    return np.array([["a"], ["b"], ["c"]]), np.float32([[1], [2], [3]])


def of_words(vocabulary, rate):
    def build():
        lookup = keras.layers.StringLookup()
        lookup.adapt(list(vocabulary))
        table = keras.layers.Embedding(lookup.vocabulary_size(), 1)
        layers = [keras.Input([1], dtype=tf.string), lookup, table, keras.layers.Flatten()]
        last = keras.layers.Dense(1, kernel_initializer="ones", trainable=False)
        model = keras.Sequential([*layers, last])
        model.compile(keras.optimizers.SGD(rate), "mse")
        return model

    return qnd.from_keras(build)


def test_a_vocabulary_comes_with_its_embedding(tmp_path, capsys):
    loss = train(tmp_path / "old", of_words("aaabbc", 0.5), steps=20, data=words)["loss"]

    for number, name in enumerate(["old", "old/model.keras"]):
        flag = f"--init_from={tmp_path / name}"
        results = train(tmp_path / str(number), of_words("abbccc", 0.0), flag, data=words)
        assert results["loss"] == loss < 0.01
    with pytest.raises(SystemExit, match="1"):
        train(tmp_path / "fewer", of_words("ab", 0.0), flag, data=words)
    assert "takes its vocabulary from" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("model", "name", "message"),
    [
        (graph_model(), "keras", "fits the model: body/kernel (no such value there)"),
        (keras_model(), "graph", "fits the model"),
        (graph_model(), "notebook.keras", "cannot start from the Keras file"),
        (graph_model(), "graph/model.ckpt-6", "there are no weights to start from at"),
        (graph_model(), "graph/eval", "there are no weights to start from at"),
        (keras_model(), "junk.keras", "Keras cannot read"),
    ],
)
def test_weights_that_cannot_be_used_fail_the_job(old, tmp_path, model, name, message, capsys):
    (old[0] / "junk.keras").write_text("junk")
    with pytest.raises(SystemExit, match="1"):
        train(tmp_path, model, f"--init_from={old[0] / name}")
    assert message in capsys.readouterr().err
    assert not list(tmp_path.glob("*.index"))


@pytest.mark.parametrize(("kind", "ps"), [("graph", 1), ("keras", 0), ("keras", 1)])
def test_on_a_cluster_only_the_leader_needs_the_file(old, tasks, tmp_path, kind, ps):
    folder, losses = old
    (tmp_path / "source").symlink_to(folder / kind)
    args = (f"--kind={kind}", "--train_steps=4", "--batch_size=16", "--save_summary_steps=1")
    job = tasks.start_job(
        *args,
        "--init_from=/none",
        master=["--init_from=../source"],
        script=PROGRAM,
        ps=ps,
        workers=1,
    )

    for task in job.values():
        assert task.wait() == 0, task.log
    assert job["master-0"].result.metrics["loss"] == pytest.approx(losses[kind], rel=1e-5)
    if kind == "keras":  # Training's own loss is what the other tasks compute.
        assert job["master-0"].result.loss == pytest.approx(losses[kind], rel=0.5)


def test_a_file_with_a_class_that_keras_does_not_know_is_matched_by_name(tmp_path, capsys):
    class Twice(keras.layers.Dense):
        def call(self, inputs):
            return 2 * super().call(inputs)

    def model(*names):
        made = keras.Sequential([keras.Input([2]), *(Twice(2, name=name) for name in names)])
        made.compile(keras.optimizers.SGD(0.0), "mse")
        return made

    source = model("a", "b")
    source.save(tmp_path / "old.keras")

    new = qnd.from_keras(lambda: model("b", "c"))
    train(tmp_path / "new", new, f"--init_from={tmp_path}/old.keras")

    np.testing.assert_array_equal(weights(tmp_path / "new")["b/kernel"], source.layers[1].kernel)
    assert "not in this model: a/bias, a/kernel" in capsys.readouterr().out
