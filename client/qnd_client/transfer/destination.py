"""The folder that `qnd pull` writes to: only inside it, and only whole files."""

import contextlib
import filecmp
import itertools
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from qnd_client import console
from qnd_client.files import accessing


class Destination:
    """`keeps_old` is for a folder that holds the user's own work: a file in the way is renamed."""

    def __init__(self, folder: Path, scratch: Path, *, keeps_old: bool) -> None:
        self._root, self._scratch, self._keeps_old = folder.resolve(), scratch, keeps_old

    def new_part(self) -> Path:
        """Where to write a file before it is placed."""
        return self._scratch / uuid.uuid4().hex

    def make_folder(self, name: str) -> None:
        if folder := self._inside(self._root / name, name):
            folder.mkdir(parents=True, exist_ok=True)

    def place(self, part: Path, name: str) -> bool:
        """False if it was skipped."""
        path = self._root / name
        if not (parent := self._inside(path if path.name == ".." else path.parent, name)):
            return False
        parent.mkdir(parents=True, exist_ok=True)
        path = parent / path.name
        if self._keeps_old and path.is_file():
            if filecmp.cmp(path, part, shallow=False):
                return True
            _set_aside(path)
        # The rename replaces a link and does not follow it.
        os.replace(part, path)
        return True

    def link(self, name: str, target: str) -> bool:
        """False if it was skipped: it must lead to something inside, and replace only a link."""
        path = self._root / name
        places = (Path(os.path.realpath(each)) for each in (path.parent, path.parent / target))
        is_inside = not os.path.isabs(target) and all(x.is_relative_to(self._root) for x in places)
        if not (is_inside and (path.is_symlink() or not path.exists())):
            return False
        path.parent.mkdir(parents=True, exist_ok=True)
        (part := self.new_part()).symlink_to(target)
        os.replace(part, path)
        return True

    def _inside(self, folder: Path, name: str) -> Path | None:
        if (real := Path(os.path.realpath(folder))).is_relative_to(self._root):
            return real
        console.warn(f"skipping {name!r}, which would be outside {self._root}")
        return None


@contextlib.contextmanager
def destination(folder: Path, job: str, *, keeps_old: bool) -> Iterator[Destination]:
    # Always the same for a job, so that the next pull removes what a killed one has left.
    scratch = folder / f".qnd-pull-{job}"
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        with accessing(folder, "write to"):
            scratch.mkdir(parents=True)
            yield Destination(folder, scratch, keeps_old=keeps_old)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _set_aside(path: Path) -> None:
    # The suffix stays, since Keras loads a model by it.
    names = (path.with_name(f"{path.stem}.old{n}{path.suffix}") for n in itertools.count(1))
    free = next(name for name in names if not os.path.lexists(name))
    path.rename(free)
    console.warn(f"{path} was there already, and differs: it is now {free.name}")
