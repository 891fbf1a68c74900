"""Turns a script, a module or a manifest, and the options, into the jobs that they describe."""

import base64
import dataclasses
import hashlib
import itertools
import os
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from qnd_api import names, notebooks, stores
from qnd_api.errors import Error
from qnd_api.fit import runs_fit
from qnd_api.job import TFQndJob, to_job_name
from qnd_api.launch import escape, expand, leader_container, trainer_container, user_template
from qnd_api.merging import merge
from qnd_api.model import Json
from qnd_api.spec import Code, JobSpec
from qnd_api.tasks import Role
from qnd_client import console
from qnd_client.manifests.documents import Document, read_documents
from qnd_client.manifests.jobs import find_jobs, is_job, parse_job
from qnd_client.submission import (
    arguments,
    code_archive,
    fit_jobs,
    overrides,
    packages,
    projects,
    replacement,
    sweeps,
)
from qnd_client.submission.import_analysis import fit_hint, imports_qnd
from qnd_client.submission.request import JobRequest
from qnd_client.submission.targets import Targets

# From a job's metadata to the job of that name that it will replace.
Earlier = Callable[[Json], Json | None]


@dataclass(frozen=True, kw_only=True)
class Submission:
    jobs: list[TFQndJob]
    # For each, the spec that the script or the manifest gave before any option.
    written: list[Json]
    # For each, its own file in the folder, if any code is shipped.
    scripts: list[Path | None]
    # The code to ship, if any, and the files in it that no ignore rule may leave out.
    folder: Path | None
    needed_files: list[Path]
    warnings: list[str]
    # Whether these are scripts on qnd's trainer and image, of which the user has not said.
    may_restart_in_place: bool
    notes: list[str] = dataclasses.field(default_factory=list)
    is_sweep: bool = False
    # Archives to upload, by their URLs.
    stored_code: dict[str, Path] = dataclasses.field(default_factory=dict)

    @property
    def has_store(self) -> bool:
        return all(stores.is_url(job.spec.output.url) for job in self.jobs)

    def ship(self, archive: Path) -> bytes | None:
        """What goes in a ConfigMap. The jobs name a larger archive in their store."""
        if archive.stat().st_size <= code_archive.MAX_ARCHIVE_BYTES:
            return archive.read_bytes()
        with archive.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        for job in self.jobs:
            output = str(job.spec.output.url)
            folder = output.rpartition("/")[0] if self.is_sweep else output
            url = stores.join(folder, stores.CODE_FOLDER, f"{digest}.tar.gz")
            job.spec.code, self.stored_code[url] = Code(url=url, sha256=digest), archive
        return None

    def restart_in_place_by_default(self) -> None:
        """For a caller who knows that the default image has a supervisor."""
        for job in self.jobs if self.may_restart_in_place else ():
            job.spec.run_policy = job.spec.run_policy.model_copy(update={"restart_in_place": True})

    def manifests(self, archive: bytes | None, namespace: str | None) -> list[Json]:
        maps = [code_map(job, archive) for job in self.jobs] if archive else []
        objects = [*maps, *map(manifest_of, self.jobs)]
        place = {"metadata": {"namespace": namespace}} if namespace else {}
        return [merge(each, place) for each in objects]


def manifest_of(job: TFQndJob) -> Json:
    manifest = job.model_dump(mode="json", by_alias=True, exclude_unset=True, exclude={"status"})
    return merge(manifest, {"metadata": {"uid": None, "generation": None}})


def code_map(job: TFQndJob, archive: bytes) -> Json:
    name = job.metadata.name
    return {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": _code_name(name), "labels": {names.JOB_LABEL: name}},
        "binaryData": {names.CODE_ARCHIVE: base64.b64encode(archive).decode()},
    }


def _code_name(job: str) -> str:
    return f"{job}-code"


@dataclass(frozen=True, kw_only=True)
class _JobSource:
    manifests: list[Json]
    # One for each, or none if no code is shipped.
    scripts: list[Path]
    folder: Path | None
    project: projects.Project | None = None


