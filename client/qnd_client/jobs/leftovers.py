"""What is left of a job that has been deleted: its output."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from qnd_api import stores
from qnd_api.errors import Error
from qnd_api.folders import DiskFolder, ReadableFolder, StoreFolder
from qnd_api.task_logs.reading import KeptLogReader
from qnd_client import store_credentials
from qnd_client.jobs.selection import Scope, is_place
from qnd_client.merged_log import MergedLog, by_task, has_role
from qnd_client.transfer import output_files


def has_claim(scope: Scope, word: str) -> bool:
    return not is_place(word) and bool(
        scope.ask(lambda api: [c] if (c := api.output_claim(word)) else [])
    )


def logs(
    scope: Scope, word: str, otherwise: Error, *, role: str | Sequence[str], tail: int | None
) -> str:
    """`word` is the job's name, or its output's folder or URL."""
    roles = [role] if isinstance(role, str) else role
    folder: ReadableFolder
    with contextlib.ExitStack() as stack:
        if stores.is_url(word):
            folder = StoreFolder(store_credentials.own_client(), word)
        elif has_claim(scope, word):
            folder = stack.enter_context(output_files.of_job(scope.api, word, None))
        elif is_place(word) or not scope.is_cluster:
            is_usual = not is_place(word) and Path("output", word).is_dir()
            folder = DiskFolder(Path("output", word) if is_usual else Path(word).expanduser())
        else:
            raise otherwise
        if not (kept := by_task(KeptLogReader(folder).new_lines())):
            raise otherwise
    lines: list[str] = []
    MergedLog(kept, lines).relay_all(
        {t: own for t, own in kept.items() if has_role(t, roles)}, tail
    )
    return "".join(f"{line}\n" for line in lines)
