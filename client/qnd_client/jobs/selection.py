"""Which jobs a user means, on the cluster or on this machine."""

import functools
import os
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import datetime
from pathlib import Path

from qnd_api import names
from qnd_api.errors import Error
from qnd_api.kube.credentials import NoClusterError
from qnd_api.kube.resources import JOBS
from qnd_api.model import Json
from qnd_client import console
from qnd_client.cluster.api import Api
from qnd_client.jobs import on_cluster
from qnd_client.jobs.base import Job
from qnd_client.jobs.local import LocalJob
from qnd_client.jobs.on_cluster import ClusterJob
from qnd_client.local import records
from qnd_client.local.records import Record


class NoSuchJobError(Error):
    """Its output may still be there."""


class Scope:
    """Where to look. Naming a cluster or a namespace leaves out this machine's jobs."""

    def __init__(
        self,
        *,
        local: bool | None = False,
        namespace: str | None = None,
        context: str | None = None,
        kubeconfig: str | Path | None = None,
    ) -> None:
        self.is_local, self.is_cluster = bool(local), bool(namespace or context or kubeconfig)
        if self.is_local and self.is_cluster:
            raise Error("--local is for this machine's jobs: leave out -n, --context, --kubeconfig")
        self._login = kubeconfig, context, namespace
        self._is_out_of_reach = False

    @functools.cached_property
    def api(self) -> Api:
        if self.is_local:
            raise Error("this is for a cluster: leave out --local")
        return Api(*self._login)

    @functools.cached_property
    def on_machine(self) -> list[Record]:
        return [] if self.is_cluster else records.everywhere()

    @functools.cached_property
    def here(self) -> list[Record]:
        """A folder is to local jobs what a namespace is to those on a cluster."""
        return list(filter(records.is_from_here, self.on_machine))

    def ask(self, question: Callable[[Api], list[Json]], *, deletes: bool = False) -> list[Json]:
        """For one who has local jobs, and so may well have no cluster."""
        if self.is_local or self._is_out_of_reach:
            return []
        try:
            return question(self.api)
        except NoClusterError:
            return []
        except Error as error:
            if deletes:
                raise Error(f"{error.message}; for this machine's jobs, add --local") from None
            self._is_out_of_reach = True
            console.warn(f"{error.message}; taking this machine's jobs, as --local would")
            return []


def select(
    scope: Scope, words: Sequence[str] = (), sweep: str | None = None, *, deletes: bool = False
) -> list[Job]:
    """Each word is a job's name, a sweep's name, or a local job's output or a folder of those."""
    if not words and sweep is None:
        raise Error("give the names of jobs, or --sweep NAME")
    found = [job for word in words for job in _meant_by(scope, word, deletes=deletes)]
    if sweep is not None:
        found += _meant_by(scope, sweep, is_sweep=True, deletes=deletes)
    return distinct(found)


def select_one(scope: Scope, word: str) -> Job:
    first, *others = select(scope, [word])
    if others:
        listed = ", ".join(job.name for job in (first, *others))
        raise Error(f"{word} has several jobs: give one of {listed}")
    return first


def everything(
    scope: Scope, sweep: str | None = None, *, everywhere: bool = False, deletes: bool = False
) -> list[Job]:
    def question(api: Api) -> list[Json]:
        if sweep is None:
            return api.items(JOBS, everywhere=everywhere)
        return on_cluster.of_sweep(api, sweep, everywhere=everywhere)

    own = scope.on_machine if everywhere else scope.here
    if not (own or scope.is_local):
        return [ClusterJob(scope.api, body) for body in question(scope.api)]
    bodies = scope.ask(question, deletes=deletes)
    if bodies and deletes:
        raise Error(f"there are jobs both here and on the cluster: {_how_to_choose(scope)}")
    local = [LocalJob(record) for record in own if sweep in (None, record.sweep)]
    return [*(ClusterJob(scope.api, body) for body in bodies), *local]


def is_place(word: str) -> bool:
    return "/" in word or os.sep in word or word in (".", "..")


