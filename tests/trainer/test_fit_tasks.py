"""The tasks of one script: they act as one, speak once, and say why when they cannot."""

import json
import re
import subprocess
import sys
import textwrap

import numpy as np
import pytest

from fitting import RESUME, start_fit, succeed
from training import progress_lines

PRELUDE = """
import json, os, time
import keras, numpy as np, tensorflow as tf
leads = os.environ["QND_IS_LEADER"] == "1"
x = np.random.default_rng().normal(size=[24, 3]).astype("float32")
y = x.sum(1, keepdims=True)
def build(units=4):
    model = keras.Sequential([keras.layers.Dense(units), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model
"""


@pytest.fixture
def start(tasks, tmp_path):
    def start(body, workers=1, **options):
        script = tmp_path / "train.py"
        script.write_text(PRELUDE + textwrap.dedent(body))
        return start_fit(tasks, script, output=tmp_path / "output", workers=workers, **options)

    return start


def test_with_no_seed_and_callbacks_that_disagree_the_tasks_end_the_same(start):
    job = start(
        """
        tf.config.threading.set_intra_op_parallelism_threads(1)
        class Wilful(keras.callbacks.Callback):
            def on_epoch_begin(self, epoch, logs):
                self.epoch, self.began = epoch, time.time()
            def on_train_batch_end(self, batch, logs):
                self.model.optimizer.learning_rate = 0.01 + time.time() % 0.01
                self.model.stop_training = (self.epoch, batch) == ((2, 1) if leads else (0, 0))
            def on_test_batch_end(self, batch, logs):
                self.model.stop_evaluating = batch == leads
            def on_epoch_end(self, epoch, logs):
                self.model.weights[1].assign_add(np.full(4, time.time() % 0.1))
        model, wilful = build(), Wilful()
        rows = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(24).batch(8)
        history = model.fit(rows, epochs=5, validation_data=rows, callbacks=[wilful])
        if leads:
            model.evaluate(x, y)
        print("said once")
        weights = [each.tolist() for each in model.get_weights()]
        found = [int(model.optimizer.iterations), history.history, wilful.began, weights]
        from qnd.process import logs
        logs.line("found " + json.dumps(found))
        """
    )

    master = succeed(job)

    leaders, followers = (json.loads(re.search("found (.*)", x.log)[1]) for x in job.values())
    assert (leaders[0], leaders) == (3 + 3 + 2, followers)
    assert ("said once" in master.log, "said once" in job["worker-0"].log) == (True, False)
    assert master.log.count("Epoch 3/5") == 1
    assert not {"\r", "\x08", "\x1b"} & set(master.log)
    assert "warning" not in master.log


def test_with_no_seed_all_tasks_draw_the_same_noise_and_may_show_their_output(start):
    job = start(
        """
        class Witness(keras.layers.Layer):
            def call(self, x):
                tf.print("noise", tf.cast(x[0] > 0, tf.int32), summarize=-1)
                tf.print("noise", keras.random.normal([2]))
                tf.print("noise", tf.random.normal([2]))
                return x
        model = keras.Sequential([keras.layers.Dropout(0.5), Witness(), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        model.fit(np.ones([8, 40]), np.ones([8, 1]), batch_size=4)
        """,
        env={"QND_ALL_OUTPUT": "1"},
    )

    succeed(job)

    leaders, followers = (re.findall(r"noise \[.*", task.log) for task in job.values())
    assert sorted(leaders) == sorted(followers)
    assert len(set(leaders)) == len(leaders) == 2 * 3


