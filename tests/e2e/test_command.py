"""The `qnd` command against a real cluster."""

import json
import os
import signal
import subprocess
import sys
import urllib.request

import pytest

from cluster import ROOT, wait_until
from command import User, write_job
from packages import write_wheel
from shell_jobs import CLUSTER, ShellJob

PLAIN_TENSORFLOW = """
import tensorflow as tf
strategy = tf.distribute.MultiWorkerMirroredStrategy()
number = strategy.cluster_resolver.task_id + 1.0
total = strategy.reduce("SUM", strategy.run(lambda: tf.constant(number)), None)
print("total", float(total))
strategy.reduce("SUM", strategy.run(lambda: tf.constant(0.0)), None)
"""


@pytest.fixture
def user(namespace, tmp_path):
    return User(namespace, tmp_path)


@pytest.mark.thorough
def test_from_init_to_inference_with_the_pulled_model(namespace, user, tmp_path):
    namespace.kubectl(
        "label", "namespace", namespace.name, "pod-security.kubernetes.io/enforce=restricted"
    )
    user("init", "spirals")
    project = tmp_path / "spirals"
    script = (project / "train.py").read_text()
    (project / "train.py").write_text(f"import motto\n{script}")
    (project / ".qndignore").write_text("data\n")
    # The node has no route out, so the extra package travels with the code.
    wheel = write_wheel(project, "motto", 1, "numpy", code="print('quick and distributed')")
    (project / "requirements.txt").write_text(f"./{wheel.name}\n")

    assert "pushed 2 files" in user("push", "spirals/data", "points").stdout
    submit = ["submit", "spirals/train.py", "--data=points:/data", "--follow"]
    submit += ["--", "--data_dir=/data"]
    log = user(*submit).stdout
    assert "master-0 | quick and distributed" in log
    assert "train succeeded: finished at step 500" in log.splitlines()[-1]

    with user.start("board", "train", "--port=0") as board:
        url = board.expect(r"http://127\.0\.0\.1:\d+/")[0]

        def curves():
            return json.load(urllib.request.urlopen(f"{url}data/plugin/scalars/tags"))

        wait_until(lambda: "accuracy" in curves().get("eval", {}), "TensorBoard to load the run")
        board.process.send_signal(signal.SIGINT)
        assert board.finish() == 130

    user("pull", "train", "model")
    user("delete", "train")
    assert "--resume" in user.refused(*submit)
    user("pull", "train", "again")
    assert sorted(os.listdir(tmp_path / "again")) == sorted(os.listdir(tmp_path / "model"))
    user("delete", "train", "--with-output")
    wait_until(
        lambda: not namespace.list("pods") and not namespace.get("cm", "train-code"), "all to go"
    )

    (project / "train.py").write_text(script)
    command = [sys.executable, "infer.py", "--output_dir=../model"]
    inferred = subprocess.check_output(command, cwd=project, text=True).split()
    arms = [line[-1] for line in (project / "data/eval.csv").read_text().splitlines()[1:]]
    assert sum(a == b for a, b in zip(inferred, arms, strict=True)) > 0.9 * len(arms)


@pytest.mark.thorough
def test_watching_and_changing_a_job(namespace, user):
    job = ShellJob(namespace, **CLUSTER)
    job.running()
    assert user("logs", "job", "--role=ps").stdout == "ps-0     | qnd: step=1 steps=9 loss=0.5\n"
    job.wait(progress={"step": 1, "steps": 9, "loss": 0.5})
    assert user("list").stdout.splitlines()[1].split()[:5] == [
        "job",
        "Running",
        "3/3",
        "1/9",
        "0.5",
    ]
    everywhere = json.loads(user("list", "-A", "-o", "json").stdout)["items"]
    assert namespace.name in [each["metadata"]["namespace"] for each in everywhere]
    user("wait", "job", "--timeout=1s", code=3)

    with user.start("logs", "-f", "job", "--role=master") as logs:
        logs.expect("master-0 . qnd: step=1")
        user("suspend", "job")
        logs.expect("job is Suspended")
        user("scale", "job", "--workers=2")
        user("resume", "tfqndjob.tfqnd.dev/job")
        logs.expect("master-0 . qnd: step=1")
        assert len(job.running()) == 4
        job.exit("master-0", 3)
        assert logs.finish() == 1
    lines = [
        line.partition("| ")[2] for line in logs.output.splitlines() if line.startswith("master")
    ]
    assert lines == [lines[0], "stopping", lines[0], "last words"]

    assert "exited with code 3" in user("wait", "job", code=1).stdout
    assert user("status", "job").stdout.endswith("  last words\n")
    assert "has failed" in user.refused("resume", "job")
    assert user.refused("status", "jbo").endswith("did you mean job?")


