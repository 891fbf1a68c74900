"""What can be known, before a job is submitted, to keep it from running.

A check for which the user has no permission is passed over.
"""

import ast
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from qnd_api import names, stores, variables
from qnd_api.errors import Error
from qnd_api.gpus import DEFAULT_RESOURCE
from qnd_api.job import TFQndJob
from qnd_api.kube.resources import ACCESS_REVIEWS, CLAIMS, NODES, STORAGE_CLASSES
from qnd_api.launch import (
    flag_value,
    gets_flags,
    gpu_counts,
    gpus_by_resource,
    leader_container,
    user_template,
    uses_trainer,
)
from qnd_api.model import Json
from qnd_api.quantities import parse_quantity
from qnd_api.spec import JobSpec
from qnd_api.tasks import Role
from qnd_client.cluster.api import Api
from qnd_client.cluster.installation import Installation
from qnd_client.cluster.storage_classes import default_class
from qnd_client.submission import import_analysis, local_paths, missing_imports
from qnd_client.submission.job_builder import Submission

_OUR_IMAGE = re.compile(r"(^|/)qnd-trainer(-gpu)?([:@]|$)")
_LIMITS = ("train_steps", "num_epochs", "early_stopping_patience")
_OVERRIDE = "; --skip-checks submits anyway"


def check_permissions(api: Api, *, ships_code: bool, follows: bool) -> None:
    needs = [("create", names.GROUP, names.PLURAL, "")]
    needs += [(verb, "", "configmaps", "") for verb in ("create", "patch") if ships_code]
    needs += [("list", "", "pods", ""), ("get", "", "pods", "log")] if follows else []
    lacking = []
    for verb, group, resource, part in needs:
        asked = {"namespace": api.namespace, "verb": verb, "group": group, "resource": resource}
        review = {"spec": {"resourceAttributes": asked | {"subresource": part}}}
        if not api.create(ACCESS_REVIEWS, review)["status"]["allowed"]:
            lacking.append(f"{verb} {resource}/{part}".rstrip("/"))
    if lacking:
        raise Error(
            f"you may not {', '.join(lacking)} in namespace {api.namespace}: "
            "ask for the role qnd-operator-edit, or choose another with -n"
        )


def keys_in_manifest(spec: JobSpec) -> Iterator[str]:
    """Raises for a job that needs a store, and only warns of any other."""
    plain = [v["name"] for v in leader_container(spec).get("env", ()) if v.get("value")]
    if keys := [name for name in plain if name in stores.SECRET_VARIABLES]:
        text = (
            f"{keys[0]} would stand in the job's manifest, for all to read: "
            "put the keys in a Secret, and give --env-from-secret"
        )
        if any(mount.url for mount in spec.data) or (
            stores.is_url(spec.output.url) and uses_trainer(spec, leader_container(spec))
        ):
            raise Error(text)
        yield text


def check_program(submission: Submission, installation: Installation | None) -> Iterator[str]:
    """Only warnings: no reading of a program's source can be sure that it would fail."""
    folder = submission.folder
    sources: dict[Path | None, list[tuple[str, ast.Module]]] = {}
    for job, script in zip(submission.jobs, submission.scripts, strict=True):
        # The jobs of a sweep share their code.
        if is_new := script not in sources:
            sources[script] = (
                list(import_analysis.sources(folder, script)) if folder and script else []
            )
        yield from local_paths.find(job.spec, sources[script], folder)
        if is_new and folder and _has_known_modules(job.spec, installation):
            yield from missing_imports.find(sources[script], folder, job.spec.pip)


def _has_known_modules(spec: JobSpec, installation: Installation | None) -> bool:
    """Whether it runs on qnd's own image, and looks for modules nowhere else."""
    flag = "trainer-gpu-image" if any(gpu_counts(spec).values()) else "trainer-image"
    images = installation.setting(flag) if installation else []
    leader = leader_container(spec)
    paths = [v.get("value", "/") for v in leader.get("env", ()) if v.get("name") == "PYTHONPATH"]
    has_others = "image" in leader or any(re.search("(^|:)/", each) for each in paths)
    return not has_others and all(_OUR_IMAGE.search(image) for image in images)


