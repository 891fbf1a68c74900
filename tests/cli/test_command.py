"""The command's habits, and the verbs that need no cluster."""

import json
import os
import socket
import subprocess
import sys

import pytest
from click.testing import CliRunner

from cluster import ROOT, run
from command import QND, qnd, write_job
from qnd_cli.main import qnd as command
from qnd_client.cluster.waiting import StatusChanges

TFJOBS = ROOT / "tests/support/tfjobs.yaml"


def test_help_imports_nothing_slow():
    script = "import sys, qnd_cli.main; print(*{name.split('.')[0] for name in sys.modules})"
    imported = set(run(sys.executable, "-c", script).split())
    assert "click" in imported
    assert not imported & {"pydantic", "kubernetes", "rich", "yaml", "jinja2", "tensorflow"}


def test_it_is_a_kubectl_plugin_and_completes():
    assert run(QND.with_name("kubectl-qnd"), "-h").startswith("Usage: kubectl qnd ")
    script = "source <(qnd completion bash); COMP_WORDS=(qnd su); COMP_CWORD=1; _qnd_completion qnd"
    env = os.environ | {"PATH": f"{QND.parent}:{os.environ['PATH']}"}
    assert run("bash", "-c", script + '; echo "${COMPREPLY[@]}"', env=env) == "submit suspend\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "does not exist"), ("{", "cannot use"), ("a: b", "cannot use"), ("up", "cannot reach")],
)
def test_no_cluster_is_one_line(tmp_path, content, message):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        server = {"server": f"https://127.0.0.1:{closed.getsockname()[1]}"}
        config = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c"}}],
            "clusters": [{"name": "c", "cluster": server}],
        }
        if content:
            (tmp_path / "config").write_text(json.dumps(config) if content == "up" else content)
        result = qnd("--kubeconfig", tmp_path / "config", "list")

    (line,) = result.stderr.splitlines()
    assert (result.returncode, message in line) == (2, True), line


def test_validate_reports_each_file(tmp_path):
    good = write_job(tmp_path, "good", command=["a"])
    bad = write_job(tmp_path, "bad", comand=["a"])

    result = CliRunner().invoke(command, ["validate", str(bad), str(good)])

    assert (result.exit_code, result.stdout) == (2, f"{good}: good is valid\n")
    assert result.stderr == f"{bad}:1: spec.comand: unknown field; did you mean command?\n"


def test_init_overwrites_nothing(tmp_path):
    (tmp_path / "train.py").write_text("mine")
    result = CliRunner().invoke(command, ["init", str(tmp_path)])
    assert (result.exit_code, os.listdir(tmp_path)) == (2, ["train.py"])


def test_convert_keeps_what_it_can_and_reports_the_rest():
    result = CliRunner().invoke(command, ["convert", str(TFJOBS), "-o", "json"])

    full, old = (each["spec"] for each in json.loads(result.stdout)["items"])
    assert full["ps"] == {"replicas": 2}
    assert (full["image"], full["command"], full["injectFlags"]) == ("trainer:1", ["train"], False)
    assert (full["worker"]["gpus"], full["worker"]["resources"]) == (2, {"limits": {"cpu": 4}})
    assert full["worker"]["template"]["spec"]["containers"] == [
        {"name": "proxy", "image": "proxy:1"},
        {"name": "trainer", "image": "trainer-gpu:1", "args": ["--fast"]},
    ]
    assert full["runPolicy"] == {"restartPolicy": "OnFailure", "backoffLimit": 3}
    assert full["scheduling"] == {"gang": "Volcano", "queue": "research"}
    assert (old["master"], old["runPolicy"]["cleanPodPolicy"]) == ({"replicas": 0}, "All")
    for word in [
        *(
            "minAvailable",
            "successPolicy",
            "enableDynamicWorker",
            "not 3333",
            "ExitCode and OnFailure",
        ),
        *("calls the master chief", "Evaluator has 1 replica", "managedBy", "becomes job-1-old"),
    ]:
        assert word in result.stderr


@pytest.mark.thorough
def test_installed_from_a_wheel_and_from_git_it_inits_and_runs(tmp_path):
    """Each copy goes in a folder of its own, ahead of this environment's dependencies."""
    uv = [QND.with_name("uv"), "--quiet"]
    run(*uv, "build", "--wheel", "--out-dir", tmp_path, ROOT)
    sources = {"wheel": next(tmp_path.glob("*.whl")), "git": f"git+file://{ROOT}"}
    for name, source in sources.items():
        site = tmp_path / name
        run(
            *uv, "pip", "install", "--python", sys.executable, "--no-deps", "--target", site, source
        )
        options = {"cwd": site, "env": os.environ | {"PYTHONPATH": str(site)}, "text": True}
        where = "import qnd_cli, qnd_operator.rendering as r; print(qnd_cli.__file__, r.__file__)"
        assert (
            subprocess.check_output([sys.executable, "-c", where], **options).count(str(site)) == 2
        )

        subprocess.check_call([site / "bin/qnd", "init", "starter"], **options)
        target = {"wheel": "starter/job.yaml", "git": "starter/train.py"}[name]
        output = subprocess.check_output([site / "bin/qnd", "run", target], **options)

        assert float(output.partition("finished at step 500; accuracy=")[2].split()[0]) > 0.9


def test_news_tells_each_trouble_but_not_each_round_of_waiting():
    starting, waiting = ("Pending", "starting tasks"), ("Pending", "waiting for an older job")
    well, cut_off = ("Running", ""), ("Running", "master-0 is on a node that is unreachable")
    story = [starting, waiting, starting, waiting, well, well, cut_off, well, cut_off, starting]
    news = StatusChanges()

    told = [
        (phase, message)
        for phase, message in story
        if news.of({"metadata": {"name": "a"}, "status": {"phase": phase, "message": message}})
    ]

    assert told == [starting, waiting, well, cut_off, well, cut_off, starting]
