"""Creates a submission's jobs and their code: all of them, or, after a mistake, none."""

import functools
import time
from collections.abc import Callable
from contextlib import ExitStack

from qnd_api import names
from qnd_api.errors import Error, TimedOutError
from qnd_api.job import TFQndJob
from qnd_api.kube.protocol import ApiError
from qnd_api.kube.resources import CONFIG_MAPS, JOBS
from qnd_api.launch import origin_of
from qnd_api.model import Json
from qnd_api.spec import JobSpec
from qnd_client import console, store_credentials
from qnd_client.cluster import waiting
from qnd_client.cluster.api import Api
from qnd_client.cluster.installation import find_installation
from qnd_client.cluster.waiting import has_ended
from qnd_client.submission import (
    code_archive,
    job_builder,
    model_source,
    node_choice,
    output_deletion,
    preflight,
    provenance,
)
from qnd_client.submission.job_builder import Submission, code_map, manifest_of
from qnd_client.submission.request import ClusterRequest

# For a running job to save and stop.
_STOP_SECONDS = 600


def manifests(request: ClusterRequest) -> list[Json]:
    """With no cluster, unless a job there is to be replaced."""
    with ExitStack() as stack:
        submission, archive = _prepare(request, _login(request) if request.replace else None, stack)
    if submission.stored_code:
        console.warn("code above 1 MB is uploaded only by a real submit, so it is not there yet")
    if not request.skip_checks:
        console.warn(*dict.fromkeys(preflight.check_program(submission, None)))
    console.warn(*submission.warnings)
    return submission.manifests(archive, request.namespace)


def submit(
    request: ClusterRequest,
    *,
    confirm: output_deletion.Confirm | None = None,
    follows: bool = False,
) -> tuple[Api, list[Json]]:
    connect = _login(request)
    with ExitStack() as stack:
        submission, archive = _prepare(request, connect, stack)
        provenance.stamp(submission)
        earlier = _check(api := connect(), request, submission, archive, follows=follows)
        emptied = submission.jobs if request.fresh else ()
        deletions = [each for job in emptied for each in output_deletion.on_cluster(api, job)]
        output_deletion.approve([each.what for each in deletions], yes=request.yes, confirm=confirm)
        if not deletions:  # As early as can be, since it may fail.
            _upload_code(api, submission)
        _retire(api, list(filter(None, earlier)), saves=not request.fresh)
        for each in deletions:
            each.delete()
        _upload_code(api, submission)
        created = [_create(api, job, archive) for job in submission.jobs]
    for note in submission.notes:
        console.note(note)
    console.warn(*submission.warnings)
    return api, created


def _login(request: ClusterRequest) -> Callable[[], Api]:
    """Not at once, so that a mistake in the options is named even where there is no cluster."""
    return functools.cache(lambda: Api(request.kubeconfig, request.context, request.namespace))


def _prepare(
    request: ClusterRequest, connect: Callable[[], Api] | None, stack: ExitStack
) -> tuple[Submission, bytes | None]:
    def earlier(metadata: Json) -> Json | None:
        if not (connect and (request.replace or request.resume)):
            return None
        if not connect().namespace_is_chosen:
            connect().namespace = metadata.get("namespace", connect().namespace)
        return connect().get(JOBS, metadata["name"])

    submission = job_builder.build(
        request,
        model=lambda name: model_source.on_cluster(connect() if connect else None, name),
        earlier=earlier,
        keeps_flags=request.replace,
    )
    submission.warnings.extend(
        {text for job in submission.jobs for text in preflight.keys_in_manifest(job.spec)}
    )
    if not submission.folder:
        return submission, None
    packed = code_archive.pack(
        submission.folder, always=submission.needed_files, to_store=submission.has_store
    )
    return submission, submission.ship(stack.enter_context(packed))


