"""Where MLflow's clients get their stores, and how its runs start."""

import importlib
import uuid
from collections.abc import Callable
from typing import Any

import wrapt

from qnd.adapter.capability import needed_to
from qnd.adapter.patching import Patch, for_good, intercepted, replaced

Hook = Callable[..., Any]
_needed = needed_to("report to MLflow once")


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


@_needed
def on_each_store(hooks_for: Callable[[Any], dict[str, Hook]]) -> None:
    """By the name of a tracking store's method, what is called in its place."""
    runs = importlib.import_module("mlflow.tracking._tracking_service.registry")

    def get_store(get: Callable[..., Any], *positional: Any, **named: Any) -> Any:
        intercept_store(store := get(*positional, **named), hooks_for)
        return store

    for_good(intercepted(runs.TrackingStoreRegistry, "get_store", get_store))


@_needed
def intercept_store(store: Any, hooks_for: Callable[[Any], dict[str, Hook]]) -> None:
    if "create_run" not in vars(store):
        for name, hook in hooks_for(store).items():
            for_good(intercepted(store, name, hook))


def giving_run_id(run_id: str) -> Patch:
    """For a store in this process, which takes a new run's id from `uuid4`."""
    return replaced(uuid, "uuid4", lambda: uuid.UUID(run_id))


@_needed
def draw_as_for_a_new_run(store: Any, tags: Any, run_name: str | None) -> None:
    """A store in this process names a run by Python's generator, which the script may use too."""
    is_named = run_name or any(tag.key == "mlflow.runName" for tag in tags or ())
    if not is_named and type(store).__name__ in ("FileStore", "SqlAlchemyStore"):
        importlib.import_module("mlflow.utils.name_utils")._generate_random_name()
