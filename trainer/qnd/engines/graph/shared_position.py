"""The position in the data of tasks that step by themselves, kept on a ps's coordination table.

The leader says where the run starts, and each task writes down how far it has come. So a worker
that is replaced goes on where the lost one was.
"""

import json

import tensorflow as tf

from qnd.contracts.cluster import Cluster
from qnd.contracts.data_position import DataPosition
from qnd.distributed.coordination import CoordinationTable
from qnd.inputs.epochs import ReaderState
from qnd.inputs.training_input import TrainingInput
from qnd.process import network, supervisor_link

_POSITION = "position"
# A task that has not written its offset by then has died with its steps.
_OFFSET_SECONDS = 2.0


class SharedPosition:
    def __init__(
        self, table: CoordinationTable, cluster: Cluster, feed: TrainingInput, *, patience: float
    ) -> None:
        self._table, self._tasks = table, cluster.trainers
        self._reader = reader = self._tasks.index(cluster.task)
        if feed.is_plain and len(self._tasks) > 1 and not table.read_text(_POSITION):
            with tf.Graph().as_default():
                table.write({self._keys("fingerprint")[reader]: feed.fingerprint()})
        if cluster.is_leader:
            position = feed.position(len(self._tasks), self._fingerprints(feed, patience))
            table.write(dict(zip(self._keys("offset"), position.offsets, strict=True)))
            table.write_text(_POSITION, json.dumps(position.encode()))
        network.wait_for(
            f"{self._tasks[0]} to get the model ready", lambda: table.read(_POSITION)[0]
        )
        self._start = DataPosition.decode(json.loads(table.read_text(_POSITION)))
        (offset,) = table.read(self._keys("offset")[reader])
        self.reader_state = ReaderState(position=self._start, reader=reader, offset=offset)

    def _fingerprints(self, feed: TrainingInput, patience: float) -> list[int]:
        keys = self._keys("fingerprint")
        if not feed.is_plain or len(keys) == 1:
            return []

        def given() -> list[int]:
            return [each for each in self._table.read(*keys) if each]

        what = "a worker, to learn whether input_fn gives it other batches"
        has_come = network.wait_for(what, lambda: len(given()) > 1, timeout=patience)
        # In doubt each task reads all that it is given, which can drop nothing.
        return given() if has_come else [*given(), 0]

    def begin(self) -> None:
        self._table.write({self._keys("stepping")[self._reader]: 1})

    def write(self, offset: int) -> None:
        at = self._reader
        self._table.write({self._keys("offset")[at]: offset, self._keys("stepping")[at]: 0})

    def wait_for_offsets(self) -> None:
        """Of steps that have landed."""
        keys = self._keys("stepping")
        patience = supervisor_link.patience_with_workers(_OFFSET_SECONDS)
        network.wait_for("offsets", lambda: not any(self._table.read(*keys)), timeout=patience)

    def read(self) -> DataPosition:
        return self._start.at(self._table.read(*self._keys("offset")))

    def _keys(self, what: str) -> list[str]:
        return [f"{task} {what}" for task in self._tasks]
