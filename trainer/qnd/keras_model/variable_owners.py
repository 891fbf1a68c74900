"""Tells apart variables of one name, such as each LSTM's `lstm_cell/kernel`, by who holds them.

A checkpoint numbers them in order, and that order shifts when a script adds or drops a layer.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras

from qnd.adapter import keras_models

# JSON: for each variable's name, its owners as [name, whether it is a model], outermost first.
RECORD = "qnd/owners"


def record(
    model: Any, weights: Mapping[str, Any], rename: Callable[[str], str] = str
) -> dict[str, bytes]:
    """Empty where the names say it all."""
    owners = _owners_of(model, weights)
    if not any(":" in name or len(_layers(chain)) > 1 for name, chain in owners.items()):
        return {}
    renamed = {
        "/".join(map(rename, name.split("/"))): [[rename(n), is_model] for n, is_model in chain]
        for name, chain in owners.items()
    }
    return {RECORD: json.dumps(renamed).encode()}


def saved_names(model: Any, weights: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, str]:
    """For each weight that was saved, the name that it has there."""
    if RECORD not in saved:
        return {name: name for name in weights if name in saved}
    own, theirs = _owners_of(model, weights), json.loads(saved[RECORD])
    found = {name: name for name in weights.keys() - own.keys() if name in saved}
    # Wrapping layers in another model changes nothing, unless that is all that tells them apart.
    for key in (lambda chain: tuple(map(tuple, chain)), _layers):
        left = {name: chain for name, chain in theirs.items() if name not in found.values()}
        new = {name: chain for name, chain in own.items() if name not in found}
        candidates = _grouped(left, key)
        for group, names in _grouped(new, key).items():
            if len(names) == len(candidates[group]):
                found |= zip(names, candidates[group], strict=True)
    return found


def describe(name: str, saved: Mapping[str, Any]) -> str:
    """A saved variable's name, with its owners."""
    chain = json.loads(saved[RECORD]).get(name, ()) if RECORD in saved else ()
    return "/".join([*(owner for owner, _ in chain[:-1]), name])


def _grouped(owners: Mapping[str, Any], key: Callable[[Any], Any]) -> dict[Any, list[str]]:
    groups = defaultdict(list)
    for name, chain in owners.items():
        groups[name.partition(":")[0], key(chain)].append(name)
    return groups


def _layers(chain: Any) -> tuple[str, ...]:
    return tuple(name for name, is_model in chain if not is_model)


def _owners_of(model: Any, weights: Mapping[str, Any]) -> dict[str, Any]:
    chains: dict[int, Any] = {}
    for variable, chain in _walk(model, [], set()):
        chains.setdefault(id(variable), chain)
    return {name: chains[id(each)] for name, each in weights.items() if id(each) in chains}


def _walk(layer: Any, chain: list[Any], seen: set[int]) -> Iterator[tuple[Any, Any]]:
    seen.add(id(layer))
    yield from ((variable, chain) for variable in keras_models.own_variables(layer))
    for inner in keras_models.layers_of(layer, recursive=False)[1:]:
        if id(inner) not in seen:
            yield from _walk(inner, [*chain, [inner.name, isinstance(inner, keras.Model)]], seen)
