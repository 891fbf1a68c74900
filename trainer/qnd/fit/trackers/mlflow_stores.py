"""A follower's MLflow, which writes to a throwaway store whichever one the script names.

MLflow has no switch that turns it off, and a script needs the runs that its calls return.
"""

import functools
import importlib
import os
from collections.abc import Callable
from typing import Any

from qnd.adapter import mlflow_hooks
from qnd.fit.trackers import mlflow_runs

_DEFAULT_EXPERIMENT = "0"
_READS = ("get_", "list_", "search_")


def divert(folder: str) -> None:
    """Takes effect when the script imports MLflow, if it ever does."""
    # These name things that only the real store has.
    for name in ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID"):
        os.environ.pop(name, None)
    mlflow_hooks.on_import(functools.partial(_divert, folder))


def _divert(folder: str) -> None:
    # The one kind of store that needs no further package and no migration.
    os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
    runs = _file_store("tracking", os.path.join(folder, "runs"))
    mlflow_runs.note_points_in(runs)
    models = _file_store("model_registry", os.path.join(folder, "models"))

    def put_in_front(kind: type[_Throwaway], store: Any) -> Callable[..., Any]:
        return lambda get, *args, **kwargs: kind(store, lambda: get(*args, **kwargs))

    def start_run(start: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A run that only the real store has is the leader's to resume."""
        run_id = args[0] if args else kwargs.pop("run_id", None)
        return start(run_id if run_id and _has(runs.get_run, run_id) else None, *args[1:], **kwargs)

    mlflow_hooks.intercept(
        get_runs=put_in_front(_Runs, runs),
        get_models=put_in_front(_Models, models),
        start_run=start_run,
    )


class _Throwaway:
    """Takes all writes. What it lacks, such as a model to fine-tune, is read from the real one."""

    def __init__(self, store: Any, open_real: Callable[[], Any]) -> None:
        self._store = store
        # Only when needed, since opening a new database migrates it, as the leader may be doing.
        self._open_real = open_real

    def __getattr__(self, name: str) -> Any:
        if not callable(member := getattr(self._store, name)):
            return member

        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                return member(*args, **kwargs)
            except Exception as error:
                if not _is_missing(error):
                    raise
            if name.startswith(_READS):
                return getattr(self._open_real(), name)(*args, **kwargs)
            return None

        return call


class _Models(_Throwaway):
    def search_model_versions(self, *args: Any, **kwargs: Any) -> Any:
        found = self._store.search_model_versions(*args, **kwargs)
        return found or self._open_real().search_model_versions(*args, **kwargs)


class _Runs(_Throwaway):
    """Has every experiment that the script expects."""

    def create_experiment(self, name: str, *_: Any, **__: Any) -> str:
        # Without its place for artifacts, which would be the real one.
        found = self._store.get_experiment_by_name(name)
        return str(found.experiment_id if found else self._store.create_experiment(name))

    def get_experiment_by_name(self, experiment_name: str) -> Any:
        return self.get_experiment(self.create_experiment(experiment_name))

    def get_experiment(self, experiment_id: str | None) -> Any:
        return self._store.get_experiment(self._known(experiment_id))

    def create_run(self, experiment_id: str | None, *args: Any, **kwargs: Any) -> Any:
        return self._store.create_run(self._known(experiment_id), *args, **kwargs)

    def create_logged_model(self, experiment_id: str | None, *args: Any, **kwargs: Any) -> Any:
        return self._store.create_logged_model(self._known(experiment_id), *args, **kwargs)

    def _known(self, experiment_id: str | None) -> str:
        if experiment_id and _has(self._store.get_experiment, str(experiment_id)):
            return str(experiment_id)
        return _DEFAULT_EXPERIMENT


def _file_store(kind: str, folder: str) -> Any:
    return importlib.import_module(f"mlflow.store.{kind}.file_store").FileStore(folder)


def _has(get: Callable[[str], Any], key: str) -> bool:
    try:
        get(key)
    except Exception as error:
        if _is_missing(error):
            return False
        raise
    return True


def _is_missing(error: Exception) -> bool:
    return getattr(error, "error_code", None) == "RESOURCE_DOES_NOT_EXIST"
