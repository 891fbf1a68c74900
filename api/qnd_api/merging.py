"""Laying one partial pod over another."""

from typing import Any

from qnd_api.model import Json

# One volume may be mounted in several places, so a mount's name does not identify it.
_LIST_KEYS = {"volumeMounts": "mountPath"}
# A variable or a volume has one source, so two of the same name cannot be blended.
_ATOMIC = {"env", "volumes"}


def merge(base: Json, *overlays: Json) -> Json:
    """Maps merge by key, lists of named things by name, and null removes. No input changes."""
    merged = dict(base)
    for overlay in overlays:
        for field, value in overlay.items():
            old = merged.get(field)
            key = _LIST_KEYS.get(field, "name")
            if value is None:
                merged.pop(field, None)
            elif isinstance(old, dict) and isinstance(value, dict):
                merged[field] = merge(old, value)
            elif _is_keyed(old, key) and _is_keyed(value, key):
                merged[field] = _merge_lists(merged[field], value, key, replace=field in _ATOMIC)
            else:
                merged[field] = value
    return merged


def _is_keyed(items: Any, key: str) -> bool:
    return isinstance(items, list) and all(
        isinstance(item, dict) and isinstance(item.get(key), str) for item in items
    )


def _merge_lists(base: list[Json], overlay: list[Json], key: str, *, replace: bool) -> list[Json]:
    merged = list(base)
    places = {item[key]: place for place, item in enumerate(base)}
    for item in overlay:
        place = places.get(item[key])
        if place is None:
            merged.append(item)
        else:
            merged[place] = item if replace else merge(merged[place], item)
    return merged
