"""What the commands that use a trained model share: finding it, and their role in a job."""

import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from qnd.commands import standard_flags
from qnd.commands.flags import FLAGS, declared_by_qnd
from qnd.contracts.cluster import PS, Cluster, find_cluster
from qnd.contracts.config import RunConfig
from qnd.contracts.model_function import KerasModel, as_model_fn
from qnd.estimator.estimator import Estimator
from qnd.process.errors import UsageError
from qnd.storage import paths
from qnd_api import variables

if TYPE_CHECKING:
    from qnd.batch.trained import TrainedModel

# A name is that of a Keras file, as a script has saved it.
Model = Callable[..., Any] | KerasModel | str


def model_dir() -> str:
    folder: str = FLAGS.model_dir or os.environ.get(variables.MODEL_DIR) or FLAGS.output_dir
    paths.check_scheme(folder, "--model_dir")
    return folder


def own_cluster() -> Cluster | None:
    """The job that is there for this command. None in a script that also trains, or has no job."""
    # In a script that trains, the cluster's flags are meant for the training.
    trains = "train_steps" in declared_by_qnd()
    given = {} if trains else {name: getattr(FLAGS, name) for name in standard_flags.CLUSTER}
    if variables.MODEL_DIR not in os.environ and given.get("task_type") is None:
        return None
    cluster = find_cluster(**given)
    if cluster.tasks(PS) or cluster.has_evaluator:
        raise UsageError(
            "inferring and evaluating need only workers: remove the ps and the evaluator"
        )
    return cluster


def predictions_dir(is_job: bool) -> str | None:
    """In a job, a relative one is in the output, since a pod's own disk does not last."""
    folder: str | None = FLAGS.predictions_dir
    if folder and (
        paths.check_scheme(folder, "--predictions_dir") or variables.OUTPUT_DIR not in os.environ
    ):
        return folder
    return os.path.join(FLAGS.output_dir, folder or "predictions") if folder or is_job else None


def estimator_of(model: Callable[..., Any] | KerasModel, config: RunConfig) -> Estimator:
    estimator = Estimator(as_model_fn(model), config=config)
    estimator.default_checkpoint = FLAGS.checkpoint
    return estimator


def open_model(model: Model, config: RunConfig, *, evaluates: bool = False) -> "TrainedModel":
    from qnd.batch import trained

    if isinstance(model, str):
        from qnd.engines.keras.keras_file import KerasFileEngine

        make = functools.partial(KerasFileEngine, config=config, evaluates=evaluates)
        return trained.from_keras_file(model, config, make)
    estimator = estimator_of(model, config)
    return trained.from_checkpoint(estimator.engine, estimator.checkpoint_to_use())
