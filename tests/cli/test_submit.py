"""What `qnd submit` would send, with no cluster."""

import base64
import io
import json
import os
import sys
import tarfile

import pytest
from click.testing import CliRunner

from command import qnd, write_job
from qnd_api.launch import expand
from qnd_cli.main import qnd as command
from qnd_client.manifests.documents import read_documents

AWKWARD = ["$(HOME)", "$$", 'it\'s "so"', "{{ 7 * 7 }}", "--", "-n", "007", "1e-3", "n", "", "a\nb"]
KEY = "-----BEGIN OPENSSH PRIVATE" + " KEY-----\nb3BlbnNzaA\n"


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = tmp_path / "project"
    folder.mkdir()
    (folder / "My_Train.py").write_text("import json, sys; print(json.dumps(sys.argv[1:]))")
    monkeypatch.chdir(folder)
    return folder


def dry_run(*arguments, target="My_Train.py"):
    return CliRunner().invoke(command, ["submit", target, "--dry-run", *arguments])


def objects(result, folder):
    """Read back by the rules of kubectl."""
    assert result.exit_code == 0, result.output
    (folder.parent / "printed.yaml").write_text(result.stdout)
    return [document.value for document in read_documents(folder.parent / "printed.yaml")]


def shipped(code):
    archive = base64.b64decode(code["binaryData"]["code.tar.gz"])
    return set(tarfile.open(fileobj=io.BytesIO(archive)).getnames())


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_options_become_the_manifest(project):
    write(project, {"needs.txt": "pandas", "pod.yaml": "spec: {nodeSelector: {pool: a}}"})
    options = "--ps 1 --workers 2 --gpus 1 --cpu 2 --memory 4Gi --data mnist:/data --image i -n lab"
    options += " --env A=$(B) --env-from-secret s --requirements needs.txt --template pod.yaml"

    code, job = objects(dry_run(*options.split(), "--", "--train_steps", "5"), project)

    resources = {"requests": {"cpu": "2", "memory": "4Gi"}, "limits": {"memory": "4Gi"}}
    assert job["metadata"] == {"name": "my-train", "namespace": "lab"}
    assert job["spec"] == {
        "image": "i",
        "command": ["python", "My_Train.py"],
        "args": ["--train_steps", "5"],
        "env": [{"name": "A", "value": "$$(B)"}],
        "envFrom": [{"secretRef": {"name": "s"}}],
        "data": [{"claimName": "mnist", "mountPath": "/data"}],
        "code": {"configMapName": code["metadata"]["name"]},
        "pip": ["-r", "needs.txt"],
        "injectRuntime": True,
        "master": {"gpus": 1, "resources": resources},
        "worker": {"replicas": 2, "gpus": 1, "resources": resources},
        "ps": {"replicas": 1, "resources": resources},
        "template": {"spec": {"nodeSelector": {"pool": "a"}}},
    }


def test_words_after_the_dashes_arrive_as_typed(project):
    _, job = objects(dry_run("--", *AWKWARD), project)
    assert [expand(word, {"HOME": "/"}) for word in job["spec"]["args"]] == AWKWARD

    result = qnd("run", project / "My_Train.py", "--", *AWKWARD, cwd=project.parent)
    assert json.loads(result.stdout.splitlines()[0].partition("|")[2])[:-1] == AWKWARD


def test_the_folder_is_shipped_without_what_is_ignored_or_secret(project):
    write(project.parent, {".git/HEAD": "", ".gitignore": "*.log\n", "outside.txt": ""})
    kept = {
        ".gitignore": "/data\n*.py\n!lib/*.py\n",
        "lib/a.py": "",
        "lib/keep.log": "",
        "lib/data": "",
    }
    kept |= {"lib/.gitignore": "\ufeff!keep.log\r\n"}
    left = dict.fromkeys(["data/x", "b.py", "run.log", "lib/.git/config", "venv/pyvenv.cfg"], "")
    secret = dict.fromkeys([".env", "lib/.env.prod", "TLS.PEM", ".ssh/config", "id_rsa"], "")
    write(project, kept | left | secret | {"account.json": json.dumps({"key": KEY}), "deploy": KEY})
    (project / "out").symlink_to("../outside.txt")
    (project / "alias").symlink_to(".env")
    (project / "loop").symlink_to(".")

    result = dry_run()

    assert shipped(objects(result, project)[0]) == {"My_Train.py", *kept}
    assert "not shipping .env, which may be secret" in result.stderr


