"""Between-graph replication: how training tasks and ps start, share the steps, and end.

A task claims steps in the first ps's coordination table before it takes them, so the job ends
exactly at its last step. The end goes in order: the leader finishes, each worker leaves, the ps are
released, and the leader exits. So no task finds its ps gone, however late it started.
"""

import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any

from qnd.contracts.cluster import PS, Task
from qnd.contracts.config import RunConfig
from qnd.contracts.data_position import DataPosition
from qnd.contracts.engine import Snapshot, Steps
from qnd.distributed import coordination
from qnd.distributed.coordination import CoordinationTable
from qnd.engines.graph.shared_position import SharedPosition
from qnd.engines.graph.training import SessionTraining
from qnd.inputs.training_input import TrainingInput
from qnd.process import logs, network, supervisor_link
from qnd.runtime import startup
from qnd_api.progress import MAX_STEP

# How long a finished leader keeps the ps for a worker that has not started, or has died.
LATE_WORKER_SECONDS = 60.0
# Claimed steps that do not land in this time, or in a few steps' time, died with their worker.
_LOST_STEPS_SECONDS = 5.0
_LOST_STEPS_FACTOR = 3
# A name that does not resolve yet should not be asked for in a tight loop.
_PEER_POLL_SECONDS = 0.2


class ReplicaTraining:
    def __init__(
        self, make_steps: Callable[..., SessionTraining], feed: TrainingInput, config: RunConfig
    ) -> None:
        self._cluster = cluster = config.cluster
        target = startup.start_server(config)
        session_config = startup.session_config(config)
        # Without these a session waits for every other task, and fails when one exits.
        session_config.device_filters[:] = [f"/job:{PS}", cluster.task.device]
        self._tables = []
        for ps in cluster.tasks(PS):
            self._tables.append(CoordinationTable(target, cluster.task, ps, session_config))
            self._connect(ps, self._tables[-1])
        self._table = self._tables[0]
        if cluster.is_leader:
            self._table.write(
                {coordination.READY: 0, coordination.LIMIT: 0, coordination.FINISHED: 0}
            )
        self._shared = SharedPosition(self._table, cluster, feed, patience=LATE_WORKER_SECONDS)
        self._steps = make_steps(self._shared.reader_state, target, session_config)
        self._epoch = self._shared.reader_state.position.epoch if config.eval_every_epoch else None
        self.input_spec = self._steps.input_spec
        self._step = 0
        self._advanced_at = time.monotonic()
        self._seconds_per_step = 0.0

    def _connect(self, ps: Task, its_table: CoordinationTable) -> None:
        # Plain sockets first: they answer signals, and gRPC backs off for long after a failure.
        own, address = self._cluster.addresses[self._cluster.task], self._cluster.addresses[ps]
        for what, is_ready in {
            f"{ps} at {address}": lambda: network.is_listening(address),
            f"this task to be reachable at {own}": lambda: network.is_listening(own),
            f"{ps} to reach this task at {own}": its_table.is_reachable,
        }.items():
            network.wait_for(what, is_ready, poll=_PEER_POLL_SECONDS)

    def start(self, checkpoint: str | None, until: int | None) -> int:
        if self._cluster.is_leader:
            self._step = self._steps.start(checkpoint, until)
            self._table.write(
                {coordination.CLAIMED: self._step, coordination.LIMIT: until or MAX_STEP}
            )
            self._table.write({coordination.READY: 1})
        else:
            self._table.write({coordination.left(self._cluster.task): 0})
            network.wait_for(
                f"{self._cluster.trainers[0]} to get the model ready",
                lambda: self._table.read(coordination.READY)[0],
            )
            self._step = self._steps.join(until)
        self._advanced_at = time.monotonic()
        return self._step

    def run(self, steps: int, *, summarize: bool) -> Steps:
        outcome = self._run(steps, summarize=summarize)
        before = self._epoch
        if before is not None and self._cluster.is_leader:
            self._epoch = self._shared.read().epoch
        return dataclasses.replace(outcome, ends_epoch=self._epoch != before)

    def _run(self, steps: int, *, summarize: bool) -> Steps:
        if self._steps.input_has_ended:
            return self._wait_for_other_inputs()
        granted = self._table.claim(steps)
        if granted:
            started = time.monotonic()
            self._shared.begin()
            outcome = self._steps.run(granted, summarize=summarize)
            self._seconds_per_step = (time.monotonic() - started) / max(outcome.taken, 1)
            self._shared.write(self._steps.offset)
            self._note(outcome.global_step)
            if outcome.taken < granted:
                self._table.claim(outcome.taken - granted)
            if self._steps.input_has_ended and self._cluster.is_leader:
                return dataclasses.replace(outcome, finished=False)
            return outcome
        time.sleep(network.POLL_SECONDS)
        (finished,) = self._table.read(coordination.FINISHED)
        self._note(self._steps.global_step())
        if self._cluster.is_leader and self._are_claims_lost():
            self._table.write({coordination.CLAIMED: self._step})
            self._advanced_at = time.monotonic()
        return Steps(global_step=self._step, finished=bool(finished))

    def _wait_for_other_inputs(self) -> Steps:
        """The leader has read its share. The workers' shares belong to the epoch too."""
        time.sleep(network.POLL_SECONDS)
        have_left = all(self._table.read(*map(coordination.left, self._cluster.trainers[1:])))
        self._note(self._steps.global_step())
        is_overdue = time.monotonic() - self._advanced_at > LATE_WORKER_SECONDS
        return Steps(global_step=self._step, finished=have_left or is_overdue)

    def halt(self, *, stopping: bool) -> int:
        self._steps.halt(stopping=stopping)
        if not self._cluster.is_leader:
            return self._step
        self._table.write({coordination.LIMIT: 0})
        self._table.claim(0)  # Takes its turn after any claim that saw the old limit.
        (claimed,) = self._table.read(coordination.CLAIMED)
        self._advanced_at = time.monotonic()
        while self._note(self._steps.global_step()) < claimed and not self._are_claims_lost():
            time.sleep(network.POLL_SECONDS)
        self._shared.wait_for_offsets()
        return self._step

    @property
    def position(self) -> DataPosition | None:
        return self._shared.read() if self._steps.has_offsets else None

    def snapshot(self) -> Snapshot:
        return dataclasses.replace(self._steps.snapshot(), position=self.position)

    def snapshot_bytes(self) -> int:
        return self._steps.snapshot_bytes()

    def operations(self) -> Sequence[Any]:
        return self._steps.operations()

    def leave(self) -> None:
        """End this task's part in a job that went well."""
        self._steps.close()
        if not self._cluster.is_leader:
            self._table.write_last(coordination.left(self._cluster.task))
            return
        self._table.write({coordination.FINISHED: 1})
        deadline = time.monotonic() + LATE_WORKER_SECONDS
        for worker in self._cluster.trainers[1:]:
            self._wait_to_leave(worker, deadline - time.monotonic())
        for each in self._tables:
            each.write_last(coordination.RELEASED)

    def _wait_to_leave(self, worker: Task, timeout: float) -> None:
        key = coordination.left(worker)
        if not network.wait_for(
            f"{worker} to end", lambda: self._table.read(key)[0], timeout=timeout
        ):
            logs.warn(f"ending without {worker}, which never started or has died")

    def _note(self, step: int) -> int:
        if step != self._step:
            self._step, self._advanced_at = step, time.monotonic()
        return step

    def _are_claims_lost(self) -> bool:
        least = supervisor_link.patience_with_workers(_LOST_STEPS_SECONDS)
        patience = max(least, _LOST_STEPS_FACTOR * self._seconds_per_step)
        return time.monotonic() - self._advanced_at > patience
