"""Variables that stand in for a Keras model's large tables, whose rows lie elsewhere."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from qnd.adapter import keras_optimizers, keras_variables
from qnd.runtime import large_tables
from qnd.storage import tensor_slices

if TYPE_CHECKING:
    from qnd.keras_model.embeddings.sharded_table import ShardedTable


def of(variable: Any) -> "ShardedTable | None":
    value: Any = getattr(variable, "value", None)
    return value if hasattr(value, "is_needed_whole") else None


@contextmanager
def _replacing(least_bytes: int, place_for: Callable[[Any], Any]) -> Iterator[None]:
    """For a block that builds a model: its tables of this size, and their slots."""

    def value_for(variable: Any, initializer: Any) -> Any:
        spec, owner = tf.TensorSpec(variable.shape, variable.dtype), of(slot_owner())
        is_table = variable.name == "embeddings" and spec.shape.rank == 2 and spec.dtype.is_floating
        is_slot = owner is not None and owner.shape == spec.shape
        if not (is_slot or (is_table and tensor_slices.bytes_of(spec) >= least_bytes)):
            return None
        from qnd.keras_model.embeddings.sharded_table import ShardedTable

        with tf.init_scope():
            place = place_for(spec)
        return ShardedTable(place, variable.name, initializer, trainable=variable.trainable)

    with keras_optimizers.making_slots() as slot_owner, keras_variables.making_values(value_for):
        yield


def over_ps(devices: Sequence[str]) -> AbstractContextManager[None]:
    def shard(blank: Callable[[], Any], number: int) -> Any:
        with keras_variables.plain_variables():
            return tf.Variable(blank, trainable=False, name=f"shard_{number}")

    place_for = functools.partial(large_tables.Shards, devices=devices, make=shard)
    return _replacing(large_tables.SPLIT_BYTES, place_for)


def on_disk() -> AbstractContextManager[None]:
    return _replacing(large_tables.WHOLE_BYTES + 1, large_tables.OnDisk)


def suit_evaluation(model: Any, batch: Any) -> bool:
    """Whether its test step only looks rows up in those that it has."""
    tables = [table for table in map(of, model.variables) if table is not None]
    for table in tables:
        table.is_needed_whole = False
    with large_tables.looking_up_rows():
        step = tf.function(model.test_step)
        return not tables or suit(tables, [step.get_concrete_function(batch)])


def begin_step(model: Any) -> None:
    """In the function whose graph will hold a training step."""
    for table in map(of, model.variables):
        if table is not None:
            table.step = tf.compat.v1.get_default_graph()


def suit(tables: Iterable["ShardedTable"], steps: Iterable[Any]) -> bool:
    """Whether these traced steps have done only what a stand-in can."""
    captured = {
        id(own) for step in steps for own, inner in step.graph.captures if inner.consumers()
    }
    return not any(each.is_needed_whole or id(each.handle) in captured for each in tables)
