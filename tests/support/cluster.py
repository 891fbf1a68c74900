"""A cluster with the chart installed, and a namespace in it, as tests drive them: by kubectl."""

import contextlib
import json
import os
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).resolve().parents[2]
CHART = ROOT / "charts" / "qnd-operator"
CLUSTER_SCRIPT = ROOT / "scripts" / "cluster.sh"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "qnd"
TOOLS = Path(os.environ.get("QND_TOOLS") or CACHE / "tools") / "bin"
RELEASE = "qnd"
OPERATOR = "deployment/qnd-operator"
OPERATOR_NAMESPACE = "qnd-system"
# Generous, since TensorFlow may be hogging the cores; a passing test never waits it out.
TIMEOUT = 120
# Tests poll with kubectl, which spends 40% of its start on collecting garbage and on idle threads.
SHORT_LIVED_GO = {"GOGC": "off", "GOMEMLIMIT": "512MiB", "GOMAXPROCS": "1"}


class CommandError(Exception):
    """A program failed. The message holds what it printed."""


def environment():
    return {**os.environ, "PATH": f"{TOOLS}{os.pathsep}{os.environ['PATH']}"}


def run(*command, env=None, stdin=None, check=True, timeout=600):
    """The program's standard output. With check=False, its errors too, whatever its exit code."""
    words = [str(word) for word in command]
    result = subprocess.run(
        words,
        env=env or environment(),
        input=stdin or "",
        capture_output=True,
        text=True,
        errors="replace",
        timeout=timeout,
    )
    if check and result.returncode:
        raise CommandError(f"{' '.join(words)}\n{result.stdout}{result.stderr}")
    return result.stdout if check else result.stdout + result.stderr


def wait_until(condition, what, *, timeout=TIMEOUT):
    """Poll until the condition returns something true, and return that."""
    __tracebackhide__ = True
    started = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - started
        assert waited < timeout, f"waited {timeout} s for {what}"
        # Each look starts kubectl, and so takes CPU from the pods that it is waiting for.
        time.sleep(min(max(0.25, waited / 10), 2))
    return result


def on_node(name):
    """A pod template, for a job or a role, that runs on this node."""
    return {"spec": {"nodeSelector": {"kubernetes.io/hostname": name}}}


def preferring(node):
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    rule = {
        "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": term}]
    }
    return {"template": {"spec": {"affinity": {"nodeAffinity": rule}}}}


def among_nodes(names):
    """An affinity for any of these nodes."""
    among = {"key": "kubernetes.io/hostname", "operator": "In", "values": names}
    terms = {"nodeSelectorTerms": [{"matchExpressions": [among]}]}
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}}


