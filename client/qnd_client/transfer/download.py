"""`qnd pull`: a job's output into a folder, with a word on all that did not come."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from qnd_api import fit, stores
from qnd_api.errors import Error
from qnd_api.kube.resources import CLAIMS, JOBS
from qnd_api.launch import leader_container, user_template
from qnd_api.model import Json
from qnd_api.spec import JobSpec
from qnd_api.stores.client import Client
from qnd_client import console, store_credentials
from qnd_client.cluster import waiting
from qnd_client.cluster.api import Api
from qnd_client.transfer import snapshot, store_download
from qnd_client.transfer.batching import reconnecting, repeatable
from qnd_client.transfer.claim_download import DownloadSummary, Fetcher
from qnd_client.transfer.destination import Destination, destination
from qnd_client.transfer.helper_pod_spec import Mount
from qnd_client.transfer.helper_pods import HelperPod, helper_pod

_MAX_NAMED = 5
_FIT_FOLDERS = {fit.FILES_FOLDER, fit.STATE_FOLDER}

Report = Callable[[int, int], None]
# Brings one folder of the output, or with "" all of it.
Fetch = Callable[[str, Destination, Report], DownloadSummary]


def pull(api: Api, name: str, folder: Path, *, whole: bool, image: str | None) -> None:
    job = api.get(JOBS, name)
    if job and stores.is_url(url := job["spec"]["output"].get("url")):
        client = store_credentials.client_for(api, JobSpec.model_validate(job["spec"]))
        _pull_from_store(client, url, name, job, folder, whole=whole)
        return
    with helper_pod(api, output_mount(api, name, job), image=image) as helper:
        fetch = partial(download, helper, is_running=job is not None and not waiting.has_ended(job))
        _pull(partial(reconnecting, _fit_folders, helper), fetch, name, job, folder, whole=whole)


def pull_url(url: str, folder: Path, *, whole: bool) -> None:
    client = store_credentials.own_client()
    _pull_from_store(client, url, stores.join(url), None, folder, whole=whole)


def _pull_from_store(
    client: Client, url: str, name: str, job: Json | None, folder: Path, *, whole: bool
) -> None:
    def fetch(part: str, target: Destination, report: Report) -> DownloadSummary:
        fetched = store_download.download(client, stores.join(url, part), target, report)
        _mention("removed by the job before they could be pulled", fetched.removed)
        return fetched

    _pull(
        lambda: _FIT_FOLDERS & set(client.children(url)[1]), fetch, name, job, folder, whole=whole
    )


def _pull(
    fit_folders: Callable[[], set[str]],
    fetch: Fetch,
    name: str,
    job: Json | None,
    folder: Path,
    *,
    whole: bool,
) -> None:
    with console.progress_bar(of_bytes=True) as bar, repeatable("pull"):
        present = set() if whole else fit_folders()
        only_files = not whole and _is_fit(job, present)
        if only_files and fit.FILES_FOLDER not in present:
            raise Error(
                f'{name}\'s script has saved no file, as model.save("model.keras") would:'
                f" `qnd pull --all {name} DIR` brings its checkpoints and TensorBoard events"
            )
        row = bar.add_task(name, total=None)
        with destination(folder, name.rpartition("/")[2], keeps_old=only_files) as target:
            fetched = fetch(
                fit.FILES_FOLDER if only_files else "",
                target,
                lambda done, total: bar.update(row, completed=done, total=total),
            )
    console.say(f"pulled {fetched.files} files, {console.describe_size(fetched.size)}, to {folder}")
    if only_files:
        console.say(
            "these are the script's own; its checkpoints and TensorBoard events come with"
            f" `qnd pull --all {name} DIR`"
        )


def download(
    helper: HelperPod, part: str, target: Destination, report: Report, *, is_running: bool
) -> DownloadSummary:
    """Reports the bytes received so far, and of how many."""

    def look() -> snapshot.FolderSnapshot:
        with helper.start("sh") as shell:
            return snapshot.take(shell, f"{helper.root}/{part}".rstrip("/"), is_running=is_running)

    seen = reconnecting(look)
    total = sum(file.size for file in seen.files)
    fetched = Fetcher(helper, target, lambda done: report(done, total)).fetch(seen)
    links = [name for name, leads_to in seen.links.items() if not target.link(name, leads_to)]
    _mention("skipped, as links that lead elsewhere or as devices", [*links, *seen.others])
    _mention("skipped, as the job has not finished them", seen.unfinished)
    _mention("removed by the job before they could be pulled", fetched.removed)
    _mention("written to while they were pulled, so perhaps not whole", fetched.changing)
    if seen.flaw:
        advice = ": suspend the job, and pull again" if is_running else ""
        raise Error(f"pulled {fetched.files} files, but perhaps not all ({seen.flaw}){advice}")
    return fetched


def _mention(what: str, names: Sequence[str]) -> None:
    if names:
        named = ", ".join(repr(name.removeprefix("./")) for name in names[:_MAX_NAMED])
        more = f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else ""
        console.warn(f"{what}: {named}{more}")


def _tolerations(job: Json | None) -> list[Json]:
    """The leader's, since the disk may be within reach only of nodes like its own."""
    try:
        spec = JobSpec.model_validate(job["spec"] if job else None)
    except ValueError:
        return []
    return list(user_template(spec, spec.leader.role)["spec"].get("tolerations", ()))


def _fit_folders(helper: HelperPod) -> set[str]:
    folders = " ".join(_FIT_FOLDERS)
    script = f"for name in {folders}; do if [ -d {helper.root}/$name ]; then echo $name; fi; done"
    with helper.start(script) as listing:
        found = listing.readall().decode(errors="replace").split()
        if failure := listing.failure():
            raise Error(f"the output could not be listed ({failure}): pull again")
    return set(found)


def _is_fit(job: Json | None, folders: set[str]) -> bool:
    if job is None:  # Deleted, so only its output can tell.
        return folders == _FIT_FOLDERS
    try:
        return fit.runs_fit(leader_container(JobSpec.model_validate(job["spec"])))
    except ValueError:  # A later release's, or one that the operator has refused.
        return fit.runs_fit(job["spec"])


def output_mount(api: Api, name: str, job: Json | None) -> Mount:
    output = job["spec"]["output"] if job else {}
    if "url" in output:
        raise Error(f"{name} writes to {output['url']}: fetch it with that store's own tool")
    if output.get("ephemeral"):
        raise Error(f"{name}'s output is ephemeral: while its leader runs, use kubectl cp")
    claim = (
        api.get(CLAIMS, output["claimName"]) if "claimName" in output else api.output_claim(name)
    )
    if claim is None:
        api.job(name)  # Says so if there is no such job.
        raise Error(f"{name} has no output claim yet: see `qnd status {name}`")
    return Mount(
        claim=claim, read_only=True, sub_path=output.get("subPath"), tolerations=_tolerations(job)
    )
