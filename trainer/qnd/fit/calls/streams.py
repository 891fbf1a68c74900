"""What the traces of a model's step have drawn, and where their `tf.random` operations are.

Each trace has its own streams, and which trace a batch gets depends on the batches before it. So a
save names all traces in order. They are made again, each with the generators and the settings
that it had then, before their counters are put back.
"""

import base64
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from qnd.adapter import tf_functions
from qnd.fit.calls import tracer
from qnd.fit.calls.shared import SharedFunction
from qnd.fit.calls.splitter import Splitter
from qnd.fit.resume import read_ahead, rng

Record = Mapping[str, Any]

_KEY = "qnd_traces"


def note(own: Any, called: SharedFunction | None) -> None:
    """`own` is the function that Keras has made, which a new `compile` replaces."""
    if called and called not in _traces_of(own):
        vars(own)[_KEY] = [*_traces_of(own), called]


def are_noted_for(own: Any) -> bool:
    return bool(_traces_of(own))


def are_kept_by(own: Any) -> bool:
    return any(each.keeps_streams for each in _traces_of(own))


def _traces_of(own: Any) -> list[SharedFunction]:
    return list(getattr(own, _KEY, ()))


def read(own: Any) -> list[Record]:
    def record(trace: SharedFunction) -> Record:
        ((spec,), _) = trace.function.structured_input_signature
        return {
            "batch": base64.b64encode(tf_functions.encode_spec(spec)).decode(),
            "counters": trace.split.counters.numpy().tolist() if trace.keeps_streams else [],
            "generators": tracer.drawn_from(trace.function),
            "settings": tracer.settings_of(trace.function),
        }

    return list(map(record, _traces_of(own)))


def spec_in(record: Record) -> Any:
    return tf_functions.decode_spec(base64.b64decode(record["batch"])) if record else None


def load(
    own: Any,
    records: list[Record],
    splitter: Splitter,
    as_then: Callable[[Record], AbstractContextManager[None]],
) -> None:
    for record in records:
        with as_then(record):
            trace = splitter.trace(own, spec_in(record))
        note(own, trace)
        if (
            trace
            and trace.keeps_streams
            and trace.split.counters.shape == [len(record["counters"])]
        ):
            trace.split.counters.assign(record["counters"])


@contextmanager
def drawing_as_then(record: Record) -> Iterator[None]:
    """For a block that makes the record's trace again."""
    then = record.get("generators")
    if then and then != rng.read_python():
        read_ahead.wait()
        with rng.undone():
            rng.load(then)
            yield
    else:
        yield
