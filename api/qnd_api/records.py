"""Small JSON records that anyone may have written: annotations, messages and files."""

import json
from typing import Any


def parse(text: str | bytes) -> dict[str, Any] | None:
    """None unless it is a JSON object."""
    try:
        record = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None
