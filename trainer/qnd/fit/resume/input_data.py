"""Tells whether a callback changes an input's frames, large values or code, which no save holds.

A replay repeats what the input does to them, and not what a callback does. Between epochs the
input is at rest, so what changes then is a callback's doing.
"""

from collections.abc import Callable, Container, Mapping
from typing import Any

import keras
import numpy as np

from qnd.fit.resume import callback_state, digests, input_state, large_values, object_graph
from qnd.fit.resume.object_records import LATER

Held = Callable[[], Container[int]]

# This runs twice an epoch, so of text and of objects it reads only so many.
_SAMPLED = 256


class InputData:
    def __init__(self, objects: Mapping[str, Any], unsaved: Container[int]) -> None:
        """Before the callbacks' turn. `unsaved` has the ids of large values among the `objects`."""
        self._known = {id(each): each for each in objects.values()}
        self._before = {key: _state_of(x) for key, x in data_among(objects, unsaved).items()}

    def changed(
        self, objects: Mapping[str, Any], unsaved: Container[int], *, held: Held, trained_on: Held
    ) -> str | None:
        """After it: the key of one that has changed, and that an input holds."""
        for key, thing in objects.items():
            if id(thing) not in self._known and _is_code(thing) and id(thing) in held():
                return key
        for key, thing in data_among(objects, unsaved).items():
            (rows, order), before = _state_of(thing), self._earlier(key)
            if (rows, order) == before:
                continue
            # A callback that predicts on validation data may shuffle it, or fill its cache.
            is_lost = id(thing) in (trained_on if rows == before[0] else held)()
            if is_lost and (key in objects or not input_state.can_hold(thing)):
                return key
        return None

    def _earlier(self, key: str) -> tuple[Any, Any]:
        """Also of one that it has replaced."""
        path = key.replace(LATER, "")
        found = (self._before.get(each) for each in (key, path + LATER, path))
        return next(filter(None, found), (None, None))


def data_among(objects: Mapping[str, Any], unsaved: Container[int]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, thing in objects.items():
        if isinstance(thing, keras.utils.PyDataset):
            own = list(vars(thing).items())
            found |= {f"{key}/{name}": x for name, x in own if large_values.is_large(x)}
        elif object_graph.is_watched_whole(thing) or id(thing) in unsaved:
            found[key] = thing
    return found


def _is_code(thing: Any) -> bool:
    is_called = callable(thing) or object_graph.is_a_transform(thing)
    return is_called and not object_graph.can_be_made(type(thing))


def _state_of(thing: Any) -> tuple[Any, Any]:
    """What no shuffle changes, and the rest."""
    if object_graph.is_a_table(thing):
        frame = thing.to_frame() if thing.ndim == 1 else thing
        columns = [frame.iloc[:, at] for at in range(frame.shape[1])]
        numbers = [np.asarray(x) for x in columns if getattr(x.dtype, "char", "O") in "?bBhHilLefd"]
        totals = [int(np.ascontiguousarray(x).view(np.uint8).sum(dtype=np.uint64)) for x in numbers]
        sample = frame.iloc[:: len(frame) // _SAMPLED + 1].to_numpy().tolist()
        return (frame.shape, totals), (list(map(callback_state.checksum_of, numbers)), repr(sample))
    if isinstance(thing, object_graph.COLLECTIONS):
        items = list(thing.items() if isinstance(thing, dict) else thing)
        return None, (len(items), digests.of(items[:: len(items) // _SAMPLED + 1]))
    return None, digests.of(thing)
