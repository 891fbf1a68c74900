"""Keeps a follower from writing outside its overlay, where the leader writes the same files.

It writes to a shadow of each such file, and reads that back. A reader that cannot be sent there,
such as one in TensorFlow's C++, first waits until the leader has written the real one.
"""

import builtins
import functools
import io
import json
import os
import re
import shutil
import sqlite3
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import h5py
import tensorflow as tf

from qnd.adapter import tf_writers
from qnd.fit.workdir import places, write_hooks
from qnd.fit.workdir.overlay import is_within
from qnd.process import main_module
from qnd.process.supervisor_link import SCRATCH_PREFIX
from qnd_api import variables

# For a leader that is behind. It may never write that name, so each wait in vain is shorter.
_PATIENCE_SECONDS, _BACKOFF, _POLL_SECONDS = 10.0, 4, 0.02
# After so long a file of another size than the follower's is taken to be whole.
_QUIET_SECONDS = 1.0
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT

Call = Callable[..., Any]


class OutsideWrites:
    def __init__(self, root: str, scratch: Path, *, is_near: bool) -> None:
        self._root, self._shadows = root, str(scratch / "outside")
        # On another machine, the leader sees only the volumes that are mounted.
        own = () if is_near else (os.sep, scratch, os.getcwd(), os.path.expanduser("~"))
        self._private_mounts = {_mount_of(str(each)) for each in own}
        # What the script has made for this task alone.
        self._private = {os.environ.get(variables.RESULT_FILE, "")}
        # Those that have a shadow or are removed, and those that the leader has yet to be seen at.
        self._own: set[str] = set()
        self._pending: set[str] = set()
        self._patience, self._inside = _PATIENCE_SECONDS, threading.local()

    def divert(self) -> None:
        """For the rest of this process."""
        main_module.add_audit_hook(self._on_event)
        gfile, train = tf.io.gfile, tf.train
        table: list[tuple[Call, Any, tuple[str, ...]]] = [
            (self._open, builtins, ("open",)),
            (self._open, io, ("open",)),
            (self._open, os, ("open",)),
            (self._open_as_method, h5py.File, ("__init__",)),
            (self._open_as_method, gfile.GFile, ("__init__",)),
            (self._look, os, ("stat", "access", "chmod", "utime")),
            (self._look, gfile, ("exists", "stat")),
            (self._make_folder, os, ("mkdir",)),
            (self._make_folder, gfile, ("mkdir",)),
            (self._remove, os, ("remove", "unlink", "rmdir")),
            (self._remove, shutil, ("rmtree",)),
            (self._remove, gfile, ("remove", "rmtree")),
            (self._rename, os, ("rename", "replace")),
            (self._rename, gfile, ("rename",)),
            (self._link, os, ("symlink", "link")),
            (self._connect, sqlite3, ("connect",)),
            (self._cache, tf.data.Dataset, ("cache",)),
            (functools.partial(self._await, 0), os, ("listdir", "scandir")),
            (functools.partial(self._await, 0), gfile, ("glob", "listdir", "walk")),
            (functools.partial(self._await, 0), tf.io, ("read_file",)),
            (functools.partial(self._await, 0), tf.saved_model, ("load",)),
            (functools.partial(self._await, 0), train, ("latest_checkpoint", "load_checkpoint")),
            (functools.partial(self._await, 1), train.Checkpoint, ("restore", "read")),
        ]
        table += [
            (functools.partial(self._save, position, keyword), owner, (name,))
            for owner, name, position, keyword in write_hooks.savers()
        ]

        tf_writers.take_over(
            (owner, name, self._guarded(instead))
            for instead, owner, names in table
            for name in names
        )

    def await_files(self, find: Callable[[], Iterable[str]]) -> None:
        """Before something reads these that cannot be sent to their shadows."""
        if self._pending:
            self._settle(self._pending.intersection(map(os.path.abspath, find())))

    def _guarded(self, instead: Call) -> Call:
        def call(original: Call, *given: Any, **named: Any) -> Any:
            is_relative = any(value is not None for key, value in named.items() if "dir_fd" in key)
            if is_relative or getattr(self._inside, "is_true", False):
                return original(*given, **named)
            with self._as_ours():
                then = instead(original, *given, **named)
            return then() if then else original(*given, **named)

        return call

    @contextmanager
    def _as_ours(self) -> Iterator[None]:
        self._inside.is_true = True
        try:
            yield
        finally:
            self._inside.is_true = False

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("tempfile.mkdtemp", "tempfile.mkstemp"):
            self._private.add(os.path.abspath(os.fsdecode(arguments[0])))

    def _shared(self, path: Any) -> str | None:
        """Its absolute form, if the leader may be writing there."""
        if not isinstance(path, str | bytes | os.PathLike):
            return None
        text = os.fsdecode(path)
        if not text or "://" in text or is_within(real := os.path.abspath(text), self._root):
            return None
        # What lies above the overlay is linked.
        real = os.path.realpath(real) if SCRATCH_PREFIX in real else real
        if places.is_of_the_system(real) or self._private.intersection(_lineage(real)):
            return None
        return None if self._private_mounts and _mount_of(real) in self._private_mounts else real

    def _to_read(self, path: Any) -> str | None:
        real = self._shared(path) if self._own else None
        return self._shadows + real if real in self._own else None

    def _to_write(self, real: str, *, keeps: bool) -> str:
        os.makedirs(os.path.dirname(shadow := self._shadows + real), exist_ok=True)
        if keeps and real not in self._own and os.path.isfile(real):
            shutil.copyfile(real, shadow)
        self._own.add(real)
        self._pending.add(real)
        return shadow

    # Each of these gives what to do in place of the call, or None.

    def _open(self, original: Call, *given: Any, **named: Any) -> Call | None:
        if not given:
            return None
        mode = given[1] if given[1:] else named.get("mode", named.get("flags", "r"))
        if isinstance(mode, int):
            writes, keeps = bool(mode & _WRITING), not mode & (os.O_TRUNC | os.O_EXCL)
        else:
            writes, keeps = bool(set("wax+") & set(mode or "")), not set("wx") & set(mode or "")
        real = self._shared(given[0]) if writes else None
        # With an opener, the name may be a folder's, as for a temporary file.
        if named.get("opener") or (real and os.path.exists(real) and not os.path.isfile(real)):
            return None
        shadow = self._to_write(real, keeps=keeps) if real else self._to_read(given[0])
        return functools.partial(original, shadow, *given[1:], **named) if shadow else None

    def _open_as_method(self, original: Call, own: Any, *given: Any, **named: Any) -> Call | None:
        return self._open(functools.partial(original, own), *given, **named)

    def _connect(self, original: Call, *given: Any, **named: Any) -> Call | None:
        real = self._shared(given[0]) if given else None
        return (
            functools.partial(original, self._to_write(real, keeps=True), *given[1:], **named)
            if real
            else None
        )

    def _look(self, original: Call, *given: Any, **named: Any) -> Call | None:
        shadow = self._to_read(given[0]) if given else None
        return functools.partial(original, shadow, *given[1:], **named) if shadow else None

    def _make_folder(self, _: Call, *given: Any, **__: Any) -> Call | None:
        """It must be there for real, since not all writers are seen."""
        if not (real := self._shared(given[0]) if given else None):
            return None
        self._own.discard(real)
        if not self._wait_until(functools.partial(os.path.isdir, real)):
            os.makedirs(real, exist_ok=True)
        return _nothing

    def _remove(self, _: Call, *given: Any, **__: Any) -> Call | None:
        if not (real := self._shared(given[0]) if given else None):
            return None
        for each in [real, *(x for x in self._own if is_within(x, real))]:
            self._own.add(each)
            self._pending.discard(each)
            with suppress(OSError):
                os.remove(self._shadows + each)
        shutil.rmtree(self._shadows + real, ignore_errors=True)
        return _nothing

    def _rename(self, original: Call, *given: Any, **_: Any) -> Call | None:
        source, target = map(self._shared, given[:2]) if given[1:] else (None, None)
        if not (source or target):
            return None
        old = self._shadows + source if source in self._own else None
        if source and not old:  # The leader moves the real one, and may have done so.
            if target:
                self._own.discard(target)
                self._wait_until(functools.partial(os.path.lexists, target))
            elif os.path.isfile(source):
                shutil.copy2(source, given[1])
            return _nothing
        new = self._to_write(target, keeps=False) if target else given[1]
        self._pending.discard(source or "")
        shutil.move(old or given[0], new)
        return _nothing

    def _link(self, _: Call, *given: Any, **__: Any) -> Call | None:
        if not (real := self._shared(given[1]) if given[1:] else None):
            return None
        self._own.discard(real)
        self._wait_until(functools.partial(os.path.lexists, real))
        return _nothing

    def _cache(self, original: Call, dataset: Any, filename: Any = "", **named: Any) -> Call | None:
        if not (real := self._shared(filename)) or os.path.exists(f"{real}.index"):
            return None
        os.makedirs(os.path.dirname(shadow := self._shadows + real), exist_ok=True)
        return functools.partial(original, dataset, shadow, **named)

    def _save(
        self, position: int, keyword: str, original: Call, *given: Any, **named: Any
    ) -> Call | None:
        """For TensorFlow's savers, which write a file, a folder or all that begins with a name."""
        is_named = position >= len(given)
        if not (real := self._shared(named.get(keyword) if is_named else given[position])):
            return None
        os.makedirs(os.path.dirname(shadow := self._shadows + real), exist_ok=True)
        self._pending.add(real)
        # A manager finds the earlier checkpoints by this.
        if keyword == "directory" and (state := tf.train.get_checkpoint_state(real)):
            os.makedirs(shadow, exist_ok=True)
            latest = json.dumps(state.model_checkpoint_path, ensure_ascii=False)
            Path(shadow, "checkpoint").write_text(f"model_checkpoint_path: {latest}\n")
        if is_named:
            return functools.partial(original, *given, **named | {keyword: shadow})
        return functools.partial(
            original, *given[:position], shadow, *given[position + 1 :], **named
        )

    def _await(self, position: int, _: Call, *given: Any, **__: Any) -> None:
        if self._pending and (real := self._shared(given[position]) if given[position:] else None):
            start = re.split(r"[*?[]", real)[0]
            self._settle({x for x in self._pending if x.startswith(start) or start.startswith(x)})

    def _settle(self, paths: set[str]) -> None:
        """What the leader does not write is this task's own affair, and is put in its place."""
        self._pending -= paths
        with self._as_ours():
            for shadow in (x for path in paths for x in _files_from(self._shadows + path)):
                real = shadow.removeprefix(self._shadows)
                is_there = functools.partial(_is_whole, real, os.path.getsize(shadow))
                if not self._wait_until(is_there) and not os.path.lexists(real):
                    os.makedirs(os.path.dirname(real), exist_ok=True)
                    shutil.copyfile(shadow, real)

    def _wait_until(self, condition: Callable[[], bool]) -> bool:
        deadline = time.monotonic() + self._patience
        while not condition():
            if time.monotonic() > deadline:
                self._patience /= _BACKOFF
                return False
            time.sleep(_POLL_SECONDS)
        return True


def _nothing() -> None:
    pass


def _lineage(path: str) -> Iterator[str]:
    while path != os.sep:
        yield path
        path = os.path.dirname(path)


def _mount_of(path: str) -> str:
    return next(filter(os.path.ismount, _lineage(os.path.abspath(path))), os.sep)


def _files_from(prefix: str) -> Iterator[str]:
    if os.path.isfile(prefix):
        yield prefix
        return
    for folder, _, names in os.walk(os.path.dirname(prefix)):
        paths = (os.path.join(folder, name) for name in names)
        yield from (each for each in paths if each.startswith(prefix))


def _is_whole(path: str, size: int) -> bool:
    with suppress(OSError):
        status = os.stat(path)
        return status.st_size == size or time.time() - status.st_mtime > _QUIET_SECONDS
    return False
