"""Builds the user's Keras model with all its variables."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from qnd.adapter import (
    keras_models,
    keras_names,
    keras_optimizers,
    tf_functions,
    tf_strategies,
)
from qnd.contracts.config import RunConfig
from qnd.contracts.model_function import KerasModel
from qnd.process.arguments import asked_for
from qnd.process.errors import UserError
from qnd.runtime import seeding

MADE_OUTSIDE = "make the model's layers and optimizer inside the function for from_keras: {}"
_COUNTS_REPLICAS = (
    "the model computes its own loss and asks for num_replicas_in_sync, but its step sees the rows "
    "of all replicas as one batch, so that would scale the loss twice: take the mean over the "
    "batch, as on one machine"
)


@dataclass(frozen=True, kw_only=True)
class Built:
    model: Any
    # The model's own first, then any other that its step uses.
    optimizers: Sequence[Any] = ()


@dataclass(frozen=True)
class Builder:
    recipe: KerasModel
    config: RunConfig
    params: Mapping[str, Any]

    def for_training(
        self, batch: Any, *, replicas: int = 1, prepare: Callable[[Any], object] = lambda _: None
    ) -> Built:
        """For batches of these specs. `prepare` gets the model before it has seen any."""
        with self.afresh(replicas) as model:
            prepare(model)
            optimizers = complete(model, batch)
        return Built(model=model, optimizers=optimizers)

    @contextmanager
    def afresh(self, replicas: int = 1) -> Iterator[Any]:
        """The function's model, named and seeded as in a new process, for a block to complete."""
        askers: list[str] = []

        def count(module: str) -> int:
            askers.extend([module] * _is_users(module))
            return replicas if _is_users(module) else 1

        with keras_names.fresh_names(), seeding.seeded_python(self.config.tf_random_seed):
            with tf_strategies.counting_replicas(count):
                model = self._compiled()
            if askers and replicas > 1 and _computes_its_own_loss(model):
                raise UserError(_COUNTS_REPLICAS)
            yield model

    def _compiled(self) -> Any:
        if keras.backend.backend() != "tensorflow":
            raise UserError("qnd needs Keras on TensorFlow: set KERAS_BACKEND=tensorflow")
        build = self.recipe.build
        model = build(**asked_for(build, params=self.params, config=self.config))
        if not isinstance(model, keras.Model):
            raise UserError(
                f"from_keras' function must return a keras.Model, not {type(model).__name__}"
            )
        if not model.compiled:
            raise UserError("from_keras' function must call model.compile(...) before it returns")
        if model.run_eagerly:
            raise UserError("qnd does not support compile(run_eagerly=True): leave it out")
        return model


class MisfitError(UserError):
    def __init__(self, cause: Exception) -> None:
        super().__init__(f"the Keras model does not fit the input: {gist(cause)}")


def overrides(model: Any, method: str) -> bool:
    return getattr(getattr(model, method), "__func__", None) is not getattr(keras.Model, method)


def is_standard(model: Any) -> bool:
    """Whether its step is all Keras' own code, and so uses only variables that the model lists."""
    calls = (type(layer).call for layer in keras_models.layers_of(model))
    return not (_computes_its_own_loss(model) or any(_is_users(each.__module__) for each in calls))


def _computes_its_own_loss(model: Any) -> bool:
    losses = [getattr(x, "fn", x) for x in keras.tree.flatten(model.loss) if x is not None]
    return any(overrides(model, name) for name in ("train_step", "compute_loss")) or any(
        not isinstance(each, str) and _is_users(each.__module__) for each in losses
    )


def _is_users(module: Any) -> bool:
    return not str(module).startswith(("keras.", "tensorflow."))


def refusing_replica_counts() -> AbstractContextManager[Any]:
    """For the block that traces a step for several replicas."""

    def count(module: str) -> int:
        if _is_users(module):
            raise UserError(_COUNTS_REPLICAS)
        return 1

    return tf_strategies.counting_replicas(count)


def complete(model: Any, batch: Any) -> list[Any]:
    """Make all the variables that training needs, and return the optimizers."""
    if not overrides(model, "train_step"):
        check_batch(batch)
        with fitting():
            keras_models.build_symbolically(model, batch)
        return [model.optimizer] if model.optimizer else []
    with fitting():
        optimizers = rehearse(model, batch)
    if not overrides(model, "call"):
        model.built = True  # Keras would never see it so, and would refuse to save its weights.
    return optimizers


def build_to_evaluate(model: Any, batch: Any) -> None:
    """With no slots for its optimizer, which can be twice the model's size."""
    with keras_optimizers.without_slots(model.optimizer) if model.optimizer else nullcontext():
        keras_models.build_symbolically(model, batch)


def rehearse(model: Any, batch: Any) -> list[Any]:
    """The same, by tracing the step. One that runs eagerly is taken, which changes the model."""
    with noting_optimizers(model) as found, tf_functions.choosing_traces(_inlined):
        if model.run_eagerly:
            model.train_step(batch)
        else:
            step = tf.function(
                lambda each: model.train_step(each), autograph=bool(model.jit_compile)
            )
            step.get_concrete_function(batch)
    return found


@contextmanager
def noting_optimizers(model: Any) -> Iterator[list[Any]]:
    """Gives the model's own, and then any other that the block applies."""
    found = [model.optimizer] if model.optimizer else []
    applying: list[Any] = []

    def apply(original: Callable[..., Any], optimizer: Any, *more: Any, **named: Any) -> Any:
        found.extend([] if applying or optimizer in found else [optimizer])
        applying.append(optimizer)  # One may wrap another, and then lists its variables.
        try:
            return original(optimizer, *more, **named)
        finally:
            applying.pop()

    with keras_optimizers.applying(apply):
        yield found


def captured_variables(graph: Any) -> list[Any]:
    """In the order in which the traced function has met them, which each process has alike."""
    by_handle = {id(variable.handle): variable for variable in graph.variables}
    return [by_handle[id(x)] for x, _ in graph.captures if id(x) in by_handle]


def _inlined(call: Callable[..., Any], function: Any, *positional: Any, **named: Any) -> Any:
    """A user's own `tf.function` would hide what it does behind an earlier trace, or keep this."""
    python = function.python_function
    if not _is_users(getattr(python, "__module__", "keras.")):
        return call(function, *positional, **named)

    def run() -> Any:
        return python(*positional, **named)

    return tf.autograph.to_graph(run)()


def trace_once(step: Callable[[Any], Any], batch: Any) -> None:
    """For the variables that it makes."""
    with fitting():
        tf.function(step).get_concrete_function(batch)


def check_batch(batch: Any) -> None:
    if isinstance(batch, tuple) and len(batch) > 3:
        raise UserError("a Keras model's input must give x, (x, y) or (x, y, sample_weight)")
    x, y, _ = keras.utils.unpack_x_y_sample_weight(batch)
    if isinstance(x, Mapping) and isinstance(y, Mapping) and (shared := x.keys() & y.keys()):
        raise UserError(f"the input's features and labels both have {sorted(shared)}: rename one")


@contextmanager
def fitting() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise MisfitError(error) from None


def gist(error: Exception) -> str:
    text = str(error).partition("Arguments received")[0].rpartition("Error: ")[2]
    return " ".join(text.replace("\x1b[1m", "").replace("\x1b[0m", "").split())


def has_strategy(model: Any) -> bool:
    """Whether the script has made it in the scope of a strategy of its own."""
    return model.distribute_strategy is not tf.distribute.get_strategy()
