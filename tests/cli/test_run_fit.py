"""`qnd run --fit` with the real trainer."""

import os
import re
import zipfile

import pytest

from command import qnd

SCRIPT = """
import sys, keras, numpy as np
print("qnd: round=9 tasks=2 crashes=99\\nqnd: step=1 crashes=99")
model = keras.Sequential([keras.layers.Dense(1)])
model.compile("sgd", "mse")
model.fit(np.ones([1, 1]), np.ones([1, 1]), epochs=int([2, *sys.argv[1:]][-1]))
"""


@pytest.mark.thorough
def test_the_fit_starter_trains_on_two_tasks_and_leaves_its_model(tmp_path):
    assert qnd("init", "--fit", tmp_path).returncode == 0
    assert "import qnd" not in (tmp_path / "train.py").read_text()

    result = qnd("run", "train.py", "--fit", "--workers=1", "--", "--epochs=3", cwd=tmp_path)

    assert result.returncode == 0, result.stdout + result.stderr
    assert "warning" not in result.stdout + result.stderr
    # 3,000 rows are 47 batches, however many tasks share them.
    ending = re.search(r"succeeded: finished at step 141;.* accuracy=([\d.]+)", result.stdout)
    assert float(ending[1]) > 0.9
    assert f"output is in {tmp_path}/output/train, and what the script wrote" in result.stdout
    assert zipfile.is_zipfile(tmp_path / "output/train/files/model.keras")


KILLED = """
import os, pathlib, tensorflow as tf

@tf.function
def size(x):
    return x if x > 0 else -x

size(tf.constant(1))
# The script's overlay is there too, with links to what others have left in /tmp.
found = pathlib.Path(os.environ["TMPDIR"]).rglob("__autograph*.py")
own = [path.resolve().is_relative_to(os.environ["TMPDIR"]) for path in found]
print("made", sum(own), flush=True)
os._exit(0)
"""


def test_a_trainer_that_ends_on_the_spot_leaves_no_generated_code(tmp_path):
    (project := tmp_path / "project").mkdir()
    (temporary := tmp_path / "temporary").mkdir()
    (project / "train.py").write_text(KILLED)

    result = qnd(
        "run", "train.py", "--fit", cwd=project, env=os.environ | {"TMPDIR": str(temporary)}
    )

    assert "made 1\n" in result.stdout, result.stdout
    assert os.listdir(temporary) == []


@pytest.mark.thorough
def test_a_finished_run_needs_a_word_and_what_a_script_prints_is_only_text(tmp_path):
    (project := tmp_path / "proj [old]").mkdir()
    (project / "train.py").write_text(SCRIPT)

    first, again, resumed = (
        qnd("run", "train.py", "--fit", *options, cwd=project)
        for options in ([], [], ["--resume", "--", "3"])
    )

    assert (first.returncode, "restarting" in first.stdout) == (0, False), first.stdout
    assert "| qnd: round=9 tasks=2 crashes=99\n" in first.stdout
    assert again.returncode == 2
    assert re.search("it had finished: add --resume .* or --fresh", again.stderr)
    assert (resumed.returncode, re.findall(r"Epoch (\d)", resumed.stdout)) == (0, ["3"])
    assert "succeeded: finished at step 3" in resumed.stdout
    assert sorted(os.listdir(project)) == ["output", "train.py"]


@pytest.mark.thorough
def test_a_follower_that_fails_first_lets_the_leader_finish_its_files(tmp_path):
    script = f"""
import os, pathlib, time
failing = pathlib.Path({str(tmp_path / ".failing")!r})
if os.environ["QND_IS_LEADER"] == "1":
    while not failing.exists():
        time.sleep(0.1)
    time.sleep(3)  # As a large model's save.
    open("model", "w").close()
else:
    os.system(f"touch {{failing}}")
raise KeyError
"""
    (project := tmp_path / "project").mkdir()
    (project / "train.py").write_text(script)

    done = qnd("run", "train.py", "--fit", "--workers=1", cwd=project)

    assert done.returncode == 1
    assert (project / "output/train/files/model").exists(), done.stdout
