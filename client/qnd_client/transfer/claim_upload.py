"""`qnd push`: a folder's files into a claim, where each takes its name only once it is whole."""

import os
import shlex
import tarfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from qnd_api.errors import Error
from qnd_api.kube.resources import CLAIMS
from qnd_client import console
from qnd_client.cluster.api import Api
from qnd_client.cluster.storage_classes import NewClaim, make_claim
from qnd_client.files import LocalFile, accessing, files_to_push
from qnd_client.transfer.batching import CHUNK_BYTES, batches, reconnecting, repeatable
from qnd_client.transfer.helper_pod_spec import STAGE_PREFIX, Mount
from qnd_client.transfer.helper_pods import HelperPod, helper_pod

_END_OF_ARCHIVE = bytes(2 * tarfile.BLOCKSIZE)


def push(
    api: Api, folder: Path, claim_name: str, new_claim: NewClaim, *, image: str | None
) -> None:
    files = files_to_push(folder)
    size = sum(file.size for file in files)
    claim = api.get(CLAIMS, claim_name)
    if claim is None:
        claim = make_claim(api, claim_name, new_claim, size)
    elif new_claim != NewClaim():
        console.warn(f"claim {claim_name} exists, so it keeps its size, class and access mode")

    with (
        helper_pod(api, Mount(claim=claim, read_only=False), image=image) as helper,
        console.progress_bar(of_bytes=True) as bar,
        repeatable("push"),
    ):
        row = bar.add_task(claim_name, total=size)
        if failure := upload(helper, files, lambda done: bar.update(row, completed=done)):
            raise Error(f"cannot write to claim {claim_name}: {failure}")
    console.say(f"pushed {len(files)} files, {console.describe_size(size)}, to claim {claim_name}")


def upload(
    helper: HelperPod, files: Sequence[LocalFile], report: Callable[[int], None]
) -> str | None:
    """Reports the bytes sent so far. If the pod could not write them, returns why."""
    reconnecting(_remove_stale_stages, helper)
    done = 0
    for batch in batches(files, lambda file: file.size):
        if failure := reconnecting(_send, helper, batch, done, report):
            return failure
        done += sum(file.size for file in batch)
    return None


def _remove_stale_stages(helper: HelperPod) -> None:
    """A helper removes its own as it ends, unless its node dies first."""
    with helper.start("sh") as shell:
        root = shlex.quote(helper.root)
        found, _ = shell.run(f"cd {root} && printf '%s/' {STAGE_PREFIX}qnd-files-*")
        stages = set(found.split("/")) - {"", f"{STAGE_PREFIX}qnd-files-*"}
        if stages and (stale := stages - {STAGE_PREFIX + name for name in helper.living()}):
            shell.run(f"cd {root} && rm -rf {shlex.join(stale)}")


def _send(
    helper: HelperPod, batch: Sequence[LocalFile], done: int, report: Callable[[int], None]
) -> str | None:
    stage = shlex.quote(f"{helper.root}/{STAGE_PREFIX}{helper.name}")
    # Its own, since a try whose connection broke may still be running.
    own = f"{stage}/{uuid.uuid4().hex}"
    headers = [_header(f"files/{file.name}", file.size) for file in batch]
    # The last entry, so that a stream that is cut anywhere moves nothing.
    moves = _moves(batch, helper.root)
    ending = _header("moves", len(moves)) + moves + _padding(len(moves)) + _END_OF_ARCHIVE
    length = len(b"".join(headers)) + sum(f.size + len(_padding(f.size)) for f in batch)
    # This protocol cannot close standard input, so `head` ends the stream.
    script = f"""
        rm -rf {stage}; trap 'rm -rf "$own"; rmdir "$stage" 2>/dev/null || true' EXIT
        stage={stage} own={own}
        mkdir -p "$own" && cd "$own" && head -c {length + len(ending)} | tar -xomf - &&
        sync -f . && sh -e moves && sync -f .
    """

    def stream() -> Iterator[bytes]:
        sent = done
        for file, header in zip(batch, headers, strict=True):
            yield header
            for chunk in _content(file):
                yield chunk
                report(sent := sent + len(chunk))
            yield _padding(file.size)
        yield ending

    with helper.start(script) as unpacker:
        all(map(unpacker.send, filter(None, stream())))
        return unpacker.failure()


def _moves(batch: Sequence[LocalFile], root: str) -> bytes:
    by_folder: dict[str, list[str]] = {}
    for file in batch:
        by_folder.setdefault(f"{root}/{file.name.parent}/", []).append(f"files/{file.name}")
    lines = [shlex.join(["mkdir", "-p", *by_folder])]
    lines += [shlex.join(["mv", "-f", *names, folder]) for folder, names in by_folder.items()]
    return os.fsencode("\n".join(lines))


def _header(name: str, size: int) -> bytes:
    entry = tarfile.TarInfo(name)
    entry.size = size
    return entry.tobuf(tarfile.GNU_FORMAT)


def _padding(size: int) -> bytes:
    return bytes(-size % tarfile.BLOCKSIZE)


def _content(file: LocalFile) -> Iterator[bytes]:
    left = file.size
    with accessing(file.path), file.path.open("rb") as source:
        while left and (chunk := source.read(min(left, CHUNK_BYTES))):
            left -= len(chunk)
            yield chunk
    if left:
        raise Error(f"{file.path} changed while it was being read: push again")
