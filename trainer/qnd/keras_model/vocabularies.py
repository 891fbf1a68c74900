"""What layers know apart from their variables: vocabularies, bins, and what their hooks save."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from qnd.adapter import keras_models
from qnd.process import supervisor_link

PREFIX = "qnd/layers/"
# The variables of a Normalization.
_MOMENTS = ("/mean", "/variance")
_LOOKUPS = (keras.layers.StringLookup, keras.layers.IntegerLookup)
# What a script computes from its data, by `adapt` or by itself, and only the layer's config keeps.
_ATTRIBUTES = {
    keras.layers.Discretization: ("bin_boundaries",),
    keras.layers.Normalization: ("input_mean", "input_variance"),
}


def read(model: Any) -> dict[str, Any]:
    return {
        prefix + key: value
        for prefix, layer in _layers(model)
        for key, value in _read(layer).items()
    }


def load(model: Any, saved: Mapping[str, Any]) -> list[str]:
    """What can be loaded into layers that are not built yet. Returns those that it has changed."""
    changed = []
    for prefix, layer in _layers(model):
        own = _under(prefix, saved)
        if own and not _is_same(own, _read(layer, hooks=False)):
            _load(layer, own)
            changed.append(layer.name)
    return changed


def settle(model: Any, saved: Mapping[str, Any]) -> None:
    """Once the variables have their values: do what Keras does as it loads a layer."""
    load(model, saved)
    for prefix, layer in _layers(model):
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()  # It computes with copies of its variables.
        if _has_own(layer, "load_own_variables"):
            store: dict[str, Any] = {
                str(n): v for n, v in enumerate(keras_models.own_variables(layer))
            }
            with suppress(AttributeError):  # What it would save may come only with loading.
                layer.save_own_variables(store)
            store = {key: np.asarray(value) for key, value in store.items()}
            layer.load_own_variables(store | _under(f"{prefix}own/", saved))
        if assets := _under(f"{prefix}assets/", saved):
            with supervisor_link.temporary_folder() as folder:
                for name, content in assets.items():
                    Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                    Path(folder, name).write_bytes(content.tobytes())
                layer.load_assets(folder)


def digest(saved: Mapping[str, Any]) -> int:
    """Changes when a step that was traced with what the layers had learnt is out of date."""
    names = sorted(n for n in saved if n.startswith(PREFIX) or n.split(":")[0].endswith(_MOMENTS))
    return hash(tuple(tf.make_tensor_proto(saved[name]).SerializeToString() for name in names))


def _layers(model: Any) -> Iterator[tuple[str, Any]]:
    seen: Counter[str] = Counter()
    for layer in keras_models.layers_of(model):
        number = f":{seen[layer.name]}" if seen[layer.name] else ""
        seen[layer.name] += 1
        yield f"{PREFIX}{layer.name}{number}/", layer


def _under(prefix: str, saved: Mapping[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(prefix): saved[name] for name in saved if name.startswith(prefix)}


def _has_own(layer: Any, method: str) -> bool:
    """Keras' own layers have no such state but what is handled here by kind."""
    return not getattr(getattr(layer, method, None), "__module__", "keras.").startswith("keras.")


def _attributes(layer: Any) -> list[str]:
    if _has_own(layer, "adapt"):
        usual = keras.layers.Layer.get_config(layer).keys() & {"name", "trainable", "dtype"}
        return [key for key in layer.get_config() if key not in usual and hasattr(layer, key)]
    return [key for kind, keys in _ATTRIBUTES.items() if isinstance(layer, kind) for key in keys]


def _read(layer: Any, *, hooks: bool = True) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if isinstance(layer, _LOOKUPS) and layer.get_vocabulary(include_special_tokens=False):
        words = np.array(layer.get_vocabulary(), object)
        is_text = isinstance(layer, keras.layers.StringLookup)
        found["vocabulary"] = _encoded(words) if is_text else words.astype(np.int64)
        if layer.output_mode == "tf_idf":
            found["idf_weights"] = layer.idf_weights_const.numpy()
    for key in _attributes(layer):
        if (value := getattr(layer, key)) is not None:
            with suppress(TypeError):  # A sublayer or a function, which the script gives.
                found[f"attributes/{key}"] = json.dumps(value, default=_listed).encode()
    if hooks and _has_own(layer, "save_own_variables"):
        store: dict[str, Any] = {}
        layer.save_own_variables(store)
        others = {k: v for k, v in store.items() if not isinstance(v, keras.Variable)}
        found |= {f"own/{key}": np.asarray(value) for key, value in others.items()}
    if hooks and _has_own(layer, "save_assets"):
        with supervisor_link.temporary_folder() as folder:
            layer.save_assets(folder)
            for file in filter(Path.is_file, Path(folder).rglob("*")):
                found[f"assets/{file.relative_to(folder)}"] = np.fromfile(file, np.uint8)
    return found


def _encoded(words: Any) -> Any:
    return np.array([word if isinstance(word, bytes) else word.encode() for word in words], object)


def _listed(value: Any) -> Any:
    if not hasattr(value, "__array__"):
        raise TypeError
    return np.asarray(value).tolist()


def _is_same(saved: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    plain = [key for key in saved if not key.startswith(("own/", "assets/"))]
    return all(key in now and np.array_equal(saved[key], now[key]) for key in plain)


def _load(layer: Any, saved: Mapping[str, Any]) -> None:
    if "vocabulary" in saved:
        words = [w.decode() if isinstance(w, bytes) else int(w) for w in saved["vocabulary"]]
        weights = saved.get("idf_weights")
        layer.set_vocabulary(words, idf_weights=None if weights is None else weights[: len(words)])
        if layer.input_vocabulary is not None:  # Or a .keras file would hold the script's.
            layer.input_vocabulary, layer.input_idf_weights = words, weights
    attributes = _under("attributes/", saved)
    for key, text in attributes.items():
        value = json.loads(text)
        is_array = hasattr(getattr(layer, key, None), "__array__")
        setattr(
            layer,
            key,
            np.asarray(value, np.asarray(getattr(layer, key)).dtype) if is_array else value,
        )
    if attributes and isinstance(layer, keras.layers.Normalization) and layer.built:
        layer.build_from_config(layer.get_build_config())
