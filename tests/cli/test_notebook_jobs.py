"""What `submit` makes of a notebook, and of `--image`."""

import base64
import io
import json
import os
import tarfile

import pytest

import qnd_client
from packages import write_notebook


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("fit", [True, False])
def test_a_notebook_runs_under_fit_with_its_packages_and_travels_without_its_outputs(tmp_path, fit):
    picture = {"image/png": base64.b64encode(os.urandom(2_000_000)).decode()}
    outputs = [{"output_type": "display_data", "data": picture, "metadata": {}}]
    write_notebook(tmp_path / "My model.ipynb", {"source": "%pip install one", "outputs": outputs})
    (tmp_path / "needs.txt").write_text("two")

    code, job = qnd_client.dry_run("My model.ipynb", fit=fit, requirements="needs.txt")

    assert job["metadata"]["name"] == "my-model"
    assert job["spec"]["command"] == ["python", "-m", "qnd.fit", "My model.ipynb"]
    assert job["spec"]["pip"] == ["one", "-r", "needs.txt"]
    packed = base64.b64decode(code["binaryData"]["code.tar.gz"])
    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        cell = json.load(archive.extractfile("My model.ipynb"))["cells"][-1]
    assert (cell["source"], cell["outputs"]) == (["%pip install one"], [])


@pytest.mark.parametrize(
    ("script", "options", "injects"),
    [
        ("a.py", {"image": "own"}, True),
        ("a.py", {}, None),
        ("a.sh", {"image": "busybox"}, None),
        ("a.py", {"image": "own", "template": "off.json"}, False),
    ],
)
def test_an_own_image_gets_qnd_for_a_python_program(tmp_path, script, options, injects):
    (tmp_path / script).write_text("import qnd")
    job = {"apiVersion": "tfqnd.dev/v1", "kind": "TFQndJob", "spec": {"injectRuntime": False}}
    (tmp_path / "off.json").write_text(json.dumps(job))

    assert qnd_client.dry_run(script, **options)[-1]["spec"].get("injectRuntime") is injects
