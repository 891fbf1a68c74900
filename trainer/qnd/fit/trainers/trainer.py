"""One trainer's place in its task and in the job."""

import dataclasses
import functools
import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from qnd.adapter import tf_context
from qnd.contracts.cluster import Cluster
from qnd.distributed.group import Group
from qnd.distributed.membership import Membership
from qnd.process import network


@dataclass(frozen=True, kw_only=True)
class Trainer:
    # With each trainer of the job as a task, and with the job's own tasks.
    cluster: Cluster
    tasks: Cluster
    # Among the `count` of its task.
    number: int = 0
    count: int = 1
    # Only where some task of the job has several trainers.
    listener: socket.socket | None = None

    @property
    def has_a_writer_near(self) -> bool:
        """Whether the leader, or else the first of its task, writes to this follower's own disk."""
        leaders = self.cluster.addresses[self.cluster.trainers[0]]
        return self.number > 0 or network.is_loopback(leaders.host)

    def join(self, patience: float) -> Group:
        """In the script's process, before TensorFlow has started."""
        if self.count > 1:
            tf_context.before_context_starts(functools.partial(keep_one_gpu, self.number))
        membership = _FixedMembership(self) if self.listener else None
        return Group(self.cluster, patience, membership=membership, listener=self.listener)


def keep_one_gpu(number: int) -> None:
    """Whichever the script has chosen, since each trainer runs that line. It may choose none."""
    if tf.config.get_visible_devices("GPU"):
        gpus = tf.config.list_physical_devices("GPU")
        tf.config.set_visible_devices(gpus[number % len(gpus)], "GPU")


class _FixedMembership(Membership):
    """Supervisors know only tasks, so this group never changes. The first trainer speaks for its
    task: it says when it has steps to save, and hears when the round is over."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer.cluster, is_linked=False)
        self._of_task = Membership(trainer.tasks, is_linked=trainer.number == 0)

    def listen(self, on_notice: Callable[[], None]) -> None:
        def pass_on() -> None:
            self.notice = dataclasses.replace(self.notice, is_over=self._of_task.notice.is_over)
            on_notice()

        self._of_task.listen(pass_on)

    def tell(self, **changes: Any) -> None:
        super().tell(**changes)
        if "saves" in changes:
            self._of_task.tell(saves=self.state.saves)
