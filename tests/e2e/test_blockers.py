"""A job that cannot start says why in one line, and goes on once that is mended."""

import pytest

from cluster import wait_until
from shell_jobs import ShellJob


def test_each_obstacle_is_named_and_none_stops_another_job(namespace):
    namespace.kubectl("create", "service", "clusterip", "taken", "--tcp=80")
    missing_map = {"name": "v", "configMap": {"name": "absent"}}
    mount = {"name": "trainer", "volumeMounts": [{"name": "v", "mountPath": "/v"}]}
    secret = {"name": "A", "valueFrom": {"secretKeyRef": {"name": "absent", "key": "a"}}}
    cases = {
        "image": ({"image": "localhost/absent:1"}, "ImagePullFailed", "localhost/absent:1"),
        "gpus": ({"master": {"gpus": 1000}}, "NoGPU", "nvidia.com/gpu"),
        "cpus": ({"master": {"resources": {"requests": {"cpu": 999}}}}, "Unschedulable", "cpu"),
        "data": ({"data": [{"claimName": "a", "mountPath": "/a"}]}, "ClaimMissing", "claim a "),
        "output": ({"output": {"claimName": "b"}}, "ClaimMissing", "claim b "),
        "class": ({"output": {"storageClassName": "absent"}}, "ClaimUnbound", "StorageClass"),
        "secret": ({"env": [secret]}, "ContainerConfigError", '"absent" not found'),
        "typo": (
            {"template": {"spec": {"nodeSelectr": {"a": "b"}}}},
            "AdmissionRefused",
            "nodeSelectr",
        ),
        "shape": ({"template": {"spec": {"volumes": 3}}}, "AdmissionRefused", "volumes"),
        "taken": ({}, "NameTaken", "Service taken"),
        "queue": ({"scheduling": {"gang": "Kueue", "queue": "q"}}, "GangSchedulerMissing", "Kueue"),
        "mount": (
            {"template": {"spec": {"volumes": [missing_map], "containers": [mount]}}},
            "VolumeMountFailed",
            '"absent" not found',
        ),
    }
    jobs = {name: ShellJob(namespace, name, **case[0]) for name, case in cases.items()}

    ShellJob(namespace, "good", "true").wait(phase="Succeeded")
    for name, (_, reason, words) in cases.items():
        assert words in jobs[name].wait(phase="Pending", reason=reason)["message"]
    assert jobs["image"].events() == ["ImagePullFailed"]
    assert "ownerReferences" not in namespace.get("service", "taken")["metadata"]

    namespace.create_claim("b")
    jobs["image"].edit(image=namespace.cluster.busybox_image)
    jobs["output"].running(restarts=0)
    jobs["image"].running(restarts=0)


def test_a_quota_and_an_admission_refusal(namespace):
    namespace.kubectl("create", "quota", "few", "--hard=pods=1")
    wait_until(lambda: namespace.get("quota", "few").get("status"), "the quota to count")
    job = ShellJob(namespace, worker={"replicas": 1})
    assert "exceeded quota: few" in job.wait(phase="Pending", reason="QuotaExceeded")["message"]

    level = "pod-security.kubernetes.io/enforce"
    namespace.kubectl("label", "namespace", namespace.name, f"{level}=restricted")
    namespace.kubectl("delete", "quota", "few")
    assert "PodSecurity" in job.wait(phase="Pending", reason="AdmissionRefused")["message"]

    namespace.kubectl("label", "namespace", namespace.name, f"{level}-")
    job.running(restarts=0, attempt=1)


def test_a_volume_that_does_not_attach(namespace):
    """The cluster has no disks that attach, so the test posts the controller's event itself."""
    driverless = {"name": "v", "csi": {"driver": "absent.example"}}
    mount = {"name": "trainer", "volumeMounts": [{"name": "v", "mountPath": "/v"}]}
    job = ShellJob(namespace, template={"spec": {"volumes": [driverless], "containers": [mount]}})
    job.wait(reason="VolumeMountFailed")

    pod = {"kind": "Pod", "namespace": namespace.name, "uid": job.uids()["master-0"]}
    event = {"apiVersion": "v1", "kind": "Event", "metadata": {"name": "attach"}, "type": "Warning"}
    message = "Multi-Attach error for volume v"
    namespace.apply(
        event | {"involvedObject": pod, "reason": "FailedAttachVolume", "message": message}
    )

    job.wait(reason="VolumeAttachFailed", message=f"master-0: {message}")


@pytest.mark.parametrize(
    ("gang", "group", "version"),
    [
        ("Coscheduling", "scheduling.x-k8s.io", "v1alpha1"),
        ("Volcano", "scheduling.volcano.sh", "v1beta1"),
    ],
)
@pytest.mark.thorough(after=1)
def test_a_gang_needs_its_crd_and_gets_its_pod_group(namespace, cluster, gang, group, version):
    name = f"podgroups.{group}"
    if namespace.get("crd", name):
        pytest.fail(f"this test needs a cluster without {gang}")
    job = ShellJob(namespace, scheduling={"gang": gang}, worker={"replicas": 1})
    assert gang in job.wait(phase="Pending", reason="GangSchedulerMissing")["message"]
    assert not job.pods()

    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    stand_in = {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": name, "annotations": {"api-approved.kubernetes.io": "unapproved"}},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": "PodGroup", "plural": "podgroups"},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }
    namespace.apply(stand_in)
    try:
        wait_until(lambda: len(job.pods()) == 2, "the pods to exist")
        assert namespace.get(name, "job")["spec"]["minMember"] == 2
        assert namespace.get(name, "job")["spec"]["minResources"]["cpu"] == "0.200"
        job.edit(worker={"replicas": 2})
        wait_until(lambda: namespace.get(name, "job")["spec"]["minMember"] == 3, "it to grow")
        if gang == "Volcano":
            namespace.patch(name, "job", {"status": {"phase": "Pending"}})
            job.wait(phase="Pending", reason="Queued")
    finally:
        cluster.kubectl("delete", "crd", name)
