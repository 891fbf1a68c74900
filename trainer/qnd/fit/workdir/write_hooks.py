"""Tells an overlay of each write just before it happens, so that none goes through a link."""

import functools
import importlib
import os
import re
import sysconfig
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import h5py
import tensorflow as tf

from qnd.adapter import tf_writers
from qnd.fit.workdir.overlay import Overlay
from qnd.process import main_module

Preparation = Callable[[Overlay, str], None]

_overlay: Overlay | None = None
_lock = threading.RLock()
_is_preparing = False
_listeners: list[Callable[[str, bool], None]] = []
# By which events give a command line.
_PROGRAMS = {"subprocess.Popen": 1, "os.system": 0, "os.exec": 1, "os.posix_spawn": 1}


def _own_new_folder(overlay: Overlay, path: str) -> None:
    # `makedirs(exist_ok=True)` on a folder of data is no reason to open it up.
    if not os.path.lexists(path):
        overlay.own_name(path)


def _own_emptied(overlay: Overlay, path: str) -> None:
    overlay.own(path, content=False)


def _own_prefix(overlay: Overlay, path: str) -> None:
    overlay.own(os.path.dirname(path))


def _own_removed(overlay: Overlay, path: str) -> None:
    overlay.own_tree(path)
    overlay.note_removal(path)


# For each of Python's audit events: which argument is a path, and what it needs.
_EVENTS: dict[str, dict[int, Preparation]] = {
    "os.chdir": {0: Overlay.own},
    "os.chmod": {0: Overlay.own},
    "os.chown": {0: Overlay.own},
    "os.link": {0: Overlay.own, 1: Overlay.own_name},
    "os.mkdir": {0: _own_new_folder},
    "os.remove": {0: Overlay.note_removal},
    "os.rename": {0: _own_removed, 1: Overlay.own_name},
    "os.rmdir": {0: _own_removed},
    "os.symlink": {1: Overlay.own_name},
    "os.truncate": {0: Overlay.own},
    "os.utime": {0: Overlay.own},
    "os.walk": {0: Overlay.show_tree},
    "pathlib.Path.rglob": {0: Overlay.show_tree},
    "shutil.rmtree": {0: _own_removed},
    "sqlite3.connect": {0: Overlay.own},
}


def _native_writers() -> list[tuple[Any, str, int, str, Preparation]]:
    """These raise no audit event. Each with the position and the name of its path."""
    # The first import by such a name loads the module anew, which would drop a hook.
    for name in ("io.gfile", "saved_model", "summary"):
        importlib.import_module(f"tensorflow.{name}")
    gfile = tf.io.gfile
    return [
        (gfile, "copy", 1, "dst", Overlay.own),
        (gfile, "makedirs", 0, "path", Overlay.own),
        (gfile, "mkdir", 0, "path", Overlay.own),
        (gfile, "remove", 0, "path", Overlay.note_removal),
        (gfile, "rename", 0, "src", _own_removed),
        (gfile, "rename", 1, "dst", Overlay.own_name),
        (gfile, "rmtree", 0, "path", _own_removed),
        (*tf_writers.checkpoint_remover(), 0, "filename", Overlay.note_removal),
        (tf.data.Dataset, "cache", 1, "filename", _own_prefix),
        (tf.data.Dataset, "save", 1, "path", Overlay.own_tree),
        (tf.io, "write_file", 0, "filename", _own_emptied),
        (tf.io.TFRecordWriter, "__init__", 1, "path", _own_emptied),
        (tf.saved_model, "save", 1, "export_dir", Overlay.own_tree),
        (tf.summary, "create_file_writer", 0, "logdir", Overlay.own),
        (tf.train.Checkpoint, "save", 1, "file_prefix", _own_prefix),
        (tf.train.Checkpoint, "write", 1, "file_prefix", _own_prefix),
        (tf.train.CheckpointManager, "__init__", 2, "directory", Overlay.own),
    ]


def savers() -> list[tuple[Any, str, int, str]]:
    """Those of them that write a whole file, a folder or all that begins with a name."""
    return [
        (owner, name, position, keyword)
        for owner, name, position, keyword, prepare in _native_writers()
        if (owner is not tf.io.gfile or name == "copy")
        and prepare is not Overlay.note_removal
        and name not in ("cache", "create_file_writer")
    ]


