"""The functions that `qnd_client` offers."""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import ParamSpec, TypedDict, TypeVar, Unpack

from pydantic import ValidationError

from qnd_api import stores
from qnd_api.errors import Error
from qnd_api.model import Json
from qnd_api.status import JobStatus
from qnd_client.cluster import storage_classes
from qnd_client.cluster.doctor import Finding, examine
from qnd_client.jobs import leftovers, selection
from qnd_client.jobs.base import Job, Sweep
from qnd_client.jobs.comparison import Mode, Row
from qnd_client.jobs.local import LocalJob
from qnd_client.jobs.on_cluster import ClusterJob
from qnd_client.jobs.selection import NoSuchJobError, Scope
from qnd_client.local import launch
from qnd_client.submission import submitter
from qnd_client.submission.request import ClusterRequest, JobRequest, LocalRequest
from qnd_client.transfer import claim_upload, download, store_files

Status = JobStatus

P = ParamSpec("P")
W = TypeVar("W")
R = TypeVar("R")
J = TypeVar("J", bound=Job)


class Login(TypedDict, total=False):
    """Which cluster, by default kubectl's. With `local`, only this machine's jobs count."""

    namespace: str | None
    context: str | None
    kubeconfig: str | Path | None
    local: bool | None


def _scope(login: Login) -> Scope:
    if unknown := login.keys() - Login.__annotations__.keys():
        raise Error(f"there is no option {min(unknown)}")
    return Scope(**login)


def _taking(request: Callable[P, W]) -> Callable[[Callable[[W], R]], Callable[P, R]]:
    """The function takes this request's fields as its arguments."""

    def decorate(function: Callable[[W], R]) -> Callable[P, R]:
        @functools.wraps(function)
        def call(*args: P.args, **options: P.kwargs) -> R:
            try:
                given = request(*args, **options)
            except ValidationError as error:
                first = error.errors()[0]
                raise Error(f"{function.__name__}: {first['loc'][0]}: {first['msg']}") from None
            return function(given)

        vars(call)["__signature__"] = inspect.signature(request)
        return call

    return decorate


def _one_or_all(jobs: Sequence[J], request: JobRequest) -> J | Sweep:
    return Sweep(jobs) if request.sweep or len(jobs) > 1 else jobs[0]


@_taking(ClusterRequest)
def submit(request: ClusterRequest) -> ClusterJob | Sweep:
    """Run a script, a notebook, a module or a manifest on the cluster, as `qnd submit` does."""
    api, created = submitter.submit(request)
    return _one_or_all([ClusterJob(api, job) for job in created], request)


@_taking(LocalRequest)
def run(request: LocalRequest) -> Job | Sweep:
    """Start a job as processes on this machine, and return at once.

    The processes end when this Python does, unless `detach` is true. A sweep runs one job at a
    time, unless `max_parallel` is given.
    """
    found = launch.prepare(request)
    jobs = [LocalJob(record.copy(), detaches=request.detach) for record in found]
    launch.start(found, detach=request.detach)
    return _one_or_all(jobs, request)


@_taking(ClusterRequest)
def dry_run(request: ClusterRequest) -> list[Json]:
    """What `submit` would send, as `--dry-run` prints it."""
    return submitter.manifests(request)


def get(name: str | Path, **login: Unpack[Login]) -> Job:
    """The job of this name, on the cluster or on this machine, or the local job of this output."""
    return selection.select_one(_scope(login), _word(name))


def get_sweep(name: str | Path, **login: Unpack[Login]) -> Sweep:
    """The jobs of this sweep, or the local jobs whose outputs are in this folder."""
    return Sweep(selection.select(_scope(login), (), _word(name)))


def list_jobs(**login: Unpack[Login]) -> list[Job]:
    """All jobs in the namespace, and those that were run in this folder."""
    return selection.everything(_scope(login))


def logs(
    job: str | Path,
    *,
    role: str | Sequence[str] = (),
    tail: int | None = None,
    **login: Unpack[Login],
) -> str:
    """The merged logs of a job, even of a deleted one, or those in an output."""
    scope = _scope(login)
    try:
        found = selection.select_one(scope, _word(job))
    except NoSuchJobError as error:
        return leftovers.logs(scope, _word(job), error, role=role, tail=tail)
    return found.logs(role=role, tail=tail)


def _word(name: str | Path) -> str:
    return name if isinstance(name, str) else str(name.absolute())


def compare(
    jobs: Iterable[Job | str],
    by: str | None = None,
    mode: Mode | None = None,
    **login: Unpack[Login],
) -> list[Row]:
    """The flags that differ and the evaluations' metrics, best first by one of them."""
    sweep = Sweep(get(job, **login) if isinstance(job, str) else job for job in jobs)
    return sweep.compare(by, mode)


def push(
    folder: str | Path,
    to: str,
    *,
    size: str | None = None,
    storage_class: str | None = None,
    shared: bool = False,
    image: str | None = None,
    **login: Unpack[Login],
) -> None:
    """Upload a folder's files to a claim, which is made if need be, or to a store's URL."""
    new_claim = storage_classes.NewClaim(size=size, storage_class=storage_class, is_shared=shared)
    if not stores.is_url(to):
        claim_upload.push(_scope(login).api, Path(folder), to, new_claim, image=image)
    elif image or new_claim != storage_classes.NewClaim():
        raise Error("--size, --storage-class, --shared and --image are for a claim")
    else:
        store_files.push(Path(folder), to)


def pull(
    job: str | Path,
    folder: str | Path,
    *,
    all: bool = False,
    image: str | None = None,
    **login: Unpack[Login],
) -> None:
    """Download the output of a job, even of a deleted one, or what is at a store's URL."""
    scope, word = _scope(login), _word(job)
    if stores.is_url(word):
        download.pull_url(word, Path(folder), whole=all)
        return
    try:
        found = selection.select_one(scope, word)
    except NoSuchJobError:
        if not leftovers.has_claim(scope, word):
            raise
        found = None
    if isinstance(found, LocalJob):
        found.pull(folder, all=all)
    else:
        download.pull(
            scope.api, found.name if found else word, Path(folder), whole=all, image=image
        )


def doctor(**login: Unpack[Login]) -> list[Finding]:
    """Check the cluster, as `qnd doctor` does.

    Each finding has a `topic`, a `level` of "ok", "note" or "problem", and a `text`.
    """
    return list(examine(lambda: _scope(login).api))
