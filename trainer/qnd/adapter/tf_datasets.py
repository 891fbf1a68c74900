"""What a `tf.data.Dataset` is made of."""

import inspect
from collections.abc import Callable, Collection, Iterator
from typing import Any

import tensorflow as tf

from qnd.adapter import tf_functions
from qnd.adapter.capability import needed_to
from qnd.adapter.patching import Patch, intercepted, together

_needed = needed_to("look into a tf.data.Dataset")
_WRITES = ("Assign", "ResourceScatter", "RngReadAndSkip", "LookupTableInsert")
_READS, _DATASET = "qnd_reads", "qnd_dataset"
_PLAIN_SOURCES = ("_TensorSliceDataset", "_TensorDataset", "_RangeDataset", "CsvDatasetV2")


@_needed
def options_of(dataset: Any) -> Any:
    """`dataset.options()` warns inside a graph, and gives the defaults."""
    return dataset._options_attr


@_needed
def datasets_behind(dataset: Any) -> list[Any]:
    """The dataset and all that it reads from, the last stage first."""
    found, pending = [], [dataset]
    while pending:
        each = pending.pop(0)
        found.append(getattr(each, "_dataset", each))  # A graph's datasets are wrapped.
        pending += inputs_of(found[-1])
    return found


@_needed
def inputs_of(dataset: Any) -> list[Any]:
    """A reader of lines or fixed records claims to have none, though it reads its files' names."""
    return list(getattr(dataset, "_impl", dataset)._inputs())


def is_shuffle(dataset: Any) -> bool:
    return "Shuffle" in type(dataset).__name__


def shuffles_in(dataset: Any) -> list[Any]:
    return list(filter(is_shuffle, datasets_behind(dataset)))


def shuffles_moved(dataset: Any, unknown_behind: Collection[str]) -> list[Any] | None:
    """Those that reading it moves on to their next order, once its caches are full.

    None if one lies behind a stage of these kinds.
    """
    kind = type(dataset).__name__
    inputs = [] if "Cache" in kind else inputs_of(dataset)
    inner = [shuffles_moved(each, unknown_behind) for each in inputs]
    behind = [each for some in inner for each in some or ()]
    if None in inner or (behind and any(name in kind for name in unknown_behind)):
        return None
    return [dataset, *behind] if is_shuffle(dataset) else behind


@_needed
def stages_of(dataset: Any) -> list[str]:
    """The names of their classes."""
    stages = []
    for each in datasets_behind(dataset):
        stages.append(type(each).__name__)
        if function := getattr(each, "_map_func", None):
            # A generator's dataset is made inside a function.
            kinds = {op.type for op in function.function.graph.get_operations()}
            stages += kinds & {"GeneratorDataset"}
    return stages


@_needed
def graph_of(dataset: Any) -> Any:
    return tf.compat.v1.GraphDef.FromString(dataset._as_serialized_graph().numpy())


@_needed
def seeding_shuffles(seeds: Iterator[int]) -> Patch:
    """Each `Dataset.shuffle` that is given no seed takes the next of these."""

    def shuffle(
        original: Callable[..., Any],
        dataset: Any,
        buffer_size: Any,
        seed: Any = None,
        *more: Any,
        **named: Any,
    ) -> Any:
        return original(dataset, buffer_size, next(seeds) if seed is None else seed, *more, **named)

    return intercepted(tf.data.Dataset, "shuffle", shuffle)


@_needed
def noting_shuffles(note: Callable[[Any], None]) -> Patch:
    """What each `Dataset.shuffle` gives is first given to `note`."""

    def shuffle(original: Callable[..., Any], *positional: Any, **named: Any) -> Any:
        note(shuffled := original(*positional, **named))
        return shuffled

    return intercepted(tf.data.Dataset, "shuffle", shuffle)


@_needed
def operations_in(dataset: Any, after: Any = None) -> list[Any]:
    """The definitions of those that its functions may run, in the stages `after` that one."""
    functions = _functions_in(dataset, after)
    return [node for each in functions for node in tf_functions.operations_in(each)]


@_needed
def variables_in(dataset: Any) -> list[Any]:
    return [variable for each in _functions_in(dataset) for variable in each.variables]


def _functions_in(dataset: Any, after: Any = None) -> list[Any]:
    earlier = set() if after is None else set(map(id, datasets_behind(after)))
    stages = (each for each in datasets_behind(dataset) if id(each) not in earlier)
    return [wrapper.function for each in stages for wrapper in each._functions()]


def writes(dataset: Any, after: Any = None) -> bool:
    """Whether reading it changes a variable or a table."""
    return any(node.op.startswith(_WRITES) for node in operations_in(dataset, after))


