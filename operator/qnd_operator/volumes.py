"""The data and output volumes of a job's pods, and what their claims allow."""

from dataclasses import dataclass

from qnd_api import names
from qnd_api.job import TFQndJob
from qnd_api.model import Json

_OUTPUT = "qnd-output"


@dataclass(frozen=True, kw_only=True)
class Disks:
    """What the job's claims have turned out to be."""

    output_is_shared: bool = False
    one_node_data: tuple[Json, ...] = ()


def output_claim_name(job: TFQndJob) -> str | None:
    output = job.spec.output
    return names.output_claim(job.metadata.name) if output.makes_claim else output.claim_name


def output_dir(job: TFQndJob) -> str:
    return job.spec.output.url or names.OUTPUT_PATH


def data_volume(number: int) -> str:
    return f"qnd-data-{number}"


def task_volumes(job: TFQndJob, *, sees_output: bool, sees_data: bool = True) -> Json:
    """A partial pod. A task that does not see the output gets scratch space in its place."""
    volumes: list[Json] = []
    mounts: list[Json] = []
    # The kubelet never finishes mounting a claim that one pod lists twice.
    by_claim: dict[str, Json] = {}

    def mount(claim: str, name: str, path: str, sub_path: str | None, *, read_only: bool) -> None:
        if claim not in by_claim:
            source = {"claimName": claim, "readOnly": True}
            by_claim[claim] = {"name": name, "persistentVolumeClaim": source}
        volume = by_claim[claim]
        volume["persistentVolumeClaim"]["readOnly"] &= read_only
        mounts.append(
            {"name": volume["name"], "mountPath": path, "readOnly": read_only}
            | ({"subPath": sub_path} if sub_path else {})
        )

    if (claim := output_claim_name(job)) and sees_output:
        mount(claim, _OUTPUT, names.OUTPUT_PATH, job.spec.output.sub_path, read_only=False)
    elif not job.spec.output.url:
        volumes.append({"name": _OUTPUT, "emptyDir": {}})
        mounts.append({"name": _OUTPUT, "mountPath": names.OUTPUT_PATH})
    for number, data in enumerate(job.spec.data if sees_data else ()):
        name = data_volume(number)
        if data.claim_name:
            mount(data.claim_name, name, data.mount_path, data.sub_path, read_only=data.read_only)
        else:
            volumes.append({"name": name, "emptyDir": {}})
            mounts.append({"name": name, "mountPath": data.mount_path, "readOnly": data.read_only})

    container = {"name": names.CONTAINER, "volumeMounts": mounts}
    return {"spec": {"volumes": [*by_claim.values(), *volumes], "containers": [container]}}


# Block disks, which the cloud attaches to one machine at a time. A ReadWriteOnce claim of any other
# driver may well be a network folder that every node can write to.
_DISK_DRIVERS = {
    *("ebs.csi.aws.com", "ebs.csi.eks.amazonaws.com", "pd.csi.storage.gke.io"),
    *("disk.csi.azure.com", "cinder.csi.openstack.org", "csi.vsphere.vmware.com"),
    *("dobs.csi.digitalocean.com", "csi.hetzner.cloud", "blockvolume.csi.oraclecloud.com"),
}


def is_for_one_node(claim: Json) -> bool:
    modes = [*claim["spec"]["accessModes"], *claim.get("status", {}).get("accessModes", ())]
    return not any(mode.endswith("Many") for mode in modes)


def is_attached_disk(claim: Json) -> bool:
    annotations = claim["metadata"].get("annotations", {})
    driver = annotations.get("volume.kubernetes.io/storage-provisioner")
    return is_for_one_node(claim) and driver in _DISK_DRIVERS
