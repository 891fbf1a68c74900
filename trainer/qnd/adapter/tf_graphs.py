"""Reads and changes the operations of a finished graph."""

from typing import Any

from qnd.adapter.capability import needed_to

_needed = needed_to("rewire a graph")


@_needed
def creation_number(op: Any) -> int:
    return int(op._id)


@_needed
def add_control_inputs(op: Any, earlier: list[Any]) -> None:
    op._add_control_inputs(earlier)


@_needed
def replace_input(op: Any, old: Any, new: Any) -> None:
    for at, tensor in enumerate(op.inputs):
        if tensor is old:
            op._update_input(at, new)


@_needed
def set_control_inputs(op: Any, earlier: list[Any]) -> None:
    op._remove_all_control_inputs()
    add_control_inputs(op, earlier)
