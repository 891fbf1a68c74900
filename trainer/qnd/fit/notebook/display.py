"""What a notebook shows: text goes to the log, and pictures become files among its own."""

import base64
import itertools
import mimetypes
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher

FOLDER = "figures"
_BINARY = ("image/png", "image/jpeg", "image/gif")


class FilePublisher(DisplayPublisher):  # type: ignore[misc]
    def begin(self, folder: Path, cell: int) -> None:
        self._folder, self._cell, self._numbers = folder, cell, itertools.count(1)

    def publish(self, data: Mapping[str, Any], *_: Any, **__: Any) -> None:
        text = data.get("text/plain", "")
        # A table has a text that says as much. A plot or an animation has only its class's name.
        pages = ("text/html", "text/markdown") if text.startswith("<") else ()
        if kind := next((k for k in (*_BINARY, "image/svg+xml", *pages) if k in data), None):
            text = f"{FOLDER}/{self._write(kind, data[kind])}"
        if text:
            print(text, flush=True)

    def _write(self, kind: str, content: str | bytes) -> str:
        if isinstance(content, str):
            content = base64.b64decode(content) if kind in _BINARY else content.encode()
        suffix = mimetypes.guess_extension(kind) or ".md"
        # A restart brings back the figures of the epochs that it does not run again.
        paths = (self._folder / f"cell-{self._cell}-{number}{suffix}" for number in self._numbers)
        path = next(each for each in paths if not each.exists())
        self._folder.mkdir(exist_ok=True)
        path.write_bytes(content)
        return path.name

    def clear_output(self, wait: bool = False) -> None:
        """A log keeps its lines."""


class LastValueHook(DisplayHook):  # type: ignore[misc]
    """Shows a cell's last value as `display` would."""

    def write_output_prompt(self) -> None:
        pass

    def write_format_data(self, format_dict: Mapping[str, Any], md_dict: Any = None) -> None:
        self.shell.display_pub.publish(format_dict)
