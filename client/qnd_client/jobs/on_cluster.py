"""Jobs on a cluster."""

from collections.abc import Sequence
from pathlib import Path

from qnd_api import names
from qnd_api.errors import Error
from qnd_api.kube.resources import CLAIMS, JOBS
from qnd_api.merging import merge
from qnd_api.model import Json
from qnd_api.spec import JobSpec
from qnd_api.status import JobStatus
from qnd_client import console
from qnd_client.cluster import job_logs, waiting
from qnd_client.cluster.api import Api
from qnd_client.jobs.base import Job
from qnd_client.submission.fit_jobs import check_fit
from qnd_client.transfer import download, helper_pods


class ClusterJob(Job):
    def __init__(self, api: Api, body: Json) -> None:
        self._api, self._body, self.name = api, body, body["metadata"]["name"]

    def manifest(self) -> Json:
        found = self._api.get(JOBS, self.name)
        # One with a time to live may be gone once it has ended.
        if found or not waiting.has_ended(self._body):
            self._body = found or self._api.job(self.name)
        return self._body

    def wait(self, timeout: float | None = None) -> JobStatus:
        (self._body,) = waiting.wait(self._api, [self.manifest()], timeout)
        return JobStatus.model_validate(self._body["status"])

    def logs(self, *, role: str | Sequence[str] = (), tail: int | None = None) -> str:
        lines: list[str] = []
        roles = [role] if isinstance(role, str) else role
        job_logs.print_logs(self._api, self.manifest(), roles=roles, tail=tail, into=lines)
        return "".join(f"{line}\n" for line in lines)

    def follow(self) -> JobStatus:
        job_logs.follow(self._api, [self.manifest()])
        return self.status()

    def pull(self, folder: str | Path, *, all: bool = False) -> None:
        download.pull(self._api, self.name, Path(folder), whole=all, image=None)

    def suspend(self) -> None:
        self._edit({"suspend": True})

    def resume(self) -> None:
        self._edit({"suspend": False})

    def scale(self, *, workers: int | None = None, ps: int | None = None) -> None:
        """Go on with another number of tasks."""
        counts = (("worker", workers), ("ps", ps))
        if not (change := {role: {"replicas": n} for role, n in counts if n is not None}):
            raise Error("say what to scale to: --workers N, --ps N or both")
        try:
            spec = JobSpec.model_validate(merge(self.manifest()["spec"], change))
        except ValueError:
            pass  # The API server says what is wrong.
        else:
            check_fit(spec)
        self._edit(change)

    def delete(self, *, with_output: bool = False) -> None:
        delete(self._api, self.name, with_output=with_output)

    def _edit(self, spec: Json) -> None:
        if waiting.has_ended(job := self.manifest()):
            phase = job["status"]["phase"]
            raise Error(f"{self.name} has {phase.lower()}: go on with `qnd submit --resume`")
        self._api.patch(JOBS, self.name, {"spec": spec})


def delete(api: Api, name: str, *, with_output: bool) -> None:
    """Its claim can be deleted even if the job is gone."""
    claim = api.output_claim(name)
    if not (with_output and claim) or api.get(JOBS, name):
        api.delete(JOBS, job := api.job(name))
        console.say(f"{name} deleted")
        if with_output and (place := job["spec"]["output"].get("url")):
            console.note(f"its output stays in {place}: see `qnd rm`")
    if claim and with_output:
        helper_pods.remove_ended(api)
        api.delete(CLAIMS, claim)
        console.say(f"claim {names.output_claim(name)} deleted")
    elif claim:
        console.note(f"its output stays in claim {names.output_claim(name)}")


def of_sweep(api: Api, sweep: str, *, everywhere: bool = False) -> list[Json]:
    api.path(JOBS, sweep)  # Refuses what is no name, and so could widen the selector.
    return api.items(JOBS, everywhere=everywhere, labelSelector=f"{names.SWEEP_LABEL}={sweep}")


def select(api: Api, jobs: Sequence[str], sweep: str | None = None) -> list[Json]:
    """A name that no job has may be a sweep's."""
    found = []
    for name in jobs:
        job = api.get(JOBS, name)
        found += [job] if job else of_sweep(api, name) or [api.job(name)]
    if sweep is not None:
        if not (members := of_sweep(api, sweep)):
            labels = (job["metadata"].get("labels", {}) for job in api.items(JOBS))
            known = sorted({each.get(names.SWEEP_LABEL) for each in labels} - {None})
            have = f"there are {', '.join(known)}" if known else "start one with --sweep"
            raise Error(f"no sweep {sweep} in namespace {api.namespace}: {have}")
        found += members
    if not found:
        raise Error("give the names of jobs, or --sweep NAME")
    return list({job["metadata"]["uid"]: job for job in found}.values())
