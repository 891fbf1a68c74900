"""The names that Keras gives layers."""

from collections.abc import Iterator
from contextlib import contextmanager

from qnd.adapter.capability import needed_to

_needed = needed_to("name Keras layers alike in each task")
# Name counters would call a second model's layer dense_1, and the seed is a variable of one graph.
_PER_MODEL_STATE = ("object_name_uids", "global_seed_generator")


@_needed
def open_layer_names() -> list[str]:
    """Those of the layers that are being built or called, outermost first."""
    from keras.src.backend.common import global_state

    return [scope.name for scope in global_state.get_global_attribute("name_scope_stack") or ()]


@contextmanager
@_needed
def fresh_names() -> Iterator[None]:
    """Have Keras name layers and draw seeds as it does in a new process."""
    from keras.src.backend.common import global_state

    previous = {name: global_state.get_global_attribute(name) for name in _PER_MODEL_STATE}
    for name in previous:
        global_state.set_global_attribute(name, None)
    try:
        yield
    finally:
        for name, value in previous.items():
            global_state.set_global_attribute(name, value)
