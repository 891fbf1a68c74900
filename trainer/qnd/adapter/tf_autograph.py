"""Where AutoGraph writes the code that it generates."""

import functools
import tempfile
from contextlib import suppress
from types import SimpleNamespace

from qnd.adapter.patching import for_good, replaced


@functools.cache
def keep_files_in(folder: str) -> None:
    """It removes them at exit, and so not if the process is killed."""
    with suppress(ImportError, AttributeError):  # Training does not depend on it.
        from tensorflow.python.autograph.pyct import loader

        in_folder = functools.partial(tempfile.NamedTemporaryFile, dir=folder)
        own = SimpleNamespace(**vars(tempfile) | {"NamedTemporaryFile": in_folder})
        for_good(replaced(loader, "tempfile", own))
