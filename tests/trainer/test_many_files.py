import math
import subprocess
import sys

import pytest
import tensorflow as tf

from qnd.inputs.bad_files import naming_bad_files
from qnd.inputs.source_fn import SourceFn
from qnd.process.errors import UserError
from training import ROOT, write_lines

pytestmark = pytest.mark.thorough

v1 = tf.compat.v1
FILES = 200


def lifted(queue):
    return tf.strings.to_number(v1.TextLineReader().read(queue)[1])


def on_queues(queue):
    key, line = v1.TextLineReader().read(queue)
    return tf.strings.to_number(line) * tf.cast(tf.strings.length(key), tf.float32)


def dataset(filenames):
    return tf.data.TextLineDataset(filenames).map(tf.strings.to_number)


def diagnose(source):
    with naming_bad_files(source):
        raise tf.errors.InvalidArgumentError(None, None, "IteratorGetNext failed")


@pytest.mark.parametrize(("function", "bad"), [(lifted, FILES - 1), (on_queues, 99), (dataset, 37)])
def test_finding_a_bad_file_takes_one_pass_and_few_pipelines(function, bad, tmp_path):
    files = [
        str(write_lines(tmp_path / str(n), [1, "two" if n == bad else 2])) for n in range(FILES)
    ]
    pipelines = []

    class Counted(SourceFn):
        def __call__(self):
            pipelines.append(len(self.files))
            return super().__call__()

    with pytest.raises(UserError, match=f"^{files[bad]} is corrupt.*two"):
        diagnose(Counted(function=function, files=files))

    assert len(pipelines) <= math.log2(FILES) + 2
    assert sum(pipelines) <= FILES + 1


@pytest.mark.parametrize("function", [dataset, lambda filenames: dataset(filenames).repeat()])
def test_no_good_file_is_blamed(function, tmp_path):
    files = [str(write_lines(tmp_path / name, [1])) for name in "ab"]
    with pytest.raises(tf.errors.InvalidArgumentError):
        diagnose(SourceFn(function=function, files=files))


def test_the_only_file_of_an_endless_dataset_is_blamed(tmp_path):
    files = [str(write_lines(tmp_path / "a", ["two"]))]
    with pytest.raises(UserError, match="a is corrupt"):
        diagnose(SourceFn(function=lambda filenames: dataset(filenames).repeat(), files=files))


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("texts")
    for number in range(2000):
        write_lines(folder / f"{number}.txt", ["a line that is long enough to count"] * 2)
    return folder


def start_example(tasks, tmp_path, texts, *, open_files=None):
    example = (ROOT / "examples/text_lines.py").read_text()
    if open_files:
        example = example.replace("cycle_length=OPEN_FILES", f"cycle_length={open_files}")
    script = tmp_path / "limited.py"
    limit = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))"
    script.write_text(f"{limit}\n{example}")
    return tasks.start("task", f"--train_file={texts}/*", "--num_epochs=1", script=script)


def test_the_example_trains_on_more_files_than_it_may_open(tasks, tmp_path, texts):
    task = start_example(tasks, tmp_path, texts)
    assert task.wait() == 0, task.log
    assert task.result.step == math.ceil(4000 / 64)


def test_opening_too_many_files_gets_one_line(tasks, tmp_path, texts):
    task = start_example(tasks, tmp_path, texts, open_files=2000)
    assert task.wait() == 1
    assert "opens more files at once than this process may (1024)" in task.log
    assert "Traceback" not in task.log


def test_the_soft_limit_is_raised_to_the_hard_one():
    script = (
        "from resource import *; setrlimit(RLIMIT_NOFILE, (256, 1000))\n"
        "import qnd; print(getrlimit(RLIMIT_NOFILE))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "(1000, 1000)\n"
