"""From a user's request to runs on this machine that are ready to start."""

import dataclasses
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from qnd_api import records, stores
from qnd_api.errors import Error
from qnd_api.job import TFQndJob
from qnd_client import console
from qnd_client.local import machine
from qnd_client.submission import job_builder, model_source, output_deletion, provenance
from qnd_client.submission.request import LocalRequest

if TYPE_CHECKING:
    from qnd_client.local.runner import LocalRun


def build(request: LocalRequest) -> job_builder.Submission:
    if request.output and request.output_dir:
        raise Error("give --output or --output-dir, not both")
    own = dataclasses.replace(
        request,
        data=list(filter(stores.is_url, request.data)),
        output=request.output if "://" in (request.output or "") else None,
    )
    submission = job_builder.build(own, model=model_source.here)
    console.warn(*submission.warnings)
    if sys.platform == "linux":
        submission.restart_in_place_by_default()
    return submission


def prepare(
    request: LocalRequest, confirm: output_deletion.Confirm | None = None
) -> list["LocalRun"]:
    if sys.platform == "win32":
        raise Error("a job cannot run as processes on Windows: use WSL, or submit it to a cluster")
    # Only now, since it needs what Windows lacks.
    from qnd_client.local.runner import LocalRun

    submission = build(request)
    provenance.stamp(submission)
    chosen = request.output_dir or (request.output if "://" not in (request.output or "") else None)
    runs = []
    for job in submission.jobs:
        place = f"{chosen}/{job.metadata.name}" if chosen and len(submission.jobs) > 1 else chosen
        folders = machine.data_folders(job.spec, [d for d in request.data if not stores.is_url(d)])
        output = _output_dir(job, place and str(place))
        runs.append(
            LocalRun(job, output_dir=output, data=folders, folder=submission.folder or Path.cwd())
        )
    if request.fresh:
        deletions = [each for run in runs for each in output_deletion.here(run.job, run.output_dir)]
        output_deletion.approve([each.what for each in deletions], yes=request.yes, confirm=confirm)
        for each in deletions:
            each.delete()
    for run in runs:
        with suppress(OSError, LookupError, TypeError):
            origin = records.parse(Path(run.output_dir, "origin.json").read_bytes()) or {}
            provenance.refuse_another_sweeps(run.job, origin["runs"][-1])
    return runs


def _output_dir(job: TFQndJob, chosen: str | None) -> str:
    place = chosen or job.spec.output.url or f"output/{job.metadata.name}"
    return place if "://" in place else str(Path(place).expanduser().absolute())
