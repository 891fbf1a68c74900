"""Input functions of every style, as one stream of batches.

The functions here make input functions for data in memory, as `tf.estimator.inputs` did.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from qnd.inputs.source_fn import SourceFn
from qnd.process.arguments import refusing_unknown
from qnd.process.errors import UserError

__all__ = ["generator_input_fn", "numpy_input_fn", "pandas_input_fn"]


@refusing_unknown
def numpy_input_fn(
    x: Any,
    y: Any = None,
    batch_size: int = 128,
    num_epochs: int | None = 1,
    shuffle: bool = False,
    queue_capacity: int = 1000,
    num_threads: int = 1,
) -> SourceFn:
    """`x` and `y` are arrays, frames or dicts of arrays. `num_epochs=None` repeats for ever."""
    are_frames = hasattr(x, "index") and hasattr(getattr(y, "index", None), "equals")
    if are_frames and not y.index.equals(x.index):
        raise UserError("x and y have different indexes, so their rows do not belong together")
    data = x if y is None else (x, y)
    return _source(lambda: data, batch_size, num_epochs, shuffle, queue_capacity, num_threads)


pandas_input_fn = numpy_input_fn


@refusing_unknown
def generator_input_fn(
    x: Callable[[], Iterable[Any]],
    target_key: str | Sequence[str] | None = None,
    batch_size: int = 128,
    num_epochs: int | None = 1,
    shuffle: bool = False,
    queue_capacity: int = 1000,
    num_threads: int = 1,
) -> SourceFn:
    """`x()` yields examples. Of a dict, the values under `target_key` are the labels."""
    if not callable(x):
        raise UserError("give the generator's function, not the generator: each epoch calls it")

    def examples() -> Iterable[Any]:
        for example in x():
            yield example if target_key is None else _split(example, target_key)

    return _source(examples, batch_size, num_epochs, shuffle, queue_capacity, num_threads)


def _split(example: Mapping[str, Any], target: str | Sequence[str]) -> tuple[Any, Any]:
    keys = [target] if isinstance(target, str) else target
    if missing := [key for key in keys if key not in example]:
        raise UserError(f"target_key names {missing}, but an example has {sorted(example)}")
    labels = example[target] if isinstance(target, str) else {key: example[key] for key in keys}
    return {key: value for key, value in example.items() if key not in keys}, labels


def _source(
    function: Callable[[], Any],
    batch_size: int,
    epochs: int | None,
    shuffles: bool,
    capacity: int,
    threads: int,
) -> SourceFn:
    if batch_size < 1 or (epochs is not None and epochs < 1):
        raise UserError("batch_size and num_epochs must be at least 1")
    return SourceFn(
        function=function,
        batch_size=batch_size,
        epochs=epochs,
        shuffles=shuffles,
        example_capacity=capacity,
        threads=threads,
    )
