"""`qnd pull` from a store, into the layout that an output has on a disk."""

import os
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from qnd_api import checkpoint_names, fit, stores
from qnd_api.errors import Error
from qnd_api.stores import commits
from qnd_api.stores.client import Client, Object, in_parallel
from qnd_api.stores.errors import GoneError
from qnd_client.transfer.claim_download import DownloadSummary
from qnd_client.transfer.destination import Destination

_TRIES = 5
_OF_A_CHECKPOINT = re.compile(r"((?:.*/)?)(?:model\.ckpt-([0-9]+)\.[^/]*|place-([0-9]+)\.json)")
_OF_AN_EXPORT = re.compile(r"(export/(?:[^/]+/)?[0-9]+/).*")


def download(
    client: Client, url: str, target: Destination, report: Callable[[int, int], None]
) -> DownloadSummary:
    """A checkpoint or an export comes whole or not at all."""
    for _ in range(_TRIES):
        files = commits.files_among(client, url, client.walk(url))
        files = {name: parts for name, parts in files.items() if not name.startswith(".qnd-")}
        if not files:
            raise Error(f"{url} holds no files")
        if fetched := _Pull(client, files, target, report).run():
            return fetched
    raise Error("the job removes its checkpoints sooner than they come: suspend it, and pull again")


class _Pull:
    def __init__(
        self,
        client: Client,
        files: commits.Files,
        target: Destination,
        report: Callable[[int, int], None],
    ) -> None:
        self._client, self._files, self._target, self._report = client, files, target, report
        self._total = sum(part.size for parts in files.values() for part in parts)
        self._fetched = DownloadSummary()

    def run(self) -> DownloadSummary | None:
        """None if a folder's checkpoints were all gone before they came."""
        checkpoints: dict[tuple[str, int], list[str]] = defaultdict(list)
        others: dict[str, list[str]] = defaultdict(list)
        for name in self._files:
            own = _OF_A_CHECKPOINT.fullmatch(name)
            if own and not name.startswith(f"{fit.FILES_FOLDER}/"):
                checkpoints[own[1], int(own[2] or own[3])].append(name)
            else:
                export = _OF_AN_EXPORT.fullmatch(name)
                others[export[1] if export else name].append(name)
        steps: dict[str, list[int]] = {}
        for (folder, step), names in sorted(checkpoints.items(), reverse=True):
            if f"{folder}model.ckpt-{step}.index" in names:
                whole = self._fetch(
                    [n for n in names if not n.endswith((".requested", ".offered"))]
                )
                steps[folder] = [step] * whole + steps.get(folder, [])
        if not all(steps.values()):
            return None
        for folder, whole_steps in steps.items():
            others.pop(folder + checkpoint_names.STATE, None)
            part = self._target.new_part()
            part.write_text(checkpoint_names.state_text(whole_steps))
            self._place(part, folder + checkpoint_names.STATE)
        groups = [
            names
            for name, names in others.items()
            if not name.endswith("/") or f"{name}saved_model.pb" in names
        ]
        in_parallel(self._fetch, groups)
        return self._fetched

    def _fetch(self, names: list[str]) -> bool:
        parts = {name: self._target.new_part() for name in names}
        try:
            for name, part in parts.items():
                self._download(self._files[name], part)
        except GoneError:
            self._fetched.removed += names
            return False
        # What makes it count comes last.
        for name in sorted(names, key=lambda name: name.endswith((".index", "saved_model.pb"))):
            self._place(parts[name], name)
        return True

    def _download(self, objects: list[Object], path: Path) -> None:
        for _ in range(_TRIES):
            try:
                return self._client.download(objects, path)
            except GoneError:
                is_a_piece = os.path.basename(os.path.dirname(objects[0].url)) == commits.PIECES
                if is_a_piece or not (newer := self._client.find(objects[0].url)):
                    raise
                objects = [newer]
        raise Error(
            f"{stores.join(objects[0].url)} keeps changing: suspend the job, and pull again"
        )

    def _place(self, part: Path, name: str) -> None:
        size = part.stat().st_size
        if self._target.place(part, name):
            self._fetched.files += 1
            self._fetched.size += size
            self._report(self._fetched.size, self._total)
