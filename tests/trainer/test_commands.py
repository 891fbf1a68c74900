"""The examples, and the flags that shape a run."""

import json
import os
import re
import signal
import urllib.error
import urllib.request

import numpy as np
import pytest
import tensorflow as tf

import qnd
from qnd.storage.checkpoints import Checkpoints
from training import ROOT, SAMPLE, SAMPLE_FLAGS, Tasks, command_line, run_in_process, weights

v1 = tf.compat.v1
SERVING = ROOT / "examples/fashion_serving.py"
# Plain TensorFlow: no qnd, and no Keras model to rebuild.
LOAD = """
import sys, json, tensorflow as tf
for folder, inputs in zip(sys.argv[1::2], map(json.loads, sys.argv[2::2])):
    model = tf.saved_model.load(folder)
    serve = model.signatures["serving_default"]
    specs = serve.structured_input_signature[1]
    outputs = serve(**{k: tf.constant(v, specs[k].dtype) for k, v in inputs.items()})
    print(json.dumps({k: v.numpy().tolist() for k, v in outputs.items()}))
assert "qnd" not in sys.modules
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    flags = ["--export", "--train_steps=300", "--seed=1"]
    texts = ["--train_file", f"{ROOT}/docs/*/*.md", f"{ROOT}/trainer/qnd/*/*.py"]
    texts += [f"--eval_file={ROOT}/README.md", f"--eval_file={ROOT}/api/qnd_api/*.py"]
    with Tasks(folder) as tasks:
        started = {
            "dict": tasks.start("dict", "train", *SAMPLE_FLAGS, *flags, script=SERVING),
            "text": tasks.start("text", *texts, *flags, script=ROOT / "examples/text_lines.py"),
        }
        for task in started.values():
            assert task.wait() == 0, task.log
    return started


def first_examples(count):
    records = tf.data.TFRecordDataset(str(SAMPLE / "eval-0.tfrecords")).take(count)
    features = [tf.train.Example.FromString(record.numpy()).features.feature for record in records]
    pixels = [np.frombuffer(f["image_raw"].bytes_list.value[0], np.uint8) for f in features]
    labels = [f["label"].int64_list.value[0] for f in features]
    return np.reshape(pixels, [-1, 28, 28]).tolist(), labels


def post(url, body):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    try:
        with urllib.request.urlopen(url, data) as response:
            return response.status, json.load(response)
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)


def test_evaluate_infer_serve_and_the_exports_agree(trained, tasks):
    output = trained["dict"].folder / "output"
    flags = {"script": SERVING}
    evaluate = tasks.start(
        "evaluate", "evaluate", SAMPLE_FLAGS[1], f"--output_dir={output}", **flags
    )
    infer = tasks.start(
        *("infer", "infer", f"--infer_file={SAMPLE}/eval-*", f"--output_dir={output}"),
        *("--num_batch_threads=2",),
        **flags,
    )
    serve = tasks.start(
        "serve", "serve", f"--output_dir={output}", "--port=0", "--max_body_bytes=50000", **flags
    )
    images, labels = first_examples(500)
    kinds = re.search('KINDS = "(.*)"', SERVING.read_text())[1].split()

    assert (evaluate.wait(), infer.wait()) == (0, 0), evaluate.log + infer.log
    accuracy = trained["dict"].result.metrics["accuracy"]
    assert evaluate.result.metrics["accuracy"] == accuracy > 0.75
    inferred = [kinds.index(kind) for kind in infer.log.split()]
    assert np.mean(np.equal(inferred, labels)) == pytest.approx(accuracy)

    serve.wait_for("serving on http://127.0.0.1:")
    url = re.search(r"http://\S+", serve.log)[0]
    status, answer = post(url, {"instances": [{"pixels": images[0]}, *images[1:5]]})
    assert (status, [kinds.index(row["kind"]) for row in answer["predictions"]]) == (
        200,
        inferred[:5],
    )
    for body, code, cause in [
        (b"{", 400, "not JSON"),
        (b"[" * 20000, 400, "not JSON"),
        (images[0], 400, '{"instances": [...]}'),
        ({"instances": [{"image": 1}]}, 400, "instance 0 needs the keys ['pixels']"),
        (
            {"instances": [images[0], [1, 2]]},
            400,
            "instance 1: pixels must have the shape [28, 28]",
        ),
        ({"instances": [[[0.5] * 28] * 28]}, 400, "must hold whole numbers"),
        ({"instances": [[[256] * 28] * 28]}, 400, "does not fit uint8"),
        (b" " * 50001, 413, "--max_body_bytes"),
    ]:
        status, answer = post(url, body)
        assert status == code
        assert cause in answer["error"]
    serve.process.send_signal(signal.SIGTERM)
    assert serve.wait() == 0

    assert trained["text"].result.metrics["accuracy"] > 0.7
    line = list(b"self._x = (y[0], z_1) if a else {}")
    (graph,), (keras,) = (list(trained[name].folder.glob("output/export/*")) for name in trained)
    command = [LOAD, graph, json.dumps({"pixels": images[:5]})]
    command += [
        keras,
        json.dumps({"inputs": [line + [0] * 9]}),
        keras,
        json.dumps({"inputs": [line]}),
    ]
    loaded = tasks.start("loaded", *map(str, command), script="-c")
    assert loaded.wait() == 0, loaded.log
    from_graph, padded, plain = map(json.loads, loaded.log.splitlines())
    assert from_graph["kind"] == inferred[:5]
    assert padded["output"][0] == pytest.approx(plain["output"][0])
    assert plain["output"][0][0] > 0


@pytest.mark.thorough
def test_a_keras_model_infers_and_serves_with_preprocessing(trained, tasks, tmp_path):
    script = tmp_path / "use.py"
    script.write_text(
        "import runpy, qnd\nbuild = "
        f"runpy.run_path({str(ROOT / 'examples/text_lines.py')!r})['build']\n"
        "model = qnd.from_keras(build)\n"
        "rows = qnd.Estimator(model, qnd.FLAGS.output_dir).predict(\n"
        "    qnd.inputs.generator_input_fn(lambda: "
        "iter([__import__('numpy').int32(list(b'a_(b)'))])))\n"
        "print('inferred', float(next(rows)[0]))\n"
        "qnd.def_serve()(model, lambda text: list(text.encode()), lambda logit: logit[0])\n"
    )
    serve = tasks.start(
        "serve", f"--output_dir={trained['text'].folder}/output", "--port=0", script=script
    )
    serve.wait_for("serving on")
    url = re.search(r"http://\S+", serve.log)[0]

    _, answer = post(url, {"instances": ["a_(b)", "a longer line, which pads the first"]})

    assert answer["predictions"][0] == pytest.approx(
        float(re.search("inferred (.*)", serve.log)[1]), rel=1e-5
    )
    assert post(url, {"instances": [7]})[1]["error"].startswith("instance 0 cannot be preprocessed")


@pytest.mark.thorough
def test_the_keras_example_learns(tasks):
    flags = ["--train_steps=150", "--decay_steps=150", "--filters=8", "--profile_steps=20-22"]
    task = tasks.start("cnn", *SAMPLE_FLAGS, *flags, script=ROOT / "examples/fashion_keras.py")
    assert task.wait() == 0, task.log
    assert task.result.metrics["accuracy"] > 0.75
    assert "Conv2D" in (task.folder / "output/timeline-20-22.json").read_text()


def noise():
    return np.random.RandomState(0).normal(size=100).astype(np.float32)


def parabola(x):
    """Its loss is least at step 30. Its weight depends on all that a seed fixes."""
    step = v1.train.get_global_step()
    weight = v1.get_variable("weight", [])
    with tf.control_dependencies([weight.assign(weight / 2 + x[0] + tf.random.uniform([]))]):
        train_op = step.assign_add(1)
    return x, tf.cast(step - 30, tf.float32) ** 2, train_op


def train(folder, *flags, model=parabola):
    return run_in_process(
        [f"--output_dir={folder}", *flags], model, noise, noise, prepare_filename_queues=False
    )


def test_a_seed_repeats_a_run(tmp_path):
    for name, seed in {"a": 1, "b": 1, "c": 2}.items():
        train(tmp_path / name, "--train_steps=5", f"--seed={seed}")
    a, b, c = (weights(tmp_path / name)["weight"] for name in "abc")
    assert a == b != c


def test_early_stopping_keeps_and_exports_the_best_and_outlives_a_restart(tmp_path, capsys):
    flags = [
        "--save_checkpoints_steps=10",
        "--early_stopping_patience=3",
        "--keep_checkpoint_max=1",
    ]
    train(tmp_path, *flags, "--train_steps=40")

    assert train(tmp_path, *flags, "--export")["global_step"] == 30

    log = capsys.readouterr().out
    assert "stopping early: loss has not improved on 0 at step 30" in log
    assert f"exported {tmp_path}/model.ckpt-30" in log
    assert Checkpoints(str(tmp_path)).steps() == [30, 60]


def test_one_checkpoint_of_each_span_is_kept(tmp_path):
    for step, minutes in enumerate([0, 50, 70, 100, 140, 150, 160]):
        index = tmp_path / f"model.ckpt-{step}.index"
        index.touch()
        os.utime(index, (0, 60 * minutes))
    checkpoints = Checkpoints(str(tmp_path), keep=1, keep_every_hours=1)
    checkpoints.tidy()
    assert checkpoints.steps() == [0, 2, 4, 6]


def test_a_timeline_holds_just_its_steps(tmp_path):
    train(tmp_path, "--train_steps=20", "--profile_steps=5-7")
    events = json.loads((tmp_path / "timeline-5-7.json").read_text())["traceEvents"]
    assert sum(event["name"].endswith(":AssignAddVariableOp") for event in events) == 3


def uncompiled():
    import keras

    return keras.Sequential([keras.layers.Dense(1)])


def for_images():
    import keras

    model = keras.Sequential([keras.Input([3, 3]), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


@pytest.mark.parametrize(
    ("model", "flags", "message"),
    [
        (qnd.from_keras(uncompiled), [], "must call model.compile"),
        (qnd.from_keras(for_images), [], "the Keras model does not fit the input"),
        (lambda x: (x, tf.reduce_sum(x), "step"), [], "train_op must be"),
        (
            parabola,
            ["--early_stopping_patience=1", "--early_stopping_metric=f1"],
            "f1 is none of loss",
        ),
        (parabola, ["--output_dir=/proc/none"], "cannot write to the output folder /proc/none"),
    ],
)
def test_a_mistake_gets_one_line(tmp_path, capsys, model, flags, message):
    with pytest.raises(SystemExit):
        train(tmp_path, "--train_steps=1", *flags, model=model)
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.skipif(
    bool(tf.config.list_physical_devices("GPU")), reason="needs a machine with no GPU"
)
def test_a_gpu_that_was_asked_for_must_be_seen(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("QND_GPUS", "1")
    with pytest.raises(SystemExit, match="1"):
        train(tmp_path)
    assert "asked for 1 GPUs and TensorFlow sees 0" in capsys.readouterr().err


def test_there_is_nothing_to_evaluate_before_training(tmp_path, capsys):
    with command_line(f"--output_dir={tmp_path}"), pytest.raises(SystemExit, match="1"):
        qnd.def_evaluate(prepare_filename_queues=False)(parabola, noise)
    assert "holds no whole checkpoint: train first" in capsys.readouterr().err