@_needed
def has_other_state(dataset: Any) -> bool:
    """Whether anything but its shuffles may let one pass over it change another."""
    stages = datasets_behind(dataset)
    captured = (x for each in _functions_in(dataset) for x in each.captured_inputs)
    calls = (node.op for node in operations_in(dataset))
    return (
        writes(dataset)
        or not all(inputs_of(each) or _is_plain_source(each) for each in stages)
        or any(each.dtype == tf.variant for each in captured)
        or any("PyFunc" in each or each.startswith(("Iterator", "Queue")) for each in calls)
    )


def _is_plain_source(dataset: Any) -> bool:
    """Any other may draw numbers, or hide a pipeline."""
    specs = tf.nest.flatten(dataset.element_spec)
    is_nested = any(isinstance(each, tf.data.DatasetSpec) for each in specs)
    return type(dataset).__name__ in _PLAIN_SOURCES and not is_nested


@_needed
def tensors_in(dataset: Any) -> list[Any]:
    """Those that its sources hold, and those that its functions have captured."""
    found: list[Any] = []
    for each in datasets_behind(dataset):
        for value in () if inputs_of(each) else vars(each).values():
            found += value if isinstance(value, list | tuple) else [value]
        found += [x for wrapper in each._functions() for x in wrapper.function.captured_inputs]
    tensors = (x for x in found if isinstance(x, tf.__internal__.EagerTensor))
    return [x for x in tensors if x.dtype not in (tf.resource, tf.variant)]


@_needed
def constants_in(dataset: Any) -> list[Any]:
    """The numbers within its functions."""
    protos = (node.attr["value"].tensor for node in operations_in(dataset) if node.op == "Const")
    numbers = (x for x in protos if x.dtype not in (tf.string, tf.variant))
    return sorted(map(tf.make_ndarray, numbers), key=lambda each: (each.shape, each.tobytes()))


@_needed
def without_a_copy(tensor: Any) -> Any:
    return tensor._numpy()


@_needed
def python_functions_in(dataset: Any) -> list[Any]:
    """Those that it calls back, for `from_generator`, `numpy_function` or `py_function`."""
    from tensorflow.python.ops import script_ops

    calls = (node for node in operations_in(dataset) if "PyFunc" in node.op)
    return [script_ops._py_funcs.get(node.attr["token"].s.decode()) for node in calls]


@_needed
def python_within(holder: Any) -> Any:
    """The script's function, if this is one of TensorFlow's holders of such. Otherwise None."""
    from tensorflow.python.ops import script_ops

    if isinstance(holder, tf.data.Dataset._GeneratorState):
        return holder._generator
    if isinstance(holder, tf.types.experimental.PolymorphicFunction):
        return holder.python_function
    return holder._func if isinstance(holder, script_ops.EagerFunc) else None


@_needed
def before_iterating(prepare: Callable[[Any], None]) -> Patch:
    """Each dataset is given to `prepare` before a pass over it begins."""

    def iterate(original: Callable[..., Any], dataset: Any, *more: Any, **named: Any) -> Any:
        prepare(dataset)
        return original(dataset, *more, **named)

    names = ("__iter__", "reduce", "get_single_element")
    return together(intercepted(tf.data.Dataset, name, iterate) for name in names)


@_needed
def counting_reads() -> Patch:
    """For `reads_of` and `read_eagerly_by`."""
    from tensorflow.python.data.ops.iterator_ops import OwnedIterator

    def create(original: Callable[..., Any], iterator: Any, dataset: Any) -> Any:
        vars(iterator)[_DATASET] = dataset
        return original(iterator, dataset)

    def read(original: Callable[..., Any], iterator: Any) -> Any:
        vars(iterator)[_READS] = vars(iterator).get(_READS, 0) + 1
        if not tf.executing_eagerly():
            vars(iterator)[_DATASET] = None
        return original(iterator)

    reads = [
        intercepted(OwnedIterator, x, read) for x in ("_next_internal", "get_next_as_optional")
    ]
    return together([intercepted(OwnedIterator, "_create_iterator", create), *reads])


def reads_of(iterator: Any) -> int | None:
    """How often it has been asked for an element. None if it is no dataset's iterator."""
    notes = _notes_on(iterator)
    return None if notes is None else notes.get(_READS, 0)


def read_eagerly_by(iterator: Any) -> Any:
    """Its dataset, unless a graph reads it, which `reads_of` cannot count."""
    return (_notes_on(iterator) or {}).get(_DATASET)


@_needed
def _notes_on(iterator: Any) -> dict[str, Any] | None:
    own = iterator._iterator if isinstance(iterator, tf.data.NumpyIterator) else iterator
    return vars(own) if isinstance(own, tf.data.Iterator) else None


def iterator_over(batches: Callable[[], Iterator[Any]], spec: Any) -> Any:
    """One of TensorFlow's own, which takes a batch only when it is asked for one."""
    dataset = tf.data.Dataset.from_generator(batches, output_signature=spec)
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    return iterate_unnoticed(dataset.with_options(options))


@_needed
def iterate_unnoticed(dataset: Any) -> Any:
    """Past `before_iterating`."""
    return inspect.unwrap(tf.data.Dataset.__iter__)(dataset)
