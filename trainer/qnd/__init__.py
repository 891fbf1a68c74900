"""Train a TensorFlow model on many machines."""

from typing import Any

from qnd import export, fit, inputs
from qnd.commands import argparse_interop
from qnd.commands.definitions import (
    def_evaluate,
    def_infer,
    def_run,
    def_serve,
    def_train_and_evaluate,
)
from qnd.commands.flags import FLAGS, FlagAdder, add_flag, add_required_flag
from qnd.contracts.config import RunConfig, WarmStartSettings
from qnd.contracts.model_function import from_keras
from qnd.contracts.spec import EstimatorSpec, ModeKeys, ModelFnOps
from qnd.estimator.estimator import Estimator
from qnd.estimator.experiment import EvalSpec, TrainSpec, train_and_evaluate
from qnd.process import exits, open_files, quiet
from qnd.process.results import report
from qnd.training.exporters import FinalExporter, LatestExporter

__all__ = [
    "FLAGS",
    "Estimator",
    "EstimatorSpec",
    "EvalSpec",
    "FinalExporter",
    "FlagAdder",
    "LatestExporter",
    "ModeKeys",
    "ModelFnOps",
    "RunConfig",
    "TrainSpec",
    "WarmStartSettings",
    "add_flag",
    "add_required_flag",
    "def_evaluate",
    "def_infer",
    "def_run",
    "def_serve",
    "def_train_and_evaluate",
    "export",
    "fit",
    "from_keras",
    "inputs",
    "report",
    "train_and_evaluate",
]

# `tf.estimator` only lent these its name. They still live in `tf.compat.v1.train`.
_FROM_TRAIN = {
    "Scaffold",
    *("SessionRunHook", "SessionRunArgs", "SessionRunContext", "SessionRunValues"),
    *("FeedFnHook", "FinalOpsHook", "GlobalStepWaiterHook", "LoggingTensorHook", "NanTensorHook"),
    *("ProfilerHook", "SecondOrStepTimer", "StepCounterHook", "StopAtStepHook", "SummarySaverHook"),
}


def __getattr__(name: str) -> Any:
    if name not in _FROM_TRAIN:
        raise AttributeError(f"qnd has no {name}: docs/reference/python.md lists what it has")
    import tensorflow as tf

    return getattr(tf.compat.v1.train, name)


quiet.silence_tensorflow()
exits.cover_start_up()
open_files.raise_limit()
argparse_interop.share_command_line()
