"""What a model function is told and what it returns, in `tf.estimator`'s shapes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final

from qnd.process.arguments import refusing_unknown
from qnd.process.errors import UserError


class ModeKeys:
    """The values of `mode`: `TRAIN`, `EVAL`, and `PREDICT`, which is also `INFER`."""

    TRAIN: Final = "train"
    EVAL: Final = "eval"
    PREDICT: Final = "infer"
    INFER: Final = PREDICT


@refusing_unknown
@dataclass(frozen=True, eq=False)
class EstimatorSpec:
    """What a model function returns.

    Training needs `loss` and `train_op`, evaluation `loss`, and inference `predictions`.
    """

    mode: str
    predictions: Any = None
    loss: Any = None
    train_op: Any = None
    eval_metric_ops: Mapping[str, Any] | None = None
    export_outputs: Mapping[str, Any] | None = None
    training_chief_hooks: Sequence[Any] | None = None
    training_hooks: Sequence[Any] | None = None
    scaffold: Any = None
    evaluation_hooks: Sequence[Any] | None = None
    prediction_hooks: Sequence[Any] | None = None

    def __post_init__(self) -> None:
        needs = {
            ModeKeys.TRAIN: ("loss", "train_op"),
            ModeKeys.EVAL: ("loss",),
            ModeKeys.PREDICT: ("predictions",),
        }
        if self.mode not in needs:
            raise UserError(f"EstimatorSpec's mode must be one of qnd.ModeKeys, not {self.mode!r}")
        for name in needs[self.mode]:
            if getattr(self, name) is None:
                raise UserError(f"the model function must give {name} in {self.mode} mode")
        if not isinstance(self.eval_metric_ops, Mapping | None):
            raise UserError("eval_metric_ops must be a dict of metrics by name")


# Its name in `tf.contrib.learn`.
ModelFnOps = EstimatorSpec
