"""Names that hold the time, such as `runs/20260101-120000`, which differ after a restart.

A save notes the stamps in the names that its `fit` began with. Its files then come back under the
stamps that the script has now, where the script will look for them.
"""

import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress

_STAMP = re.compile(r"\d(?:[-_:.T ]?\d){5,}")
# More names that begin alike are numbered, and not stamped.
_MAX_ALIKE = 8

Stamps = Mapping[str, list[str]]


class Timestamps:
    def __init__(self, names: Iterable[str], settings: Mapping[str, str]) -> None:
        """`names` are what the script has written so far, and `settings` its callbacks' texts."""
        self._settings = settings
        by_start: dict[str, set[str]] = defaultdict(set)
        for name in names:
            for found in _STAMP.finditer(name):
                by_start[_STAMP.sub("", name[: found.start()])].add(found[0])
        self._now = {key: sorted(own) for key, own in by_start.items() if len(own) <= _MAX_ALIKE}
        self._now |= {key: _STAMP.findall(text) for key, text in settings.items()}
        self._new: dict[str, str] = {}

    def record(self, names: Iterable[str]) -> tuple[Stamps, list[str]]:
        """The stamps that are in a path, and those of these names that hold one."""
        own = {each for stamps in self._now.values() for each in stamps}
        stamped = [name for name in names if own.intersection(_STAMP.findall(name))] if own else []
        used = {each for name in stamped for each in _STAMP.findall(name)}
        return {
            key: stamps
            for key, stamps in self._now.items()
            if used.intersection(stamps) or (stamps and os.path.isabs(self._settings.get(key, "")))
        }, stamped

    def follow(self, then: Stamps) -> None:
        """Learn which stamps have changed, and copy what lies outside under its old name."""
        for key, old in then.items():
            if len(new := self._now.get(key, [])) == len(old):
                self._new |= {a: b for a, b in zip(old, new, strict=True) if a not in new}
        old_ones = {new: old for old, new in self._new.items()}
        for path in filter(os.path.isabs, self._settings.values()):
            if found := next((x for x in _STAMP.finditer(path) if x[0] in old_ones), None):
                new_path = path[: found.end()] + path[found.end() :].partition(os.sep)[0]
                with suppress(FileNotFoundError):
                    _copy(new_path.replace(found[0], old_ones[found[0]]), new_path)

    def renamed(self, text: str) -> str:
        return _STAMP.sub(lambda x: self._new.get(x[0], x[0]), text) if self._new else text


def _copy(source: str, path: str) -> None:
    if os.path.isdir(source):
        shutil.copytree(source, path, dirs_exist_ok=True, copy_function=_copy)
    elif not os.path.exists(path):
        shutil.copyfile(source, path)
