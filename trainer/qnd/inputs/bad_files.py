"""Finds the file behind an input error, which TensorFlow seldom names."""

import dataclasses
import errno
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from qnd.contracts.engine import InputFn
from qnd.contracts.spec import ModeKeys
from qnd.inputs.iterators import next_batch, running_queues
from qnd.inputs.source_fn import SourceFn
from qnd.process import logs, open_files
from qnd.process.arguments import asked_for
from qnd.process.errors import UserError, describe_op_error

_DATA_ERRORS = (
    *(tf.errors.DataLossError, tf.errors.InvalidArgumentError),
    *(tf.errors.NotFoundError, tf.errors.PermissionDeniedError),
)
# What the message or the operation of an error from the input has in it.
_SIGNS = ("IteratorGetNext", "input/")


@contextmanager
def naming_bad_files(input_fn: InputFn) -> Iterator[None]:
    try:
        yield
    except tf.errors.ResourceExhaustedError as error:
        if os.strerror(errno.EMFILE) in error.message:
            raise UserError(
                f"the input opens more files at once than this process may ({open_files.limit()}): "
                "lower interleave's cycle_length or num_parallel_reads, or raise ulimit -n"
            ) from None
        raise
    except _DATA_ERRORS as error:
        is_of_input = any(sign in str(error) for sign in _SIGNS)
        if is_of_input and isinstance(input_fn, SourceFn) and input_fn.files:
            logs.say("the input cannot be read: looking for the file at fault")
            _blame(input_fn, input_fn.files)
        raise


def _blame(source: SourceFn, files: Sequence[str]) -> None:
    """Bisects, as a pipeline costs far more than a file. The halves read add up to one pass."""
    while len(files) > 1:
        first, second = files[: len(files) // 2], files[len(files) // 2 :]
        files = first if _error_in(source, first) else second
    if error := _error_in(source, files):
        raise UserError(
            f"{files[0]} is corrupt, or not what the input function expects: "
            f"{describe_op_error(error)}"
        ) from None


def _error_in(source: SourceFn, files: Sequence[str]) -> Any:
    once = dataclasses.replace(source, files=files, mode=ModeKeys.EVAL, shuffles=False, epochs=1)
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        batch, initializers = next_batch(once())
        step = tf.group(tf.nest.flatten(batch, expand_composites=True))
        try:
            with running_queues(session, initializers) as check_input:
                if files != source.files and _is_endless(once, session):
                    return None
                try:
                    while True:
                        session.run(step)
                except (tf.errors.OutOfRangeError, tf.errors.CancelledError):
                    check_input()
        except _DATA_ERRORS as error:
            return error
    return None


def _is_endless(source: SourceFn, session: Any) -> bool:
    """Good files in a dataset that repeats by itself would be read for ever.

    That is no risk with all of the files, which are known to fail.
    """
    arguments = asked_for(source.function, filenames=source.files)
    returned: Any = source.call(**arguments) if arguments else None
    is_dataset = isinstance(returned, tf.data.Dataset)
    return is_dataset and session.run(returned.cardinality()) == tf.data.INFINITE_CARDINALITY
