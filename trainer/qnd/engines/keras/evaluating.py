"""Runs a Keras model's `test_step` over an input."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from qnd.contracts.engine import Merge
from qnd.inputs.iterators import batch_size_of
from qnd.keras_model import metrics
from qnd.process.errors import UserError
from qnd.runtime import large_tables


class KerasEvaluator:
    def __init__(self, model: Any, spec: Any) -> None:
        self.model = model
        self._running: set[str] = set()
        self._step = tf.function(self._test_step, [spec], autograph=False)

    def _test_step(self, batch: Any) -> tuple[Any, dict[str, Any]]:
        def logged(logs: Any) -> dict[str, Any]:
            tensors = metrics.as_tensors(logs)
            self._shapes = {name: tensor.shape for name, tensor in tensors.items()}
            self._running = metrics.running(self.model, tensors)
            return tensors

        def step() -> Any:
            return self.model.test_step(batch)

        rows = batch_size_of(batch)
        with metrics.weighing_heads(self.model, rows), large_tables.looking_up_rows():
            return rows, logged(tf.autograph.to_graph(step)())

    def run(
        self, batches: Iterable[Any], tick: Callable[[], None], merge: Merge | None = None
    ) -> dict[str, Any]:
        """What the step says of one batch alone is averaged over the examples."""
        self.model.reset_metrics()
        examples, latest = 0, {}
        sums: dict[str, Any] = {}
        for batch in batches:
            rows, latest = self._step(batch)
            examples += int(rows)
            for name in latest.keys() - self._running:
                value = latest[name].numpy().astype(np.float64)
                is_per_example = value.ndim and not self._shapes[name].is_fully_defined()
                sums[name] = sums.get(name, 0) + int(rows) * (
                    value.mean() if is_per_example else value
                )
            tick()
        if merge:
            examples, sums, latest = self._merged(merge, examples, sums, latest)
        if not examples:
            raise UserError("the evaluation input holds no examples")
        means = {name: total / examples for name, total in sums.items()}
        return {name: value.numpy() for name, value in latest.items()} | means

    def _merged(
        self, merge: Merge, examples: int, sums: dict[str, Any], latest: dict[str, Any]
    ) -> tuple[int, dict[str, Any], dict[str, Any]]:
        """Keras' own metrics start at zero, and only ever add."""
        model, variables = self.model, metrics.variables_of(self.model)
        results = metrics.results_of(model) if examples else {}
        adds_up = all(map(metrics.is_keras_own, model.metrics)) and all(
            name in results and np.allclose(results[name], latest[name], equal_nan=True)
            for name in self._running & latest.keys()
        )
        own = {"examples": examples} | {f"sum/{name}": total for name, total in sums.items()}
        own |= {
            f"counter/{n}": v.numpy().astype(float) for n, v in enumerate(variables) if examples
        }
        if (totals := merge(own if adds_up else None)) is None:
            return examples, sums, latest
        for number, variable in enumerate(variables):
            variable.assign(totals[f"counter/{number}"].astype(variable.dtype))
        results = metrics.results_of(model)
        latest = latest | {name: results[name] for name in self._running}
        return int(totals["examples"]), {name: totals[f"sum/{name}"] for name in sums}, latest
