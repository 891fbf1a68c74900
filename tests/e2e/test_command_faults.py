"""The `qnd` command when it is interrupted, loses its connections or meets a strict cluster."""

import os
import signal

import pytest

from balancer import Balancer
from cluster import wait_until
from command import User
from shell_jobs import ShellJob

HELPERS = "tfqnd.dev/helper"
SIZE = 24 * 2**20
# Each second it saves as the trainer does, and keeps only the newest checkpoint.
SAVING = """
    cd /output; head -c 24000000 /dev/urandom >best; ln best last; step=0
    while :; do
        for name in model.ckpt-$step.data-00000-of-00001 model.ckpt-$step.index checkpoint; do
            echo $step >unfinished-$name; mv unfinished-$name $name
        done
        rm -f model.ckpt-$((step - 1)).*; echo saved; step=$((step + 1)); sleep 1
    done
"""


@pytest.fixture
def balancer(namespace, tmp_path):
    with Balancer(namespace, tmp_path) as balancer:
        yield balancer


@pytest.fixture
def user(namespace, tmp_path, balancer):
    return User(namespace, tmp_path, KUBECONFIG=str(balancer.kubeconfig), QND_SILENCE_SECONDS="4")


def write_data(folder, content):
    (folder / "data").mkdir(exist_ok=True)
    (folder / "data/big").write_bytes(content)


def reader_of(namespace, claim):
    """A running job that has the claim, and a function that looks into it."""
    job = ShellJob(namespace, data=[{"claimName": claim, "mountPath": "/data"}])
    job.running()
    return lambda script: namespace.kubectl("exec", "job-master-0", "--", "sh", "-c", script)


