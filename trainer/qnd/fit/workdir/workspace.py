"""The folder in which a task runs the script, and what becomes of the files written there.

Each task has a private overlay of the working directory. So tasks on one machine never write one
file, the user's own folder stays as it is, and we know what the script wrote.
"""

import itertools
import os
import shutil
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from qnd.adapter import error_stream
from qnd.fit.workdir import open_files, write_hooks
from qnd.fit.workdir.blobs import Blobs
from qnd.fit.workdir.overlay import (
    FileStamps,
    Overlay,
    Stamp,
    differing,
    is_of_a_tool,
    is_within,
)
from qnd.fit.workdir.publish import Publisher
from qnd.process import logs
from qnd.storage import files
from qnd_api.fit import STATE_FOLDER

# For each name: its blob, None if it is removed, {"link": target}, or {} for a folder.
Manifest = Mapping[str, Any]
# Files are dated by a clock that ticks at least this often.
_TICK_SECONDS = 0.011


class Workspace:
    """The script's process and its parent each have one on the same `scratch` folder."""

    def __init__(self, output_dir: str | None, scratch: str) -> None:
        """`output_dir` is None in a follower."""
        if output_dir and (local := files.on_disk(output_dir)):
            output_dir = os.path.realpath(local)
        self._origin, self._output, self.scratch = os.getcwd(), output_dir, scratch
        self._overlay = Overlay(self._origin, os.path.realpath(scratch), output_dir)
        self.root = self._overlay.root
        self.blobs = Blobs(os.path.join(output_dir or "", STATE_FOLDER, "blobs"))
        # Those that pass from one task to another.
        self.spool = Blobs(os.path.join(scratch, "spool"))
        self.publisher = Publisher(self._overlay, output_dir or "", scratch)
        self._kept: dict[str, tuple[Stamp, str]] = {}
        # These leave no trace on disk, and a save must name them: a replay runs no callbacks.
        self._removals: dict[str, Stamp] = {}
        self._looks = itertools.count(1)
        # As of the last `look`.
        self.written: Collection[str] = ()

    def enter(self) -> None:
        """For the rest of this process."""
        with files.writing(self.scratch):
            self._overlay.build()
        _let_the_clock_tick()
        os.chdir(self.root)
        write_hooks.guard(self._overlay)
        # Only in words: AutoGraph reads a function's file, and the user may edit theirs.
        error_stream.reword(self.with_users_paths)

    def with_users_paths(self, text: str) -> str:
        """The overlay's paths, as they would be under plain `python`."""
        return text.replace(f"{self.root.removesuffix(self._origin)}/", "/")

    def path_of(self, path: str) -> str:
        """Where the overlay has a path of the original working directory. Others are unchanged."""
        real = Path(os.path.normpath(os.path.join(self._origin, path)))
        if not is_within(str(real), self._origin):
            return str(real)
        name = real.relative_to(self._origin)
        if name.parts and is_of_a_tool(os.path.join(self._origin, name.parts[0])):
            return str(real)
        mirrored = str(self.root / name)
        # `Path(__file__).resolve()` would follow a link back to the user's folder.
        with write_hooks.paused():
            self._overlay.own(mirrored)
        return mirrored

    def changes(self) -> FileStamps:
        with write_hooks.paused():
            return self._overlay.changes()

    def look(self) -> FileStamps:
        """What is seen here counts as removed if a later look does not find it."""
        changes = self.changes()
        gone = (name for name in self.written if name not in changes)
        self._note_removals(itertools.filterfalse(self._overlay.has, gone))
        self.written = changes.keys()
        return changes

    def stamps(self) -> FileStamps:
        """In the script's process, which may hold files open."""
        changes = self.look()
        if open_files.flush(map(self._overlay.path, changes)):
            changes = self.look()
        _let_the_clock_tick()
        return changes

    def _note_removals(self, names: Iterable[str]) -> None:
        self._removals |= dict.fromkeys(names, (next(self._looks),))

    def publish(self) -> None:
        self.publisher.publish(self.stamps())

    def keep(self, since: FileStamps, into: Blobs) -> dict[str, Any]:
        """Store what has changed since these stamps, which `mark` gave. Returns the manifest."""
        now, manifest = self.mark(), {}
        for name in differing(since, now):
            try:
                manifest[name] = self._entry(name, now, into)
            except PermissionError as error:
                logs.warn_once(f"cannot read {name} ({error.strerror}), so no save holds it")
        return manifest

    def mark(self) -> FileStamps:
        changes = self.stamps()
        return {**changes, **{n: s for n, s in self._removals.items() if not changes.get(n)}}

    def restore(
        self,
        manifest: Manifest,
        *,
        renamed: Callable[[str], str] = str,
        left_over: Iterable[str] = (),
    ) -> None:
        """From the spool, or else from the leader's output."""
        self.spool.look_again()
        self._note_removals(renamed(name) for name in manifest if manifest[name] is None)
        paths = [self._overlay.path(renamed(name)) for name in manifest]
        open_files.flush(paths)
        for name in sorted(manifest, key=lambda name: (manifest[name] is not None, name)):
            path, entry = self._overlay.path(renamed(name)), manifest[name]
            with files.writing(path):
                if entry is None:
                    with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
                        os.remove(path)
                elif isinstance(entry, str):
                    _make_room(path)
                    with open(path, "wb") as file:
                        blobs = self.spool if entry in self.spool.names else self.blobs
                        file.writelines(blobs.read(entry, name))
                elif entry:
                    _make_room(path)
                    Path(path).unlink(missing_ok=True)
                    os.symlink(renamed(entry["link"]), path)
                else:
                    os.makedirs(path, exist_ok=True)
        open_files.go_to_end(paths)
        if self._output:
            self.publisher.note_left_over([*manifest, *(n for n in left_over if renamed(n) != n)])

    def deliver_strays(self) -> None:
        for stray, meant in list(self._overlay.strays()):
            try:
                if os.path.isdir(stray):
                    shutil.copytree(stray, meant, dirs_exist_ok=True)
                else:
                    shutil.copy(stray, meant)
            except OSError as error:
                logs.warn(
                    f"cannot write {meant} ({files.cause_of(error)}), so it is lost: "
                    "let the script write under its working directory"
                )

    def _entry(self, name: str, now: FileStamps, into: Blobs) -> Any:
        if len(stamp := now.get(name, ())) > 1 and (target := self._overlay.folder_link(name)):
            return {"link": target}
        if os.path.isdir(self._overlay.path(name)):
            return {}
        if len(stamp) <= 1:
            return None
        kept, blob = self._kept.get(name, (None, ""))
        if kept != stamp or blob not in into.names:
            try:
                with open(self._overlay.path(name), "rb") as file:
                    blob = into.store(file)
            except FileNotFoundError:  # A thread of the script has only just removed it.
                return None
            self._kept[name] = stamp, blob
        return blob


def _make_room(path: str) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    if os.path.islink(path):
        os.remove(path)
    elif os.path.isdir(path):
        shutil.rmtree(path)


def _let_the_clock_tick() -> None:
    """Or a file that is written again at once, at the same size, would look unchanged."""
    time.sleep(_TICK_SECONDS)
