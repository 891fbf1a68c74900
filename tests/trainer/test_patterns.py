"""A path that looks like a pattern is a path."""

import keras
import pytest
import tensorflow as tf

import qnd
from qnd.storage import paths
from training import command_line, run_in_process, steps_taken, write_lines

NAME = "proj [old] *?"


def build():
    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


def graph(x, label):
    predicted = x * tf.compat.v1.get_variable("slope", [])
    if label is None:
        return predicted
    loss = tf.reduce_mean((predicted - label) ** 2)
    optimizer = tf.compat.v1.train.GradientDescentOptimizer(0.1)
    return predicted, loss, optimizer.minimize(loss, tf.compat.v1.train.get_global_step())


def read(filenames):
    lines = tf.data.Dataset.list_files(filenames, shuffle=False).flat_map(tf.data.TextLineDataset)
    return lines.map(lambda line: (tf.strings.to_number(line)[None],) * 2)


@pytest.mark.parametrize("model", [graph, qnd.from_keras(build)], ids=["graph", "keras"])
def test_a_job_trains_resumes_and_lends_its_weights_in_such_a_folder(tmp_path, capsys, model):
    (folder := tmp_path / NAME).mkdir()
    write_lines(folder / "rows-1.txt", [0.5, 1])
    flags = [f"--train_file={folder}/rows-*", f"--eval_file={folder}/rows-1.txt", "--batch_size=2"]

    def train(output, *more):
        args = [*flags, f"--output_dir={folder / output}", *more]
        results = run_in_process(args, model, read)
        return results["loss"], steps_taken(capsys.readouterr().out)

    first, _ = train("output", "--train_steps=2")
    second, taken = train("output", "--train_steps=5", "--export")
    lent, _ = train("other", "--train_steps=1", f"--init_from={folder}/output")

    assert (taken, first > second > lent) == (3, True)
    with command_line(flags[1], f"--output_dir={folder}/output"):
        evaluated = qnd.def_evaluate()(model, read)
    assert evaluated["loss"] == pytest.approx(second)


@pytest.mark.parametrize(
    ("pattern", "found"),
    [("a[1].txt", ["a[1].txt"]), ("a[0-9].txt", ["a1.txt"]), ("*/b.txt", ["[x]/b.txt"])],
)
def test_only_what_does_not_exist_is_a_pattern(tmp_path, pattern, found):
    (folder := tmp_path / NAME).joinpath("[x]").mkdir(parents=True)
    for name in ("a[1].txt", "a1.txt", "[x]/b.txt"):
        (folder / name).touch()

    assert paths.find_files(f"{folder}/{pattern}", "") == [f"{folder}/{name}" for name in found]