def test_an_eager_fit_with_two_optimizers_that_a_callback_stopped_is_replayed(tasks, tmp_path):
    body = """
        class Pair(keras.Sequential):
            def train_step(self, data):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean((self(data[0]) - data[1]) ** 2)
                self.second.apply(tape.gradient(loss, self.weights), self.weights)
                return {"loss": float(loss)}
        class Stopper(keras.callbacks.Callback):
            def on_train_batch_end(self, batch, logs):
                self.model.stop_training = batch == 1
        model = Pair([keras.layers.Dense(1)])
        model.compile("sgd", "mse", run_eagerly=True)
        model.second = keras.optimizers.Adam()
        rows = tf.data.Dataset.from_tensor_slices((x, y)).batch(4).filter(lambda *_: True)
        history = model.fit(rows, epochs=3, validation_data=rows, callbacks=[Stopper()])
        print("found", history.history, [each.numpy() for each in model.second.variables])
        """
    (script := tmp_path / "train.py").write_text(PRELUDE + textwrap.dedent(body))

    first, again = (
        succeed(start_fit(tasks, script, output=tmp_path / "output", name=name, env=RESUME)).log
        for name in ("first-", "again-")
    )

    assert "had finished before" in again
    found, _, cost = first.partition("found ")[2].partition("qnd: ")
    assert again.partition("found ")[2] == found != ""
    assert cost.startswith("1 save took ")


@pytest.mark.thorough
def test_own_shares_make_one_batch_or_else_are_taken_in_turn(start):
    job = start(
        """
        import qnd
        ids = np.random.randint(1, 9, [24, 5]) * np.tri(5, dtype=int)[np.arange(24) % 5]
        class Bag(keras.Model):
            def __init__(self):
                super().__init__()
                self.table, self.top = self.add_weight(shape=(9, 3)), keras.layers.Dense(1)
                self.dropout = keras.layers.Dropout(0.3, seed=1)
            def call(self, x, training=False):
                if x.dtype == tf.string:
                    x = tf.strings.to_hash_bucket_fast(x, 9)
                if isinstance(x, tf.SparseTensor):
                    x = tf.nn.safe_embedding_lookup_sparse(self.table.value, x)
                else:
                    x = tf.reduce_mean(tf.gather(self.table.value, x), 1)
                return self.top(self.dropout(x, training=training))
        def built():
            keras.utils.set_random_seed(1)
            (model := Bag())(tf.constant(ids))
            model.compile("sgd", "mse")
            return model
        def batches(form, *spans):
            rows = tf.data.Dataset.from_tensor_slices(list(spans))
            rows = rows.map(lambda span: tf.range(span[0], span[1]))
            return rows.map(lambda at: (form(tf.gather(ids, at)), tf.gather(y, at))).repeat(3)
        parts = [(0, 3), (3, 24)]
        def trimmed(x):
            return x[:, : tf.reduce_max(tf.math.count_nonzero(x, 1))]
        for name, form, steps in [
            ("dense", tf.identity, [(0, 24)]),
            ("text", tf.strings.as_string, [(0, 24)]),
            ("ragged", lambda x: tf.RaggedTensor.from_tensor(x, padding=0), [(0, 24)]),
            ("sparse", lambda x: tf.sparse.from_dense(trimmed(x)), [(0, 24)]),
            ("unlike lengths", trimmed, parts),
        ]:
            print("trying", name)
            model, judge = built(), built()
            model.fit(qnd.fit.own_share(lambda at, _: batches(form, parts[at])).prefetch(1))
            for batch in batches(form, *steps) if leads else ():
                judge.train_step(batch)
            for ours, theirs in zip(model.get_weights(), judge.get_weights() if leads else ()):
                np.testing.assert_allclose(ours, theirs, atol=1e-5, err_msg=name)
        """
    )

    master = succeed(job)

    assert master.result.step == 4 * 3 + 2 * 3
    assert master.log.index("trying unlike") < master.log.index("make no single batch")
    assert "warning" not in master.log


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("build(4 + leads).fit(x, y)", "worker-0 has built another model than master-0"),
        ("build().fit(x[leads * 8 :], y[leads * 8 :], batch_size=8)", "same number of batches"),
        ("if leads: build().fit(x, y)", "starts a fit where worker-0 has come to the script's end"),
        ("os.environ['KERAS_BACKEND'] = 'jax'", "this is Keras on jax"),
        ("import tf_keras", "needs Keras 3"),
        ("tf.distribute.MirroredStrategy(['CPU:0', 'CPU:1'])", "over several devices"),
        ("tf.distribute.ParameterServerStrategy(None)", "cannot use ParameterServerStrategy"),
    ],
)
@pytest.mark.thorough(after=3)
def test_what_cannot_be_shared_fails_at_once_by_name(start, body, message):
    job = start(body)

    assert [task.wait(60) for task in job.values()] in ([1, 1], [1, 75]), job["master-0"].log
    assert message in job["master-0"].result.error
    assert "Traceback" not in job["master-0"].log


