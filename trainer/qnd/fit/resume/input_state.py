"""What an input carries from one pass to the next, such as a counter or a random generator."""

import base64
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from qnd.adapter import tf_datasets
from qnd.fit.closures import ClosureVariables
from qnd.fit.resume import callback_state, digests, object_records

# More would make each save slow.
_LARGEST = 16 << 20
# So small a part is kept for every pass, since a callback may have set it within an epoch.
_SMALL = 256
_PYTHON = "python"


class InputState:
    """All that has changed in it since `fit` was called."""

    def __init__(self, data: Any) -> None:
        self._data = data
        self._owners: dict[str, Any] = {}
        self._functions: list[Any] = []
        if isinstance(data, keras.utils.PyDataset):
            members = [each for owner in type(data).__mro__ for each in vars(owner).values()]
            self._owners = {"own": data, "class": type(data), "around": ClosureVariables(members)}
        elif isinstance(data, tf.data.Dataset):
            self._functions = tf_datasets.python_functions_in(data)
        self.runs_python = bool(self._owners or self._functions)
        self._given = {
            key: (value, digests.of(value, within=self._data)) for key, value in self._parts()
        }
        self._changed: set[tuple[str, str]] = set()
        self._is_whole = True
        self._after_pass: dict[tuple[str, str], object] = {}

    def end_pass(self) -> None:
        """What changes from here until the next `read` is a callback's doing."""
        parts = () if self._is_whole else self._parts()
        self._after_pass = {key: digests.of(x, within=self._data) for key, x in parts}

    def read(self) -> dict[str, Any]:
        """As JSON. It `is_whole` unless something has changed that cannot be saved."""
        parts, own, arrays, self._is_whole = [], [], dict[str, bytes](), True
        for key, value in self._parts():
            given, digest = self._given.get(key, (None, None))
            if key not in self._changed and digests.of(value, within=self._data) == digest:
                continue
            self._changed.add(key)
            if not (encoded := _encoded(value, arrays)):
                self._is_whole = False
                continue
            parts.append([*key, value is given, *encoded])
            after_pass = self._after_pass.get(key)
            if after_pass and after_pass == digests.of(value, within=self._data):
                own.append(list(key))
        texts = {name: base64.b64encode(content).decode() for name, content in arrays.items()}
        return {"parts": parts, "arrays": texts, "is_whole": self._is_whole, "own": own}

    def load(self, record: Mapping[str, Any]) -> None:
        arrays = {name: base64.b64decode(text) for name, text in record["arrays"].items()}
        for owner, name, is_in_place, encoded in record["parts"]:
            self._changed.add((owner, name))
            value, old = callback_state.decode(encoded, arrays), self._given.get((owner, name))
            if is_in_place and old and isinstance(old[0], np.ndarray):
                old[0][...] = value
            elif is_in_place or callback_state.needs_a_holder(value):
                callback_state.assign(self._owners[owner], name, value)
            else:
                setattr(self._owners[owner], name, value)

    def _parts(self) -> Iterator[tuple[tuple[str, str], Any]]:
        if self._functions:
            yield (_PYTHON, ""), self._functions
        for key, owner in self._owners.items():
            named = owner if isinstance(owner, ClosureVariables) else list(vars(owner).items())
            for name, value in named:
                is_method = key == "class" and (hasattr(value, "__get__") or name[:2] == "__")
                if not (is_method or value is self._data):
                    yield (key, name), value


def for_a_full_replay(record: Mapping[str, Any]) -> dict[str, Any]:
    """Without the large parts that the input has changed by itself, as it then does again."""
    own = record.get("own", ())
    parts = [x for x in record["parts"] if x[:2] not in own or object_records.size_of(x) <= _SMALL]
    used = json.dumps(parts)
    arrays = {name: text for name, text in record["arrays"].items() if name in used}
    return {**record, "parts": parts, "arrays": arrays, "own": []}


def is_too_much(records: Iterable[Mapping[str, Any]]) -> bool:
    return sum(object_records.size_of(each["parts"]) for each in records) > 2 * _LARGEST


def can_hold(value: Any) -> bool:
    return bool(_encoded(value, {}))


def _encoded(value: Any, arrays: dict[str, bytes]) -> list[Any]:
    """Empty if it cannot be saved."""
    if isinstance(value, np.ndarray) and value.nbytes > _LARGEST:
        return []
    own: dict[str, bytes] = {}
    try:
        record = callback_state.encode_attribute(value, own)
    except (callback_state.NotSerializableError, RecursionError, RuntimeError):
        return []  # The last is for a collection that one of the input's threads is changing.
    if len(json.dumps(record)) + sum(map(len, own.values())) > _LARGEST:
        return []
    arrays |= own
    return [record]
