"""A graph model's large tables, once their rows have been moved to the ps or to a disk.

The model function sees ordinary variables. Its finished graph is then rewritten.
"""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import tensorflow as tf

from qnd.adapter import tf1_variables
from qnd.engines.graph import table_rewrite
from qnd.process import logs
from qnd.runtime import large_tables, operations
from qnd.storage import integrity, tensor_slices

v1 = tf.compat.v1


class Table:
    def __init__(self, variable: Any, store: Any, *, is_slot: bool) -> None:
        self.spec, self.is_slot, self._store = store.spec, is_slot, store
        if isinstance(store, large_tables.Shards):
            self._first, self._end = (v1.placeholder(tf.int64, []) for _ in range(2))
            self._given = v1.placeholder(self.spec.dtype, [None, *self.spec.shape[1:]])
            with tf.device("CPU:0"):
                ids = tf.range(self._first, self._end)
                self._read = store.gather(ids)
                self._write = store.scatter("scatter_update", ids, self._given)
                self._whole = variable.initializer.inputs[1]
                self._some = table_rewrite.some_rows_of(self._whole, tf.size(ids))

    def rows(self, session: Any) -> tensor_slices.Rows:
        def read(span: range) -> Any:
            return session.run(self._read, self._feeds(span))

        def write(span: range, rows: Any) -> None:
            session.run(self._write, self._feeds(span) | {self._given: np.asarray(rows)})

        is_split = isinstance(self._store, large_tables.Shards)
        return SimpleNamespace(spec=self.spec, read=read, write=write) if is_split else self._store

    def _feeds(self, span: range) -> dict[Any, Any]:
        return {self._first: span.start, self._end: span.stop}

    def allot(self, session: Any) -> None:
        for shard in self._store.variables:
            session.run(shard.initializer)

    def fill(self, session: Any) -> None:
        """With its initial values."""
        if self._some is None or tensor_slices.bytes_of(self.spec) <= large_tables.WHOLE_BYTES:
            tensor_slices.assign(self.rows(session), session.run(self._whole))
            return
        for span in tensor_slices.spans(self.spec):
            self.rows(session).write(span, session.run(self._some, self._feeds(span)))

    def load(self, session: Any, checkpoint: str, name: str) -> None:
        integrity.read(
            checkpoint, lambda prefix: tensor_slices.load(prefix, name, self.rows(session))
        )


def over_ps(train_op: Any, loss: Any, devices: Sequence[str], *, says: bool) -> dict[str, Table]:
    step, forward = operations.ancestors(train_op, loss.op), operations.ancestors(loss.op)
    tables = {}
    for family in _families(large_tables.SPLIT_BYTES, forward):
        stores = {each.op: _shards(each, devices) for each in family}
        is_split = table_rewrite.to_shards(stores, step, [each.initializer for each in family])
        for each in family:
            name, store, is_slot = each.op.name, stores[each.op], each.op not in forward
            if says and not is_slot:
                split = large_tables.split_over(name, store.spec, len(devices))
                logs.say(split if is_split else large_tables.kept_whole(name, store.spec))
            if is_split:
                tables[name] = Table(each, store, is_slot=is_slot and not each.trainable)
                _forget(each)
    return tables


def are_any_large(loss: Any) -> bool:
    return bool(_families(large_tables.SPLIT_BYTES, operations.ancestors(loss.op)))


def on_disk(fetches: Any) -> dict[str, Table]:
    """For a graph that only evaluates. Slots are left with no values."""
    wanted = (x for x in tf.nest.flatten(fetches) if isinstance(x, tf.Tensor | tf.Operation))
    used = operations.ancestors(*(getattr(each, "op", each) for each in wanted))
    tables = {}
    for family in _families(large_tables.WHOLE_BYTES + 1, used):
        for each in family:
            if each.op in used:
                store = large_tables.OnDisk(tf.TensorSpec(each.shape, each.dtype))
                if not table_rewrite.to_look_ups(each.op, store, used):
                    continue
                tables[each.op.name] = Table(each, store, is_slot=False)
            _forget(each)
    return tables


def _families(least_bytes: int, forward: set[Any]) -> list[list[Any]]:
    """Each large table with all that has its shape, and so with its slots."""
    by_shape: dict[tuple[int, ...], list[Any]] = {}
    for each in v1.global_variables():
        is_large = each.dtype.is_floating and tensor_slices.bytes_of(each) >= least_bytes
        is_plain = each.op.type == "VarHandleOp" and each.shape.rank
        if is_large and is_plain and not tf1_variables.is_slice(each):
            by_shape.setdefault(tuple(each.shape), []).append(each)

    def is_table(variable: Any) -> bool:
        return any(
            op in forward and table_rewrite.is_look_up(op) for op in variable.handle.consumers()
        )

    return [family for family in by_shape.values() if any(map(is_table, family))]


def _shards(variable: Any, devices: Sequence[str]) -> large_tables.Shards:
    def make(blank: Any, number: int) -> Any:
        name = f"{variable.op.name}/shard_{number}"
        return v1.Variable(blank, trainable=False, collections=[], name=name, use_resource=True)

    return large_tables.Shards(tf.TensorSpec(variable.shape, variable.dtype), devices, make)


def _forget(variable: Any) -> None:
    known = v1.get_collection_ref(v1.GraphKeys.GLOBAL_VARIABLES)
    known[:] = [each for each in known if each is not variable]