@pytest.mark.parametrize("size", [1_100_000, 30_000_000])
def test_too_much_code_is_refused_with_the_largest_files(project, size):
    (project / "weights.bin").write_bytes(os.urandom(size))
    result = dry_run()
    assert result.exit_code == 2
    assert result.stderr.splitlines()[1].endswith("weights.bin")
    assert "qnd push" in result.stderr


def test_a_sweep_gives_each_job_its_own_name_and_output(project):
    base = write_job(project, "base", output={"claimName": "runs"})

    found = objects(dry_run("--template", str(base), "--name=s", "--sweep=rate=0.1,1e-3"), project)

    jobs = [
        (j["metadata"]["name"], j["spec"]["set"], j["spec"]["output"]["subPath"]) for j in found[2:]
    ]
    assert jobs == [("s-0-1", ["--rate=0.1"], "s/0-1"), ("s-1e-3", ["--rate=1e-3"], "s/1e-3")]


def test_run_sweeps_too(project):
    result = qnd("run", "My_Train.py", "--sweep", "a=x,X", "--output-dir", "out", cwd=project)
    printed = [line for line in result.stdout.splitlines() if line.startswith("master-0")]
    assert [json.loads(line.partition("|")[2]) for line in printed] == [
        [f"--a={value}", f"--output_dir={project}/out/my-train-{n}"] for n, value in enumerate("xX")
    ]


@pytest.mark.parametrize(
    ("spec", "ships"),
    [
        ({"command": ["python", "My_Train.py"]}, True),
        ({"command": ["python", "My_Train.py"], "image": "mine"}, False),
        ({"command": ["python", "examples/mnist_simple.py"]}, False),
    ],
)
def test_a_manifest_ships_its_folder_if_its_script_is_there(project, spec, ships):
    found = objects(dry_run(target=str(write_job(project, **spec))), project)
    assert [each["kind"] for each in found] == ["ConfigMap"] * ships + ["TFQndJob"]


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--data=./mnist:/data", "expected CLAIM:PATH"),
        ("--memory=4", "write a size such as"),
        ("--memory=4GB", "--memory: '4GB' is not a quantity"),
        ("--env=NO_SUCH_VARIABLE", "give NAME=VALUE"),
        ("--sweep=rate", "expected NAME=A,B,C"),
        ("--sweep=a=" + "1," * 100 + "1", "at most 100 jobs"),
        ("--name=A", "metadata.name: 'A' must start"),
        ("--workers=500", "at most 500"),
        (f"--requirements={sys.executable}", "put it in the script's folder"),
    ],
)
def test_a_bad_option_gets_one_line(project, option, message):
    result = dry_run(option)
    (line,) = result.stderr.splitlines()
    assert (result.exit_code, message in line) == (2, True), line


FIT = ["python", "-m", "qnd.fit"]


def test_fit_runs_the_script_with_only_its_own_arguments(project):
    result = dry_run("--fit", "--workers=2", "--gpus=1", "--sweep=rate=1,2", "--", "--own", "3")

    specs = [job["spec"] for job in objects(result, project)[2:]]
    assert [
        (spec["command"], spec["args"], spec["set"], spec["injectFlags"]) for spec in specs
    ] == [([*FIT, "My_Train.py"], ["--own", "3"], [f"--rate={rate}"], False) for rate in (1, 2)]
    assert result.stderr == ""


