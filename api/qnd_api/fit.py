"""Tells the jobs that run an ordinary Keras script, through `python -m qnd.fit`, from others."""

import re
from collections.abc import Mapping
from typing import Any

MODULE = "qnd.fit"
# In the output: what the leader's script wrote, and what a restart needs.
FILES_FOLDER = "files"
STATE_FOLDER = "fit"
# What a script that failed has written, where that must not replace what is in the first.
FAILED_FOLDER = "failed"

_INVOCATION = re.compile(rf"[\0\s]-m[\0\s]*{re.escape(MODULE)}(?![^\0\s])")


def runs_fit(container: Mapping[str, Any]) -> bool:
    """Also inside a shell's `-c` text."""
    words = ["", *container.get("command", []), *container.get("args", [])]
    return bool(_INVOCATION.search("\0".join(words)))
