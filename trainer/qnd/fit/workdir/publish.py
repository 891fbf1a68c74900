"""Keeps `<output>/files` up to date with what the script has written."""

import functools
import json
import os
import re
import shutil
import stat
import urllib.parse
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from qnd.fit.workdir import blobs
from qnd.fit.workdir.overlay import (
    EMPTY_FOLDER,
    REMOVED,
    FileStamps,
    Overlay,
    Stamp,
    differing,
    is_within,
)
from qnd.process import logs
from qnd.process.errors import DiskFullError, StorageError, StorageOutageError
from qnd.storage import background, files
from qnd_api.fit import FAILED_FOLDER, FILES_FOLDER, STATE_FOLDER

# In place of a stamp: an earlier attempt may have put it there.
_LEFT_OVER = (-1,)
# A store's keys are UTF-8 text.
_NO_TEXT = re.compile("[\x00-\x1f\x7f\udc80-\udcff]")
_MAX_KEY_BYTES = 1024


class Publisher:
    """What it has published is noted in a file, so that the parent goes on from the child's."""

    def __init__(self, overlay: Overlay, output: str, scratch: str) -> None:
        self._overlay, self._output, self._notes = overlay, output, Path(scratch, "published")
        self._is_on_disk = bool(files.on_disk(output))
        self._published: dict[str, Stamp] = {}
        self.has_published = False

    def take_over(self) -> None:
        """In the parent, from the script's process."""
        with suppress(FileNotFoundError):
            self.has_published, stamps = json.loads(self._notes.read_text())
            self._published = {name: tuple(stamp) for name, stamp in stamps.items()}

    def note_left_over(self, names: Iterable[str]) -> None:
        """These are taken out with the next files, unless the script has them by then."""
        self._published.update(dict.fromkeys(names, _LEFT_OVER))
        self._note()

    def publish(self, changes: FileStamps, *, is_last: bool = False) -> None:
        """A file that cannot be delivered keeps no other out. The last time, it fails the job."""
        now, folder = self._as_stored(changes), os.path.join(self._output, FILES_FOLDER)
        self._published |= dict.fromkeys(self._removed_but_there(folder), _LEFT_OVER)
        failures = []
        # Removals come first, since a file may have taken the name of a folder.
        for name in sorted(differing(self._published, now), key=lambda name: bool(now.get(name))):
            try:
                self._update(folder, name, now.get(name, REMOVED), waits=is_last)
            except StorageError as error:
                if isinstance(error, StorageOutageError):
                    raise
                failures.append(error)
            else:
                self._published[name] = now.get(name, REMOVED)
                if name not in now:
                    del self._published[name]
        self.has_published = True
        self._note()
        for failure in failures:
            if isinstance(failure, DiskFullError):
                raise failure
            logs.warn_once(str(failure))
        if failures and is_last:
            raise StorageError(f"{failures[0]}. The script's other files are in {folder}")

    def set_aside(self, changes: FileStamps) -> bool:
        """Put what is not published in a folder of its own. Returns whether there was any."""
        now, folder = self._as_stored(changes), os.path.join(self._output, FAILED_FOLDER)
        if names := [name for name in differing(self._published, now) if now.get(name)]:
            files.remove(folder)
        for name in names:
            try:
                self._update(folder, name, now[name], waits=True)
            except StorageError as error:
                logs.warn(str(error))
        return bool(names)

    def _removed_but_there(self, folder: str) -> list[str]:
        """An earlier attempt has delivered them, and this one has had them only between saves."""
        removed = [name for name in self._overlay.newly_removed() if name not in self._published]
        if self._is_on_disk:
            return removed
        # A script may have had thousands of temporary files, and each removal is a request.
        names_in = functools.cache(lambda parent: set(files.names(parent)))
        places = {name: os.path.split(os.path.join(folder, _key(name))) for name in removed}
        return [name for name, (parent, last) in places.items() if last in names_in(parent)]

    def _note(self) -> None:
        text = json.dumps([self.has_published, self._published])

        def write() -> None:
            self._notes.with_suffix(".new").write_text(text)
            self._notes.with_suffix(".new").replace(self._notes)

        background.later(self._output, write)

    def _as_stored(self, changes: FileStamps) -> FileStamps:
        """A store has no folders and no links, so a link to a folder gets copies of its files."""
        if self._is_on_disk:
            return changes
        links = {name for name in changes if self._overlay.folder_link(name)}
        stored = {n: s for n, s in changes.items() if s != EMPTY_FOLDER and n not in links}
        copies: dict[str, Stamp] = {}
        for link in links:
            target = os.path.relpath(os.path.realpath(self._overlay.path(link)), self._overlay.root)
            within = (name for name, stamp in stored.items() if stamp and is_within(name, target))
            copies |= {link + name[len(target) :]: stored[name] for name in within}
        return stored | copies

    def _update(self, folder: str, name: str, stamp: Stamp, *, waits: bool) -> None:
        try:
            if self._is_on_disk:
                self._update_on_disk(Path(folder), name, stamp)
            else:
                self._update_in_store(os.path.join(folder, _key(name)), name, stamp, waits=waits)
        except FileNotFoundError:  # A thread of the script has only just removed it.
            pass
        except OSError as error:
            raise files.failure(f"deliver {name} to {folder}", error) from None

    def _update_in_store(self, url: str, name: str, stamp: Stamp, *, waits: bool) -> None:
        if len(url.encode()) > _MAX_KEY_BYTES:
            raise StorageError(
                f"cannot deliver {name}, whose path is too long for a store: shorten it"
            )
        if not stamp:
            background.later(url, lambda: _remove_from_store(url))
            return
        with open(self._overlay.path(name), "rb") as file, files.created(url, waits=waits) as copy:
            for piece in blobs.pieces_of(file):
                copy.write(piece)

    def _update_on_disk(self, folder: Path, name: str, stamp: Stamp) -> None:
        path, parents = folder / name, [folder / each for each in Path(name).parents[:-1]]
        if not stamp:
            if not any(each.is_symlink() for each in parents):
                _remove(path, parents)
            return
        # An earlier run may have left a file or a link where this one has a folder.
        for parent in reversed(parents):
            if parent.is_symlink() or parent.is_file():
                parent.unlink()
        path.parent.mkdir(parents=True, exist_ok=True)
        if stamp == EMPTY_FOLDER:
            if path.is_symlink() or path.is_file():
                path.unlink()
            path.mkdir(exist_ok=True)
            return
        # Under a name of our own, since the script's may be as long as a name can be.
        new = Path(self._output, STATE_FOLDER, f"{files.UNFINISHED}file")
        new.parent.mkdir(exist_ok=True)
        new.unlink(missing_ok=True)
        try:
            self._copy(name, new)
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            new.replace(path)
        finally:
            new.unlink(missing_ok=True)

    def _copy(self, name: str, path: Path) -> None:
        if target := self._overlay.folder_link(name):
            path.symlink_to(target)
            return
        with open(self._overlay.path(name), "rb") as file, path.open("wb") as copy:
            copy.writelines(blobs.pieces_of(file))
            with suppress(OSError):  # Not every volume has modes.
                path.chmod(stat.S_IMODE(os.fstat(file.fileno()).st_mode) | stat.S_IRUSR)


def _remove(path: Path, parents: list[Path]) -> None:
    with suppress(NotADirectoryError, FileNotFoundError):
        if path.is_symlink() or not path.is_dir():
            path.unlink()
    with suppress(OSError):
        for folder in [path, *parents] if path.is_dir() else parents:
            folder.rmdir()


def _remove_from_store(url: str) -> None:
    """As on a disk, a folder stays while it holds anything."""
    if not files.is_folder(url):
        files.remove(url)


def _key(name: str) -> str:
    return _NO_TEXT.sub(lambda found: urllib.parse.quote(os.fsencode(found[0])), name)
