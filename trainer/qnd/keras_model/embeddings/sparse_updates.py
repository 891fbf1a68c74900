"""Has a step read and update only those rows of an embedding table that its batch names.

Keras reads the whole table to look up a row, and most of its optimizers compute on all of it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import keras
import tensorflow as tf

from qnd.adapter import keras_optimizers, keras_variables
from qnd.inputs.tuning import unconverted
from qnd.keras_model.embeddings import sharded
from qnd.runtime import large_tables
from qnd.storage import tensor_slices

# Each weight's update depends on no other's. A subclass may have changed that.
_ELEMENTWISE = [
    getattr(keras.optimizers, name)
    for name in "Adadelta Adagrad Adam AdamW Adamax Ftrl Lion Nadam RMSprop SGD".split()  # noqa: SIM905
]


@contextmanager
def by_rows(
    remarks: dict[str, str], *, is_lazy: bool = False, flag: str = large_tables.LAZY_FLAG
) -> Iterator[None]:
    """For the block that traces a step. Adds a remark on each large table that stays costly.

    If `is_lazy`, rows that a batch does not name stay still even where Keras would move them.
    """

    def update(original: Callable[..., None], optimizer: Any, grads: Any, variables: Any) -> None:
        grads, by_shards = list(grads), []
        with ExitStack() as stack:
            for at, (gradient, variable) in enumerate(zip(grads, variables, strict=True)):
                if not _is_large_table(variable, gradient):
                    continue
                if not isinstance(gradient, tf.IndexedSlices):
                    remarks[variable.path] = _remark_on_whole_gradient(variable)
                    continue
                if _can_pick_rows(optimizer) and (is_lazy or _leaves_other_rows(optimizer)):
                    grads[at] = stack.enter_context(_picked(optimizer, variable, gradient))
                    continue
                remarks[variable.path] = _remark(optimizer, variable, flag)
                if sharded.of(variable) is not None and _can_step_by_shards(optimizer):
                    by_shards.append(at)
            if by_shards:
                grads = stack.enter_context(keras_optimizers.clipped_first(optimizer, grads))
            for at in by_shards:
                _step_by_shards(original, optimizer, variables[at], grads[at])
            others = [at for at in range(len(grads)) if at not in by_shards]
            if others:
                original(optimizer, [grads[at] for at in others], [variables[at] for at in others])

    with large_tables.looking_up_rows(), keras_optimizers.updating(unconverted(update)):
        yield


def _is_large_table(variable: Any, gradient: Any) -> bool:
    if tf.executing_eagerly() or not isinstance(variable, keras.Variable):
        return False
    is_table = isinstance(gradient, tf.IndexedSlices) or variable.name == "embeddings"
    return is_table and tensor_slices.bytes_of(variable.value) >= large_tables.LARGE_BYTES


def _can_pick_rows(optimizer: Any) -> bool:
    keeps_whole_tables = optimizer.use_ema or optimizer.gradient_accumulation_steps
    return type(optimizer) in _ELEMENTWISE and not keeps_whole_tables


def _can_step_by_shards(optimizer: Any) -> bool:
    # Nadam would advance its product of momenta once for each shard.
    return _can_pick_rows(optimizer) and not isinstance(optimizer, keras.optimizers.Nadam)


def _step_by_shards(update: Callable[..., None], optimizer: Any, table: Any, gradient: Any) -> None:
    """Each ps updates all of its own rows, and is sent only the gradient of the batch's."""
    variables: Sequence[Any] = [table, *keras_optimizers.slots_of(optimizer, table)]
    places = [each.value.place for each in variables]
    if not isinstance(gradient, tf.IndexedSlices):  # Clipping has made it dense.
        gradient = tf.IndexedSlices(gradient, tf.range(table.shape[0]))
    for number, (ids, values) in enumerate(places[0].split(gradient.indices, gradient.values)):
        with ExitStack() as stack, tf.device(places[0].devices[number]):
            for variable, place in zip(variables, places, strict=True):
                shard = place.variables[number]
                stack.enter_context(keras_variables.held_at(variable, shard.handle, shard.shape))
            update(optimizer, [tf.IndexedSlices(values, ids, tf.constant([*shard.shape]))], [table])


def _leaves_other_rows(optimizer: Any) -> bool:
    if optimizer.weight_decay:
        return False
    if isinstance(optimizer, keras.optimizers.SGD):
        return not optimizer.momentum
    return isinstance(optimizer, keras.optimizers.Adagrad)


def _remark(optimizer: Any, table: Any, flag: str) -> str:
    slots = keras_optimizers.slots_of(optimizer, table)
    way_out = flag if _can_pick_rows(optimizer) else None
    return large_tables.updated_whole(optimizer, table.path, table.value, len(slots), way_out)


def _remark_on_whole_gradient(table: Any) -> str:
    return (
        f"the gradient of {table.path} has all {table.shape[0]:,} rows "
        f"({tensor_slices.bytes_of(table.value) / 1e6:,.0f} MB), so each step updates them all, "
        "lazy or not. A regulariser on the table does that, and so do tied weights"
    )


@contextmanager
def _picked(optimizer: Any, table: Any, gradient: Any) -> Iterator[Any]:
    """Gives the gradient of a table of just the batch's rows, which stands in for the whole.

    A row that comes twice still does, so the optimizer treats it as it would there.
    """
    ids, places = tf.unique(gradient.indices, gradient.indices.dtype)
    variables: Sequence[Any] = [table, *keras_optimizers.slots_of(optimizer, table)]
    before = [tf.gather(each.value, ids) for each in variables]
    with ExitStack() as stack:
        for variable, rows in zip(variables, before, strict=True):
            stack.enter_context(keras_variables.held_locally(variable, rows))
        yield tf.IndexedSlices(gradient.values, places, tf.shape(before[0]))
        after = [each.value.read_value() for each in variables]
    for variable, old, new in zip(variables, before, after, strict=True):
        # On ps other workers update the same rows meanwhile, and a sum must lose none of that.
        if variable is table or isinstance(optimizer, keras.optimizers.Adagrad):
            variable.value.scatter_add(tf.IndexedSlices(new - old, ids))
        else:
            variable.value.scatter_update(tf.IndexedSlices(new, ids))
