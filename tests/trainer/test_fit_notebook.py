"""A notebook under `--fit`. The judge is the same notebook in a real kernel."""

import json
import os

import numpy as np
import pytest

from fitting import start_fit, succeed
from kernel import notebook
from packages import write_notebook

CELLS = [
    "%pip install -q no-such-package\n!pip install another && echo $((1 + 1)) > from-shell.txt",
    "%matplotlib inline\n%env GREETING=hello\n%load_ext autoreload",
    "%%writefile helper.py\nUNITS = 4",
    """import json, os, keras, numpy as np, matplotlib.pyplot as plt, helper
keras.utils.set_random_seed(1)
x = np.random.normal(size=[26, 3]).astype("float32")
class Scaled(keras.Layer):
    def call(self, rows):
        return rows * 2
layers = [keras.layers.Dense(helper.UNITS), Scaled(), keras.layers.Dropout(0.5)]
model = keras.Sequential([*layers, keras.layers.Dense(1)])
model.compile("adam", "mse")""",
    "%%time\nhistory = model.fit(x, x.sum(axis=1), batch_size=8, epochs=2, verbose=0)",
    "plt.plot(history.history['loss'])\nplt.show()\nplt.plot([1, 2]);",
    """def shout(word):
    said = !echo {word} $$GREETING
    return said[0]
result = {"said": shout("so"), "weights": np.concatenate(model.get_weights(), None).tolist()}
with open("result.json", "w") as file:
    json.dump(result, file)
display("shown")
1 + 41""",
]


def test_a_notebook_on_two_tasks_ends_as_in_a_kernel_and_keeps_its_figures(tasks, tmp_path):
    for name in ("project", "kernel"):
        (tmp_path / name).mkdir()
    colab = "%tensorflow_version 2.x\n%load_ext tensorboard\n%tensorboard --logdir logs"
    write_notebook(tmp_path / "project/a.ipynb", *CELLS, colab)
    output = tmp_path / "output"

    job = start_fit(tasks, "a.ipynb", output=output, workers=1, files=tmp_path / "project")
    with notebook(tmp_path / "kernel") as run:
        for cell in CELLS[1:]:
            run(cell)
    log = succeed(job).log

    ours, theirs = (
        json.loads((tmp_path / name / "result.json").read_text())
        for name in ("output/files", "kernel")
    )
    assert ours["said"] == theirs["said"] == "so hello"
    np.testing.assert_allclose(ours["weights"], theirs["weights"], atol=1e-6)
    assert (output / "files/from-shell.txt").read_text() == "2\n"
    assert sorted(os.listdir(output / "files/figures")) == ["cell-6-1.png", "cell-6-2.png"]
    assert (output / "files/figures/cell-6-2.png").read_bytes().startswith(b"\x89PNG")
    assert "\n'shown'\n42\n" in log
    assert not any(word in log for word in ("warning", "whole", "no-such-package", "Line2D")), log


@pytest.mark.parametrize(
    ("cell", "error"),
    [
        ("\n\nx = 1\nx / 0", "cell 2, line 4: ZeroDivisionError: division by zero"),
        ("fail()", "cell 1, line 2: KeyError: 'key'"),
        ("x = 1\n  y = 2", "cell 2, line 2: IndentationError"),
        ("%%time\n\nx = 1\nx.typo", "cell 2, line 4: AttributeError"),
        ("%%capture\nx = 1\nx.typo", "cell 2, line 3: AttributeError"),
        ("x = 1\n%unknown", "cell 2, line 2: Line magic function `%unknown` not found"),
        ("if True:\n  import google.colab", "cell 2, line 2: No module named 'google.colab': goo"),
        ("open('/content/rows.csv')", "cell 2, line 1: [Errno 2] No such file or directory: '/con"),
        ("%env KERAS_BACKEND=jax", "cell 2, line 1: qnd needs Keras on TensorFlow"),
        ("input()", "cell 2, line 1: EOF when reading a line: nobody can answer"),
    ],
)
@pytest.mark.thorough(after=3)
def test_an_error_ends_the_job_and_names_its_cell_and_line(tasks, tmp_path, cell, error):
    path = write_notebook(
        tmp_path / "a.ipynb", "def fail():\n  {}['key']\n!touch kept", cell, "print('later')"
    )

    (task,) = start_fit(tasks, path, output=tmp_path / "output").values()

    assert task.wait() == 1
    assert task.result.error.startswith(f"a.ipynb, {error}"), task.log
    assert "later" not in task.log
    assert (tmp_path / "output/files/kept").exists() != ("KERAS_BACKEND" in cell)
    assert "IPython/core/interactiveshell" not in task.log.partition("<a.ipynb")[0]
