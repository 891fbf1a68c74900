import os
import subprocess
import sys
from importlib import metadata

import pytest

from command import qnd
from qnd.process import frameworks
from qnd_api import versions


@pytest.mark.parametrize(
    ("tensorflow", "keras", "is_refused", "is_tested"),
    [
        ("2.19.0", "3.10.0", False, True),
        ("2.22.1", "3.16.0", False, True),
        ("2.20.0+nv25.1", "3.13.2", False, True),
        ("2.23.0.dev20270101", "3.16.0", False, False),
        ("3.0.0", "4.0.0", False, False),
        (versions.UNKNOWN, "3.13.2", False, False),
        ("2.15.1", "2.15.0", True, False),
        ("2.9.3", "3.10.0", True, False),
        ("2.19.0", "3.9.2", True, False),
        (None, "3.16.0", True, False),
    ],
)
def test_an_old_version_is_refused_and_a_new_one_is_tried(tensorflow, keras, is_refused, is_tested):
    found = {"tensorflow": tensorflow, "keras": keras}

    assert (bool(versions.refusal(found)), versions.is_tested(found)) == (is_refused, is_tested)


@pytest.mark.parametrize(
    "program",
    [
        ["-m", "qnd.fit", "train.py"],
        ["-c", "import qnd; qnd.def_run()(print, print)"],
        ["-c", "import qnd; qnd.Estimator(print)"],
    ],
)
@pytest.mark.thorough(after=1)
def test_each_way_in_names_an_old_tensorflow_before_it_is_imported(tmp_path, program):
    for folder in ("tensorflow", "tensorflow_cpu-2.15.1.dist-info"):
        (tmp_path / folder).mkdir()
    (tmp_path / "tensorflow/__init__.py").write_text("raise RuntimeError")
    (tmp_path / folder / "METADATA").write_text("Name: tensorflow-cpu\nVersion: 2.15.1\n")
    (tmp_path / "train.py").touch()

    done = subprocess.run([sys.executable, *program], cwd=tmp_path, capture_output=True, text=True)

    (line,) = done.stderr.splitlines()
    assert done.returncode == 1
    assert f"qnd needs {versions.SUPPORTED}, and found TensorFlow 2.15.1 and Keras 3." in line


def test_a_newer_version_runs_and_is_said_to_be_untested(monkeypatch, capsys):
    monkeypatch.setattr(versions, "installed", lambda: {"tensorflow": "2.99.0", "keras": "3.99.0"})

    frameworks.check.__wrapped__()

    assert "Keras 3.99.0, and qnd is tested with TensorFlow 2.19 to" in capsys.readouterr().err


def test_doctor_shows_the_versions_here_even_with_no_cluster(tmp_path):
    done = qnd("doctor", env=os.environ | {"KUBECONFIG": str(tmp_path / "none")})

    here, cluster = done.stdout.splitlines()
    assert here.startswith("ok ")
    assert here.endswith(f" and Keras {metadata.version('keras')}")
    assert cluster.startswith("problem cluster")
