"""Logs that outlive their pods, with shell scripts in the trainer's image."""

import re
import signal

import pytest

import qnd_client
from cluster import on_node, wait_until
from command import User

# Counts until it finds something to do in /tmp/do. The number tells the pods apart.
COUNTING = """me=$(date +%N); n=0
until [ -e /tmp/do ]; do n=$((n + 1)); echo "$me $n"; sleep 0.05; done
echo "$me $((n + 1)) is its last"; . /tmp/do"""
HOG = "exec python -c 'kept = [bytes([1]) * 2**24 for _ in range(100)]'"
# As a kernel with cgroup v2 does when the container runs out of memory.
KILL_ALL = "sleep 0.2; kill -9 $PPID $$"


def tell(namespace, task, script):
    def is_counting():
        text = namespace.kubectl("logs", f"job-{task}", check=False)
        return re.search(r"(?m)^\d+ 3$", text) and "its last" not in text

    wait_until(is_counting, f"{task} to count")
    words = "sh", "-c", 'echo "$0" >/tmp/next; mv /tmp/next /tmp/do', script
    namespace.kubectl("exec", f"job-{task}", "--", *words, check=False)


def pods_in(log, task):
    """Whether each has shown its last line. None may have lost or doubled a line."""
    found = {}
    for me, number, last in re.findall(rf"(?m)^{task} +\| (\d+) (\d+)( is its last)?$", log):
        found.setdefault(me, []).append((int(number), bool(last)))
    for lines in found.values():
        assert [number for number, _ in lines] == list(range(1, len(lines) + 1)), log
    return [lines[-1][1] for lines in found.values()]


def apply(namespace, **spec):
    limits = {"resources": {"limits": {"memory": "200Mi"}}}
    master, worker = ({"template": on_node(node)} for node in namespace.cluster.nodes[-2:])
    namespace.apply_job(
        "job",
        command=["sh", "-c", COUNTING.replace("$$", "$$$$").replace("$(", "$$(")],
        injectFlags=False,
        master=master | limits,
        worker=worker | limits | {"replicas": 1},
        runPolicy={"restartPolicy": "OnFailure", "cleanPodPolicy": "All"},
        **spec,
    )


def wait_for_attempt(namespace, number):
    def is_running():
        status = namespace.status("job")
        return (status.get("attempt"), status.get("phase")) == (number, "Running")

    wait_until(is_running, f"attempt {number}")


@pytest.mark.thorough
def test_a_worker_without_the_claim_leaves_its_last_lines_however_it_ends(namespace, tmp_path):
    user = User(namespace, tmp_path)
    apply(namespace)

    with user.start("logs", "-f", "job") as early:
        tell(namespace, "worker-0", HOG)
        wait_for_attempt(namespace, 2)
        assert namespace.status("job")["lastFailure"]["reason"] == "OOMKilled"
        with user.start("logs", "-f", "job") as late:
            late.expect("its last")
            meanwhile = user("logs", "job").stdout
            tell(namespace, "worker-0", KILL_ALL)
            wait_for_attempt(namespace, 3)
            tell(namespace, "worker-0", "exit 0")
            tell(namespace, "master-0", "exit 0")
            assert (late.finish(), early.finish()) == (0, 0)
    wait_until(lambda: not namespace.pods("job"), "the pods to go")
    without_pods = user("logs", "job").stdout
    user("delete", "job")

    assert pods_in(meanwhile, "worker-0") == [True, False]
    for name, log in {"early": early.output, "late": late.output, "kept": without_pods}.items():
        assert pods_in(log, "worker-0") == [True] * 3, f"{name}: {re.findall('.*its last', log)}"
        assert pods_in(log, "master-0") == [False, False, True], name
    assert user("logs", "job").stdout == without_pods
    assert user("logs", "job", "--role=worker", "--tail=1").stdout.endswith(" is its last\n")


@pytest.mark.thorough
def test_a_follower_that_is_slower_than_the_restarts_shows_each_attempt_once_and_in_order(
    namespace, tmp_path
):
    def hold_master(*finalizers):
        namespace.patch("pod", "job-master-0", {"metadata": {"finalizers": finalizers}})

    def fail_worker():
        tell(namespace, "worker-0", "sleep 0.2; exit 1")

    last_line = r"^worker-0 .* is its last"
    apply(namespace)
    wait_for_attempt(namespace, 1)
    hold_master("tfqnd.dev/test")
    fail_worker()
    wait_until(lambda: namespace.status("job")["attempt"] == 2, "the first attempt to end")

    with User(namespace, tmp_path).start("logs", "-f", "job") as follower:
        # It has seen the first master's pod, whose name is another's when it goes on.
        wait_until(lambda: "qnd-files" in namespace.kubectl("get", "events"), "a helper pod")
        follower.process.send_signal(signal.SIGSTOP)
        hold_master()
        wait_for_attempt(namespace, 2)
        follower.process.send_signal(signal.SIGCONT)
        follower.expect(last_line)
        fail_worker()
        follower.expect(last_line)
        # It sees nothing of the third attempt.
        follower.process.send_signal(signal.SIGSTOP)
        wait_for_attempt(namespace, 3)
        fail_worker()
        wait_for_attempt(namespace, 4)
        follower.process.send_signal(signal.SIGCONT)
        follower.expect(r"master-0 +\| \d+ 1$")
        tell(namespace, "master-0", "exit 0")
        assert follower.finish() == 0

    assert pods_in(follower.output, "master-0") == [False, False, False, True]
    assert pods_in(follower.output, "worker-0") == [True, True, True, False]


@pytest.mark.thorough
def test_logs_in_a_store_outlive_the_job(namespace, store, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    login = {"kubeconfig": namespace.cluster.kubeconfig, "namespace": namespace.name}
    apply(namespace, output={"url": f"{store.url}/run"}, envFrom=[{"secretRef": {"name": "s3"}}])
    job = qnd_client.get("job", **login)

    tell(namespace, "master-0", HOG)
    wait_for_attempt(namespace, 2)
    tell(namespace, "master-0", "exit 0")
    assert job.wait(120).phase == "Succeeded"
    wait_until(lambda: not namespace.pods("job"), "the pods to go")
    log = job.logs()
    job.delete()

    assert (pods_in(log, "master-0"), pods_in(log, "worker-0")) == ([True] * 2, [False] * 2)
    # The job's own Secret is no longer known.
    for name, value in store.variables.items():
        monkeypatch.setenv(name, value)
    assert qnd_client.logs(f"{store.url}/run") == log
