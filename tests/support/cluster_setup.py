"""Finds or starts the test cluster once per run, however many xdist workers ask for it."""

import contextlib
import dataclasses
import fcntl
import json
import os
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from cluster import CLUSTER_SCRIPT, ROOT, Cluster, CommandError, among_nodes, environment, run

# A folder that all processes of one pytest run share.
RUN_FOLDER = pytest.StashKey[Path]()
GPU = "nvidia.com/gpu"
FAKE_GPUS = "64"
PUBLIC_BUSYBOX = "busybox:1.37"


class NoClusterError(Exception):
    pass


@contextlib.contextmanager
def locked(path, mode=fcntl.LOCK_EX):
    with path.open("a") as file:
        fcntl.flock(file, mode)
        yield


@contextlib.contextmanager
def turn(folder, *, exclusive):
    """Share the cluster with other tests, or have it alone."""
    with contextlib.ExitStack() as stack:
        # Whoever waits holds the gate, so that a stream of sharers cannot starve it.
        with locked(folder / "gate.lock"):
            mode = fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH
            stack.enter_context(locked(folder / "use.lock", mode))
        yield


def shared_cluster(folder):
    ready, failure = folder / "cluster.json", folder / "failure.txt"
    with locked(folder / "setup.lock"):
        if failure.exists():
            pytest.fail(f"the cluster's set-up failed:\n{failure.read_text()}", pytrace=False)
        if not ready.exists():
            try:
                ready.write_text(json.dumps(dataclasses.asdict(set_up(folder))))
            except (CommandError, subprocess.TimeoutExpired) as error:
                failure.write_text(str(error))
                raise
    return Cluster(**json.loads(ready.read_text()))


def tear_down(folder):
    """Stop the cluster if this run started it."""
    command = folder / "down.json"
    if command.exists():
        run(*json.loads(command.read_text()))


def set_up(folder):
    provider, kubeconfig, image_options = find_cluster(folder)
    if os.environ.get("QND_E2E_REGISTRY") and provider != "kind":
        image_options = [*push_options(provider), f"--tag=e2e-{uuid.uuid4().hex[:8]}"]
    command = [sys.executable, ROOT / "scripts" / "images.py", "--for-tests", *image_options]
    built = run(*command, env=environment() | {"KUBECONFIG": kubeconfig}, timeout=1800)
    (operator, fingerprint), (trainer, _), (own, _) = map(str.split, built.splitlines())
    cluster = Cluster(
        kubeconfig=kubeconfig,
        provider=provider,
        busybox_image="localhost/qnd-busybox:1" if provider == "local" else PUBLIC_BUSYBOX,
        trainer_image=trainer,
        own_image=own,
        nodes=[],
        values={
            "images": {
                "registry": operator.rpartition("/")[0],
                "tag": operator.rpartition(":")[2],
                # The GPUs are fake, so CUDA would only make the build slow.
                "trainerGpu": {"name": "qnd-trainer"},
            },
            "operator": {
                # A rebuilt image keeps its tag; this restarts the operator on it.
                "podAnnotations": {"tfqnd.dev/fingerprint": fingerprint},
                # Its share of two cores that TensorFlow fills must be enough to renew the Lease.
                "resources": {"requests": {"cpu": "200m"}},
            },
        },
    )
    nodes = json.loads(cluster.kubectl("get", "nodes", "--output=json"))["items"]
    # Not those that a test made up, which have no kubelet.
    nodes = [node for node in nodes if "capacity" in node["status"]]
    cluster.nodes.extend(node["metadata"]["name"] for node in nodes)
    if provider == "local":
        cluster.values["operator"]["affinity"] = among_nodes(cluster.nodes[:1])
    advertise_gpus(cluster, nodes)
    cluster.install_chart()
    return cluster


def push_options(provider):
    options = ["--push", f"--registry={os.environ['QND_E2E_REGISTRY']}"]
    if provider == "local":  # As --local builds them.
        options += ["--builder=buildah", "--base-image=localhost/qnd-base:bookworm"]
    return options


def find_cluster(folder):
    """The provider, the kubeconfig, and the options that get the images there with no registry."""
    local = run(CLUSTER_SCRIPT, "kubeconfig") if succeeds(CLUSTER_SCRIPT, "kubeconfig") else ""
    local = local.strip()
    given = os.environ.get("QND_E2E_KUBECONFIG")
    if given and given != local:
        if not os.environ.get("QND_E2E_REGISTRY"):
            raise CommandError("QND_E2E_KUBECONFIG needs QND_E2E_REGISTRY, to push the images to")
        return "given", str(Path(given).resolve()), []
    if local:
        run(CLUSTER_SCRIPT, "up")  # A run that was killed may have left a node off.
        return "local", local, ["--local"]

    if shutil.which("kind", path=environment()["PATH"]) and succeeds("docker", "info"):
        name, kubeconfig = f"qnd-e2e-{os.getpid()}", str(folder / "kubeconfig")
        options = [f"--name={name}", f"--kubeconfig={kubeconfig}"]
        (folder / "down.json").write_text(json.dumps(["kind", "delete", "cluster", *options]))
        run("kind", "create", "cluster", *options, "--wait=5m")
        return "kind", kubeconfig, [f"--kind={name}"]

    if obstacle := run(CLUSTER_SCRIPT, "check", check=False).strip():
        raise NoClusterError(
            f"no cluster: install kind and Docker, or set QND_E2E_KUBECONFIG ({obstacle})"
        )
    (folder / "down.json").write_text(json.dumps([str(CLUSTER_SCRIPT), "down"]))
    run(CLUSTER_SCRIPT, "up")
    return "local", run(CLUSTER_SCRIPT, "kubeconfig").strip(), ["--local"]


def advertise_gpus(cluster, nodes):
    if not any(node["status"]["capacity"].get(GPU, "0") != "0" for node in nodes):
        patch = json.dumps({"status": {"capacity": {GPU: FAKE_GPUS}}})
        name = nodes[-1]["metadata"]["name"]
        cluster.kubectl("patch", "node", name, "--subresource=status", "--type=merge", "-p", patch)


def succeeds(*command):
    try:
        run(*command)
    except (CommandError, FileNotFoundError):
        return False
    return True
