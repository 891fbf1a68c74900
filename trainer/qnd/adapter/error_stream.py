"""Python has no one hook for tracebacks, warnings and log records, but they share a stream."""

import sys
from collections.abc import Callable

from qnd.adapter.patching import for_good, intercepted


def reword(change: Callable[[str], str]) -> None:
    """All text that Python writes to standard error from now on."""

    def write(original: Callable[[str], int], text: str) -> int:
        original(change(text) if isinstance(text, str) else text)
        return len(text)

    for_good(intercepted(sys.stderr, "write", write))
