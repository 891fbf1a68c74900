"""A model's training step, as it is traced: always for a whole batch, as on one machine."""

import itertools
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import tensorflow as tf

from qnd.adapter import keras_names, keras_seeds, tf_functions
from qnd.inputs.iterators import batch_size_of
from qnd.inputs.tuning import unconverted
from qnd.keras_model import building, metrics
from qnd.keras_model.embeddings import sparse_updates
from qnd.keras_model.step import batches, fused_adam, propagation
from qnd.keras_model.step.function import WHOLE, SplitFunction
from qnd.process import logs as log
from qnd.runtime import seeding

_STEP = "the model's step"
ONE_SIZE = f"{_STEP} fits only the size of one replica's batch"


def shared_seed(seed: int | None, step: int) -> int:
    """For the noise that no checkpoint holds. It is new after each restart."""
    return secrets.randbits(30) if seed is None else seed + step


class Stepper:
    def __init__(self, model: Any, seed: int | None, *, is_lazy: bool = False) -> None:
        self.model, self._seed, self._is_lazy = model, seed, is_lazy
        # On what makes its steps slow, once they have been traced.
        self._remarks: dict[str, str] = {}
        self.log_names: list[str] = []
        self._generators: list[Any] = []
        # In which the step was last traced.
        self._graph: Any = None

    def operations(self) -> list[Any]:
        return tf_functions.operations_of_step(self._graph)

    @contextmanager
    def tracing(self) -> Iterator[None]:
        with keras_names.fresh_names(), seeding.seeded_python(self._seed):
            # Kept, since a function holds its variables weakly.
            self._generators.append(keras_seeds.global_seed_generator())
            yield

    def step(self, batch: Any, *, may_compile: bool = False) -> Any:
        """To be traced. The logs as one vector, in the order of `log_names`."""
        model, graph = self.model, tf.compat.v1.get_default_graph()
        graph.seed = self._seed

        def logged(logs: Any) -> Any:
            numbers = metrics.as_numbers(metrics.as_tensors(logs))
            self.log_names = list(numbers)
            return tf.stack(list(numbers.values())) if numbers else tf.zeros([0])

        def step(batch: Any) -> Any:
            self._graph = tf.compat.v1.get_default_graph()
            return report(model.train_step(batch))

        report = unconverted(logged)
        compiles = may_compile and model.jit_compile and self._suits_xla(batch)
        with (
            metrics.weighing_heads(model, batch_size_of(batch)),
            fused_adam.in_one_pass(),
            nullcontext()
            if compiles
            else sparse_updates.by_rows(self._remarks, is_lazy=self._is_lazy),
        ):
            return (tf.function(step, jit_compile=True) if compiles else step)(batch)

    def for_replicas(
        self, spec: Any, replicas: int | None, step: Callable[[Any], Any] | None = None
    ) -> SplitFunction:
        """For the batch that so many of this spec make, or for any number of rows."""
        self._for_replicas = step or self.step
        return self._traced(joined_spec(spec, replicas))

    def _traced(self, spec: Any) -> SplitFunction:
        # It is never compiled, but then draws the noise that it would under XLA.
        compiles = bool(self.model.jit_compile) and not self._is_lazy
        function = tf.function(self._for_replicas, autograph=False, jit_compile=compiles)
        with self.tracing(), building.refusing_replica_counts():
            return SplitFunction(function.get_concrete_function(spec))

    def fits_together(
        self, sample: Sequence[Any], replicas: int, step: Callable[[Any], Any] | None = None
    ) -> bool:
        """Whether the step can take so many batches as one. Some have one's size in their code."""
        function = tf.function(step or self.step, autograph=False)
        try:
            with self.tracing(), building.refusing_replica_counts():
                function.get_concrete_function(_as_one(sample, replicas))
        except (ValueError, TypeError, tf.errors.InvalidArgumentError):
            return False
        return True

    def check(self, split: SplitFunction, sample: Sequence[Any], replicas: int) -> int:
        """The self-check, on the first batches of the input."""
        rows = split.rows_of(inputs_of(split, sample[0]))
        if split.batch and rows * replicas < 2:
            cause = "a batch has one row" if rows else "a batch's tensors differ in rows"
            log.say_once(f"{_STEP} runs whole in every task, since {cause}")
            return WHOLE
        batch = _as_one(sample, replicas)

        def retrace(rows: int) -> tuple[SplitFunction, Sequence[Any]]:
            fewer = batches.first_rows(batch, rows, int(batch_size_of(batch)))
            traced = self._traced(fewer)
            return traced, inputs_of(traced, fewer)

        return split.check(inputs_of(split, batch), retrace, _STEP)

    def _suits_xla(self, batch: Any) -> bool:
        tensors = (each for each in tf.nest.flatten(batch) if each is not None)
        if not all(each.shape.rank == 0 or each.shape[1:].is_fully_defined() for each in tensors):
            self._remarks["XLA"] = (
                "not using XLA, which would compile the step anew for each length of batch: "
                "to have it, pad to one length and set that shape"
            )
            return False
        return not self._is_lazy  # It cannot compile a number of rows that varies.

    def say_remarks(self) -> None:
        for remark in self._remarks.values():
            log.say(remark)

    def report(self, logs: Any, *, summarize: bool) -> dict[str, float]:
        scalars = dict(zip(self.log_names, map(float, logs), strict=False))
        # One that only holds others has no rate of its own.
        if summarize and (rate := getattr(self.model.optimizer, "learning_rate", None)) is not None:
            scalars["learning_rate"] = float(tf.convert_to_tensor(rate))
        return scalars


def inputs_of(split: SplitFunction, batch: Any) -> list[Any]:
    tensors = [x for x in tf.nest.flatten(batch, expand_composites=True) if x is not None]
    return [*tensors, *split.function.captured_inputs]


def can_stay_apart(spec: Any) -> bool:
    """Whether each replica can keep its own batch, and send only what others need of it."""
    specs = [each for each in tf.nest.flatten(spec) if each is not None]
    return all(
        isinstance(x, tf.TensorSpec) and x.shape.rank and propagation.can_exchange(x) for x in specs
    )


def joined_spec(spec: Any, count: int | None) -> Any:
    """Of one batch that is made of so many of this spec, or of any number."""
    return tf.nest.map_structure(lambda each: _times(each, count), spec)


def _times(spec: Any, replicas: int | None) -> Any:
    if spec is None or not getattr(spec, "shape", tf.TensorShape([])).rank:
        return spec
    shape = [replicas and spec.shape[0] and spec.shape[0] * replicas, *spec.shape[1:]]
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensorSpec(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
    return type(spec)(shape, spec.dtype)


def _as_one(sample: Sequence[Any], count: int) -> Any:
    alike = [each for each in sample if _shapes(each) == _shapes(sample[0])]
    return batches.joined(list(itertools.islice(itertools.cycle(alike), count)))


def _shapes(batch: Any) -> list[Any]:
    return [each.shape for each in tf.nest.flatten(batch) if each is not None]
