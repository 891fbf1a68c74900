"""Projects, and files, as people really have them."""

import base64
import io
import json
import os
import subprocess
import sys
import tarfile

import pytest

import qnd_client
from command import qnd
from qnd_client.manifests.documents import read_documents
from qnd_client.manifests.tfjob import convert_file

PYPROJECT = (
    '[project]\nname = "p"\nversion = "1"\ndependencies = ["numpy", "tensorflow>=2", "tfqnd"]'
)
PROGRAM = "import os, shared.words\nprint(shared.words.WORD, os.path.exists('data/rows'))"


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write_files(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)

    return write_files


def shipped(*arguments, **options):
    code, job = qnd_client.dry_run(*arguments, **options)
    archive = io.BytesIO(base64.b64decode(code["binaryData"]["code.tar.gz"]))
    with tarfile.open(fileobj=archive) as files:
        return set(files.getnames()), job["spec"]


@pytest.mark.parametrize("home", ["", "src/"])
@pytest.mark.parametrize("program", [{"target": "tools/deep/train.py"}, {"module": "shared.train"}])
def test_a_projects_root_is_shipped_and_run_alike(write, home, program):
    files = {f"{home}shared/words.py": "WORD = 'hello'", f"{home}shared/train.py": PROGRAM}
    files |= {"tools/deep/train.py": PROGRAM, "data/rows": "", ".git/HEAD": ""}
    write(files)

    names, spec = shipped(**program)
    job = qnd_client.run(**program)

    assert names == files.keys() - {".git/HEAD"}
    assert spec["command"][-1] in program.values()
    assert (job.name, job.wait().phase) == ("train", "Succeeded")
    assert "master-0 | hello True\n" in job.logs()


def test_a_script_that_needs_nothing_above_it_ships_only_its_folder(write):
    write(
        {"a/train.py": "import numpy, b", "a/b.py": "", "b/c.py": "", "pyproject.toml": PYPROJECT}
    )

    names, spec = shipped("a/train.py")

    assert (names, spec.keys()) == ({"train.py", "b.py"}, {"command", "code"})


def test_a_pyprojects_dependencies_are_installed_but_for_what_the_image_has(write, capsys):
    write({"p/train.py": "", "train.py": "", "pyproject.toml": PYPROJECT.encode("utf-16")})

    assert shipped(module="p.train")[1]["pip"] == ["numpy"]
    assert shipped("train.py", requirements="pyproject.toml")[1]["pip"] == ["numpy"]
    assert "pip" not in shipped("train.py")[1]
    assert "--requirements pyproject.toml" in capsys.readouterr().err


@pytest.mark.thorough
def test_an_editable_install_can_be_imported(write):
    layout = '\n[tool.setuptools]\npackage-dir = {"" = "odd"}\npackages = ["shared"]'
    write({"pyproject.toml": '[project]\nname = "p"\nversion = "1"' + layout, "needs.txt": "-e ."})
    write({"odd/shared/words.py": "WORD = 'hello'", "tools/train.py": PROGRAM})

    done = qnd("run", "tools/train.py", "--requirements", "needs.txt")

    assert "master-0 | hello False" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize(
    "content",
    [
        "notes/privé.txt\r\n".encode("utf-16"),
        "notes/privé.txt\n".encode("utf-16-le"),
        "notes/privé.txt".encode("utf-8-sig"),
        "# café\nnotes/*.txt".encode("latin-1"),
        "notes\\privé.txt",
        "notes\\",
        "notes\\*",
    ],
)
def test_a_qndignore_holds_however_it_was_saved(write, content):
    write({"train.py": "", "notes/privé.txt": "", ".qndignore": content})

    assert shipped("train.py")[0] == {"train.py", ".qndignore"}


@pytest.mark.parametrize(
    ("name", "rule"), [("\xe9", "\xe9"), ("e\u0301", "\xe9"), ("\xe9", "e\u0301")]
)
def test_a_qndignore_holds_in_any_locale_and_spelling_of_an_accent(write, name, rule):
    write({"train.py": "", f"priv{name}/a": "", ".qndignore": f"priv{rule}/"})
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    walk = "import pathlib, qnd_client.submission.ignore_rules as i\n"
    walk += "print(*sorted(path.name for path in i.walk(pathlib.Path.cwd(), print)))"

    listed = subprocess.check_output([sys.executable, "-c", walk], env=env, text=True)

    assert listed.split() == [".qndignore", "train.py"]


