"""TensorFlow's eager context: its start, its threads and its collectives."""

from collections.abc import Callable

import tensorflow as tf

from qnd.adapter.capability import needed_to

_needed = needed_to("set up TensorFlow's runtime")
_waiting_for_context: list[Callable[[], None]] = []


@_needed
def before_context_starts(function: Callable[[], None]) -> None:
    """Have it called just before TensorFlow first needs its devices, if it has not yet.

    Several are called in the order that they were given.
    """
    from tensorflow.python.eager import context

    current = context.context()
    _waiting_for_context.append(function)

    def start() -> None:
        del current.ensure_initialized
        with tf.init_scope():
            while _waiting_for_context:
                _waiting_for_context.pop(0)()
        current.ensure_initialized()

    current.ensure_initialized = start


@_needed
def stop_threads_spinning() -> None:
    """Before the context starts."""
    from tensorflow.python.eager import context

    # Listed later, the devices would be chosen anew from these settings.
    tf.config.list_physical_devices()
    current = context.context()
    current._config = current._config or tf.compat.v1.ConfigProto()
    current._config.experimental.disable_thread_spinning = True


@_needed
def abort_collectives() -> None:
    """From any thread: have the sums under way, and all later ones, fail as for a lost peer."""
    from tensorflow.python.eager import context

    context.context().abort_collective_ops(tf.errors.UNAVAILABLE, "a peer is lost")