def nodes_if_needed(api: Api, jobs: Sequence[TFQndJob]) -> list[Json] | None:
    """A large cluster's list is long, and most jobs can run on any node."""
    pods = (user_template(job.spec, role)["spec"] for job in jobs for role in Role)
    has_gpus = any(any(gpu_counts(job.spec).values()) for job in jobs)
    is_needed = has_gpus or any("nodeSelector" in pod for pod in pods)
    return api.items_if_allowed(NODES) if is_needed else None


def check(
    api: Api, job: TFQndJob, installation: Installation | None, nodes: list[Json] | None
) -> Iterator[str]:
    """Raises for what would keep the job Pending, and yields warnings."""
    spec = job.spec
    if installation is not None and (trouble := installation.trouble_in(api.namespace)):
        yield f"{trouble}; the job will wait until one is"
    for name in filter(None, [*spec.data_claims, spec.output.claim_name]):
        claim = api.get(CLAIMS, name, if_allowed=True)
        if claim is None:
            raise Error(
                f"no claim {name} in namespace {api.namespace}: make it with `qnd push DIR {name}`"
            )
        if claim and name in spec.data_claims:
            yield from _check_sharing(claim, len(spec.tasks))
    if nodes is not None:
        yield from lacking_gpus(spec, nodes, installation.gpu_resource if installation else None)
    if spec.output.makes_claim and not api.output_claim(job.metadata.name):
        _check_storage_class(api, spec.output.storage_class_name)
    leader = leader_container(spec)
    uses_a_model = any(variable.name == variables.MODEL_DIR for variable in spec.env)
    has_limit = any(flag_value(leader, flag) for flag in _LIMITS)
    will_end = uses_a_model or has_limit or spec.run_policy.active_deadline_seconds
    if gets_flags(spec, leader) and not will_end:
        yield "no --train_steps is given: unless its input ends, the job trains until you stop it"


def _check_sharing(claim: Json, tasks: int) -> Iterator[str]:
    name, modes = claim["metadata"]["name"], claim["spec"]["accessModes"]
    if tasks == 1 or {"ReadWriteMany", "ReadOnlyMany"} & set(modes):
        return
    way_out = "`qnd push DIR NEW-CLAIM --shared` makes one for many nodes"
    if "ReadWriteOncePod" in modes:
        raise Error(f"claim {name} is ReadWriteOncePod, and {tasks} tasks would read it: {way_out}")
    yield (
        f"claim {name} is ReadWriteOnce, so the {tasks} tasks that read it are kept on one node,"
        f" which must have room for them all; {way_out}"
    )


def lacking_gpus(spec: JobSpec, nodes: list[Json], resource: str | None) -> Iterator[str]:
    """Only warnings, since a pool that scales from zero has no node until a pod asks for one."""
    offers = [each for node in nodes for each in node["status"].get("allocatable", {}).items()]
    for role in gpu_counts(spec):
        # If the operator cannot be seen, `gpus` may stand for any maker's.
        is_any = resource is None and spec.role(role).gpus
        for name, wanted in gpus_by_resource(spec, role, resource or DEFAULT_RESOURCE).items():
            fitting = (n for kind, n in offers if kind == name or (is_any and "gpu" in kind))
            if (most := max(map(parse_quantity, fitting), default=0)) < wanted:
                yield (
                    f"a task asks for {wanted} of {name}, and the most that a node has is {most}:"
                    " the job will wait until the cluster adds one that has enough"
                )


def _check_storage_class(api: Api, name: str | None) -> None:
    if (classes := api.items_if_allowed(STORAGE_CLASSES)) is None:
        return
    known = [each["metadata"]["name"] for each in classes]
    if name in known or (name is None and default_class(classes)):
        return
    raise Error(
        f"the cluster has no {'StorageClass ' + name if name else 'default StorageClass'} for the "
        f"output: set output.storageClassName (it has: {', '.join(known) or 'none'}) or "
        f"output.claimName in a manifest or --template{_OVERRIDE}"
    )
