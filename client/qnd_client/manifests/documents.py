"""Turns a file into plain documents, and remembers the line of each field."""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from qnd_api.errors import Error
from qnd_client.files import accessing, decode
from qnd_client.manifests import scalars

# The API server stores no object above 1.5 MiB.
MAX_BYTES = 2 * 1024 * 1024
MAX_DEPTH = 64
# Counted with aliases expanded, which can make a small file huge.
MAX_VALUES = 100_000

Place = tuple[str | int, ...]

_HINTS = {
    "\t": "indent with spaces, not tabs",
    "\xa0": "replace the no-break space with a plain one",
    "```": "remove the Markdown fence",
}
_JSON_STRING_OR_TAB = re.compile(r'"(?:[^"\\\n]|\\.)*"|\t')
_TYPES = ("int", "float", "bool", "null")
_WORD = re.compile(r"\S")
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass(frozen=True)
class Document:
    file: str
    value: Any
    lines: dict[Place, int]
    # Where it is among those, for a List's item.
    within: Place = ()

    def locate(self, place: Place) -> str:
        """`file:line` of the field, or of the nearest thing around it that the file has."""
        place = (*self.within, *place)
        while place and place not in self.lines:
            place = place[:-1]
        return f"{self.file}:{self.lines[place]}" if self.lines else self.file

    def part(self, place: Place, value: Any) -> "Document":
        return Document(self.file, value, self.lines, (*self.within, *place))


def read_documents(path: Path) -> list[Document]:
    """All objects in the file, a List's items too. `-` is standard input."""
    file = "<stdin>" if str(path) == "-" else str(path)
    text = _decode(file, _read_bytes(path))
    try:
        documents = list(_DocumentBuilder(file, _json_as_yaml(text)).documents())
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        nearby = "".join(text.split("\n")[max(0, line - 2) : line])
        hint = next((f"; {advice}" for sign, advice in _HINTS.items() if sign in nearby), "")
        raise Error(f"{file}:{line}: not valid YAML: {error.problem}{hint}") from None
    except yaml.YAMLError as error:
        raise Error(f"{file}: not valid YAML: {str(error).splitlines()[0]}") from None
    return [item for document in documents for item in _items(document)]


def _items(document: Document) -> list[Document]:
    value = document.value
    if value is None:
        return []
    if not isinstance(value, dict):
        raise Error(f"{document.locate(())}: expected an object with apiVersion and kind")
    if str(value.get("kind")).endswith("List") and isinstance(value.get("items"), list):
        parts = (document.part(("items", i), item) for i, item in enumerate(value["items"]))
        return [item for part in parts for item in _items(part)]
    return [document]


def _read_bytes(path: Path) -> bytes:
    with (
        accessing(path),
        nullcontext(sys.stdin.buffer) if str(path) == "-" else path.open("rb") as stream,
    ):
        content = stream.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise Error(f"{path} is larger than a manifest may be ({MAX_BYTES >> 20} MiB)")
    return content


def _decode(file: str, content: bytes) -> str:
    try:
        text = decode(content)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise Error(f"{file}:{line}: not UTF-8 or UTF-16 text: save it as UTF-8") from None
    if "\0" in text:
        raise Error(f"{file}: not UTF-8 or UTF-16 text: save it as UTF-8")
    return text


def _json_as_yaml(text: str) -> str:
    """JSON is YAML but for tabs, a few escapes, and objects that follow each other."""
    if not text.lstrip().startswith("{"):
        return text
    decoder, objects, start = json.JSONDecoder(), [], 0
    while word := _WORD.search(text, start):
        try:
            _, end = decoder.raw_decode(text, word.start())
        except (ValueError, RecursionError):
            return text
        objects.append(text[start:end])
        start = end

    def respell(match: re.Match[str]) -> str:
        if match[0] == "\t":
            return " "
        escaped = (
            c if c.isascii() and c.isprintable() and c not in '"\\' else f"\\U{ord(c):08x}"
            for c in json.loads(match[0])
        )
        return f'"{"".join(escaped)}"'

    listed = '{"kind": "List", "items": [' + ",".join(objects) + "]}"
    return _JSON_STRING_OR_TAB.sub(respell, objects[0] if len(objects) == 1 else listed)


class _DocumentBuilder:
    """Builds values from the parser's events, so that it can stop as soon as a limit is passed."""

    def __init__(self, file: str, text: str) -> None:
        self._file = file
        self._events: Iterator[Any] = yaml.parse(text, Loader=_LOADER)
        self._lines: dict[Place, int] = {}
        # Each anchor's value, and how many values that holds.
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._count = 0

    def documents(self) -> Iterator[Document]:
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                self._lines, self._anchors = {}, {}
                yield Document(self._file, self._value(next(self._events), ()), self._lines)

    def _error(self, event: Any, problem: str) -> Error:
        return Error(f"{self._file}:{event.start_mark.line + 1}: {problem}")

    def _value(self, event: Any, place: Place) -> Any:
        self._lines.setdefault(place, event.start_mark.line + 1)
        before = self._count
        self._count += 1
        value: Any
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._error(event, f"*{event.anchor} names no anchor: put text in quotes")
            value, size = self._anchors[event.anchor]
            self._count += size
            if len(place) + _depth(value) > MAX_DEPTH:
                raise self._error(event, f"nested more than {MAX_DEPTH} levels deep")
        elif len(place) > MAX_DEPTH:
            raise self._error(event, f"nested more than {MAX_DEPTH} levels deep")
        elif isinstance(event, yaml.ScalarEvent):
            value = self._scalar(event)
        elif isinstance(event, yaml.SequenceStartEvent):
            items = self._until(yaml.SequenceEndEvent)
            value = [self._value(item, (*place, index)) for index, item in enumerate(items)]
        else:
            value = self._mapping(place)
        if self._count > MAX_VALUES:
            raise self._error(event, f"more than {MAX_VALUES} values, with aliases expanded")
        if event.anchor and not isinstance(event, yaml.AliasEvent):
            self._anchors[event.anchor] = value, self._count - before
        return value

    def _until(self, end: type) -> Iterator[Any]:
        while not isinstance(event := next(self._events), end):
            yield event

    def _scalar(self, event: Any) -> Any:
        typed = str(event.tag).removeprefix("tag:yaml.org,2002:") in _TYPES
        if not (typed or (event.tag is None and not event.style)):
            return event.value
        try:
            return scalars.resolve(event.value)
        except ValueError as error:
            raise self._error(event, str(error)) from None

    def _mapping(self, place: Place) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        own: dict[str, int] = {}
        for event in self._until(yaml.MappingEndEvent):
            key = self._value(event, (*place, -1))
            if key is None or isinstance(key, dict | list):
                raise self._error(event, "a key must be a word: put text that has {{ in quotes")
            key = key if isinstance(key, str) else json.dumps(key)
            if key == "<<":
                merged = self._value(next(self._events), (*place, key))
                for source in reversed(merged if isinstance(merged, list) else [merged]):
                    if not isinstance(source, dict):
                        raise self._error(event, "<< takes a map, or a list of maps")
                    mapping |= source
                continue
            if key in own:
                raise self._error(event, f"duplicate key {key}, first on line {own[key]}: keep one")
            own[key] = self._lines[*place, key] = event.start_mark.line + 1
            mapping[key] = self._value(next(self._events), (*place, key))
        # kubectl takes a null field for an absent one.
        return {key: value for key, value in mapping.items() if value is not None}


def _depth(value: Any) -> int:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 1 + max(map(_depth, inner), default=-1)
