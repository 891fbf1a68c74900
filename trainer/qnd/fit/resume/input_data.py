"""An input's frames and huge arrays, which no save holds.

A replay repeats what the input does to them, and not what a callback does. Between epochs the
input is at rest, so what changes then is a callback's doing.
"""

from collections.abc import Callable, Container, Mapping
from typing import Any

import keras

from qnd.fit.resume import digests, input_state, large_values, object_graph, read_ahead, unsaveable


class InputData:
    def __init__(self, objects: Mapping[str, Any], held: Callable[[], Container[int]]) -> None:
        """Of the `objects` that callbacks reach, the input has those whose ids are `held`."""
        if _data_among(objects, held):
            read_ahead.wait()
        self._before = {key: _state_of(x) for key, x in _data_among(objects, held).items()}

    def changed(self, objects: Mapping[str, Any], held: Callable[[], Container[int]]) -> str | None:
        """The key of one that differs by now."""
        for key, thing in _data_among(objects, held).items():
            is_an_attribute = key not in objects
            has_changed = _state_of(thing) != self._before.get(key)
            if has_changed and not (is_an_attribute and input_state.can_hold(thing)):
                return key
        return None


def _data_among(objects: Mapping[str, Any], held: Callable[[], Container[int]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, thing in objects.items():
        if isinstance(thing, keras.utils.PyDataset) and id(thing) in held():
            own = list(vars(thing).items())
            found |= {f"{key}/{name}": x for name, x in own if large_values.is_large(x)}
        elif object_graph.is_watched_whole(thing) or large_values.is_huge(thing):
            found |= {key: thing} if id(thing) in held() else {}
    return found


def _state_of(thing: Any) -> Any:
    return unsaveable.state_of(thing) or digests.of(thing)
