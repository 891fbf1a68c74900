"""Builds the Deployment that shows a job's output in TensorBoard."""

from qnd_api import stores
from qnd_api.job import TFQndJob
from qnd_api.launch import escape, flag_value, trainer_container, user_template
from qnd_api.merging import merge
from qnd_api.model import Json
from qnd_operator import placement, pods, volumes
from qnd_operator.rendering import render
from qnd_operator.settings import Settings

# What the leader needs to reach its node and its output, TensorBoard needs too.
_FROM_LEADER = (
    "serviceAccountName",
    "imagePullSecrets",
    "tolerations",
    "securityContext",
    "volumes",
)
_FROM_TRAINER = ("env", "envFrom", "volumeMounts")


def deployment(job: TFQndJob, settings: Settings, *, follows: bool, node: str | None) -> Json:
    """If it `follows` the leader's disk, `node` is where that is in use."""
    leader = user_template(job.spec, job.spec.leader.role)
    own_dir = flag_value(trainer_container(leader), "output_dir")
    logdir = own_dir or escape(volumes.output_dir(job))
    # TensorBoard cannot read a store, so it is given copies of the event files.
    is_stored = stores.is_url(logdir)
    rendered = render(
        "tensorboard_deployment",
        job,
        command=["python", "-m", stores.MODULE, "board"] if is_stored else ["tensorboard"],
        source=logdir if is_stored else f"--logdir={logdir}",
        **pods.account_values(leader, settings),
    )

    # Data claims could tie it to a node or hold up the tasks, so it gets them only if it must.
    leader = merge(volumes.task_volumes(job, sees_output=True, sees_data=bool(own_dir)), leader)
    trainer = trainer_container(leader)
    assert job.status.default_images is not None
    container = {
        "name": "tensorboard",
        "resources": pods.with_default_requests({}, settings),
        **pods.image_fields(job, settings, job.status.default_images.cpu),
        **{field: trainer[field] for field in _FROM_TRAINER if field in trainer},
    }
    inherited = {field: leader["spec"][field] for field in _FROM_LEADER if field in leader["spec"]}
    pod = merge(rendered["spec"]["template"], {"spec": inherited | {"containers": [container]}})
    if follows:
        pod = pods.following_leader(pod, job, settings, node)
    seconds = job.spec.run_policy.node_lost_seconds
    rendered["spec"]["template"] = placement.leaving_lost_node(pod, seconds)
    return rendered
