"""The objects that a callback reaches only through an input or a library's transform.

The input changes them as it is read, and does so again in a replay. So a save holds only those of
their attributes that have changed in the callbacks' turn between two epochs.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from qnd.fit.resume import large_values, object_graph
from qnd.fit.resume.object_records import PLACE, Record


class InputHelpers:
    def __init__(self, readers: Sequence[Any]) -> None:
        self._readers = set(map(id, readers))
        self.keys: set[str] = set()
        # By id, the large values that only `InputData` looks at.
        self.bulk: dict[int, Any] = {}
        self._changed_by_callbacks: set[tuple[str, str]] = set()

    def walk(
        self, found: Mapping[str, Any], name: Callable[[str, Any], str | None]
    ) -> dict[str, Any]:
        """On from the objects that have been `found` without them."""
        entries = {key: each for key, each in found.items() if self._leads_to_helpers(each)}
        others = {id(each) for key, each in found.items() if key not in entries}
        self.bulk = {id(each): each for each in found.values() if large_values.is_huge(each)}

        def is_whole(thing: Any) -> bool:
            if id(thing) not in others and large_values.is_large(thing):
                self.bulk[id(thing)] = thing
            return id(thing) in others or id(thing) in self.bulk or id(thing) in self._readers

        keys = {id(each): key for key, each in found.items()}
        helpers = object_graph.walk(
            entries.items(),
            lambda path, x: None if id(x) in others else keys.get(id(x)) or name(path, x),
            is_whole,
            to_helpers=True,
        )
        self.keys = (self.keys - found.keys()) | helpers.keys()
        return helpers

    def _leads_to_helpers(self, thing: Any) -> bool:
        return id(thing) in self._readers or object_graph.is_a_transform(thing)

    def has(self, key: str) -> bool:
        return key in self.keys

    def is_bulk(self, key: str, thing: Any) -> bool:
        return self.has(key) and id(thing) in self.bulk

    def without(self, objects: Mapping[str, Any]) -> dict[str, Any]:
        return {k: x for k, x in objects.items() if not self.has(k) or self._leads_to_helpers(x)}

    def is_the_scripts(self, key: str, name: str) -> bool:
        """Whether this attribute of any object is for a save to hold."""
        return not self.has(key) or (key, name) in self._changed_by_callbacks

    def note_changes(self, changed: Record) -> None:
        """Those of a callbacks' turn, or of a save."""
        pairs = ((key, name) for key in changed.keys() & self.keys for name in changed[key])
        self._changed_by_callbacks.update(pair for pair in pairs if pair[1] != PLACE)