@dataclass(frozen=True, kw_only=True)
class Cluster:
    kubeconfig: str
    provider: str  # "local" (scripts/cluster.sh), "kind" or "given"
    busybox_image: str
    trainer_image: str
    own_image: str  # the oldest supported TensorFlow, and no qnd
    nodes: list  # their names
    values: dict  # what the chart was installed with

    @property
    def env(self):
        """The environment in which a program reaches this cluster and no other."""
        env = {**environment(), "KUBECONFIG": self.kubeconfig}
        if self.provider == "local":
            env = {name: value for name, value in env.items() if "_proxy" not in name.lower()}
        return {name: value for name, value in env.items() if not name.startswith("HELM_KUBE")}

    @property
    def system(self):
        """The operator's namespace."""
        return Namespace(self, OPERATOR_NAMESPACE)

    @property
    def spare_nodes(self):
        """Those that a test may take away. The first has the control plane and the operator."""
        return self.nodes[1:]

    def kubectl(self, *arguments, **options):
        return run("kubectl", *arguments, env=self.env | SHORT_LIVED_GO, **options)

    def helm(self, *arguments, **options):
        return run("helm", *arguments, env=self.env | SHORT_LIVED_GO, **options)

    def install_chart(self, *arguments):
        """Install or upgrade. `arguments` go to helm; a call without any undoes them."""
        command = ["upgrade", "--install", RELEASE, CHART, "--namespace", OPERATOR_NAMESPACE]
        command += ["--create-namespace", "--reset-values", "--values=-"]
        self.helm(*command, *arguments, stdin=json.dumps(self.values))
        self.wait_for_operator()

    def uninstall_chart(self):
        self.helm("uninstall", RELEASE, "--namespace", OPERATOR_NAMESPACE)
        wait_until(lambda: not self.system.list("pods"), "the operator to end")

    def wait_for_operator(self):
        try:
            self.system.kubectl("rollout", "status", OPERATOR, f"--timeout={TIMEOUT}s")
        except CommandError as error:
            raise CommandError(f"{error}\n{self.system.describe()}") from None
        wait_until(self.active_operator, "a replica of the operator to act")

    def lease_holder(self):
        """The name of the pod that the Lease names, if any."""
        lease = self.system.get("lease", "qnd-operator") or {"spec": {}}
        return lease["spec"].get("holderIdentity", "").partition("_")[0]

    def active_operator(self):
        """The pod of the replica that acts, or None."""
        holder = self.lease_holder()
        return self.system.get("pod", holder) if holder else None

    def operator_log(self, *arguments):
        """Of all replicas."""
        selector = "--selector=app.kubernetes.io/name=qnd-operator"
        return self.system.kubectl("logs", selector, "--tail=-1", *arguments, check=False)

    def operator_get(self, path):
        """Fetch /metrics, /healthz or /readyz from the replica that acts."""
        name = self.lease_holder()
        url = f"/api/v1/namespaces/{OPERATOR_NAMESPACE}/pods/{name}:8080/proxy{path}"
        return self.kubectl("get", "--raw", url)

    @contextlib.contextmanager
    def operator_stopped(self):
        """For exclusive tests."""
        replicas = self.system.get(*OPERATOR.split("/"))["spec"]["replicas"]
        self.system.kubectl("scale", OPERATOR, "--replicas=0")
        try:
            wait_until(lambda: not self.system.list("pods"), "the operator to end")
            yield
        finally:
            self.system.kubectl("scale", OPERATOR, f"--replicas={replicas}")
            self.wait_for_operator()

    def api_server_stopped(self):
        """For exclusive tests."""
        return self._fault("stop-api", "start-api")

    def node_off(self, name):
        """For exclusive tests. The node and its pods end unannounced. After, it is Ready again."""
        return self._fault("power-off", "power-on", name.removeprefix("node-"))

    def node_unplugged(self, name):
        """For exclusive tests. The node's pods run on, unheard. After, it is Ready again."""
        return self._fault("unplug", "plug", name.removeprefix("node-"))

    @contextlib.contextmanager
    def _fault(self, cause, cure, *arguments):
        if self.provider != "local":
            pytest.skip(f"only scripts/cluster.sh can {cause}")
        run(CLUSTER_SCRIPT, cause, *arguments)
        try:
            yield
        finally:
            run(CLUSTER_SCRIPT, cure, *arguments)


