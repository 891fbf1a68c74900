"""The tutorial, and the verbs of every day, on a real cluster."""

import json
import os
import pty
import shutil
import subprocess

import pytest

import qnd_client
import tutorial
from cluster import ROOT, wait_until
from command import QND, User

# Counts its starts in its output, and takes a moment to save when it is stopped.
COUNTING = """
echo "VERSION $*" >>/output/starts
trap 'sleep 1; echo saved >>/output/starts; exit 143' TERM
echo "qnd: step=1"
until [ -e /tmp/end ]; do sleep 0.2; done
printf '{"step": 1, "metrics": {"loss": %s}}' "$(cat /tmp/end)" >/dev/termination-log
"""


@pytest.fixture
def user(namespace, tmp_path):
    (tmp_path / "count.sh").write_text(COUNTING.replace("VERSION", "first"))
    return User(namespace, tmp_path)


@pytest.mark.thorough
def test_the_tutorial(namespace, tmp_path):
    output = tutorial.follow(
        tmp_path, namespace.cluster.env, f'qnd() {{ command qnd -n {namespace.name} "$@"; }}'
    )

    assert "train-0-01 submitted" in output
    assert namespace.list("qnd") == []


@pytest.mark.thorough
def test_a_running_job_is_replaced_started_afresh_and_cleared_away(namespace, user, tmp_path):
    image = f"--image={namespace.cluster.busybox_image}"

    def starts():
        namespace.wait_for_job("count", "Running")
        wait_until(lambda: namespace.status("count").get("progress"), "its first line")
        lines = user("exec", "count", "--", "cat", "/output/starts").stdout.splitlines()
        return [line.partition(" --master_host")[0] for line in lines]

    user("submit", "count.sh", image, "--workers=1", "--", "--a=1", "--b=2")
    assert starts() == ["first --a=1 --b=2"]
    (tmp_path / "count.sh").write_text(COUNTING.replace("VERSION", "second"))
    assert "add --replace" in user.refused("submit", "count.sh")

    user("submit", "count.sh", "--replace", "--", "--a=3")
    assert starts() == ["first --a=1 --b=2", "saved", "second --b=2 --a=3"]
    user("exec", "count", "--task=worker-0", "--", "sh", "-c", "exit 7", code=7)
    assert user("ls").stdout.splitlines()[1].split()[::5] == ["count-output", "count"]
    assert "count uses claim" in user.refused("rm", "--yes", "count-output")

    assert "--yes" in user("submit", "count.sh", "--replace", "--fresh", code=2).stderr
    user("submit", "count.sh", "--replace", "--fresh", "--yes")
    assert starts() == ["second --b=2 --a=3"]
    user("delete", "--all")
    user("rm", "--yes", "count-output")
    wait_until(lambda: not namespace.list("pvc"), "the claim to go")


@pytest.mark.thorough
def test_a_shell_and_the_files_on_a_claim(namespace, user):
    user("submit", "count.sh", f"--image={namespace.cluster.busybox_image}")
    namespace.wait_for_job("count", "Running")
    command, env = [QND, "-n", namespace.name, "exec", "count"], namespace.cluster.env

    version = json.loads(namespace.kubectl("get", "--raw", "/version"))
    # An older Kubernetes cannot pass the input's end on.
    count = "wc -c" if int(version["minor"].rstrip("+")) >= 30 else "head -c 4 | wc -c"
    piped = subprocess.run(
        [*command, "--", "sh", "-c", count], input=b"four", env=env, capture_output=True, timeout=60
    )
    assert piped.stdout.strip() == b"4"
    ours, theirs = pty.openpty()
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, env=env) as shell:
        os.write(ours, b"mkdir '/output/a b'; echo 12345 >'/output/a b/$(c)'; [ -t 0 ] && exit 5\n")
        assert shell.wait(60) == 5

    assert user("ls", "count-output").stdout.split("\n")[0].strip() == "a b/"
    for path in ("a b", "/a b/$(c)"):
        assert user("ls", f"count-output:{path}").stdout.split() == ["6", "bytes", "$(c)"]
    assert "directory" in user.refused("rm", "count-output:a b")
    assert "leads out" in user.refused("rm", "-ry", "count-output:../etc")
    # This image runs as root, and the helper pod does not.
    assert "`qnd exec JOB -- rm" in user.refused("rm", "-ry", "count-output:a b")
    user("exec", "count", "--", "chown", "1000", "/output/a b")
    user("rm", "-ry", "count-output:a b")
    assert "No such file" in user.refused("ls", "count-output:a b")


