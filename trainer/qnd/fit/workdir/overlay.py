"""A private likeness of a folder, made of copies and links, that knows how it has been changed."""

import ctypes
import itertools
import json
import math
import os
import shutil
import stat
import sys
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from qnd.process.supervisor_link import SCRATCH_PREFIX

# Copies are safe from any writer, and links only from those that we see. These bound their cost.
LARGEST_COPY = 1 << 20
_COPIED_BYTES = 64 << 20
_COPIED_FILES = 2000
MOST_ENTRIES = 500
# The same, once the script starts a program.
LATER_BYTES, _LATER_ENTRIES = 4 << 30, 5000
_TOOL_FOLDERS = (".git", ".hg", ".svn", "node_modules")
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_MOST_LINKS = 40

Stamp = tuple[int, ...]
_AS_IN_ORIGIN: Stamp = (0,)
REMOVED: Stamp = ()
EMPTY_FOLDER: Stamp = (0, 0)
FileStamps = Mapping[str, Stamp]


def differing(before: FileStamps, now: FileStamps) -> list[str]:
    return sorted(name for name in {*before, *now} if before.get(name) != now.get(name))


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(os.path.join(folder, ""))


def is_of_a_tool(folder: str) -> bool:
    signs = (os.path.join(folder, sign) for sign in ("pyvenv.cfg", "conda-meta"))
    return os.path.basename(folder) in _TOOL_FOLDERS or any(map(os.path.exists, signs))


