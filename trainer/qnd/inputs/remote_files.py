"""Lets input functions of every kind read files that lie in a store.

A dataset names such a file by its URL, and an operation gives its reader the path of a local copy
just before it is opened. So the dataset works in any task, and fetches only what it reads.
"""

import collections
import functools
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from qnd.adapter import tf_readers
from qnd.inputs import listing
from qnd.inputs.tuning import unconverted
from qnd.process import exits, logs, notebook
from qnd.process.errors import QndError
from qnd.storage import input_cache
from qnd_api import stores, variables

_FILES_AHEAD = 8
# In a queue of one, being put into it, and being opened.
_IN_A_QUEUE = 3
_PATH, _WANT, _HOLD = "path", "want", "hold"
TOKEN = "qnd_fetch"

_releases: collections.deque[Callable[[], None]] = collections.deque()
# For the files of a function that reads them in an order of its own: its list, and the index.
_listed_at: dict[str, tuple[Sequence[str], int]] = {}
_read: set[str] = set()


def path_of(name: Any) -> Any:
    """A tensor, for a reader that opens it at once."""
    return _operation(_PATH, name)


def queued_path_of(name: Any) -> Any:
    return _operation(_HOLD, name)


def ahead(names: Any) -> Any:
    """The same dataset of names, whose files are fetched before their turn."""
    return names.map(unconverted(lambda name: _operation(_WANT, name))).prefetch(_FILES_AHEAD)


def _operation(verb: str, name: Any) -> Any:
    name = tf.convert_to_tensor(name, tf.string)
    (answer,) = tf.raw_ops.PyFunc(input=[verb, name], token=TOKEN, Tout=[tf.string])
    return tf.ensure_shape(answer, name.shape)


def _answer(verb: Any, name: Any) -> bytes:
    if not (url := input_cache.url_of(os.fsdecode(name))):
        return bytes(name)
    try:
        if verb.decode() == _WANT:
            input_cache.shared().want(url)
            return bytes(name)
        _guess_next(url)
        path = input_cache.shared().path_of(url, holds=verb.decode() == _HOLD)
    except QndError as error:
        if notebook.is_notebook():
            raise
        exits.abort(error)  # A dataset's `ignore_errors` would pass over the file.
    if verb.decode() == _HOLD:
        _releases.append(functools.partial(input_cache.shared().release, url))
        if len(_releases) > _IN_A_QUEUE:
            _releases.popleft()()
    return os.fsencode(path)


tf_readers.register_function(TOKEN, _answer)


def _guess_next(url: str) -> None:
    """A wrong guess costs nothing if all files fit. Otherwise the last must have been right."""
    if url not in _listed_at:
        return
    files, at = _listed_at[url]
    upcoming = files[at + 1 : at + 1 + _FILES_AHEAD]
    fits = input_cache.shared().size_of(url) * len(files) <= input_cache.shared().limit
    if fits or at == 0 or files[at - 1] in _read:
        for each in filter(stores.is_url, upcoming):
            input_cache.shared().want(each)
    _read.difference_update(files[max(at - 1, 0) : at])
    _read.add(url)


@dataclass(frozen=True, order=True)
class _LazyPath(os.PathLike[str]):
    """A path whose file comes when Python opens it."""

    url: str

    def __fspath__(self) -> str:
        _guess_next(self.url)
        return input_cache.shared().path_of(self.url)

    def __str__(self) -> str:
        return self.url


def call(function: Callable[..., Any], files: Sequence[str]) -> Any:
    """With `filenames` in the form that the function can read with the least waiting."""
    _listed_at.update((name, (files, at)) for at, name in enumerate(files))
    has_read: list[bool] = []

    def through_cache(name: Any) -> Any:
        has_read.append(True)
        return path_of(name)

    def with_names(names: Sequence[Any]) -> Any:
        with tf_readers.redirecting_readers(through_cache), listing.as_they_are(_listed_at):
            return function(filenames=list(names))

    # If the function itself is at fault, it raises again below.
    dataset = None
    with suppress(Exception):
        if isinstance(dataset := with_names(files), tf.data.Dataset) and has_read:
            return dataset
    urls = list(filter(stores.is_url, files))
    if (paths := input_cache.shared().hold_all(urls)) is not None:
        local = dict(zip(urls, paths, strict=True))
        return with_names([local.get(name, name) for name in files])
    logs.say_once(
        f"the input is larger than {variables.CACHE_SIZE}, so filenames holds path objects, "
        "whose files come as they are opened"
    )
    try:
        return function(filenames=[_LazyPath(n) if stores.is_url(n) else n for n in files])
    except (TypeError, ValueError):
        # TensorFlow takes no path objects, but it can read Google's store by itself.
        if dataset is not None and all(url.startswith("gs://") for url in urls):
            logs.say_once("input_fn takes no path objects, so TensorFlow reads the URLs itself")
            return dataset
        raise
