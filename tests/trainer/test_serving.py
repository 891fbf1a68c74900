"""What `serve` does with a request, whatever wrote the SavedModel."""

import gzip
import json
import re
import urllib.error
import urllib.request

import numpy as np
import pytest

from fitting import start_fit, succeed
from qnd.serving import batches
from training import Tasks

SCRIPT = """
import qnd, numpy as np, tensorflow as tf
v1 = tf.compat.v1
SHAPES = {shapes}

def receiver():
    inputs = {{name: v1.placeholder(*spec) for name, spec in SHAPES.items()}}
    return qnd.export.ServingInputReceiver(inputs, inputs)

def model(features, labels, mode):
    step = v1.train.get_global_step()
    if mode == qnd.ModeKeys.TRAIN:
        return qnd.EstimatorSpec(mode, loss=tf.constant(0.0), train_op=step.assign_add(1))
    {predict}
    return qnd.EstimatorSpec(mode, predictions={{"y": y, "batch": tf.fill([len_(y)], len_(y))}})

len_ = lambda tensor: tf.shape(tensor)[0]
qnd.Estimator(model, "output").train(lambda: tf.data.Dataset.range(1).batch(1), steps=1)
qnd.def_serve()(lambda mode, **x: model(x, None, mode), serving_input_fn=receiver)
"""
# None of them masks padding.
MODELS = {
    "dense": ({"x": ("float32", [None, None])}, "y = tf.reduce_mean(features['x'], 1)"),
    "fixed": ({"x": ("float32", [2])}, "y = -features['x']"),
    "flat": ({"x": ("float32", [None, None])}, "y = tf.reshape(features['x'], [-1])"),
    "text": (
        {"x": ("string", [None])},
        "y = tf.strings.split(features['x']).to_tensor()",
    ),
    "ragged": (
        {
            "x.values": ("int32", [None, 2]),
            "x.row_lengths_0": ("int64", [None]),
            "x.row_lengths_1": ("int64", [None]),
        },
        "values, *lengths = map(features.get, SHAPES); "
        "x = tf.RaggedTensor.from_nested_row_lengths(values, lengths); "
        "y = tf.reduce_sum(x.to_tensor(), 3)",
    ),
}


class Server:
    def __init__(self, task):
        task.wait_for(r"serving on \S+\n")
        self.task, self.url = task, re.search(r"http://\S+", task.log)[0]

    def post(self, body, **headers):
        data = body if isinstance(body, bytes) else json.dumps({"instances": body}).encode()
        try:
            with urllib.request.urlopen(urllib.request.Request(self.url, data, headers)) as answer:
                return json.load(answer)["predictions"]
        except urllib.error.HTTPError as error:
            return f"{error.code} {json.load(error)['error']}"

    def answers(self, instances):
        return [row["y"] for row in self.post(instances)]


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serving")
    with Tasks(folder) as tasks:
        started = {}
        for name, (shapes, predict) in MODELS.items():
            script = folder / f"{name}.py"
            script.write_text(SCRIPT.format(shapes=shapes, predict=predict))
            started[name] = tasks.start(name, "--port=0", script=script)
        yield {name: Server(task) for name, task in started.items()}


def test_a_request_runs_in_bounded_batches_and_is_answered_in_order(servers):
    lengths = [5000 if number % 100 == 7 else 1 + number % 2 for number in range(1000)]

    rows = servers["dense"].post([[number] * length for number, length in enumerate(lengths)])

    assert [row["y"] for row in rows] == pytest.approx(np.arange(1000))
    assert max(row["batch"] for row in rows) == batches.MAX_INSTANCES
    assert rows[7]["batch"] == batches.MAX_VALUES // 5000


def test_a_text_is_not_padded_to_its_neighbours(servers):
    assert servers["text"].answers(["a", "b c"]) == [["a"], ["b", "c"]]
    assert "400 instance 0: x holds half of a surrogate" in servers["text"].post(["\ud800"])


def test_a_model_with_a_fixed_batch_size_takes_any_number(servers):
    assert servers["fixed"].answers([1, 2, 3]) == [-1, -2, -3]


def test_a_model_may_give_an_instance_several_rows(servers):
    assert servers["flat"].answers([[1, 2], [3], [4, 5]]) == [1, 2, 3, 4, 5]