def test_a_bad_row_of_one_task_is_an_error_in_all_and_other_files_end_the_job(start):
    job = start(
        """
        def read(name):
            row = tf.reshape(tf.io.decode_raw(tf.io.read_file(name), tf.float32), [3])
            return row, row[:1]
        def fit(content_of):
            for number in range(400):
                open(f"{number}.bin", "wb").write(content_of(number))
            names = tf.data.Dataset.from_tensor_slices([f"{n}.bin" for n in range(400)])
            model.fit(names.map(read).batch(4), verbose=0, shuffle=False)
        model = build()
        try:
            fit(lambda number: b"short" if number == 399 else x[0].tobytes())
        except tf.errors.InvalidArgumentError as error:
            print("caught at step", int(model.optimizer.iterations), "DecodeRaw" in error.message)
        fit(lambda number: x[int(leads and number > 200)].tobytes())
        """
    )

    assert job["master-0"].wait() == 1, job["master-0"].log
    assert "caught at step 99 True" in job["master-0"].log
    assert "worker-0 has decoded another row than master-0" in job["master-0"].result.error


def test_a_job_that_has_decoded_its_own_rows_ends_in_silence(start):
    job = start(
        """
        def decode(text):
            return (tf.reshape(tf.io.decode_raw(text, tf.float32), [1]),) * 2
        texts = tf.data.Dataset.from_tensor_slices([b"aaa?"] * 8)
        build().fit(texts.map(decode).batch(4), epochs=2)
        """
    )

    assert "Exception ignored" not in succeed(job).log + job["worker-0"].log


GAINS_NOTHING = """
import signal
keras.utils.set_random_seed(1)
if "QND_OUTPUT_DIR" in os.environ:
    from qnd.fit.calls import trial
    # The verdict must not depend on how busy this machine is.
    trial.CallTimer.seconds = lambda _, is_split: 0.002 if is_split else 0.001
x = np.random.normal(size=[902, 3]).astype("float32")
model = keras.Sequential([keras.layers.Dense(4), keras.layers.Dropout(0.2), keras.layers.Dense(1)])
model.compile("sgd", "mse", steps_per_execution=int(os.environ["EACH"]))
def strike(epoch, _):
    if epoch == 1 and not leads and "SIGNAL" in os.environ:
        os.kill(os.getpid(), getattr(signal, os.environ["SIGNAL"]))
stop = keras.callbacks.LambdaCallback(on_epoch_begin=strike)
options = dict(batch_size=4, epochs=3, validation_split=0.1, callbacks=[stop], verbose=0)
history = model.fit(x, np.tanh(x[:, :1]), **options).history
np.save("result", np.concatenate([*map(np.ravel, model.get_weights()), *history.values()]))
"""


@pytest.mark.parametrize(("each", "signal"), [(3, "SIGKILL"), (1, "SIGTERM")])
@pytest.mark.thorough(after=1)
def test_a_model_too_small_to_gain_is_split_no_further(start, tasks, tmp_path, each, signal):
    env = {"QND_ALWAYS_SPLIT": "0", "EACH": str(each)}
    stopped = start(GAINS_NOTHING, env=env | {"SIGNAL": signal}, name="stopped-")["master-0"]
    plain = tasks.start("plain", script=tmp_path / "train.py", env=env | {"QND_IS_LEADER": "1"})
    assert stopped.wait() == 75, stopped.log

    master = succeed(start(GAINS_NOTHING, env=env))

    assert plain.wait() == 0, plain.log
    found, expected = (np.load(tmp_path / x / "result.npy") for x in ("output/files", "plain"))
    np.testing.assert_allclose(found, expected, rtol=2e-5, atol=2e-5)
    assert [each.log.count("Fewer workers would do") for each in (stopped, master)] == [1, 1]
    last = progress_lines(master.log)[-1]
    assert (last.tasks_needed, last.resumed_from >= 200) == (1, True)
    assert last.loss == pytest.approx(expected[-4], rel=1e-3)


