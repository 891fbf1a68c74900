"""Decides whether a new leader may start while the old one, on a lost node, may still run."""

from qnd_api import stores, variables
from qnd_api.job import TFQndJob
from qnd_api.kube.resources import CLAIMS
from qnd_api.launch import flag_value, trainer_container, user_template, uses_trainer
from qnd_api.merging import merge
from qnd_operator import volumes
from qnd_operator.client import ApiClient

# Each pod gets its own, or cannot write to them.
_PRIVATE_VOLUMES = {
    *("emptyDir", "ephemeral", "configMap", "secret", "downwardAPI", "projected", "image"),
}


async def is_fenced(client: ApiClient, job: TFQndJob) -> bool:
    """True if each place that the leader can write to is its pod's own, a disk for one node, or
    an output in a store, which the trainer fences by itself.
    """
    names = _written_claims(job)
    if names is None:
        return False
    for name in names:
        claim = await client.get(CLAIMS.path(job.metadata.namespace, name))
        if claim is None or not volumes.is_attached_disk(claim):
            return False
    return True


def _written_claims(job: TFQndJob) -> list[str] | None:
    """None if the leader may also write somewhere else."""
    pod = merge(
        volumes.task_volumes(job, sees_output=True), user_template(job.spec, job.spec.leader.role)
    )
    trainer = trainer_container(pod)
    own_dir = (flag_value(trainer, "output_dir") or "").replace(f"$({variables.OUTPUT_DIR})", "")
    redirected = any(v.get("name") == variables.OUTPUT_DIR for v in trainer.get("env", ()))
    urls = [place for place in (job.spec.output.url or "", own_dir) if "://" in place]
    fences = uses_trainer(job.spec, trainer)
    # An image of 0.2.0 has no fence on gs://, and is known by reporting no usage.
    fences &= bool(job.status.usage) or not any(url.startswith("gs://") for url in urls)
    if not all(fences and stores.is_url(url) for url in urls) or "$" in own_dir or redirected:
        return None
    names = []
    for volume in pod["spec"].get("volumes", ()):
        for kind, source in volume.items():
            if kind == "name" or kind in _PRIVATE_VOLUMES or source.get("readOnly"):
                continue
            if kind != "persistentVolumeClaim":
                return None
            names.append(source["claimName"])
    return names