@pytest.mark.thorough
def test_python_runs_a_sweep_two_at_a_time(namespace, user, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    login = {"kubeconfig": namespace.cluster.kubeconfig, "namespace": namespace.name}
    options = {"image": namespace.cluster.busybox_image, "max_parallel": 2, **login}
    sweep = qnd_client.submit(tmp_path / "count.sh", sweep={"a": [1, 2, 3]}, **options)

    for job, loss in zip(sweep, (5, 4, 6), strict=True):
        namespace.wait_for_job(job.name, "Running")
        if job.name == "count-1":
            namespace.wait_for_job("count-2", "Running")
            assert (sweep[2].status().reason, namespace.pods("count-3")) == ("WaitingForSweep", {})
        namespace.kubectl(
            "exec",
            f"{job.name}-master-0",
            "--",
            "sh",
            "-c",
            f"echo {loss} >/tmp/e; mv /tmp/e /tmp/end",
            check=False,
        )
        assert job.wait(timeout=120).metrics == {"loss": loss}

    best = qnd_client.get_sweep("count", **login).best("loss")
    assert (best.name, "master-0 | qnd: step=1\n" in best.logs()) == ("count-2", True)
    assert len(user("list", "--sweep=count").stdout.splitlines()) == 1 + 3
    assert json.loads(user("compare", "count", "-o", "json").stdout)[0]["flags"] == {"a": "1"}
    again = "submit", "count.sh", "--sweep=b=1", "--resume"
    assert "another sweep's job, with --a=1" in user.refused(*again)
    user("delete", "--sweep=count")
    assert qnd_client.list_jobs(**login) == []


@pytest.mark.thorough
def test_one_tensorboard_shows_several_jobs_in_a_browser(namespace, user, tmp_path):
    from playwright.sync_api import sync_playwright

    user("init", "spirals")
    user("submit", "spirals/train.py", "--sweep=learning_rate=0.001,0.01", "--follow")

    with (
        user.start("board", "train-0-001", "train-0-01", "--port=0") as board,
        sync_playwright() as driver,
    ):
        url = board.expect(r"http://127\.0\.0\.1:\d+/")[0]
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.set_default_timeout(60_000)
        page.goto(f"{url}?forceSVG=true#timeseries")
        page.locator("metrics-tag-filter input").fill("^loss$")
        card = page.locator("metrics-filtered-view scalar-card").first
        card.locator(".series-view svg path").nth(1).wait_for(state="attached")
        for run in ("train-0-001/eval", "train-0-01/eval"):
            card.locator(f"scalar-card-data-table >> text={run}").wait_for()
        page.screenshot(path=tmp_path / "board.png")
        board.process.terminate()
        assert board.finish() == 143


@pytest.mark.thorough
def test_predictions_outlive_a_deleted_pod(namespace, user, tmp_path):
    shutil.copy(ROOT / "tests/trainer/programs/batch.py", tmp_path)
    (tmp_path / "data").mkdir()
    for file in range(6):
        rows = (f"{file}-{row},{row - 20}\n" for row in range(40))
        (tmp_path / f"data/{file}").write_text("".join(rows))
    train = "--verb=train", "--train_file=data/*", "--train_steps=2"
    user("submit", "batch.py", "--name=train", "--follow", "--", *train)
    held = {
        "spec": {
            "containers": [
                {
                    "name": "trainer",
                    "args": [
                        "--verb=infer",
                        "--infer_file=data/*",
                        "--prediction_key=name",
                        "--hold=/tmp/hold",
                    ],
                    "lifecycle": {"postStart": {"exec": {"command": ["touch", "/tmp/hold"]}}},
                }
            ]
        }
    }
    (tmp_path / "held.json").write_text(json.dumps(held))

    user("submit", "batch.py", "--model=train", "--workers=1", "--template=held.json")

    def release(task):
        namespace.wait_for_pod(f"batch-{task}", "Running")
        namespace.kubectl("exec", f"batch-{task}", "--", "rm", "/tmp/hold")

    def worker_waits_in_a_file():
        threads = "cat /proc/*/net/tcp* | grep -c ':08AE 01'"  # A connection to port 2222.
        return (
            namespace.status("batch").get("progress")
            and namespace.kubectl("exec", "batch-worker-0", "--", "sh", "-c", threads, check=False)[
                :1
            ]
            in "123456789"
        )

    wait_until(worker_waits_in_a_file, "the worker to connect")
    release("master-0")
    wait_until(
        lambda: namespace.status("batch")["progress"]["step"] == 5, "all but the worker's file"
    )
    namespace.kubectl("delete", "pod", "batch-worker-0")
    wait_until(lambda: namespace.get("pod", "batch-worker-0"), "another worker")
    release("worker-0")

    namespace.wait_for_job("batch", "Succeeded", timeout=300)
    user("pull", "batch", "result")
    parts = sorted((tmp_path / "result/predictions").glob("*.jsonl"))
    keys = [json.loads(line)["key"] for part in parts for line in part.read_text().splitlines()]
    assert keys == [f"{file}-{row}" for file in range(6) for row in range(40)]


@pytest.mark.exclusive
@pytest.mark.thorough
def test_doctor_names_a_stopped_operator_and_an_image_that_is_missing(cluster, user):
    def problems():
        lines = user("doctor", code=2).stdout.splitlines()
        return {line.split()[1]: line for line in lines if line.startswith("problem")}

    with cluster.operator_stopped():
        assert problems().keys() == {"operator"}
    cluster.install_chart("--set", "images.trainer.tag=missing")
    assert "images.registry" in problems().pop("image")
