"""What a job is told of its own origin, for its leader to put in the output."""

import json
import subprocess
from pathlib import Path

from qnd_api import names
from qnd_api.errors import Error
from qnd_api.job import TFQndJob
from qnd_api.launch import origin_of
from qnd_api.model import Json
from qnd_client.submission import code_archive
from qnd_client.submission.job_builder import Submission
from qnd_client.submission.replacement import AS_WRITTEN

# All of an object's annotations may take 256 KiB.
_MAX_WRITTEN = 50_000


def stamp(submission: Submission) -> None:
    found: Json = {}
    if submission.folder:
        digest = code_archive.digest(
            submission.folder, always=submission.needed_files, to_store=submission.has_store
        )
        found = {"code": digest, "git": _commit(submission.folder)}
    for job, written in zip(submission.jobs, submission.written, strict=True):
        notes = job.metadata.annotations
        origin = {key: value for key, value in origin_of(notes).items() if key == "sweep"} | found
        own = {names.ORIGIN_ANNOTATION: json.dumps(origin), AS_WRITTEN: json.dumps(written)}
        job.metadata.annotations = notes | {k: v for k, v in own.items() if len(v) < _MAX_WRITTEN}


def refuse_another_sweeps(job: TFQndJob, before: Json) -> None:
    """`before` is the origin of the job whose name, and so whose output, this one would take."""
    theirs, ours = before.get("sweep"), origin_of(job.metadata.annotations).get("sweep")
    if theirs and ours and theirs != ours:
        flags = " ".join(f"--{flag}={value}" for flag, value in theirs.items())
        raise Error(
            f"{job.metadata.name} is another sweep's job, with {flags}: "
            "give this sweep another --name, or start again with --fresh"
        )


def _commit(folder: Path) -> Json | None:
    def git(*words: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(folder), *words]
        done = subprocess.run(command, capture_output=True, check=True, timeout=20)
        return done.stdout.decode(errors="replace").strip()

    try:
        commit = git("rev-parse", "HEAD")
        return {"commit": commit, "changed": bool(git("status", "--porcelain", "--", "."))}
    except (OSError, subprocess.SubprocessError):
        return None
