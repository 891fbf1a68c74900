"""How a graph model's SavedModel takes and gives tensors, as in `tf.estimator.export`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from qnd.process.arguments import refusing_unknown

__all__ = [
    "PredictOutput",
    "ServingInputReceiver",
    "TensorServingInputReceiver",
    "build_parsing_serving_input_receiver_fn",
    "build_raw_serving_input_receiver_fn",
]


@refusing_unknown
@dataclass(frozen=True, eq=False)
class TensorServingInputReceiver:
    """`receiver_tensors` are the SavedModel's inputs, and `features` go to the model function."""

    features: Any
    receiver_tensors: Any


@refusing_unknown
class ServingInputReceiver(TensorServingInputReceiver):
    """As `TensorServingInputReceiver`, but a lone tensor becomes `{"feature": tensor}`."""

    def __init__(self, features: Any, receiver_tensors: Any) -> None:
        named = features if isinstance(features, Mapping) else {"feature": features}
        super().__init__(named, receiver_tensors)


@dataclass(frozen=True, eq=False)
class PredictOutput:
    """The outputs of one signature, for `EstimatorSpec`'s `export_outputs`."""

    outputs: Any


@refusing_unknown
def build_raw_serving_input_receiver_fn(
    features: Mapping[str, Any],
) -> Callable[[], ServingInputReceiver]:
    """For inputs of these tensors' or specs' types and shapes, with any batch size."""

    def receiver_fn() -> ServingInputReceiver:
        import tensorflow as tf

        inputs = {
            name: tf.compat.v1.placeholder(like.dtype, [None, *like.shape[1:]])
            for name, like in features.items()
        }
        return ServingInputReceiver(dict(inputs), inputs)

    return receiver_fn


@refusing_unknown
def build_parsing_serving_input_receiver_fn(
    feature_spec: Mapping[str, Any],
) -> Callable[[], ServingInputReceiver]:
    """For one input, `examples`, of serialized `tf.train.Example`s."""

    def receiver_fn() -> ServingInputReceiver:
        import tensorflow as tf

        examples = tf.compat.v1.placeholder(tf.string, [None])
        features = tf.io.parse_example(examples, feature_spec)
        return ServingInputReceiver(features, {"examples": examples})

    return receiver_fn