def test_a_program_gets_the_same_arguments_from_kubectl_and_from_qnd_run(namespace, user, tmp_path):
    manifest = tmp_path / "job.yaml"
    text = f"""
        apiVersion: tfqnd.dev/v1
        kind: TFQndJob
        metadata: {{name: words}}
        spec:
          image: {namespace.cluster.busybox_image}
          injectFlags: no
          output: {{ephemeral: y}}
          command: [sh, -c, 'for word; do printf "[%s]\\n" "$word"; done', sh]
          env: [{{name: A, value: "$(B) a"}}, {{name: B, value: $(A) b}}]
          args: [1:30, 2026-01-01, "007", 1.2.3, 0x, "no",
            $(B), $$(B), $(C), "\\u00e9", '{{ }}', =, !!str 1]
    """
    manifest.write_bytes(text.replace("\n", "\r\n").encode("utf-16"))

    namespace.kubectl("apply", "--filename", manifest)
    local = user("run", manifest).stdout

    user("wait", "words")
    assert user("logs", "words").stdout.splitlines() == local.splitlines()[:-1]
    assert len(local.splitlines()) == 14


def test_a_sweep_is_followed_and_resumed(namespace, user, tmp_path):
    (tmp_path / "count.sh").write_text(
        'echo "$1" >>/output/runs; echo $(cat /output/runs); [ "$1" = --a=ok ]'
    )
    submit = [
        "submit",
        "count.sh",
        f"--image={namespace.cluster.busybox_image}",
        "--sweep=a=ok,bad",
        "-f",
    ]

    first = user(*submit, code=1)
    again = user(*submit, "--resume", code=1)

    assert "no --train_steps is given" in first.stderr
    assert "count-ok succeeded" in first.stdout
    assert "count-bad failed" in first.stdout
    assert "| --a=ok --a=ok\n" in again.stdout


@pytest.mark.thorough
def test_what_would_keep_a_job_pending_is_found_before_it_is_submitted(namespace, user, tmp_path):
    (tmp_path / "a.sh").write_text("true")
    classless = write_job(tmp_path, command=["true"], output={"storageClassName": "absent"})

    assert "no claim absent" in user.refused("submit", "a.sh", "--data=absent:/data")
    assert "no StorageClass absent" in user.refused("submit", classless)
    assert not namespace.list("qnd,pvc")
    assert not namespace.get("configmap", "a-code")

    namespace.create_claim("rows")
    submit = ["submit", "a.sh", "--data=rows:/data", "--workers=1", "--image=localhost/absent"]
    warnings = user(*submit, "--gpus=999").stderr
    assert "claim rows is ReadWriteOnce, so the 2 tasks that read it are kept on one" in warnings
    assert "asks for 999 of nvidia.com/gpu" in warnings
    assert "has not ended" in user.refused(*submit)
    assert "helper pod cannot run" in user.refused("push", ".", "rows", "--image=localhost/absent")
    wait_until(lambda: not namespace.list("pods", "tfqnd.dev/helper"), "the helper to go")


@pytest.mark.thorough
def test_the_charts_edit_role_is_enough_and_less_is_one_line(namespace, user, tmp_path):
    config = json.loads(namespace.kubectl("config", "view", "--raw", "--minify", "-o", "json"))
    config["users"][0]["user"] = {"token": namespace.kubectl("create", "token", "default").strip()}
    (tmp_path / "config").write_text(json.dumps(config))
    (tmp_path / "code").mkdir()
    (tmp_path / "code/a.sh").write_text("cp /data/* /output")
    (tmp_path / "data").mkdir()
    content = os.urandom(5_000_001)
    (tmp_path / "data" / ("\u00e9" * 80)).write_bytes(content)
    as_them = ["--kubeconfig", tmp_path / "config"]
    image = f"--image={namespace.cluster.busybox_image}"

    assert "no permission" in user.refused("list", *as_them)
    assert "you may not create tfqndjobs" in user.refused("submit", "code/a.sh", *as_them)

    account = f"--serviceaccount={namespace.name}:default"
    namespace.kubectl("create", "rolebinding", "them", "--clusterrole=qnd-operator-edit", account)
    user("push", "data", "rows", image, *as_them)
    user("submit", "code/a.sh", "--data=rows:/data", image, "--follow", *as_them)
    user("pull", "a", "back", *as_them)
    assert (tmp_path / "back" / ("\u00e9" * 80)).read_bytes() == content


@pytest.mark.thorough
def test_converted_jobs_are_accepted_and_plain_tensorflow_succeeds(namespace, user, tmp_path):
    converted = user("convert", ROOT / "tests/support/tfjobs.yaml").stdout
    assert len(namespace.apply(converted, "--dry-run=server").splitlines()) == 2

    container = {"name": "tensorflow", "image": namespace.cluster.trainer_image}
    pod = {"spec": {"containers": [container | {"command": ["python", "-c", PLAIN_TENSORFLOW]}]}}
    spec = {"tfReplicaSpecs": {"Worker": {"replicas": 2, "template": pod}}}
    tfjob = {"apiVersion": "kubeflow.org/v1", "kind": "TFJob", "metadata": {"name": "plain"}}
    (tmp_path / "tfjob.json").write_text(json.dumps(tfjob | {"spec": spec}))
    namespace.apply(user("convert", "tfjob.json").stdout)

    namespace.wait_for_job("plain", "Succeeded", timeout=300)
    assert "total 3.0" in namespace.logs("plain-worker-0")
