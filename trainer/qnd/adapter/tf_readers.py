"""Has TensorFlow's readers open files that qnd has fetched."""

from collections.abc import Callable
from typing import Any

from qnd.adapter.capability import needed_to
from qnd.adapter.patching import Patch, intercepted, together

_needed = needed_to("read input from object storage")


@_needed
def register_function(token: str, function: Callable[..., Any]) -> None:
    """A PyFunc with this token then runs here, whichever process has built its graph."""
    from tensorflow.python.ops import script_ops

    script_ops._py_funcs._funcs[token] = function


@_needed
def redirecting_readers(path_of: Callable[[Any], Any]) -> Patch:
    """The readers that are built meanwhile pass each file's name through this, as they open it."""
    from tensorflow.python.ops import gen_dataset_ops, gen_io_ops

    def read(original: Callable[..., Any], name: Any, *more: Any, **named: Any) -> Any:
        return original(path_of(name), *more, **named)

    datasets = ("tf_record_dataset", "text_line_dataset", "fixed_length_record_dataset_v2")
    readers = [(gen_io_ops, "read_file"), *((gen_dataset_ops, name) for name in datasets)]
    return together(intercepted(module, name, read) for module, name in readers)


@_needed
def matching(match: Callable[[Any], Any]) -> Patch:
    """`Dataset.list_files` takes what this gives for its patterns, unless that is None."""
    from tensorflow.python.ops import gen_io_ops

    def find(original: Callable[..., Any], patterns: Any, *more: Any, **named: Any) -> Any:
        found = match(patterns)
        return original(patterns, *more, **named) if found is None else found

    return intercepted(gen_io_ops, "matching_files", find)