@pytest.mark.parametrize(
    ("command", "args", "words", "script"),
    [
        ("python My_Train.py", "-v", "python -m qnd.fit My_Train.py -v", "My_Train.py"),
        ("python3", "-u My_Train.py", "python3 -u -m qnd.fit My_Train.py", "My_Train.py"),
        ("python -X dev -m lib.train", "", "python -X dev -m qnd.fit -m lib.train", "lib/train.py"),
        ("python -m qnd.fit My_Train.py", "", "python -m qnd.fit My_Train.py", "My_Train.py"),
    ],
)
def test_fit_applies_over_a_manifest_beside_its_script(project, command, args, words, script):
    write(project, {"lib/train.py": "", ".qndignore": "*.py"})
    manifest = write_job(project, command=command.split(), args=args.split())

    code, job = objects(dry_run("--fit", target=str(manifest)), project)

    spec = job["spec"]
    assert (spec["command"] + spec["args"], spec["injectFlags"]) == (words.split(), False)
    assert {name for name in shipped(code) if name.endswith(".py")} == {script}


def test_fit_takes_several_gpus_in_each_of_several_tasks(project):
    result = dry_run("--fit", "--gpus=2", "--workers=1", target="My_Train.py")

    assert (result.exit_code, result.stdout.count("gpus: 2")) == (0, 2), result.output


OWN_COMMAND = {"spec": {"containers": [{"name": "trainer", "command": ["serve"]}]}}


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("My_Train.py", "--fit --ps=1", "--fit cannot use ps"),
        ("go.sh", "--fit", "the job runs `sh go.sh`: give the Python script itself"),
        ({"command": ["python", "-c", "1"]}, "--fit", "the job runs `python -c 1`"),
        ({"image": "mine"}, "--fit", "the job has no command"),
        ({"command": [*FIT, "a.py"], "evaluator": {"replicas": 1}}, "", "remove spec.evaluator"),
        ({"command": ["python", "a.py"], "template": OWN_COMMAND}, "--fit", "move it to spec"),
    ],
)
def test_what_fit_cannot_split_is_refused(project, target, options, message):
    write(project, {"go.sh": ""})
    target = target if isinstance(target, str) else str(write_job(project, **target))
    result = dry_run(*options.split(), target=target)
    (line,) = result.stderr.splitlines()
    assert (result.exit_code, message in line) == (2, True), line


def test_validate_refuses_it_too_and_one_task_may_have_several_gpus(project):
    job = write_job(project, command=[*FIT, "a.py"], master={"gpus": 2}, ps={"replicas": 1})
    result = CliRunner().invoke(command, ["validate", str(job)])
    assert (result.exit_code, "qnd.fit cannot use ps" in result.stderr) == (2, True)
    assert dry_run("--ps=0", target=str(job)).exit_code == 0


@pytest.mark.parametrize(
    ("files", "workers", "hinted"),
    [
        ({"a.py": "import keras  # import qnd"}, 0, True),
        ({"a.py": "import b", "b.py": "import a, qnd_other", "c.py": "import qnd"}, 1, True),
        ({"a.py": "def f():\n  from qnd.estimator import x"}, 1, False),
        (
            {"a.py": "from p import b", "p/b.py": "from . import c", "p/c.py": "import qnd"},
            1,
            False,
        ),
        ({"a.py": "import p.b", "p/__init__.py": "import qnd"}, 1, False),
        ({"a.py": "os.environ['TF_CONFIG']"}, 1, False),
        ({"a.py": "parser.add_argument('--task_index')"}, 1, False),
        ({"a.py": "parser.add_argument('--output_dir')"}, 0, False),
        ({"a.py": "parser.add_argument('--output_dir')"}, 1, True),
        ({"a.py": "not python \0"}, 1, False),
    ],
)
def test_a_script_that_knows_nothing_of_its_job_gets_a_hint(project, files, workers, hinted):
    write(project, files)
    result = dry_run(f"--workers={workers}", target="a.py")
    assert (result.exit_code, "add --fit" in result.stderr) == (0, hinted)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_script_that_refuses_our_flags_ends_with_the_way_out(project, workers):
    write(project, {"a.py": "import argparse; argparse.ArgumentParser().parse_args()"})
    result = qnd("run", "a.py", f"--workers={workers}")
    assert (result.returncode, "a.py does not import qnd" in result.stderr) == (1, True)
    assert "add --fit for an ordinary Keras script" in result.stdout.splitlines()[-1]
