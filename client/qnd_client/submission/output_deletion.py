"""`--fresh`: deletes a job's output, and nothing else."""

import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from qnd_api import names, stores, task_logs, variables
from qnd_api.errors import Error, TimedOutError
from qnd_api.folders import DiskFolder, ReadableFolder, StoreFolder
from qnd_api.job import TFQndJob
from qnd_api.kube.resources import CLAIMS
from qnd_api.launch import flag_value, leader_container
from qnd_api.stores.client import Client
from qnd_api.task_logs.segments import Segment
from qnd_client import store_credentials
from qnd_client.cluster.api import Api
from qnd_client.transfer import claim_files, helper_pods

# Asks a yes-or-no question.
Confirm = Callable[[str], bool]

_LOCK = ".qnd-lock"
_GONE_SECONDS = 300


@dataclass(frozen=True)
class Deletion:
    what: str
    delete: Callable[[], object]


def approve(things: Sequence[str], *, yes: bool, confirm: Confirm | None) -> None:
    if (what := ", ".join(things)) and not yes:
        if confirm is None:
            raise Error(f"this would delete {what} for good: to agree, add --yes")
        if not confirm(f"Delete {what} for good?"):
            raise Error("nothing was changed")


def _check_whereabouts(job: TFQndJob) -> None:
    own = flag_value(leader_container(job.spec), "output_dir")
    inside = (f"{names.OUTPUT_PATH}/", f"$({variables.OUTPUT_DIR})")
    if own and not f"{own}/".startswith(inside):
        raise Error(f"--fresh cannot delete the script's own --output_dir {own}: do that by hand")


def here(job: TFQndJob, place: str) -> list[Deletion]:
    _check_whereabouts(job)
    if "://" in place:
        return _in_store(store_credentials.local_client(job.spec), place)
    folder = Path(place)
    if not (entries := {each.name for each in folder.glob("*")}):
        return []
    is_usual = folder.resolve() == Path("output", job.metadata.name).resolve()
    is_marked = _LOCK in entries or _is_only_logs(entries, DiskFolder(folder))
    is_ours = is_marked and not Path.cwd().is_relative_to(folder.resolve())
    if not (is_usual or is_ours):
        raise _not_ours(place)
    return [Deletion(place, lambda: shutil.rmtree(folder.resolve()))]


def on_cluster(api: Api, job: TFQndJob) -> list[Deletion]:
    """To be deleted once the old job is."""
    _check_whereabouts(job)
    output = job.spec.output
    if output.url:
        return _in_store(store_credentials.client_for(api, job.spec), output.url)
    if (name := output.claim_name) and (path := output.sub_path):
        remove = partial(claim_files.remove_path, api, name, path, recursive=True, must_exist=False)
        return [Deletion(f"{name}:{path}", remove)]
    if name:
        raise Error(f"claim {name} may hold more than this output: use `qnd rm {name}:PATH`")
    if not (output.makes_claim and (claim := api.output_claim(job.metadata.name))):
        return []
    own = claim["metadata"]["name"]
    claim_files.check_unused(api, own, but_by=job.metadata.name)

    def delete() -> None:
        helper_pods.remove_ended(api)
        api.delete(CLAIMS, claim)
        deadline = time.monotonic() + _GONE_SECONDS
        while api.get(CLAIMS, own):
            if time.monotonic() > deadline:
                raise TimedOutError(
                    f"claim {own} is still in use: see `kubectl describe pvc {own}`"
                )
            time.sleep(0.3)

    return [Deletion(f"claim {own}", delete)]


def _in_store(client: Client, url: str) -> list[Deletion]:
    if not stores.is_url(url):
        raise Error(f"--fresh cannot delete {url}: use that store's own tool")
    objects, folders = client.children(url)
    if not (objects or set(folders) - {stores.CODE_FOLDER}):
        return []
    only_logs = not objects and _is_only_logs(set(folders), StoreFolder(client, url))
    if not (only_logs or client.find(stores.join(url, _LOCK))):
        raise _not_ours(url)

    def delete() -> None:
        # The mark of an output goes last, so that a deletion that is cut short can be repeated.
        (found, marks), lock = client.contents(url), stores.join(url, _LOCK)
        client.delete({*(each.url for each in found), *marks} - {lock})
        client.delete([lock])

    return [Deletion(url, delete)]


def _is_only_logs(entries: set[str], output: ReadableFolder) -> bool:
    """As a job leaves it that has failed before its leader took the output."""
    others = entries - {task_logs.FOLDER, names.RECORD_FOLDER, stores.CODE_FOLDER}
    return not others and all(map(Segment.named, output.sizes(task_logs.FOLDER)))


def _not_ours(place: str) -> Error:
    return Error(f"{place} holds more than a job's output, so qnd leaves it: empty it by hand")
