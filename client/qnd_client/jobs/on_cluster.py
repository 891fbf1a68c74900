"""Jobs on a cluster."""

import contextlib
import os
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from qnd_api import names, stores
from qnd_api.errors import Error
from qnd_api.folders import ReadableFolder
from qnd_api.kube.resources import CLAIMS, JOBS
from qnd_api.model import Json
from qnd_api.spec import JobSpec
from qnd_api.status import JobStatus
from qnd_api.stores import downloads
from qnd_client import console, store_credentials
from qnd_client.cluster import job_logs, task_exec, waiting
from qnd_client.cluster.api import Api
from qnd_client.jobs.base import Job
from qnd_client.jobs.scaling import scaled
from qnd_client.transfer import download, helper_pods, output_files


class ClusterJob(Job):
    def __init__(self, api: Api, body: Json) -> None:
        self.api, self._body, self.name = api, body, body["metadata"]["name"]

    def last_seen(self) -> Json:
        return self._body

    def manifest(self) -> Json:
        found = self.api.get(JOBS, self.name)
        # One with a time to live may be gone once it has ended.
        if found or not waiting.has_ended(self._body):
            self._body = found or self.api.job(self.name)
        return self._body

    def wait(self, timeout: float | None = None) -> JobStatus:
        (self._body,) = waiting.wait(waiting.track(self.api, [self.manifest()]), timeout)
        return JobStatus.model_validate(self._body["status"])

    def print_logs(
        self, *, role: str | Sequence[str], tail: int | None, into: list[str] | None = None
    ) -> None:
        roles = [role] if isinstance(role, str) else role
        job_logs.print_logs(self.api, self.manifest(), roles=roles, tail=tail, into=into)

    def follow(self, *, role: str | Sequence[str] = (), tail: int | None = None) -> JobStatus:
        roles = [role] if isinstance(role, str) else role
        (self._body,) = job_logs.follow(self.api, [self.manifest()], roles=roles, tail=tail)
        return JobStatus.model_validate(self._body.get("status", {}))

    def output_files(self) -> contextlib.AbstractContextManager[ReadableFolder]:
        return output_files.of_job(self.api, self.name, self._body)

    def mirror_events(self, folder: Path) -> None:
        # A helper would tie a claim that has no disk yet to its own node.
        if self.manifest().get("status", {}).get("progress"):
            _copy_events(self.api, self._body, folder)

    def pull(self, folder: str | Path, *, all: bool = False) -> None:
        download.pull(self.api, self.name, Path(folder), whole=all, image=None)

    def execute(self, command: Sequence[str], task: str | None) -> int:
        return task_exec.execute(self.api, self._body, task, command)

    def suspend(self) -> None:
        self._edit({"suspend": True})

    def resume(self) -> None:
        self._edit({"suspend": False})

    def scale(self, *, workers: int | None = None, ps: int | None = None) -> None:
        self._edit(scaled(self.manifest()["spec"], workers=workers, ps=ps))

    def delete(self, *, with_output: bool = False) -> None:
        delete(self.api, self.name, with_output=with_output)

    def _edit(self, spec: Json) -> None:
        if waiting.has_ended(job := self.manifest()):
            phase = job["status"]["phase"]
            raise Error(f"{self.name} has {phase.lower()}: go on with `qnd submit --resume`")
        self.api.patch(JOBS, self.name, {"spec": spec})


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


def track(jobs: Sequence[ClusterJob]) -> Iterator[list[Json]]:
    return waiting.track(jobs[0].api, [job.last_seen() for job in jobs])


def _copy_events(api: Api, job: Json, folder: Path) -> None:
    """Appends what is new."""
    if stores.is_url(url := job["spec"]["output"].get("url")):
        downloads.follow_events(
            store_credentials.client_for(api, JobSpec.model_validate(job["spec"])), url, folder
        )
        return
    mount = download.output_mount(api, job["metadata"]["name"], job)
    with helper_pods.helper_pod(api, mount, image=None) as pod, pod.start("sh") as shell:
        listing = "find . -type f -name '*tfevents*' -exec stat -c '%s %n//' {} +"
        rows, _ = shell.run(f"cd {pod.root} && {listing}")
        for size, _, name in (row.partition(" ") for row in rows.split("//\n") if row):
            path = folder / name
            if not path.resolve().is_relative_to(folder.resolve()):
                continue
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file:
                if file.tell() < int(size):
                    script = (
                        f"tail -c +{file.tell() + 1} {shlex.quote(f'{pod.root}/{name}')}; exit\n"
                    )
                    with pod.start("sh") as reading:
                        reading.send(os.fsencode(script))
                        file.writelines(iter(lambda: reading.read(1 << 18), b""))
