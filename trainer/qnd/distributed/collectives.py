"""Starts TensorFlow's collectives, which only GPUs and tasks with several devices need."""

import dataclasses
import signal
from contextlib import suppress
from typing import Any

import tensorflow as tf

from qnd.adapter import tf_context
from qnd.contracts.cluster import Cluster
from qnd.distributed import messages
from qnd.distributed.group import Group
from qnd.process import network
from qnd.process.errors import UserError
from qnd.process.network import Address
from qnd.runtime import startup

# Taken now, since a script under `qnd.fit` finds a stand-in by this name.
_Strategy = tf.distribute.MultiWorkerMirroredStrategy
_strategies: list[Any] = []


def connect(cluster: Cluster, tasks: Group) -> None:
    """In all tasks. Their servers take other ports than the job has given them."""
    if _strategies:
        return
    with network.bind(Address(cluster.addresses[cluster.task].host, 0)) as holder:
        (ports,) = messages.table(tasks, holder.getsockname()[1])
    pairs = zip(cluster.trainers, ports, strict=True)
    addresses = {task: Address(cluster.addresses[task].host, port) for task, port in pairs}
    _start(dataclasses.replace(cluster, addresses=addresses))
    tasks.on_end(tf_context.abort_collectives)


def _start(cluster: Cluster) -> None:
    handler = signal.getsignal(signal.SIGTERM)
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec(cluster.spec()),
        task_type=cluster.task.job,
        task_id=cluster.task.index,
        num_accelerators={"GPU": len(tf.config.get_visible_devices("GPU"))},
    )
    try:
        with startup.opening_port(cluster):
            # It starts the runtime for collective operations. Its scope is never entered.
            _strategies.append(_Strategy(resolver))
    except RuntimeError as error:
        if "program startup" not in str(error):
            raise
        raise UserError(
            "all-reduce must start before TensorFlow computes anything: move tensors, datasets "
            "and models from the script's top level into its functions"
        ) from None
    # The strategy has taken SIGTERM for itself, and would ignore it.
    with suppress(ValueError):  # Not in the main thread.
        signal.signal(signal.SIGTERM, handler)