def test_a_qndignore_that_cannot_be_read_ships_nothing(write):
    write({"train.py": "", ".qndignore": "a\nprivé.txt".encode("latin-1")})

    with pytest.raises(qnd_client.Error, match=r"\.qndignore:2: .* save the file as UTF-8"):
        shipped("train.py")


def test_a_gitignore_means_what_it_does_to_git(write, capsys):
    lines = ["out\\", "[", "!", "*.log", "a\\ b", "[z-a]", "\\#x"]
    write(dict.fromkeys(["train.py", "out/x", "run.log", "a b", "#x", "[", "b"], ""))
    write({".gitignore": "\n".join(lines)})
    subprocess.run(["git", "init", "--quiet"], check=True)

    listed = subprocess.check_output(["git", "ls-files", "-oz", "--exclude-standard"], text=True)

    assert shipped("train.py")[0] == set(listed.split("\0")[:-1])
    assert ".gitignore:1 matches nothing" in capsys.readouterr().err


TFJOB = """\
kind: TFJob
metadata: {name: a}
spec:
  tfReplicaSpecs:
    Worker: &role
      replicas: 2
      restartPolicy: Never
      template: {spec: {containers: [{name: tensorflow, image: i}]}}
    PS: *role
"""


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("2", '"2"', ":6: spec.tfReplicaSpecs.Worker.replicas: must be a number, .* quotes off"),
        ("Never", "never", ":7: .*restartPolicy: must be 'Never', 'ExitCode'"),
        (", image: i", "", r":8: .*containers\[0\].image: is required"),
        ("{name: a}", "[a]", ":2: metadata: must be a map"),
        ("tfReplicaSpecs", "replicaSpecs", ":3: spec.tfReplicaSpecs: is required"),
    ],
)
def test_convert_names_a_mistake_and_its_line(write, tmp_path, old, new, message):
    write({"good.yaml": TFJOB, "bad.yaml": TFJOB.replace(old, new)})

    assert convert_file(tmp_path / "good.yaml")[0][0]["spec"]["ps"] == {"replicas": 2}
    with pytest.raises(qnd_client.Error, match=message):
        convert_file(tmp_path / "bad.yaml")


def test_the_items_of_a_long_list_share_one_table_of_lines(write, tmp_path):
    write({"list.yaml": "kind: List\nitems:\n" + "- {kind: A}\n" * 30_000})

    first, *_, last = read_documents(tmp_path / "list.yaml")

    assert last.lines is first.lines
    assert last.locate(("kind", "missing")).endswith(":30002")


LIKE_WINDOWS = """
import asyncio, os, signal, subprocess, sys, multiprocessing.pool
import kubernetes, pydantic, rich.console
for name in ("fcntl", "termios", "tty", "pty", "resource", "pwd", "grp"):
    sys.modules[name] = None
for name in ("SIGHUP", "SIGKILL", "SIGPIPE", "SIGWINCH", "SIGSTOP", "SIGUSR1", "SIGQUIT"):
    delattr(signal, name)
for name in ("killpg", "fork", "getuid", "setsid", "mkfifo"):
    delattr(os, name)
import importlib, pkgutil, qnd_client, qnd_cli.main
for module in pkgutil.walk_packages(qnd_client.__path__, "qnd_client."):
    if not module.name.startswith("qnd_client.local."):
        importlib.import_module(module.name)
qnd_client.submit
if sys.argv[1] == "run":
    sys.platform = "win32"
qnd_cli.main.main()
"""


@pytest.mark.thorough
def test_without_what_windows_lacks_it_submits_and_says_what_it_cannot_do(write):
    write({"tools/train.py": "import shared", "shared/a.py": ""})

    def like_windows(*words):
        command = [sys.executable, "-c", LIKE_WINDOWS, *words]
        return subprocess.run(command, capture_output=True, text=True)

    submitted = like_windows("submit", "tools/train.py", "--dry-run", "-o", "json")
    assert json.loads(submitted.stdout or "{}").get("items"), submitted.stderr
    assert "cannot run as processes on Windows" in like_windows("run", "tools/train.py").stderr