def guard(overlay: Overlay) -> None:
    """For the rest of this process."""
    global _overlay
    _overlay = overlay
    _listen()


def tell_of_opens(listener: Callable[[str, bool], None]) -> None:
    """It gets each path that the script uses, and whether that is to write."""
    _listeners.append(listener)


def _hook_native_writers() -> None:
    hooks: list[tuple[Any, str, Callable[..., None]]] = [
        (owner, name, functools.partial(_before_call, position, keyword, prepare))
        for owner, name, position, keyword, prepare in _native_writers()
    ]
    hooks += [(opener, "__init__", _before_opening) for opener in (h5py.File, tf.io.gfile.GFile)]
    tf_writers.precede(hooks)


@contextmanager
def paused() -> Iterator[None]:
    """For work on the overlay itself. Other threads' writes wait."""
    global _is_preparing
    with _lock:
        was_preparing, _is_preparing = _is_preparing, True
        try:
            yield
        finally:
            _is_preparing = was_preparing


@functools.cache
def _listen() -> None:
    """Once, since an audit hook cannot be taken back."""
    main_module.add_audit_hook(_on_event)
    _hook_native_writers()
    os.register_at_fork(after_in_child=_renew_lock)


def _renew_lock() -> None:
    global _lock, _is_preparing
    _lock, _is_preparing = threading.RLock(), False


def _on_event(event: str, args: tuple[Any, ...]) -> None:
    if event == "open":
        path, _, flags = args
        if flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT):
            _prepare(_own_emptied if flags & os.O_TRUNC else Overlay.own, path)
        else:
            _tell(path, is_written=False)
    elif event in _PROGRAMS:
        _before_program(args[_PROGRAMS[event]])
    elif event in _EVENTS:
        # A name relative to a descriptor, as within `rmtree`, says nothing of where it is.
        if event in ("os.remove", "os.rmdir") and args[1] != -1:
            return
        for position, prepare in _EVENTS[event].items():
            _prepare(prepare, args[position])
    elif event == "pathlib.Path.glob" and "**" in str(args[1]):
        _prepare(Overlay.show_tree, args[0] / str(args[1]).partition("*")[0])


def _before_call(
    position: int, keyword: str, prepare: Preparation, /, *args: Any, **kwargs: Any
) -> None:
    _prepare(prepare, args[position] if position < len(args) else kwargs.get(keyword))


def _before_opening(_: Any, name: Any = None, mode: Any = "r", *__: Any, **___: Any) -> None:
    if mode not in ("r", "rb", None):
        _prepare(_own_emptied if mode in ("w", "wb") else Overlay.own, name)
    else:
        _tell(name, is_written=False)


def _before_program(command: Any) -> None:
    """No write of another program is seen. A library's is taken to write only what it names."""
    parts = command if isinstance(command, list | tuple) else [command]
    words = [os.fsdecode(each) for each in parts if isinstance(each, str | bytes | os.PathLike)]
    named = [*words, *(each for word in words for each in re.split(r"""[\s=<>|;'"()]+""", word))]
    callers = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
    callers = (each for each in callers if each != __file__ and not each.startswith("<frozen"))
    python = sysconfig.get_path("stdlib")
    caller = next((x for x in callers if "-packages" in x or not x.startswith(python)), "")
    if overlay := _overlay:
        with paused():
            overlay.copy_links(filter(os.path.lexists, named))
            overlay.copy_links([] if "-packages" in caller else [overlay.root])


def _tell(path: Any, *, is_written: bool) -> None:
    if not _is_preparing and isinstance(path, str | bytes | os.PathLike):
        for listener in _listeners:
            listener(os.fsdecode(path), is_written)


def _prepare(prepare: Preparation, path: Any) -> None:
    overlay = _overlay
    if overlay and isinstance(path, str | bytes | os.PathLike):
        with _lock:
            if not _is_preparing:
                _tell(path, is_written=True)
                with paused():
                    prepare(overlay, os.fsdecode(path))
