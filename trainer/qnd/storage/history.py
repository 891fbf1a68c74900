"""A job's history: a row for each epoch of a `--fit` job, or for each evaluation of another."""

from collections.abc import Iterable, Mapping
from typing import Any

from qnd.storage import background
from qnd.storage.records import RecordFile
from qnd_api.metrics import HISTORY_FILE, PREFIXES, VALIDATION, for_json

_FILE = RecordFile(HISTORY_FILE)
Row = Mapping[str, Any]


def write(folder: str, rows: Iterable[Row]) -> None:
    stored = list(map(_for_json, rows))
    background.later(folder, lambda: _FILE.write(folder, {"rows": stored}))


def add_evaluation(folder: str, step: int, metrics: Mapping[str, float]) -> None:
    """A run that resumes from an older checkpoint makes later rows void."""
    row = _for_json({"step": step} | {PREFIXES[VALIDATION] + k: v for k, v in metrics.items()})

    def add() -> None:
        rows = (_FILE.read(folder) or {}).get("rows", ())
        _FILE.write(folder, {"rows": [*(each for each in rows if each["step"] < step), row]})

    background.later(folder, add)


def _for_json(row: Row) -> Row:
    return {name: for_json(x) if isinstance(x, float) else x for name, x in row.items()}