class Overlay:
    """Lies at `origin`'s own path under `scratch`. `shared` is a folder that stays the real one."""

    def __init__(self, origin: str, scratch: str, shared: str | None) -> None:
        self.origin = origin
        self._scratch = scratch
        self._shared = shared if shared and not is_within(origin, shared) else None
        self._top = os.path.join(scratch, "root")
        self.root = os.path.normpath(self._top + origin)
        # What it has taken from its origin, and what the script has taken out of it.
        self._placed = _StampLog(os.path.join(scratch, "placed"))
        self._removed = _StampLog(os.path.join(scratch, "removed"))
        self._bytes_left, self._files_left = _COPIED_BYTES, _COPIED_FILES
        self._later_bytes, self._later_entries = LATER_BYTES, _LATER_ENTRIES

    def build(self) -> None:
        os.makedirs(self.root)
        for real, next_name in self._ancestors():
            for entry in _entries(real):
                if entry.name != next_name:
                    os.symlink(entry.path, self._top + entry.path)
        for entry in _entries(self.origin):
            # All of a tree or none of it, since a walk does not enter the links that it meets.
            room = min(MOST_ENTRIES, self._files_left)
            is_small = (
                not entry.is_dir(follow_symlinks=False) or self._size(entry.path, room) <= room
            )
            self._place(entry, copy=is_small)
        self._placed.flush()

    def path(self, name: str) -> str:
        return os.path.join(self.root, name)

    def folder_link(self, name: str) -> str | None:
        """For a link to a folder or to nothing: where it should lead in a copy of the changes."""
        if not os.path.islink(link := self.path(name)) or os.path.isfile(link):
            return None
        if not is_within(target := os.path.realpath(link), self._top):
            return target
        is_made = is_within(target, self.root) and not os.path.exists(self._origin_of(target))
        if is_made or (is_within(target, self.root) and self._has_changes_in(target)):
            return os.path.relpath(target, os.path.realpath(os.path.dirname(link)))
        return self._origin_of(target)

    def _has_changes_in(self, folder: str) -> bool:
        return folder == self.root or any(
            is_within(x, self._name_of(folder)) for x in self.changes()
        )

    def changes(self) -> dict[str, Stamp]:
        """The files that are not as the origin gave them, by their relative path."""
        now = dict(self._stamps(self.root, ""))
        placed = self._placed.read()
        changed = {n: s for n, s in now.items() if s not in (_AS_IN_ORIGIN, placed.get(n))}
        gone = (name for name in placed.keys() - now.keys() if "__pycache__" not in name)
        return changed | {
            name: REMOVED for name in gone if not os.path.isdir(os.path.join(self.origin, name))
        }

    def note_removal(self, path: str) -> None:
        """Just before it. A file that the script has made itself would leave no trace."""
        if not (reached := self._reach(path)) or not os.path.lexists(reached):
            return
        name = self._name_of(reached)
        is_folder = os.path.isdir(reached) and not os.path.islink(reached)
        within = self._stamps(reached, os.path.join(name, "")) if is_folder else ()
        for each in dict(within) or [name]:
            self._removed.add(each, REMOVED)
        self._removed.flush()

    def newly_removed(self) -> list[str]:
        """Since this was last asked, in any process."""
        return [name for name in self._removed.read_new() if not self.has(name)]

    def has(self, name: str) -> bool:
        return os.path.lexists(self.path(name))

    def strays(self) -> Iterator[tuple[str, str]]:
        """What was made above the root, as with `../model.keras`, and where it was meant to be."""
        for real, next_name in self._ancestors():
            for entry in _entries(self._top + real):
                if entry.name != next_name and not entry.is_symlink():
                    yield entry.path, os.path.join(real, entry.name)

    def own_name(self, path: str) -> None:
        """Make it safe to create, rename or remove what has this name."""
        self._reach(path)

    def own(self, path: str, *, content: bool = True) -> None:
        """Make it safe to write to a file, or directly in a folder."""
        link = self._reach(path, follow=True)
        if not link or not self._is_borrowed(link):
            return
        if os.path.isdir(link):
            self._open_up(link)
        elif os.path.isfile(link):
            copy = os.path.join(tempfile.mkdtemp(dir=self._scratch), "copy")
            was_unchanged = os.readlink(link) == self._origin_of(link)
            if content:
                _copy(link, copy)
            else:
                os.close(os.open(copy, os.O_CREAT, 0o666))
            os.replace(copy, link)
            if content and was_unchanged:
                self._placed.add(self._name_of(link), _stamp(os.stat(link)))
                self._placed.flush()
        elif not os.path.exists(link):
            os.remove(link)

    def own_tree(self, path: str) -> None:
        """Leave no link that stands for a folder at or under `path`."""
        if not (folder := self._reach(path)) or not os.path.isdir(folder):
            return
        if self._is_borrowed(folder) and not os.path.islink(os.readlink(folder)):
            self._open_up(folder)
        if not os.path.islink(folder):
            for entry in _entries(folder):
                if os.path.isdir(entry) and not is_of_a_tool(entry.path):
                    self.own_tree(entry.path)

    def copy_links(self, paths: Iterable[str]) -> None:
        """Make these safe from any writer, as far as there is room. Files come before folders."""
        self._later_bytes = min(self._later_bytes, shutil.disk_usage(self._scratch).free // 4)
        pending = deque(filter(None, (self._reach(path, follow=True) for path in paths)))
        while pending:
            path = pending.popleft()
            is_borrowed = self._is_borrowed(path) and os.access(path, os.W_OK)
            with suppress(OSError):
                if is_borrowed and os.path.isdir(path):
                    room = self._later_entries
                    if self._size(os.path.realpath(path), room) <= room:
                        self._later_entries -= len(os.listdir(path))
                        self._open_up(path)
                elif is_borrowed and (size := os.path.getsize(path)) <= self._later_bytes:
                    self._later_bytes -= size
                    self.own(path)
                if os.path.isdir(path) and not os.path.islink(path):
                    pending += (entry.path for entry in _entries(path))

    def show_tree(self, path: str) -> None:
        """Let a walk from `path` find everything. Beyond a link it does so already."""
        if is_within(folder := os.path.realpath(path), self.root):
            self.own_tree(folder)

    def _reach(self, path: str, *, follow: bool = False) -> str | None:
        """The path in the overlay, with real folders all the way. None if it leads out."""
        path = path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
        if not is_within(path, self._top):
            return None
        here, parts, links = os.sep, _parts(path), 0
        while parts:
            here = os.path.normpath(os.path.join(here, parts.pop(0)))
            if not os.path.islink(here) or not (parts or follow):
                continue
            if self._is_borrowed(here):
                if parts and os.path.isdir(here):
                    self._open_up(here)
            elif (links := links + 1) > _MOST_LINKS:
                return None
            else:
                target = os.path.join(os.path.dirname(here), os.readlink(here))
                here, parts = os.sep, _parts(target) + parts
        return here if is_within(here, self.root) else None

    def _is_borrowed(self, path: str) -> bool:
        if not is_within(path, self.root) or not os.path.islink(path):
            return False
        target = os.readlink(path)
        if self._shared and is_within(os.path.realpath(target), self._shared):
            return False
        return is_within(target, self.origin) and not is_within(target, self._scratch)

    def _open_up(self, link: str) -> None:
        """Turn a link to a folder into a folder of links."""
        folder = tempfile.mkdtemp(dir=self._scratch)
        name = self._name_of(link)
        for entry in _entries(os.readlink(link)):
            os.symlink(entry.path, os.path.join(folder, entry.name))
            self._placed.add(os.path.join(name, entry.name), _AS_IN_ORIGIN)
        self._placed.flush()
        _replace_link(link, folder)

    def _place(self, entry: os.DirEntry[str], *, copy: bool) -> None:
        path = self._top + entry.path
        if copy and entry.is_dir(follow_symlinks=False) and entry.path != self._shared:
            os.mkdir(path)
            for child in _entries(entry.path):
                self._place(child, copy=True)
        elif copy and self._has_copied(entry, path):
            self._placed.add(self._name_of(path), _stamp(os.stat(path)))
        else:
            os.symlink(entry.path, path)
            self._placed.add(self._name_of(path), _AS_IN_ORIGIN)

    def _has_copied(self, entry: os.DirEntry[str], path: str) -> bool:
        if not self._files_left or not os.path.isfile(entry):
            return False
        with suppress(FileNotFoundError, PermissionError):
            if (size := entry.stat().st_size) <= min(LARGEST_COPY, self._bytes_left):
                _copy(entry.path, path)
                self._bytes_left -= size
                self._files_left -= 1
                return True
        with suppress(FileNotFoundError):
            os.remove(path)
        return False

    def _size(self, top: str, room: int) -> float:
        """The entries of a tree, counted no further than past `room`."""
        if is_of_a_tool(top) or os.path.ismount(top):
            return math.inf
        folders, count = [top], 0
        while folders and count <= room:
            if (folder := folders.pop()) != self._shared:
                for entry in itertools.islice(_entries(folder), room + 1 - count):
                    count += 1
                    folders += [entry.path] * entry.is_dir(follow_symlinks=False)
        return count

    def _stamps(self, folder: str, prefix: str) -> Iterator[tuple[str, Stamp]]:
        for entry in _entries(folder):
            name = prefix + entry.name
            # The script's threads may remove a file meanwhile, and its links may lead nowhere.
            with suppress(OSError):
                if entry.name == "__pycache__":
                    continue
                if entry.is_dir(follow_symlinks=False):
                    within = list(self._stamps(entry.path, name + os.sep))
                    is_new = not (within or os.path.isdir(self._origin_of(entry.path)))
                    yield from [(name, EMPTY_FOLDER)] if is_new else within
                elif entry.is_symlink() and os.readlink(entry) == self._origin_of(entry.path):
                    yield name, _AS_IN_ORIGIN
                elif entry.is_file():
                    yield name, _stamp(entry.stat())
                elif entry.is_symlink():
                    yield name, _stamp(entry.stat(follow_symlinks=False))

    def _ancestors(self) -> Iterator[tuple[str, str]]:
        folder, name = os.path.split(self.origin)
        while name:
            yield folder, name
            folder, name = os.path.split(folder)

    def _name_of(self, path: str) -> str:
        return path[len(self.root) + 1 :]

    def _origin_of(self, path: str) -> str:
        return path[len(self._top) :]


class _StampLog:
    """In a file, since several processes need it."""

    def __init__(self, path: str) -> None:
        self._path, self._position = path, 0
        self._known: dict[str, Stamp] = {}
        self._new: dict[str, Stamp] = {}

    def add(self, name: str, stamp: Stamp) -> None:
        self._new[name] = stamp

    def flush(self) -> None:
        with open(self._path, "ab", buffering=0) as file:
            file.write(f"{json.dumps(self._new)}\n".encode())
        self._new = {}

    def read(self) -> FileStamps:
        self._known |= self.read_new()
        return self._known

    def read_new(self) -> FileStamps:
        new: dict[str, Stamp] = {}
        with suppress(FileNotFoundError), open(self._path, "rb") as file:
            file.seek(self._position)
            for line in itertools.takewhile(lambda each: each.endswith(b"\n"), file):
                new |= {name: tuple(stamp) for name, stamp in json.loads(line).items()}
                self._position += len(line)
        return new


def _parts(path: str) -> list[str]:
    return [part for part in path.split(os.sep) if part not in ("", os.curdir)]


def _entries(folder: str) -> Iterator[os.DirEntry[str]]:
    with suppress(FileNotFoundError, PermissionError), os.scandir(folder) as entries:
        # In a job that runs in the temporary folder, an overlay would otherwise hold the overlays.
        yield from (entry for entry in entries if not entry.name.startswith(SCRATCH_PREFIX))


def _stamp(status: os.stat_result) -> Stamp:
    return status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino


def _copy(source: str, path: str) -> None:
    status = os.stat(source)
    shutil.copyfile(source, path)
    os.chmod(path, stat.S_IMODE(status.st_mode) | stat.S_IRUSR | stat.S_IWUSR)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def _replace_link(link: str, folder: str) -> None:
    """In one move where the system can, since input threads may be reading through the link."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    paths = _AT_FDCWD, os.fsencode(folder), _AT_FDCWD, os.fsencode(link)
    if not swap or swap(*paths, _RENAME_EXCHANGE):
        os.remove(link)
        os.rename(folder, link)
