"""Connects the tasks of an all-reduce job, once all of them are there."""

import signal
from contextlib import suppress
from typing import Any

import tensorflow as tf

from qnd.contracts.cluster import Cluster
from qnd.distributed import all_reduce, rendezvous
from qnd.process.errors import UserError
from qnd.runtime import startup

# Taken now, since a script under `qnd.fit` finds a stand-in by this name.
_Strategy = tf.distribute.MultiWorkerMirroredStrategy
_strategies: list[Any] = []


def connect(cluster: Cluster) -> None:
    # TensorFlow would wait too, but in silence and deaf to signals.
    all_reduce.use_ring(rendezvous.form_ring(cluster))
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