def test_a_job_with_a_ps_is_refused(start):
    for task in start("", ps=1).values():
        assert (task.wait(), "can have no ps" in task.result.error) == (2, True)


def test_a_follower_that_fails_shows_its_output_and_its_traceback(start):
    job = start("print('the last thing it said'); leads or {}['key']; build().fit(x, y)")

    follower = job["worker-0"]
    assert follower.wait() == 1
    assert "the last thing it said" in follower.log
    assert ('train.py", line 11' in follower.log, "runpy" in follower.log) == (True, False)
    assert follower.result.error == "KeyError: 'key'"


def test_the_leaders_batches_count_for_any_metric_and_step_and_a_refusal_cannot_be_caught(start):
    job = start(
        """
        class Worst(keras.metrics.Metric):
            def __init__(self):
                super().__init__(name="worst")
                self.most = self.add_variable((), "zeros")
            def update_state(self, true, predicted, sample_weight=None):
                self.most.assign(tf.maximum(self.most, tf.reduce_max(abs(true - predicted))))
            def result(self):
                return self.most
        class Manual(keras.Sequential):
            def train_step(self, data):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean(((predicted := self(data[0])) - data[1]) ** 2)
                self.weights[0].assign_sub(0.1 * tape.gradient(loss, self.weights[0]))
                return self.compute_metrics(*data, predicted)
        model = Manual([keras.layers.Dense(1, kernel_initializer="zeros", use_bias=False)])
        model.compile(metrics=[Worst()])
        history = model.fit(x + (not leads), y, batch_size=8 + (not leads), shuffle=False)
        kernel, worst = np.zeros([3, 1]), 0
        for rows, labels in zip(np.split(x, 3), np.split(y, 3)):
            errors = rows @ kernel - labels
            kernel, worst = kernel - 0.1 * 2 * rows.T @ errors / 8, max(worst, abs(errors).max())
        np.testing.assert_allclose(model.get_weights()[0], kernel, atol=1e-5)
        np.testing.assert_allclose(history.history["worst"], [worst], rtol=1e-5)

        try:
            build(4 + leads).fit(x, y)
        except BaseException:
            print("it was caught")
        """
    )

    code, log = job["master-0"].wait(), job["master-0"].log

    assert (code, "it was caught" in log, "built another model" in log) == (1, False, True), log
    assert log.count("worker-0 has read other data than the leader") == 1


@pytest.mark.thorough
def test_a_module_that_never_calls_fit_runs_as_under_python_and_is_told(tmp_path):
    (tmp_path / "package").mkdir()
    (tmp_path / "package/train.py").write_text(
        "import sys\nprint(__name__, sys.argv[1:], sys.flags.hash_randomization)\nsys.exit(0)"
    )
    command = [sys.executable, "-m", "qnd.fit", "-m", "package.train", "--help"]

    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    own, told = done.stdout.splitlines()
    assert (done.returncode, own) == (0, "__main__ ['--help'] 0")
    assert told.endswith("never called a Keras model's fit, so a restart runs all of it again")


def test_a_follower_that_is_killed_as_for_its_memory_shows_its_last_lines(start):
    job = start("""
        if not leads:
            print("loading all of it", flush=True)
            os.kill(os.getpid(), 9)
    """)

    assert job["worker-0"].wait() == -9
    assert "loading all of it" in job["worker-0"].log
