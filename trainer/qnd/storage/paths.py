"""Paths and globs that users give. Local ones are checked without importing TensorFlow."""

import glob
import os
import re
import sys
from contextlib import suppress

from qnd.process.errors import StorageError, UsageError
from qnd_api import stores

_BUILT_IN_SCHEMES = ("file", "ram", *(scheme.removesuffix("://") for scheme in stores.SCHEMES))
_MAX_LISTED = 8


def check_scheme(path: str, flag: str) -> str | None:
    """The path's URL scheme, which qnd or TensorFlow must have a file system for."""
    match = re.match(r"([A-Za-z][\w+.-]*)://", path)
    if match is None:
        return None
    known = set(_BUILT_IN_SCHEMES)
    # A plug-in can add a file system, but not without importing TensorFlow.
    if tf := sys.modules.get("tensorflow"):
        known |= set(filter(None, tf.io.gfile.get_registered_schemes()))
    if match[1] not in known:
        raise UsageError(
            f"{flag} has the unknown URL scheme {match[0]} ({path}): "
            f"use {', '.join(stores.SCHEMES)}, or mount the storage as a volume and give its path"
        )
    return match[1]


def eval_dir(model_dir: str, name: str | None) -> str:
    return os.path.join(model_dir, f"eval_{name}" if name else "eval")


def find_files(patterns: str, flag: str) -> list[str]:
    """The files that match, glob by glob, in an order that all tasks agree on."""
    # A comma separates globs, unless it is part of a name.
    globs = [patterns] if _glob(patterns) else [p.strip() for p in patterns.split(",")]
    found = (path for pattern in filter(None, globs) for path in _matches(pattern, flag))
    return list(dict.fromkeys(found)) or _matches(patterns, flag)


def _matches(pattern: str, flag: str) -> list[str]:
    if stores.is_url(pattern):
        files, hint = _find_objects(pattern)
    elif check_scheme(pattern, flag) not in (None, "file"):
        files, hint = _find_remote_files(pattern, flag), ""
    else:
        local = os.path.expanduser(pattern.removeprefix("file://"))
        matches = _glob(local)
        files = [path for path in matches if not os.path.isdir(path)]
        hint = "" if files else f" ({_describe_nearest_folder(local)})"
    if not files:
        raise UsageError(f"{flag} matches no files: {pattern}{hint}")
    return sorted(files)


def _glob(pattern: str) -> list[str]:
    """As much of it as exists is a path and no pattern, as with `proj [old]/train-*`."""
    start = pattern
    while start and not os.path.lexists(start):
        start = os.path.dirname(start)
    return glob.glob(glob.escape(start) + pattern[len(start) :], recursive=True)


def size_of(file: str) -> int:
    """Of one that `find_files` has found."""
    if not stores.is_url(file):
        return os.path.getsize(file)
    from qnd.storage import input_cache

    return input_cache.shared().size_of(file)


def _find_objects(pattern: str) -> tuple[list[str], str]:
    """And if there are none, a hint."""
    from qnd.storage import bucket, input_cache, remote
    from qnd_api.stores import globs

    if objects := globs.find(remote.client(), pattern):
        input_cache.shared().note(objects)
        return [each.url for each in objects], ""
    folder = globs.fixed_folder(pattern)
    names = bucket.names(folder)
    with suppress(StorageError):  # The keys may not reach that far.
        while not names and stores.split(folder)[1]:
            names, folder = bucket.names(os.path.dirname(folder)), os.path.dirname(folder)
    return [], f" ({_describe(folder, names)})"


def _find_remote_files(pattern: str, flag: str) -> list[str]:
    import tensorflow as tf

    try:
        return list(tf.io.gfile.glob(pattern))
    except tf.errors.OpError as error:
        raise UsageError(f"{flag} cannot be listed: {pattern}: {error.message}") from None


def _describe_nearest_folder(pattern: str) -> str:
    folder = os.path.abspath(pattern)
    while not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    try:
        return _describe(folder, os.listdir(folder))
    except OSError as error:
        return f"{folder} cannot be read: {error.strerror}"


def _describe(folder: str, names: list[str]) -> str:
    shown = sorted(names)[:_MAX_LISTED] + ["..."] * (len(names) > _MAX_LISTED)
    return f"{folder} holds: {', '.join(shown)}" if names else f"{folder} is empty"