def build(
    request: JobRequest,
    *,
    model: Callable[[str], Json],
    earlier: Earlier = lambda _: None,
    keeps_flags: bool = False,
) -> Submission:
    """`model` gives what a spec needs to read a job's output.

    With `keeps_flags`, new arguments replace only an earlier job's flags of the same names.
    """
    if request.fresh and request.resume:
        raise Error("give --fresh to start at step 0, or --resume to go on, not both")
    sweeps.check(request)
    template, pod_template = overrides.read_template(
        Path(request.template) if request.template else None
    )
    source = _read(request)
    wanted = packages.find(request, source.folder, source.project)
    jobs, written, scripts, notes, warnings = [], [], [], [], [*wanted.warnings]
    for own, script in itertools.zip_longest(source.manifests, source.scripts):
        if source.folder and notebooks.is_notebook(script):
            installs, left_out = notebooks.requirements(
                notebooks.read_cells(source.folder / script)
            )
            listed = [*merge(template, own)["spec"].get("pip", ()), *installs]
            own = merge(own, {"spec": {"pip": listed or None}})
            warnings += left_out
        listed = merge(template, own)["spec"].get("pip", [])
        own = packages.as_written(own, listed, wanted)
        named = merge(own, {"metadata": {"name": request.name}} if request.name else {})
        manifest = merge(template, named)
        spec, args = manifest["spec"], list(map(escape, request.args))
        if old := _earlier(manifest["metadata"], request, earlier):
            spec = replacement.kept(old, own["spec"], template.get("spec", {}))
        if old and (keeps_flags or not args):
            args = arguments.updated(spec.get("args", ()), args)
        else:
            args = [*manifest["spec"].get("args", ()), *args]
        spec = {key: value for key, value in spec.items() if key != "args"}
        spec |= {"args": args} if args or "args" in manifest["spec"] else {}
        spec = overrides.apply(
            fit_jobs.with_fit(spec) if request.fit else spec, request, pod_template
        )
        spec = packages.with_options(spec, listed, wanted, request)
        spec = overrides.extended(spec, model(request.model) if request.model else {})
        targets = Targets(source.folder, script)
        for variant in sweeps.variants(manifest | {"spec": spec}, request, targets):
            if request.trials and not request.fresh:
                variant = sweeps.keep_drawn(variant, earlier(variant["metadata"]))
            job = parse_job(Document("the job that these options describe", variant, {}))
            fit_jobs.check_fit(job.spec, asked=request.fit)
            if (request.resume or keeps_flags) and runs_fit(leader_container(job.spec)):
                job.metadata.annotations = job.metadata.annotations | {
                    names.RESUME_ANNOTATION: "true"
                }
            if source.folder:
                job.spec.code = Code(config_map_name=_code_name(job.metadata.name))
            jobs.append(job)
            written.append(own["spec"])
            scripts.append(script)
        warnings += targets.warnings
        if old:
            notes.append(_describe_kept(jobs[-1], manifest["metadata"]["name"], args))
        if source.folder and (hint := fit_hint(jobs[-1].spec, source.folder, script)):
            warnings.append(hint)
    project = source.project
    return Submission(
        jobs=jobs,
        written=written,
        scripts=scripts,
        folder=source.folder,
        needed_files=[*source.scripts, *wanted.files],
        warnings=list(dict.fromkeys(warnings)),
        notes=[*wanted.notes, *notes],
        is_sweep=bool(request.sweep),
        may_restart_in_place=bool(
            project and not notes and _suits_a_supervisor(jobs[0].spec, project)
        ),
    )


def _read(request: JobRequest) -> _JobSource:
    if (request.target is None) == (request.module is None):
        raise Error("give a script, a manifest or -m MODULE, and only one of them")
    target = Path(request.target or "")
    if request.module is not None:
        project = projects.of_module(request.module)
    elif target.suffix in projects.INTERPRETERS:
        project = projects.of_script(
            target, Path(request.requirements) if request.requirements else None
        )
    else:
        jobs = _read_jobs(target)
        scripts = [path for job in jobs if (path := _script_beside(target, job, fit=request.fit))]
        if request.name and len(jobs) > 1:
            raise Error(f"--name is for one job, and {target} holds {len(jobs)}")
        if 0 < len(scripts) < len(jobs):
            raise Error(f"only some jobs of {target} run a script beside it: split the file")
        folder = target.parent.absolute() if scripts else None
        return _JobSource(manifests=list(map(manifest_of, jobs)), scripts=scripts, folder=folder)
    manifest = {
        "apiVersion": names.API_VERSION,
        "kind": names.KIND,
        "metadata": {"name": to_job_name(project.name)},
        "spec": project.spec,
    }
    return _JobSource(
        manifests=[manifest], scripts=[project.script], folder=project.folder, project=project
    )


def _earlier(metadata: Json, request: JobRequest, earlier: Earlier) -> Json | None:
    """For a sweep, any one of its jobs stands for all."""
    if not request.sweep:
        return earlier(metadata)
    for slug in sweeps.slugs(metadata["name"], request):
        if old := earlier(metadata | {"name": f"{metadata['name']}-{slug}"}):
            return sweeps.shared_part(old)
    return None


def _describe_kept(job: TFQndJob, name: str, args: Sequence[str]) -> str:
    workers, words = job.spec.worker.replicas, shlex.join(expand(word, {}) for word in args)
    return (
        f"{name} keeps the options that were not given again: it has {workers} "
        f"worker{'s' * (workers != 1)}, and {f'the arguments {words}' if words else 'no arguments'}"
    )


def _suits_a_supervisor(spec: JobSpec, project: projects.Project) -> bool:
    containers = [trainer_container(user_template(spec, role)) for role in Role]
    is_chosen = spec.run_policy.restart_in_place is not None
    if is_chosen or project.script.suffix == ".sh" or any("image" in c for c in containers):
        return False
    return runs_fit(leader_container(spec)) or imports_qnd(project.folder, project.script)


def _read_jobs(path: Path) -> list[TFQndJob]:
    documents = read_documents(path)
    jobs = [parse_job(document) for document in find_jobs(path, documents)]
    for document in documents:
        if not is_job(document):
            kind = document.value.get("kind")
            console.warn(f"{document.locate(())}: skipping a {kind}; use kubectl apply for it")
    return jobs


def _script_beside(manifest: Path, job: TFQndJob, *, fit: bool) -> Path | None:
    """A job with an image or a ConfigMap of its own has its code already."""
    name, spec = job.metadata.name, job.spec
    if fit:
        spec = JobSpec.model_validate(fit_jobs.with_fit(manifest_of(job)["spec"]))
    has_code = spec.code.config_map_name != _code_name(name) if spec.code else spec.image
    if has_code:
        return None
    command = spec.command or []
    for word in fit_jobs.module_files(command + spec.args) or command + spec.args[:1]:
        path = Path(word)
        is_inside = not path.is_absolute() and ".." not in path.parts
        is_script = path.suffix in projects.INTERPRETERS
        if is_inside and is_script and os.path.isfile(manifest.parent / path):
            return path
    return None
