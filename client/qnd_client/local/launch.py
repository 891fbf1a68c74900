"""From a user's request to the records of jobs on this machine that are ready to start."""

import dataclasses
import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from qnd_api import fit, names, stores, variables
from qnd_api.errors import Error
from qnd_api.job import TFQndJob
from qnd_api.launch import leader_container, origin_of
from qnd_api.records import parse
from qnd_api.status import Phase
from qnd_client import console
from qnd_client.local import machine, records
from qnd_client.local.records import LocalSettings, Record
from qnd_client.submission import job_builder, model_source, output_deletion, provenance
from qnd_client.submission.request import LocalRequest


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


def prepare(request: LocalRequest, confirm: output_deletion.Confirm | None = None) -> list[Record]:
    """All of the request's jobs. Those that are to run are held, for a driver."""
    if sys.platform == "win32":
        raise Error("a job cannot run as processes on Windows: use WSL, or submit it to a cluster")
    wanted = _records_for(request)
    for record in wanted:
        if records.is_driven(record.folder):
            raise _running(record)
    if request.fresh:
        deletions = [each for r in wanted for each in output_deletion.here(r.job, r.output)]
        output_deletion.approve([each.what for each in deletions], yes=request.yes, confirm=confirm)
        for each in deletions:
            each.delete()
    earlier = [None if request.fresh else Record.read(record.folder) for record in wanted]
    was_cut_short = any(old and not old.job.status.ended for old in earlier)
    found, held = [], []
    for record, old in zip(wanted, earlier, strict=True):
        with suppress(OSError, LookupError, TypeError):
            origin = parse(Path(record.output, "origin.json").read_bytes()) or {}
            provenance.refuse_another_sweeps(record.job, origin["runs"][-1])
        if old and record.sweep and not request.resume and _is_done(old, record, was_cut_short):
            found.append(old)
            continue
        if old:
            _refuse_if_finished(old, record)
        record.begin_again(old.job.status if old and old.name == record.name else None)
        found.append(record)
        held.append(record)
    hold(held)
    return found


def hold(wanted: Sequence[Record]) -> None:
    """All of them or none, and saved as waiting for a driver."""
    # Only now, since it needs what Windows lacks.
    from qnd_client.local import driver

    with ExitStack() as stack:
        for record in wanted:
            if not record.hold():
                raise _running(record)
            stack.callback(record.release)
        driver.enqueue(wanted)
        stack.pop_all()


def start(prepared: Sequence[Record], *, detach: bool) -> None:
    """Returns at once. Unless they are detached, the jobs end with this process."""
    from qnd_client.local import driver

    if held := [record for record in prepared if record.lock is not None]:
        if detach:
            driver.detach(held)
        else:
            driver.Driver(held).run_in_background()


def run(prepared: Sequence[Record]) -> int:
    """Shows the jobs' logs until they are at rest. Returns the exit code."""
    from qnd_client.local import driver

    held = [record for record in prepared if record.lock is not None]
    code = driver.Driver(held, shows_logs=True).run()
    return max(code, *(int(each.job.status.phase == Phase.FAILED) for each in prepared))


def _records_for(request: LocalRequest) -> list[Record]:
    submission = build(request)
    provenance.stamp(submission)
    chosen = request.output_dir or (request.output if "://" not in (request.output or "") else None)
    found = []
    for job in submission.jobs:
        place = f"{chosen}/{job.metadata.name}" if chosen and len(submission.jobs) > 1 else chosen
        output = _output_dir(job, place and str(place))
        settings = LocalSettings(
            workdir=submission.folder or Path.cwd(),
            data=machine.data_folders(job.spec, [d for d in request.data if not stores.is_url(d)]),
            max_parallel=job.spec.sweep.max_parallel if job.spec.sweep else 1,
            url=output if "://" in output else None,
        )
        found.append(Record(records.folder_for(output), job, settings))
    return found


def _running(record: Record) -> Error:
    return Error(
        f"a job is running in {record.output}: wait for it, stop it with `qnd suspend`, "
        "or give another --name or --output-dir"
    )


def _is_done(old: Record, new: Record, was_cut_short: bool) -> bool:
    """A failed job is tried again only once all of its sweep have had their turn."""
    phase = old.job.status.phase
    if _work_of(old) != _work_of(new) or phase not in (
        Phase.SUCCEEDED,
        *[Phase.FAILED] * was_cut_short,
    ):
        return False
    before, now = (origin_of(each.job.metadata.annotations).get("code") for each in (old, new))
    if before == now:
        console.note(f"{old.name} has {phase.lower()} already, and is left as it is")
    elif phase == Phase.SUCCEEDED:
        console.warn(
            f"{old.name} has succeeded already and is left as it is, though the folder's files "
            "have changed since: add --fresh to run all of the sweep again"
        )
    return before == now or phase == Phase.SUCCEEDED


def _work_of(record: Record) -> object:
    spec = record.job.spec
    return spec.revision, (
        spec.sweep and spec.sweep.model_dump(exclude={"name", "max_parallel"}, exclude_none=True)
    ) or None


def _refuse_if_finished(old: Record, new: Record) -> None:
    """The leader would refuse too, but its failure would replace the finished job's result."""
    job = new.job
    resumes = job.metadata.annotations.get(
        names.RESUME_ANNOTATION
    ) == "true" or variables.RESUME in {*os.environ, *(each.name for each in job.spec.env)}
    both_fit = all(fit.runs_fit(leader_container(each.job.spec)) for each in (old, new))
    if both_fit and old.job.status.phase == Phase.SUCCEEDED and not resumes:
        raise Error(
            f"{old.output} holds an earlier run, and it had finished: add --resume to go on from "
            "it, or --fresh to delete it and start again"
        )


def _output_dir(job: TFQndJob, chosen: str | None) -> str:
    place = chosen or job.spec.output.url or f"output/{job.metadata.name}"
    return place if "://" in place else str(Path(place).expanduser().absolute())
