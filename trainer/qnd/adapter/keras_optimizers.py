"""A Keras optimizer's slots, and the stages of its update."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import keras

from qnd.adapter.capability import needed_to
from qnd.adapter.patching import Patch, intercepted, replaced, together

_needed = needed_to("reach a Keras optimizer's slots and updates")
_NO_SLOTS = ("_trainable_variables", "_variables")


@_needed
def averages_of(optimizer: Any) -> list[tuple[Any, Any]]:
    """With `use_ema`, each variable that it trains and that variable's moving average."""
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    if hasattr(optimizer, "optimizers"):
        return [pair for each in optimizer.optimizers for pair in averages_of(each)]
    averages = getattr(optimizer, "_model_variables_moving_average", None) or ()
    pairs = zip(optimizer._trainable_variables, averages, strict=False) if averages else ()
    return [(variable, average) for variable, average in pairs if average is not None]


@_needed
def slots_of(optimizer: Any, variable: Any) -> list[Any]:
    """What the optimizer keeps for each of the variable's weights."""
    at, trained = optimizer._get_variable_index(variable), optimizer._trainable_variables
    lists = (
        each
        for name, each in vars(optimizer).items()
        if isinstance(each, list) and len(each) == len(trained) and name not in _NO_SLOTS
    )
    return [each[at] for each in lists if isinstance(each[at], keras.Variable)]


@_needed
def moments_of(adam: Any, variable: Any) -> tuple[Any, Any]:
    at = adam._get_variable_index(variable)
    return adam._momentums[at], adam._velocities[at]


@contextmanager
@_needed
def making_slots() -> Iterator[Callable[[], Any]]:
    """Gives a function for the variable that a slot is being made for, or None."""
    owners: list[Any] = [None]

    def add(
        original: Callable[..., Any],
        optimizer: Any,
        reference_variable: Any,
        *more: Any,
        **named: Any,
    ) -> Any:
        owners.append(reference_variable)
        try:
            return original(optimizer, reference_variable, *more, **named)
        finally:
            owners.pop()

    with intercepted(keras.optimizers.Optimizer, "add_variable_from_reference", add):
        yield lambda: owners[-1]


@_needed
def without_slots(optimizer: Any) -> Patch:
    """Building its model leaves the optimizer unbuilt."""
    return replaced(optimizer, "build", lambda _: None)


@contextmanager
@_needed
def clipped_first(optimizer: Any, grads: Any) -> Iterator[list[Any]]:
    """Gives the gradients as the optimizer clips them. Meanwhile it clips no more."""
    clipped = list(optimizer._clip_gradients(grads))
    with replaced(type(optimizer), "_clip_gradients", lambda _, grads: grads):
        yield clipped


@_needed
def applying(instead: Callable[..., Any]) -> Patch:
    """Each optimizer, a user's too, calls `instead(apply, optimizer, ...)`."""
    found, pending = [keras.optimizers.Optimizer], [keras.optimizers.Optimizer]
    while pending:
        subclasses = pending.pop().__subclasses__()
        found += [each for each in subclasses if "apply" in vars(each) and each not in found]
        pending += subclasses
    return together(intercepted(each, "apply", instead) for each in found)


@_needed
def updating(instead: Callable[..., Any]) -> Patch:
    """An optimizer calls `instead(update, optimizer, grads, variables)` to clip, decay and step."""
    from keras.src.optimizers.base_optimizer import BaseOptimizer

    return intercepted(BaseOptimizer, "_backend_apply_gradients", instead)


@_needed
def stepping_adam(instead: Callable[..., Any]) -> Patch:
    """Adam calls `instead(step, optimizer, gradient, variable, learning_rate)`."""
    return intercepted(keras.optimizers.Adam, "update_step", instead)
