"""Which claim a push makes, where a helper pod runs, and what is said of missing GPUs."""

import pytest

from qnd_api.errors import Error
from qnd_api.spec import JobSpec
from qnd_client.cluster.storage_classes import NewClaim, choose
from qnd_client.submission.preflight import lacking_gpus
from qnd_client.transfer.helper_pod_spec import Mount, placement

DEFAULT = {"storageclass.kubernetes.io/is-default-class": "true"}


def kind(name, provisioner, annotations=None, **parameters):
    metadata = {"name": name, "annotations": annotations or {}, "creationTimestamp": ""}
    return {"metadata": metadata, "provisioner": provisioner, "parameters": parameters}


AKS = [
    kind("azurefile-premium", "file.csi.azure.com"),
    kind("azurefile", "file.csi.azure.com"),
    kind("default", "disk.csi.azure.com", DEFAULT),
]
GKE = [
    kind("standard-rwo", "pd.csi.storage.gke.io", DEFAULT),
    kind("standard-rwx", "filestore.csi.storage.gke.io"),
]
EKS = [kind("gp3", "ebs.csi.aws.com", DEFAULT)]


@pytest.mark.parametrize(
    ("classes", "wish", "chosen"),
    [
        (AKS, {}, ("azurefile", True)),
        (AKS, {"storage_class": "default"}, ("default", False)),
        (GKE, {}, (None, False)),
        (GKE, {"is_shared": True}, ("standard-rwx", True)),
        (GKE, {"storage_class": "standard-rwx"}, ("standard-rwx", True)),
        (EKS, {}, (None, False)),
        ([*EKS, kind("efs", "efs.csi.aws.com")], {}, (None, False)),
        ([*EKS, kind("efs", "efs.csi.aws.com", fileSystemId="fs-1")], {}, ("efs", True)),
        ([*EKS, kind("ours", "a.example", {"tfqnd.dev/shared": "true"})], {}, ("ours", True)),
        ([*EKS, kind("nfs", "nfs.csi.k8s.io", {"tfqnd.dev/shared": "false"})], {}, (None, False)),
        ([kind("a", "k8s-sigs.io/nfs-subdir-external-provisioner", DEFAULT)], {}, (None, True)),
        ([], {"is_shared": True}, (None, True)),
        ([], {"storage_class": "unseen", "is_shared": True}, ("unseen", True)),
    ],
)
def test_a_new_claim_is_for_many_nodes_where_that_is_cheap(classes, wish, chosen):
    assert choose(NewClaim(**wish), classes) == chosen


def test_a_shared_claim_that_would_never_bind_is_refused():
    with pytest.raises(Error, match=r"--storage-class \(it has: gp3\)"):
        choose(NewClaim(is_shared=True), EKS)


def pod(node, phase, *, claim="rows", ready="True"):
    volumes = [{"persistentVolumeClaim": {"claimName": claim}}]
    return {
        "metadata": {"name": "user"},
        "spec": {"nodeName": node, "tolerations": [{"key": node}], "volumes": volumes},
        "status": {"phase": phase, "conditions": [{"type": "Ready", "status": ready}]},
    }


def mount(mode):
    claim = {"metadata": {"name": "rows"}, "spec": {"accessModes": [mode]}}
    return Mount(claim=claim, read_only=True, tolerations=[{"key": "own"}])


@pytest.mark.parametrize(
    ("mode", "pods", "node", "tolerated"),
    [
        ("ReadWriteOnce", [pod("a", "Running", claim="other")], None, []),
        ("ReadWriteOnce", [pod("a", "Succeeded"), pod("b", "Pending")], "b", ["b"]),
        ("ReadWriteOnce", [pod("a", "Running", ready="False"), pod("b", "Running")], "b", ["b"]),
        ("ReadWriteOnce", [pod("a", "Succeeded")], None, ["a"]),
        ("ReadWriteMany", [pod("a", "Running")], None, ["a"]),
    ],
)
def test_the_helper_goes_where_the_disk_is(mode, pods, node, tolerated):
    spec = placement(mount(mode), pods)
    assert spec.get("nodeName") == node
    assert [each["key"] for each in spec["tolerations"]] == [*tolerated, "own"]


def test_a_claim_that_one_pod_has_to_itself_is_not_waited_for():
    with pytest.raises(Error, match="pod user has it"):
        placement(mount("ReadWriteOncePod"), [pod("a", "Running")])


SLICE = {"resources": {"limits": {"nvidia.com/mig-1g.5gb": 2}}}


@pytest.mark.parametrize(
    ("master", "offered", "warning"),
    [
        ({"gpus": 1}, {}, "asks for 1 of nvidia.com/gpu, and the most that a node has is 0"),
        ({"gpus": 1}, {"amd.com/gpu": "1"}, None),
        (SLICE, {"nvidia.com/gpu": "8"}, "asks for 2 of nvidia.com/mig-1g.5gb"),
        (SLICE, {"nvidia.com/mig-1g.5gb": "7"}, None),
    ],
)
def test_gpus_that_no_node_has_yet_are_only_warned_of(master, offered, warning):
    spec = JobSpec.model_validate({"image": "a", "master": master})
    found = list(lacking_gpus(spec, [{"status": {"allocatable": offered}}], None))
    assert [warning in text for text in found] == ([True] if warning else [])
