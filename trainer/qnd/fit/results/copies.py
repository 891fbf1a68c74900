"""Finds a saved model again by its content, after the script has moved or copied it."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from qnd.fit.results.events import EventKind, ScriptEvent


def content_of(path: str) -> dict[str, Any]:
    """The fields of a save's event. A folder is known by the file that has its weights."""
    with suppress(OSError):
        found = Path(path).glob("**/variables.data-00000-*") if os.path.isdir(path) else ()
        part = next((os.path.relpath(each, path) for each in found), "")
        file = Path(path, part)
        return {"part": part, "size": file.stat().st_size, "digest": _digest(file)}
    return {}


def copies_of(
    events: Sequence[ScriptEvent], root: str, written: Iterable[str]
) -> Iterator[ScriptEvent]:
    """A save for each of the `written` files that has the content of an earlier one."""
    saves = {x.digest: x for x in events if x.kind == EventKind.SAVE and x.digest}
    sizes = {each.size for each in saves.values()}
    known = {Path(each.file, each.part): each.digest for each in events if each.digest}
    for name in written:
        with suppress(OSError):
            if (file := Path(root, name)).stat().st_size not in sizes:
                continue
            if (save := saves.get(digest := _digest(file))) and known.get(Path(name)) != digest:
                yield replace(save, file=name.removesuffix(f"/{save.part}"))


def _digest(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()[:16]