@pytest.mark.thorough
def test_an_interrupted_push_leaves_the_old_file_and_no_pod(namespace, user, balancer, tmp_path):
    push = ["push", "data", "rows", f"--image={namespace.cluster.busybox_image}"]
    write_data(tmp_path, b"old")
    user(*push)
    look = reader_of(namespace, "rows")
    write_data(tmp_path, bytes(SIZE))

    for number, code in [(signal.SIGHUP, 129), (signal.SIGKILL, -9)]:
        balancer.lose_after(SIZE // 3)
        with User(namespace, tmp_path, KUBECONFIG=str(balancer.kubeconfig)).start(*push) as cut:
            wait_until(balancer.has_lost.is_set, "the upload to be under way")
            assert ".qnd-push-" in look("ls -A /data")
            cut.process.send_signal(number)
            assert cut.finish() == code
        # Sooner than it would end by itself.
        wait_until(lambda: not namespace.list("pods", HELPERS), "the helper to go", timeout=100)
        assert look("ls -A /data; cat /data/big") == "big\nold"

    balancer.lose_after(SIZE // 3)
    assert "trying again" in user(*push).stderr
    assert look("ls -A /data; wc -c </data/big").split() == ["big", str(SIZE)]


@pytest.mark.thorough
def test_a_helper_that_has_lost_its_command_ends_and_is_swept(namespace, user, balancer, tmp_path):
    image = f"--image={namespace.cluster.busybox_image}"
    write_data(tmp_path, bytes(SIZE))
    balancer.lose_after(SIZE // 3)
    with user.start("push", "data", "rows", image) as push:
        wait_until(balancer.has_lost.is_set, "the upload to be under way")
        balancer.is_down = True
        balancer.forget()
        assert push.finish() == 2
    assert "push again" in push.output.splitlines()[-1]
    (helper,) = namespace.list("pods", HELPERS)
    namespace.wait_for_pod(helper["metadata"]["name"], "Succeeded")

    User(namespace, tmp_path)("push", "data", "rows", image)

    assert not namespace.get("pod", helper["metadata"]["name"])


@pytest.mark.thorough
def test_a_pull_from_a_job_that_saves_each_second(namespace, user, balancer, tmp_path):
    tolerant = {"spec": {"tolerations": [{"key": "gpus", "operator": "Exists"}]}}
    job = ShellJob(namespace, script=SAVING, output={}, template=tolerant)
    job.running()
    wait_until(lambda: "saved" in namespace.logs("job-master-0"), "a checkpoint")
    # Many saves go by before the pull has found that out.
    balancer.lose_after(SIZE // 3)

    with user.start("pull", "job", "model") as pull:
        (helper,) = wait_until(lambda: namespace.list("pods", HELPERS), "the helper")
        assert pull.finish() == 0

    assert "trying again" in pull.output
    files = {path.name: path.read_bytes() for path in (tmp_path / "model").iterdir()}
    step = int(files["checkpoint"])
    for suffix in ("index", "data-00000-of-00001"):
        assert int(files[f"model.ckpt-{step}.{suffix}"]) == step
    assert (len(files["best"]), files["best"] == files["last"]) == (24_000_000, True)
    assert helper["spec"]["nodeName"] == job.pods()["master-0"]["spec"]["nodeName"]
    assert tolerant["spec"]["tolerations"][0] in helper["spec"]["tolerations"]
    assert helper["metadata"]["labels"]["sidecar.istio.io/inject"] == "false"


@pytest.mark.thorough
def test_following_outlives_silent_connections_long_lines_and_odd_bytes(namespace, user, balancer):
    job = ShellJob(namespace)

    def say(script):
        job.shell("master-0", f"({script}) >/output/new; mv /output/new /output/say")

    with user.start("logs", "-f", "job") as logs, user.start("wait", "job") as wait:
        logs.expect("qnd: step=1")
        wait.expect("job is Running")
        balancer.forget()
        say(r"printf 'caf\351\n'; head -c 1048576 /dev/zero | tr '\0' x; echo; seq 500")
        logs.expect(r"\| 500$")
        balancer.forget()
        job.exit("master-0", 3)
        assert (logs.finish(), wait.finish()) == (1, 1)

    lines = [line[11:] for line in logs.output.splitlines() if line.startswith("master-0 | ")]
    assert lines[1:] == ["caf\ufffd", "x" * 2**20, *map(str, range(1, 501)), "last words"]
    for output in (logs.output, wait.output):
        assert "exited with code 3: last words" in output.splitlines()[-1]


@pytest.fixture
def like_openshift(namespace):
    """The namespace refuses a fixed user or group, in OpenShift's words."""
    fixed = " || ".join(f"has(object.spec.securityContext.{f})" for f in ("runAsUser", "fsGroup"))
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"]}
    message = "unable to validate against any security context constraint"
    only_here = {"matchLabels": {"kubernetes.io/metadata.name": namespace.name}}
    specs = {
        "ValidatingAdmissionPolicy": {
            "matchConstraints": {
                "resourceRules": [rule | {"resources": ["pods"]}],
                "namespaceSelector": only_here,
            },
            "validations": [
                {"expression": f"!({fixed})", "reason": "Forbidden", "message": message}
            ],
        },
        "ValidatingAdmissionPolicyBinding": {
            "policyName": namespace.name,
            "validationActions": ["Deny"],
        },
    }
    for kind, spec in specs.items():
        head = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind}
        namespace.apply(head | {"metadata": {"name": namespace.name}, "spec": spec})
    probe = ["run", "a", "--image=a", "--dry-run=server"]
    probe += ['--overrides={"spec": {"securityContext": {"fsGroup": 1}}}']
    wait_until(lambda: message in namespace.kubectl(*probe, check=False), "the policy to hold")
    yield
    namespace.kubectl("delete", ",".join(specs), namespace.name)


@pytest.mark.usefixtures("like_openshift")
def test_the_helper_leaves_its_user_to_a_cluster_that_insists(namespace, user, tmp_path):
    label = "pod-security.kubernetes.io/enforce=restricted"
    namespace.kubectl("label", "namespace", namespace.name, label)
    write_data(tmp_path, os.urandom(10))

    assert "pushed 1 files" in user("push", "data", "rows").stdout
