"""Turns a qnd model function into an Estimator's `model_fn`."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from qnd.arguments import asked_for
from qnd.errors import UserError
from qnd.spec import EstimatorSpec


def as_model_fn(model: Callable[..., Any]) -> Callable[..., EstimatorSpec]:
    def model_fn(features: Any, labels: Any, mode: str) -> EstimatorSpec:
        positional, named = _spread(features if labels is None else (features, labels))
        named |= asked_for(model, mode=mode)
        try:
            inspect.signature(model).bind(*positional, **named)
        except TypeError as error:
            raise UserError(
                f"the model function does not fit the input, which gives {len(positional)} "
                f"tensors by position and {sorted(named)} by name: {error}"
            ) from None
        return _as_spec(model(*positional, **named), mode)

    return model_fn


def _spread(batch: Any) -> tuple[list[Any], dict[str, Any]]:
    positional: list[Any] = []
    named: dict[str, Any] = {}
    for part in batch if isinstance(batch, tuple | list) else [batch]:
        if not isinstance(part, Mapping):
            positional.append(part)
        elif shared := sorted(named.keys() & part.keys()):
            raise UserError(f"the input's features and labels both have {shared}: rename one")
        else:
            named |= part
    return positional, named


def _as_spec(returned: Any, mode: str) -> EstimatorSpec:
    if isinstance(returned, EstimatorSpec):
        return returned
    if isinstance(returned, tuple | list) and len(returned) in (3, 4):
        return EstimatorSpec(mode, *returned)
    found = f"{len(returned)} values" if isinstance(returned, tuple) else type(returned).__name__
    raise UserError(
        "the model function must return (predictions, loss, train_op[, eval_metric_ops]) "
        f"or a qnd.EstimatorSpec, not {found}"
    )
