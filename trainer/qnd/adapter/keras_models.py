"""A Keras model's layers, its build and its methods."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

import keras

from qnd.adapter.capability import needed_to
from qnd.adapter.patching import Patch, intercepted

_needed = needed_to("run a Keras model")
_BOOKS = frozenset({
    "_losses", "_loss_ids", "_called", "_inbound_nodes", "_outbound_nodes", "_tracker", "_tracked",
    "_call_signature", "_build_shapes_dict", "_parent_path", "_nodes", "_nodes_by_depth",
    "_self_unconditional_checkpoint_dependencies", "_self_unconditional_dependency_names",
    "history", "optimizer", "train_function", "test_function", "predict_function", "loss",
    "_compile_config", "_compile_loss", "_compile_metrics", "_metrics", "_eval_epoch_iterator",
    "stop_training", "stop_evaluating", "stop_predicting",
})  # fmt: skip


@_needed
def layers_of(model: Any, *, recursive: bool = True) -> list[Any]:
    """The model, and then the layers that it holds."""
    return list(model._flatten_layers(recursive=recursive))


@_needed
def own_variables(layer: Any) -> list[Any]:
    return [*layer._trainable_variables, *layer._non_trainable_variables]


@_needed
def build_symbolically(model: Any, batch: Any) -> None:
    """Make the variables of the layers, the metrics and the optimizer, and compute nothing."""
    model._symbolic_build(data_batch=batch)


@_needed
def head_losses(model: Any) -> list[Any]:
    """The metrics that hold each output's loss, in a model with several."""
    return list(model._compile_loss.metrics) if model._compile_loss else []


@_needed
def calling(method: str, instead: Callable[..., Any]) -> Patch:
    """Every model's method calls `instead(method, model, arguments)`, with all of them by name."""
    signature = inspect.signature(getattr(keras.Model, method))

    def call(original: Callable[..., Any], *positional: Any, **named: Any) -> Any:
        bound = signature.bind(*positional, **named)
        bound.apply_defaults()
        return instead(original, bound.arguments.pop("self"), dict(bound.arguments))

    return intercepted(keras.Model, method, call)


@_needed
def calling_layers(instead: Callable[..., Any]) -> Patch:
    """A call of a layer or a model becomes `instead(call, layer, ...)`."""
    return intercepted(keras.Layer, "__call__", instead)


@_needed
def settings_of(layer: Any) -> dict[str, Any]:
    """Its attributes, without the books that Keras keeps in them."""
    return {name: value for name, value in vars(layer).items() if name not in _BOOKS}


@_needed
def open_settings_of(thing: Any, private: Collection[str]) -> dict[str, Any]:
    """Those that a script may set in a layer, a loss or the like. `private` are its own names."""
    own = {k: x for k, x in vars(thing).items() if k[0] != "_" or k in private or k == "_trainable"}
    closed = (_BOOKS - {"optimizer", "loss"}) | {"name", "built", "build", "call"}
    return {name: value for name, value in own.items() if name not in closed}


@_needed
def tracked_by(layer: Any) -> list[Any]:
    return [*layer._layers, *layer._seed_generators, *own_variables(layer)]


@_needed
def mask_of(tensor: Any) -> Any:
    from keras.src.backend.common.masking import get_keras_mask

    return get_keras_mask(tensor)


@_needed
def is_in_a_scope() -> bool:
    """Whether Keras would give a layer other variables than its own, or call it for another."""
    from keras.src.backend.common import global_state

    names = ("stateless_scope", "symbolic_scope", "autocast_scope", "current_call_ctx")
    return any(global_state.get_global_attribute(name) is not None for name in names)


@_needed
def call_results(layer: Any, outputs: Any) -> tuple[list[Any], list[list[Any]]]:
    """What a call leaves besides its outputs: their masks, and the losses that each layer added."""
    masks = list(map(mask_of, keras.tree.flatten(outputs)))
    return masks, [list(each._losses) for each in layers_of(layer)]


@_needed
def set_call_results(layer: Any, outputs: Any, masks: list[Any], losses: list[list[Any]]) -> None:
    from keras.src.backend.common.masking import set_keras_mask

    for output, mask in zip(keras.tree.flatten(outputs), masks, strict=True):
        if mask is not None:
            set_keras_mask(output, mask)
    for each, own in zip(layers_of(layer), losses, strict=True):
        each._losses[:] = own


@_needed
def updating_metric(metric: Any, instead: Callable[..., Any]) -> Patch:
    """Its `update_state` becomes `instead(update_state, ...)`."""
    return intercepted(metric, "update_state", instead)


@_needed
def is_validation(arguments: Mapping[str, Any]) -> bool:
    """Whether these are what `fit` gives `evaluate`."""
    return bool(arguments.get("_use_cached_eval_dataset"))


@_needed
def as_evaluate_returns(model: Any, results: Mapping[str, Any]) -> Any:
    """What `evaluate` makes of its results without `return_dict`."""
    return model._flatten_metrics_in_order(results)