def test_a_ragged_input_takes_nested_lists(servers):
    server = servers["ragged"]
    first, like_it = [[[1, 2], [3, 4]], [[5, 6]]], [[[0, 1], [0, 2]], [[0, 3]]]

    answers = server.answers([first, [], {"x": [[], [[7, 8]]]}, like_it])

    assert answers == [[[3, 7], [11, 0]], [], [[0], [15]], [[1, 2], [3, 0]]]
    assert server.post([[1]]) == "400 instance 0: x must be lists of the shape [None, None, 2]"
    assert "must have the shape [None, 2], not [1, 3]" in server.post([[[[1, 2, 3]]]])
    with urllib.request.urlopen(server.url) as answer:
        assert json.load(answer) == {"inputs": {"x": {"dtype": "int32", "shape": [None, None, 2]}}}


@pytest.mark.parametrize("depth", [33, 70, 900])
def test_deep_nesting_is_a_bad_request(servers, depth):
    body = b'{"instances": [' + b"[" * depth + b"1" + b"]" * depth + b"]}"
    assert servers["dense"].post(body) == "400 instance 0: x is nested more than 32 deep"


def test_bad_gzip_is_a_bad_request(servers):
    server, packed = servers["dense"], {"Content-Encoding": "gzip"}

    assert server.post(b"plain text", **packed).startswith("400 the body is not gzip")
    assert server.post(gzip.compress(b'{"instances": [[2]]}'), **packed)[0]["y"] == 2
    assert "Traceback" not in server.task.log


SAVED = """
import json, sys, keras, numpy as np
from keras.layers import Dense

@keras.saving.register_keras_serializable()
class Own(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.dense = Dense(2)

    def call(self, x):
        return self.dense(x["a"]) + x["b"]

def joined(inputs):
    return keras.Model(inputs, Dense(2)(keras.layers.concatenate(keras.tree.flatten(inputs))))

def loss(wanted, given):  # Serving must not need it.
    return keras.ops.square(wanted - given)

if __name__ == "__main__":
    a, b = np.array([[1, 2, 3], [4, 5, 6]], "f"), np.array([[7], [8]], "f")
    inputs = keras.Input([3], name="a"), keras.Input([1], name="b")
    model, x = {
        "sequential": lambda: (keras.Sequential([Dense(2)]), a),
        "list": lambda: (joined(list(inputs)), [a, b]),
        "dict": lambda: (joined(dict(zip("ab", inputs))), {"a": a, "b": b}),
        "subclass": lambda: (Own(), {"a": a, "b": b}),
    }[sys.argv[1]]()
    model.compile(keras.optimizers.SGD(1e-3), loss)
    model.fit(x, np.ones([2, 2]), verbose=0)
    model.save("mine.keras")
    json.dump(model.predict(x, verbose=0).tolist(), open("predictions.json", "w"))
"""
SERVE = """
import sys, qnd, saved
qnd.def_serve()(sys.argv.pop(1) or qnd.from_keras(lambda: saved.Own()))
"""


@pytest.mark.parametrize("kind", ["sequential", "list", "dict", "subclass"])
@pytest.mark.thorough(after=1)
def test_a_fit_jobs_model_is_served_by_its_name(tasks, tmp_path, kind):
    (tmp_path / "saved.py").write_text(SAVED)
    (tmp_path / "serve.py").write_text(SERVE)
    succeed(start_fit(tasks, tmp_path / "saved.py", kind, output=(output := tmp_path / "output")))

    def serve(name):
        words = name, f"--model_dir={output}", "--port=0"
        return tasks.start(name or "unnamed", *words, script=tmp_path / "serve.py")

    served, unnamed = serve("mine.keras"), serve("")
    rows = [{"a": [1, 2, 3], "b": [7]}, {"a": [4, 5, 6], "b": [8]}]
    answers = Server(served).post([row["a"] for row in rows] if kind == "sequential" else rows)

    expected = json.loads((output / "files/predictions.json").read_text())
    np.testing.assert_allclose(answers, expected, rtol=1e-5, atol=1e-6)
    assert unnamed.wait() == 1
    assert 'such as "mine.keras"' in unnamed.result.error, unnamed.log
