"""What is done to several jobs at once, wherever each runs."""

from collections.abc import Iterator, Sequence

from qnd_api.model import Json
from qnd_client.cluster import waiting
from qnd_client.jobs import local, on_cluster
from qnd_client.jobs.base import Job
from qnd_client.jobs.local import LocalJob
from qnd_client.jobs.on_cluster import ClusterJob


def _split(jobs: Sequence[Job]) -> tuple[list[ClusterJob], list[LocalJob]]:
    theirs = [job for job in jobs if isinstance(job, ClusterJob)]
    return theirs, [job for job in jobs if isinstance(job, LocalJob)]


def wait(jobs: Sequence[Job], timeout: float | None) -> Sequence[Json]:
    """Returns their manifests once all have ended."""
    theirs, own = _split(jobs)
    tracks: list[Iterator[list[Json]]] = [on_cluster.track(theirs)] if theirs else []
    tracks += [local.track(own)] if own else []
    merged = ([job for part in parts for job in part] for parts in zip(*tracks, strict=True))
    return waiting.wait(merged, timeout)


def suspend(jobs: Sequence[Job]) -> None:
    theirs, own = _split(jobs)
    for job in theirs:
        job.suspend()
    local.stop(own)


def resume(jobs: Sequence[Job]) -> None:
    theirs, own = _split(jobs)
    for job in theirs:
        job.resume()
    local.resume(own)


def delete(jobs: Sequence[Job], *, with_output: bool) -> None:
    local.stop(_split(jobs)[1])
    for job in jobs:
        job.delete(with_output=with_output)
