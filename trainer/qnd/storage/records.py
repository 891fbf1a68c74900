"""The small JSON files in an output folder."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from qnd.process import logs
from qnd.process.errors import UserError
from qnd.storage import files


@dataclass(frozen=True)
class RecordFile:
    name: str
    # Is stored with the record, and raised when earlier releases would misread that.
    format: int | None = 1
    indent: int | None = None

    def path(self, folder: str) -> str:
        return os.path.join(folder, self.name)

    def write(self, folder: str, record: Mapping[str, Any]) -> None:
        stored = {"format": self.format, **record} if self.format else record
        files.replace_text(self.path(folder), json.dumps(stored, indent=self.indent))

    def read(self, folder: str) -> Any:
        """None if the file is missing, or was cut short by a crash."""
        path = self.path(folder)
        content = files.read_bytes(path)
        try:
            record = None if content is None else json.loads(content)
        except ValueError:
            logs.warn_once(f"{path} is damaged (it is not JSON): going on without it")
            return None
        if self.format and isinstance(record, dict) and record.pop("format", 0) > self.format:
            raise UserError(f"{path} was written by a newer qnd: use that, or another output")
        return record
