"""The parts of TensorFlow 1's partitioned variables."""

from typing import Any

from qnd.adapter.capability import needed_to

_needed = needed_to("read partitioned variables")


@_needed
def is_slice(variable: Any) -> bool:
    """Whether it is a part of a partitioned variable."""
    return variable._save_slice_info is not None


@_needed
def whole_of(variable: Any) -> tuple[str, list[int], tuple[slice, ...]]:
    """The name and shape under which a graph's variable is saved, and a part's region in it."""
    if (info := variable._save_slice_info) is None:
        return variable.op.name, variable.shape.as_list(), ()
    spans = zip(info.var_offset, info.var_shape, strict=True)
    return info.full_name, info.full_shape, tuple(slice(at, at + size) for at, size in spans)