def _check(
    api: Api,
    request: ClusterRequest,
    submission: Submission,
    archive: bytes | None,
    *,
    follows: bool,
) -> list[Json | None]:
    """All that can go wrong, before anything is changed. Returns the jobs that will be replaced."""
    _adopt_namespace(api, submission.jobs)
    if not request.skip_checks:
        preflight.check_permissions(api, ships_code=archive is not None, follows=follows)
    api.items(JOBS, limit="1")  # Says so if the CRD is missing.
    earlier = [_earlier_job(api, job, request) for job in submission.jobs]
    installation = find_installation(api)
    if installation and installation.has_supervisors:
        submission.restart_in_place_by_default()
    nodes = preflight.nodes_if_needed(api, submission.jobs)
    for job in submission.jobs if nodes and request.gpu_type else ():
        spec = node_choice.with_gpu_type(
            manifest_of(job)["spec"], request.gpu_type or "", nodes or ()
        )
        job.spec = JobSpec.model_validate(spec)
    if not request.skip_checks:
        found = list(preflight.check_program(submission, installation))
        for job in submission.jobs:
            found += preflight.check(api, job, installation, nodes)
            if nodes is not None:
                found += node_choice.lacking_nodes(job.spec, request.gpu_type, nodes)
        console.warn(*dict.fromkeys(found))
    for job in submission.jobs:
        try:
            api.create(JOBS, manifest_of(job), dryRun="All")
        except ApiError as error:
            if not error.is_about_a_taken_name:  # The name is looked at last.
                raise
        if archive:
            _old_code(api, code_map(job, archive))
    return earlier


def _upload_code(api: Api, submission: Submission) -> None:
    for job in submission.jobs:
        url = job.spec.code.url if job.spec.code else None
        if url and (path := submission.stored_code.pop(url, None)):
            store_credentials.client_for(api, job.spec).upload(path, url)


def _retire(api: Api, jobs: list[Json], *, saves: bool) -> None:
    """A job that is deleted loses its ps while its leader saves, so it is suspended first."""
    running = [job for job in jobs if saves and job.get("status") and not has_ended(job)]
    running = [
        api.patch(JOBS, job["metadata"]["name"], {"spec": {"suspend": True}}) for job in running
    ]
    deadline = time.monotonic() + _STOP_SECONDS
    if running:
        console.note(f"saving and stopping {', '.join(job['metadata']['name'] for job in running)}")
    for latest in waiting.track(api, running) if running else ():
        if all(has_ended(job) or job["status"]["phase"] == "Suspended" for job in latest):
            break
        if time.monotonic() > deadline:
            raise TimedOutError(
                "the job is suspended, but has not stopped: see `qnd status`, and submit again"
            )
    for job in jobs:
        api.delete(JOBS, job)


def _adopt_namespace(api: Api, jobs: list[TFQndJob]) -> None:
    named = {job.metadata.namespace for job in jobs if "namespace" in job.metadata.model_fields_set}
    if api.namespace_is_chosen:
        named.add(api.namespace)
    if len(named) > 1:
        raise Error(
            f"the manifest and -n name the namespaces {' and '.join(sorted(named))}: keep one"
        )
    api.namespace = min(named, default=api.namespace)


def _earlier_job(api: Api, job: TFQndJob, request: ClusterRequest) -> Json | None:
    """The job of this name that the new one replaces."""
    name = job.metadata.name
    old = api.get(JOBS, name)
    if old and not request.fresh:
        provenance.refuse_another_sweeps(job, origin_of(old["metadata"].get("annotations", {})))
    if old and not has_ended(old) and not request.replace:
        raise Error(f"{name} has not ended: add --replace to swap it, or give another --name")
    has_claim = job.spec.output.makes_claim and api.output_claim(name)
    if request.resume or request.replace or request.fresh:
        if has_claim and not (old or request.fresh):
            console.note(f"{name} was deleted, so it has only the options that are given now")
        return old
    if has_claim:
        raise Error(
            f"claim {names.output_claim(name)} holds an earlier job's output: add --resume to go "
            "on from it or --fresh to start again, or give another --name"
        )
    if old:
        raise Error(f"{name} exists: add --resume to replace it, or give another --name")
    return None


def _old_code(api: Api, code: Json) -> Json | None:
    metadata = code["metadata"]
    old = api.get(CONFIG_MAPS, metadata["name"])
    if old and not metadata["labels"].items() <= old["metadata"].get("labels", {}).items():
        raise Error(f"ConfigMap {metadata['name']} is not qnd's: give another --name")
    return old


def _create(api: Api, job: TFQndJob, archive: bytes | None) -> Json:
    if archive is None:
        return api.create(JOBS, manifest_of(job))
    # The code first, so that no pod waits for it.
    wanted = code_map(job, archive)
    if old := _old_code(api, wanted):
        api.delete(CONFIG_MAPS, old)
    code = api.create(CONFIG_MAPS, wanted)
    try:
        created = api.create(JOBS, manifest_of(job))
    except BaseException:
        api.delete(CONFIG_MAPS, code)
        raise
    owner = {"apiVersion": names.API_VERSION, "kind": names.KIND, "name": job.metadata.name}
    owners = [owner | {"uid": created["metadata"]["uid"]}]
    api.patch(CONFIG_MAPS, code["metadata"]["name"], {"metadata": {"ownerReferences": owners}})
    return created
