"""Updates by rows under `fit`, alike for one task and for many."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import keras

from qnd.adapter import keras_models
from qnd.fit.settings import LAZY_UPDATES
from qnd.keras_model import building
from qnd.keras_model.embeddings import sparse_updates
from qnd.process import logs
from qnd.process.errors import UserError
from qnd.runtime import large_tables


class LargeEmbeddings:
    def __init__(self, model: Any, *, is_lazy: bool, says: bool) -> None:
        self._model, self._is_lazy, self._says = model, is_lazy, says
        # By their settings, since they may not be built yet.
        self._has_any = any(
            each.input_dim * each.output_dim * 4 >= large_tables.LARGE_BYTES
            for each in keras_models.layers_of(model)
            if isinstance(each, keras.layers.Embedding)
        )
        self._has_strategy = building.has_strategy(model)
        if is_lazy and (self._has_strategy or model.run_eagerly):
            raise UserError(
                f"{LAZY_UPDATES} works neither with run_eagerly nor in a strategy: drop one of them"
            )

    def prepare(self) -> None:
        """Before Keras makes its function."""
        if self._is_lazy and self._model.jit_compile:
            logs.say_once(f"not using XLA, which cannot compile {LAZY_UPDATES}")
            self._model.jit_compile, self._model.train_function = False, None

    @contextmanager
    def _by_rows(self) -> Iterator[None]:
        remarks: dict[str, str] = {}
        with sparse_updates.by_rows(remarks, is_lazy=self._is_lazy, flag=f"{LAZY_UPDATES}=1"):
            yield
        for remark in remarks.values() if self._says else ():
            logs.say_once(remark)

    def are_by_rows(self, *, is_shared: bool) -> bool:
        """A shared step with such tables runs without XLA, even if Keras has traced it for that."""
        is_possible = not self._has_strategy and (is_shared or not self._model.jit_compile)
        return is_possible and (self._has_any or self._is_lazy)

    def by_rows(self, *, is_shared: bool) -> AbstractContextManager[None]:
        """For each call of Keras' own function, any of which may trace."""
        return self._by_rows() if self.are_by_rows(is_shared=is_shared) else nullcontext()