def _meant_by(scope: Scope, word: str, *, is_sweep: bool = False, deletes: bool) -> Sequence[Job]:
    if is_place(word):
        if not (found := _at(word)):
            raise NoSuchJobError(f"{word} is not the output of a job that ran on this machine")
        return list(map(LocalJob, found))
    if not (own := _named(scope.here, word, is_sweep=is_sweep)):
        return _not_from_here(scope, word, is_sweep=is_sweep)

    def question(api: Api) -> list[Json]:
        found = [] if is_sweep else [api.get(JOBS, word) or api.output_claim(word)]
        return list(filter(None, found)) or on_cluster.of_sweep(api, word)

    if theirs := scope.ask(question, deletes=deletes):
        # So that one who tries a job here, and then submits it, need not say more.
        newest = max(each.settings.created for each in own).replace(microsecond=0)
        created = (datetime.fromisoformat(each["metadata"]["creationTimestamp"]) for each in theirs)
        if max(created) < newest:
            raise Error(f"{word} is both here and on the cluster: {_how_to_choose(scope)}")
        console.note(
            f"taking the {word} on the cluster, which is newer; for the local one, add --local"
        )
        return _on_cluster(scope.api, word, is_sweep=is_sweep)
    is_one_sweep = len({each.folder.parent.parent for each in own}) == 1
    if len({each.name for each in own}) < len(own) or not is_one_sweep:
        places = ", ".join(each.output for each in own)
        raise Error(f"several runs here are named {word}: give the output of one, from {places}")
    return list(map(LocalJob, own))


def _not_from_here(scope: Scope, word: str, *, is_sweep: bool) -> Sequence[Job]:
    try:
        if scope.is_local:
            raise NoSuchJobError(f"no job {word} was run in this folder: see `qnd list -A --local`")
        return _on_cluster(scope.api, word, is_sweep=is_sweep)
    except (NoClusterError, NoSuchJobError) as error:
        if not scope.is_cluster and (found := _at(word)):
            return list(map(LocalJob, found))
        if elsewhere := _named(scope.on_machine, word, is_sweep=is_sweep):
            newest = elsewhere[-1]
            raise NoSuchJobError(
                f"no job {word} here, but one was run in {newest.settings.started_in}: "
                f"go there, or give its output, {newest.output}"
            ) from None
        if isinstance(error, NoSuchJobError):
            raise
        if known := ", ".join(dict.fromkeys(each.sweep or each.name for each in scope.here)):
            raise NoSuchJobError(
                f"no job {word} here, and no cluster: give one of {known}"
            ) from None
        raise NoSuchJobError(error.message) from None


def _on_cluster(api: Api, word: str, *, is_sweep: bool) -> list[ClusterJob]:
    job = None if is_sweep else api.get(JOBS, word)
    if bodies := [job] if job else on_cluster.of_sweep(api, word):
        return [ClusterJob(api, body) for body in bodies]
    if not is_sweep:
        raise NoSuchJobError(api.no_job(word))
    labels = (job["metadata"].get("labels", {}) for job in api.items(JOBS))
    known = sorted({each.get(names.SWEEP_LABEL) for each in labels} - {None})
    have = f"there are {', '.join(known)}" if known else "start one with --sweep"
    raise NoSuchJobError(f"no sweep {word} in namespace {api.namespace}: {have}")


def _named(known: Sequence[Record], word: str, *, is_sweep: bool) -> list[Record]:
    """A name that no job has may be a sweep's."""
    jobs = [] if is_sweep else [each for each in known if each.name == word]
    return jobs or [each for each in known if each.sweep == word]


def _at(place: str) -> list[Record]:
    folder = records.folder_for(place)
    return [record] if (record := Record.read(folder)) else records.inside(folder.parent)


def _how_to_choose(scope: Scope) -> str:
    return f"add --local for this machine, or -n {scope.api.namespace} for the cluster"


def distinct(jobs: Sequence[Job]) -> list[Job]:
    """Local jobs whose names are not their own here go by their outputs."""
    found = list({j.output if isinstance(j, LocalJob) else j.name: j for j in jobs}.values())
    counts = Counter(job.name for job in found)
    for job in found:
        if isinstance(job, LocalJob) and counts[job.name] > 1:
            job.name = job.output
    return found
