"""A model that takes JSON instances. It runs the SavedModel that an export would write."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from qnd.contracts.config import RunConfig
from qnd.contracts.engine import Engine, InputFn
from qnd.process import logs, supervisor_link
from qnd.process.errors import describe_op_error
from qnd.runtime import startup
from qnd.runtime.predictions import LONE_OUTPUT, each_example, to_json
from qnd.serving import batches
from qnd.serving.instances import BadRequestError, Feeds, Input, joining_ragged, to_feeds

v1 = tf.compat.v1


class Predictor:
    def __init__(
        self,
        engine: Engine,
        config: RunConfig,
        checkpoint: str,
        receiver_fn: InputFn | None,
        preprocess: Callable[[Any], Any] | None,
        postprocess: Callable[[Any], Any] | None,
    ) -> None:
        self._preprocess, self._postprocess = preprocess, postprocess
        with supervisor_link.temporary_folder() as scratch:
            engine.export(f"{scratch}/model", checkpoint, receiver_fn)
            with tf.Graph().as_default():
                self._session = v1.Session(config=startup.session_config(config))
                saved = v1.saved_model.load(self._session, ["serve"], f"{scratch}/model")
        self._signature = saved.signature_def["serving_default"]
        tensors = self._signature.inputs
        self.inputs = joining_ragged({name: _input(info) for name, info in tensors.items()})
        self._batch_size = next(filter(None, map(_fixed_batch_size, tensors.values())), None)
        logs.say(f"loaded {checkpoint}")

    def predict(self, instances: Sequence[Any]) -> list[Any]:
        if self._preprocess:
            instances = [self._prepare(self._preprocess, *each) for each in enumerate(instances)]
        feeds = [to_feeds(*each, self.inputs) for each in enumerate(instances)]
        answers: dict[int, list[Any]] = {}
        for numbers in batches.divide(feeds, self._batch_size):
            answers |= zip(numbers, self._answer([feeds[n] for n in numbers]), strict=True)
        rows = (row for number in range(len(feeds)) for row in answers[number])
        return [to_json(self._postprocess(row) if self._postprocess else row) for row in rows]

    def _answer(self, instances: Sequence[Feeds]) -> list[list[Any]]:
        """The rows of each instance. Most models give it one."""
        rows = self._run(batches.join(instances, self._batch_size))
        if len(rows) == (self._batch_size or len(instances)):
            return [[row] for row in rows[: len(instances)]]
        if len(instances) == 1:
            return [rows]
        return [self._answer([instance])[0] for instance in instances]

    def _run(self, batch: Feeds) -> list[Any]:
        feeds = {info.name: batch[name] for name, info in self._signature.inputs.items()}
        fetches = {name: info.name for name, info in self._signature.outputs.items()}
        try:
            outputs = self._session.run(fetches, feeds)
        except tf.errors.InvalidArgumentError as error:
            raise BadRequestError(
                f"the model refused the input: {describe_op_error(error)}"
            ) from None
        return list(
            each_example(outputs[LONE_OUTPUT] if outputs.keys() == {LONE_OUTPUT} else outputs)
        )

    @staticmethod
    def _prepare(preprocess: Callable[[Any], Any], number: int, instance: Any) -> Any:
        try:
            return preprocess(instance)
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            cause = f"{type(error).__name__}: {error}"
            raise BadRequestError(f"instance {number} cannot be preprocessed: {cause}") from None


def _fixed_batch_size(info: Any) -> int | None:
    shape = tf.TensorShape(info.tensor_shape)
    return shape[0] if shape.rank else None


def _input(info: Any) -> Input:
    shape = tf.TensorShape(info.tensor_shape)
    return Input(
        dtype=np.dtype(tf.as_dtype(info.dtype).as_numpy_dtype),
        shape=None if shape.rank is None else tuple(shape.as_list()[1:]),
    )
