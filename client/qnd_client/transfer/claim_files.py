"""Lists and removes claims and the files on them."""

import posixpath
import shlex
from dataclasses import dataclass

from qnd_api import names
from qnd_api.errors import Error
from qnd_api.kube.resources import CLAIMS, JOBS
from qnd_api.model import Json
from qnd_client.cluster.api import Api
from qnd_client.cluster.waiting import has_ended
from qnd_client.transfer import helper_pods
from qnd_client.transfer.helper_pod_spec import Mount

# A name may hold anything but a slash, so two of those end it.
_LIST = """if [ -d {0} ]; then cd {0} &&
  find . -mindepth 1 -maxdepth 1 -exec stat -c '%F/%s/%n//' {{}} +
else stat -c '%F/%s/.///' {0}; fi"""
_ANOTHER_USERS = (
    ": another user wrote that, so use `qnd exec JOB -- rm ...` while its job runs, "
    "or remove the whole claim"
)


@dataclass(frozen=True)
class DirectoryEntry:
    name: str
    # None for a folder.
    size: int | None


def claim_of(api: Api, name: str) -> Json:
    if claim := api.get(CLAIMS, name):
        return claim
    advice = (
        f"did you mean {names.output_claim(name)}?" if api.output_claim(name) else "see `qnd ls`"
    )
    raise Error(f"no claim {name} in namespace {api.namespace}: {advice}")


def claims_of(job: Json) -> set[str]:
    spec = job["spec"]
    output = spec.get("output", {})
    found = {mount.get("claimName") for mount in spec.get("data", ())}
    if not (output.get("url") or output.get("ephemeral")):
        found.add(output.get("claimName") or names.output_claim(job["metadata"]["name"]))
    return found - {None}


def _inside(path: str) -> str:
    if ".." in path.split("/"):
        raise Error(f"{path} leads out of the claim: give a path without ..")
    return posixpath.normpath(f"{helper_pods.HelperPod.root}/{path}")


def _run(api: Api, claim: str, script: str, *, writes: bool) -> str:
    mount = Mount(claim=claim_of(api, claim), read_only=not writes)
    with helper_pods.helper_pod(api, mount, image=None) as pod, pod.start("sh") as shell:
        output, errors = shell.run(script)
    if errors:
        advice = _ANOTHER_USERS if writes and "Permission denied" in errors else ""
        raise Error(
            f"claim {claim}: {errors.replace(helper_pods.HelperPod.root, '').strip()}{advice}"
        )
    return output


def entries(api: Api, claim: str, path: str) -> list[DirectoryEntry]:
    text = _run(api, claim, _LIST.format(shlex.quote(_inside(path))), writes=False)
    rows = (row.split("/", 3) for row in text.split("//\n") if row)
    own = posixpath.basename(_inside(path))
    found = (
        DirectoryEntry(name or own, None if kind == "directory" else int(size))
        for kind, size, _, name in rows
    )
    return sorted(found, key=lambda entry: entry.name)


def remove_path(
    api: Api, claim: str, path: str, *, recursive: bool, must_exist: bool = True
) -> None:
    inside = _inside(path)
    if inside == helper_pods.HelperPod.root:
        raise Error(f"{claim}:{path} is the whole claim: to remove that, give `qnd rm {claim}`")
    options = ["-r"] * recursive + ["-f"] * (not must_exist)
    _run(api, claim, shlex.join(["rm", *options, "--", inside]), writes=True)


def remove_claim(api: Api, name: str) -> None:
    helper_pods.remove_ended(api)
    api.delete(CLAIMS, claim_of(api, name))


def check_unused(api: Api, claim: str, *, but_by: str | None = None) -> None:
    for job in api.items(JOBS):
        if claim in claims_of(job) and job["metadata"]["name"] != but_by:
            name = job["metadata"]["name"]
            who = f"the pods of {name} keep" if has_ended(job) else f"{name} uses"
            raise Error(f"{who} claim {claim}: first `qnd delete {name}`")
