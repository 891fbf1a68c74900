"""The `tf.distribute` strategies that a script finds."""

import sys
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from qnd.adapter.capability import needed_to
from qnd.adapter.patching import Patch, replaced, together

_needed = needed_to("stand in for a script's strategy")


@_needed
def replacing_strategies(class_for: Callable[[str], type | None]) -> Patch:
    """Each strategy's name gives the class that `class_for(name)` does, unless that is None."""
    return together(
        replaced(namespace, name, kind)
        for namespace in (tf.distribute, tf.distribute.experimental)
        for name in dir(namespace)
        if name.endswith("Strategy") and name != "Strategy" and (kind := class_for(name))
    )


@_needed
def seeming_in_scope() -> Patch:
    """Keras acts as it does in a strategy's scope."""
    return replaced(tf.distribute, "has_strategy", lambda: True)


@_needed
def counting_replicas(count: Callable[[str], int]) -> Patch:
    """The default strategy's `num_replicas_in_sync` is `count` of the module that asks."""

    def read(_: Any) -> int:
        return count(str(sys._getframe(1).f_globals.get("__name__")))

    strategy = type(tf.distribute.get_strategy())
    return replaced(strategy, "num_replicas_in_sync", property(read))
