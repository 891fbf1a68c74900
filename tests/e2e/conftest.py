"""Fixtures for tests on a real cluster; CONTRIBUTING.md says which cluster that is."""

import os
import re
import uuid

import pytest

import cluster_setup
from cluster import Namespace, on_node, wait_until
from store import BUCKET, SERVER_VARIABLES, Store, server_program
from training import free_ports

NAMESPACES = pytest.StashKey[list[Namespace]]()


@pytest.fixture(scope="session")
def _installed_cluster(pytestconfig):
    try:
        return cluster_setup.shared_cluster(pytestconfig.stash[cluster_setup.RUN_FOLDER])
    except cluster_setup.NoClusterError as error:
        pytest.skip(str(error))


@pytest.fixture
def cluster(_installed_cluster, request):
    """The cluster, with the chart installed. An exclusive test may leave the chart in any state."""
    exclusive = request.node.get_closest_marker("exclusive") is not None
    with cluster_setup.turn(request.config.stash[cluster_setup.RUN_FOLDER], exclusive=exclusive):
        yield _installed_cluster
        if exclusive:
            _installed_cluster.install_chart()


@pytest.fixture
def make_namespace(cluster, request):
    """Makes namespaces that are deleted after the test."""
    made = request.node.stash[NAMESPACES] = []

    def make():
        words = re.sub("[^a-z0-9]+", "-", request.node.name.lower())[:30].strip("-")
        namespace = Namespace(cluster, f"{words}-{uuid.uuid4().hex[:6]}")
        cluster.kubectl("create", "namespace", namespace.name)
        made.append(namespace)
        wait_until(lambda: namespace.get("serviceaccount", "default"), "the service account")
        return namespace

    yield make
    for namespace in made:
        # A namespace starts to empty only 5 s after its deletion; the next test needs the room.
        namespace.kubectl("delete", "qnd", "--all", "--wait=false", check=False)
        cluster.kubectl("delete", "namespace", namespace.name, "--wait=false")
        namespace.kubectl("delete", "pods", "--all", "--now", "--wait=false", check=False)


@pytest.fixture
def namespace(make_namespace):
    return make_namespace()


@pytest.fixture
def store(namespace, cluster, monkeypatch):
    """On the first node's own address, which has no route out. Its keys are in the Secret `s3`."""
    if cluster.provider != "local":
        pytest.skip("only the nodes of scripts/cluster.sh can run this machine's programs")
    (port,) = free_ports(1)
    container = {
        "name": "store",
        "image": cluster.trainer_image,
        "command": [
            "sh",
            "-c",
            f"mkdir -p /tmp/s/{BUCKET}; exec /minio server --address=:{port} /tmp/s",
        ],
        "env": [{"name": name, "value": value} for name, value in SERVER_VARIABLES.items()],
        "volumeMounts": [{"name": "program", "mountPath": "/minio"}],
        "readinessProbe": {
            "httpGet": {"port": port, "path": "/minio/health/cluster"},
            "periodSeconds": 1,
        },
    }
    spec = on_node(cluster.nodes[0])["spec"] | {
        "hostNetwork": True,
        "containers": [container],
        "volumes": [{"name": "program", "hostPath": {"path": server_program()}}],
    }
    namespace.apply(
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "store"}, "spec": spec}
    )
    namespace.kubectl("wait", "pod/store", "--for=condition=Ready", "--timeout=120s")
    made = Store(f"http://{namespace.get('pod', 'store')['status']['hostIP']}:{port}")
    keys = {name: value for name, value in made.variables.items() if name.startswith("AWS_")}
    namespace.apply(
        {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "s3"}, "stringData": keys}
    )
    for name in keys:  # So the command must find them in the Secret.
        monkeypatch.delenv(name)
    return made


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and not hasattr(report, "wasxfail") and os.environ.get("CI") == "true":
        report.outcome = "failed"
        report.longrepr = f"CI must run every cluster test. {report.longrepr[2]}"
    elif report.failed and call.when != "teardown" and (made := item.stash.get(NAMESPACES, [])):
        report.sections += [(f"namespace {each.name}", each.describe()) for each in made]
        report.sections.append(("operator log", made[0].cluster.operator_log("--tail=60")))
    return report
