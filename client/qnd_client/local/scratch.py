"""A run's temporary folder, which goes even if the run is killed."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# It waits for its input to close. The tasks may write for a moment after that.
_CLEANER = """
import shutil, sys, time
sys.stdin.read()
for _ in range(10):
    shutil.rmtree(sys.argv[1], ignore_errors=True)
    time.sleep(0.5)
"""


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with (
        tempfile.TemporaryDirectory(prefix="qnd-scratch-", ignore_cleanup_errors=True) as name,
        subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _CLEANER, name],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        ) as cleaner,
    ):
        try:
            yield Path(name)
        finally:
            cleaner.kill()
