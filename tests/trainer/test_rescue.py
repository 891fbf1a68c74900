"""An all-reduce follower dies unannounced, and its leader saves the last whole step."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf

from fitting import start_fit, succeed
from qnd.contracts.membership import View
from qnd.distributed.all_reduce import Communicator, new_group
from qnd.distributed.group import RegroupedError
from qnd.fit import script_env, sharding
from qnd.keras_model.step.function import SplitFunction
from qnd.process.errors import UserError
from training import STEPPING, progress_lines, weights

LINE = Path(__file__).parent / "programs/line.py"
# The follower dies within the seventh step: after the gradients' sum, and before the metrics'.
TORN = """
import json, os, sys
import keras, numpy as np, tensorflow as tf

calls = []

def strike(weight):
    calls.append(1)
    if len(calls) == int(sys.argv[1]) and os.environ.get("QND_IS_LEADER") == "0":
        os.kill(os.getpid(), 9)
    return np.float32(0)

class Torn(keras.Sequential):
    def compute_metrics(self, x, y, y_pred, sample_weight=None):
        # One with effects would keep the step from being split.
        zero = tf.numpy_function(strike, [self.weights[0].value], tf.float32, stateful=False)
        y_pred += tf.ensure_shape(zero, [])
        return super().compute_metrics(x, y, y_pred, sample_weight)

keras.utils.set_random_seed(1)
x = np.random.normal(size=[40, 3]).astype("float32")
model = Torn([keras.Input([3]), keras.layers.Dense(1)])
model.compile(keras.optimizers.Adam(0.1), "mse", metrics=["mae"])
history = model.fit(x, x.sum(1), 8, epochs=2, validation_data=(x[:16], x[:16, 0])).history
numbers = [*model.get_weights()[0].ravel().tolist(), *sum(history.values(), [])]
json.dump(numbers, open("result.json", "w"))
"""


@pytest.mark.parametrize(("call", "saved"), [(4, 3), (7, 5)], ids=["step", "validation"])
@pytest.mark.thorough(after=1)
def test_fit_undoes_a_torn_step_and_ends_as_if_undisturbed(tasks, tmp_path, call, saved):
    (script := tmp_path / "torn.py").write_text(TORN)

    def start(name, output, workers):
        return start_fit(
            tasks, script, str(call), output=tmp_path / output, workers=workers, name=name
        )

    straight, master = start("straight-", "straight", 0), start("torn-", "output", 1)["master-0"]
    assert (master.wait(), master.result.checkpoint) == (75, saved), master.log
    succeed(start("again-", "output", 0))

    succeed(straight)
    found, expected = (
        json.loads((tmp_path / each / "files/result.json").read_text())
        for each in ("output", "straight")
    )
    assert found == pytest.approx(expected, abs=1e-5)


def test_from_keras_saves_all_that_it_has_reported(tasks, tmp_path):
    flags = ("--batch_size=4", f"--output_dir={tmp_path}/output")
    job = tasks.start_job(*flags, workers=1, script=LINE)
    master = job["master-0"]
    master.wait_for(rf"{STEPPING}(.|\n)*{STEPPING}")
    reported = progress_lines(master.log)[-1].step

    job["worker-0"].process.kill()

    assert master.wait() == 75, master.log
    saved = weights(tmp_path / "output")
    (iterations,) = (value for name, value in saved.items() if name.endswith("/iteration"))
    assert reported <= saved["global_step"] == iterations == master.result.checkpoint


@pytest.mark.parametrize("failing", range(3))
@pytest.mark.parametrize("is_elastic", [False, True])
def test_a_step_that_loses_a_peer_at_any_sum_changes_nothing(failing, is_elastic):
    layers = keras.layers
    model = keras.Sequential(
        [layers.Embedding(9, 4), layers.Flatten(), layers.Dropout(0.5), layers.BatchNormalization()]
    )
    model.compile(keras.optimizers.AdamW(0.1), "mse")
    x, y, sums = tf.constant([[1], [2], [3], [4]]), tf.ones([4, 4]), []
    model.train_on_batch(x, y)
    step = tf.function(lambda x, y: model.train_step((x, y + tf.random.normal([4, 4]))))
    split = SplitFunction(step.get_concrete_function(x, y))
    inputs = [x, y, *split.function.captured_inputs]
    split.find_batch(inputs)
    split.adopt(0)

    def add_up(own, label):
        sums.append(label)
        if len(sums) == failing + 1:
            raise RegroupedError
        return own

    tasks = SimpleNamespace(
        is_shared=True, place=(0, 2), announced=View(is_elastic=is_elastic), sum=add_up
    )
    member = Communicator(new_group(), 0, 2, "/device:CPU:0", tasks=tasks)
    variables = [*split.function.variables, split.counters]
    before = [each.numpy() for each in variables]

    with pytest.raises(RegroupedError):
        split.call_split(inputs, member)
    split.rehearse(member)

    np.testing.assert_equal([each.numpy() for each in variables], before)
    split.call_split(inputs, member)
    assert len(sums) == failing + 1 + 3
    assert (model.optimizer.iterations.numpy(), split.counters.numpy().all()) == (2, True)


def test_an_own_share_refuses_a_changing_number_of_tasks(monkeypatch):
    monkeypatch.setenv("QND_MIN_WORKERS", "1")

    with pytest.raises(UserError, match="drop --min-workers"):
        sharding.own_share(lambda index, count: tf.data.Dataset.range(3))


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("import os\nos.environ['A_'] = '1'\nimport keras", {"A_": "1"}),
        ("from os import environ\nenviron.update(A_=str(2))", {"A_": "2"}),
        ("os.environ.setdefault('B_', '3')\nos.environ['B_'] += '4'", {"B_": "04"}),
        ("import numpy, tensorflow as tf\nos.environ['A_'] = '1'", {}),
        ("os.environ['A_'] = args.gpu\nos.environ['KERAS_BACKEND'] = 'jax'", {}),
        ("os.environ[", {}),
    ],
)
def test_a_scripts_variables_are_set_while_qnd_loads_keras_for_it(monkeypatch, source, found):
    monkeypatch.setenv("B_", "0")
    before = dict(os.environ)

    with script_env.applied(source.encode()):
        assert dict(os.environ) == before | found

    assert dict(os.environ) == before


@pytest.mark.thorough
def test_under_fit_a_variable_that_keras_reads_as_it_loads_has_its_effect(tasks, tmp_path):
    (script := tmp_path / "preset.py").write_text(
        "import os\nos.environ['KERAS_MAX_EPOCHS'] = '7'\nimport keras\n"
        "print('at most', keras.config.max_epochs())"
    )

    assert "at most 7" in succeed(start_fit(tasks, script, output=tmp_path / "output")).log
