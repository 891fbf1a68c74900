"""Where MLflow's clients get their stores, and how its runs start."""

import importlib
from collections.abc import Callable
from typing import Any

import wrapt

from qnd.adapter.capability import needed_to
from qnd.adapter.patching import for_good, intercepted

Hook = Callable[..., Any]
_needed = needed_to("keep followers from reporting to MLflow")


def on_import(function: Callable[[], None]) -> None:
    wrapt.register_post_import_hook(lambda _: function(), "mlflow")


@_needed
def intercept(*, get_runs: Hook, get_models: Hook, start_run: Hook) -> None:
    """Each is called in place of MLflow's function, with that function and its arguments."""
    # Every client gets its store from these two, whether by a call, a variable or an argument.
    runs = importlib.import_module("mlflow.tracking._tracking_service.registry")
    models = importlib.import_module("mlflow.tracking._model_registry.registry")
    for_good(intercepted(runs.TrackingStoreRegistry, "get_store", get_runs))
    for_good(intercepted(models.ModelRegistryStoreRegistry, "get_store", get_models))
    for module in ("mlflow", "mlflow.tracking.fluent"):
        for_good(intercepted(importlib.import_module(module), "start_run", start_run))