@dataclass(frozen=True)
class Namespace:
    cluster: Cluster
    name: str

    def kubectl(self, *arguments, **options):
        return self.cluster.kubectl("--namespace", self.name, *arguments, **options)

    def apply(self, manifest, *arguments):
        """Apply a dict, YAML text or a Path."""
        if isinstance(manifest, Path):
            manifest = manifest.read_text()
        text = manifest if isinstance(manifest, str) else json.dumps(manifest)
        return self.kubectl("apply", "--filename=-", *arguments, stdin=text)

    def apply_job(self, name, **spec):
        job = {"apiVersion": "tfqnd.dev/v1", "kind": "TFQndJob", "metadata": {"name": name}}
        return self.apply({**job, "spec": spec})

    def apply_shell_job(self, name, script, **spec):
        """A job whose tasks run a busybox script, with no flags and no output claim."""
        defaults = {
            "image": self.cluster.busybox_image,
            "command": ["sh", "-c", script],
            "injectFlags": False,
            "output": {"ephemeral": True},
        }
        return self.apply_job(name, **defaults | spec)

    def patch(self, kind, name, patch):
        self.kubectl("patch", kind, name, "--type=merge", "--patch", json.dumps(patch))

    def evict(self, pod):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        path = f"/api/v1/namespaces/{self.name}/pods/{pod}/eviction"
        self.kubectl("create", "--raw", path, "--filename=-", stdin=json.dumps(eviction))

    def get(self, kind, name):
        """The object, or None."""
        text = self.kubectl("get", kind, name, "--ignore-not-found", "--output=json")
        return json.loads(text) if text else None

    def list(self, kind, selector=""):
        text = self.kubectl("get", kind, f"--selector={selector}", "--output=json")
        return json.loads(text)["items"]

    def pods(self, job):
        """The job's pods by name."""
        return {pod["metadata"]["name"]: pod for pod in self.list("pods", f"tfqnd.dev/job={job}")}

    def status(self, job):
        return (self.get("qnd", job) or {}).get("status", {})

    def logs(self, pod, *arguments):
        return self.kubectl("logs", pod, *arguments)

    def wait_for_job(self, job, phase, *, timeout=TIMEOUT):
        """The job's status once it is in the phase. Fails at once if the job ends otherwise.

        The time counts from its last step, since a busy machine trains slowly.
        """
        steps = [None]

        def reached():
            status = self.status(job)
            steps.append(status.get("progress", {}).get("step"))
            if status.get("phase") == phase:
                return status
            assert status.get("phase") not in ("Succeeded", "Failed"), f"{job} ended: {status}"
            return None

        def has_moved():
            return reached() or steps[-1] != steps[-2]

        while (
            status := wait_until(has_moved, f"job {job} to be {phase}", timeout=timeout)
        ) is True:
            pass
        return status

    def wait_for_pod(self, pod, phase, *, timeout=TIMEOUT):
        def reached():
            found = self.get("pod", pod)
            return found if found and found["status"].get("phase") == phase else None

        return wait_until(reached, f"pod {pod} to be {phase}", timeout=timeout)

    @contextlib.contextmanager
    def claim_mounted(self, claim):
        """Yield the name of a busybox pod that has the claim at /volume, for exec and cp."""
        name = f"mount-{claim}"
        container = {
            "name": "shell",
            "image": self.cluster.busybox_image,
            "command": ["sh", "-c", "trap exit TERM; sleep 3600 & wait"],
            "volumeMounts": [{"name": "volume", "mountPath": "/volume"}],
            "securityContext": {
                "allowPrivilegeEscalation": False,
                "capabilities": {"drop": ["ALL"]},
            },
        }
        spec = {
            "containers": [container],
            "volumes": [{"name": "volume", "persistentVolumeClaim": {"claimName": claim}}],
            "securityContext": {
                "runAsNonRoot": True,
                "runAsUser": 1000,
                "fsGroup": 1000,
                "seccompProfile": {"type": "RuntimeDefault"},
            },
        }
        self.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec})
        self.wait_for_pod(name, "Running")
        yield name
        self.kubectl("delete", "pod", name)

    def create_claim(self, claim, folder=None, *, shared=False):
        """Make a claim with a copy of the folder's files. Only a shared one is on every node."""
        spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
        if shared:
            spec |= {"accessModes": ["ReadWriteMany"], "storageClassName": "shared"}
        kind = {"apiVersion": "v1", "kind": "PersistentVolumeClaim"}
        self.apply({**kind, "metadata": {"name": claim}, "spec": spec})
        if folder is not None:
            with self.claim_mounted(claim) as pod:
                for path in sorted(folder.iterdir()):
                    self.kubectl("cp", path, f"{pod}:/volume/{path.name}")

    def download_claim(self, claim, folder):
        with self.claim_mounted(claim) as pod:
            self.kubectl("cp", f"{pod}:/volume", folder)

    def describe(self):
        """What someone who debugs a failed test would ask for first."""
        parts = [
            self.kubectl("get", "pods,persistentvolumeclaims", "--output=wide", check=False),
            self.kubectl("events", check=False),
        ]
        with contextlib.suppress(CommandError):
            for pod in self.list("pods"):
                name = pod["metadata"]["name"]
                log = self.kubectl("logs", name, "--all-containers", "--tail=40", check=False)
                parts.append(f"log of {name}:\n{log}")
            for job in self.list("qnd"):
                parts.append(yaml.safe_dump({job["metadata"]["name"]: job.get("status")}))
        return "\n".join(parts)
