"""Keeps each MLflow run one run, with each point once, however often the leader's script starts.

The script's runs are known by the order in which it makes them. A follower notes the points that it
would have logged, so that a new leader can add those that the lost one had not come to.
"""

import functools
import importlib
import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from qnd.adapter import mlflow_hooks
from qnd.fit.resume.run_record import RunRecord

# The run's number, and the metric's key, value, time and step.
Point = Sequence[Any]
_MAX_POINTS = 100_000
_TRACKER = "mlflow"

_points: deque[Point] = deque(maxlen=_MAX_POINTS)
# By number: its store and its id.
_runs: list[tuple[Any, str]] = []
_leaders: list["_LeadersRuns"] = []


def points() -> list[Point]:
    return list(_points)


def make_up_for(theirs: Iterable[Point]) -> None:
    """In a newcomer, with a peer's points."""
    if _leaders:
        _leaders[0].add_missing(theirs)
    elif theirs:
        _points.clear()
        _points.extend(theirs)


def note_points_in(store: Any) -> None:
    """For a follower's throwaway store."""

    def create_run(create: Callable[..., Any], *positional: Any, **named: Any) -> Any:
        run = create(*positional, **named)
        _runs.append((store, run.info.run_id))
        return run

    def note(run_id: str, metrics: Sequence[Any], params: Sequence[Any]) -> Any:
        for number in (at for at, each in enumerate(_runs) if each[1] == run_id):
            _points.extend((number, x.key, float(x.value), x.timestamp, x.step) for x in metrics)
        return metrics, params

    mlflow_hooks.intercept_store(store, lambda _: {"create_run": create_run, **_filtered(note)})


def resume_in_the_leader(record: RunRecord) -> None:
    """Takes effect when the script imports MLflow, if it ever does."""
    _leaders.append(runs := _LeadersRuns(record))
    mlflow_hooks.on_import(functools.partial(mlflow_hooks.on_each_store, runs.hooks_for))


def _filtered(keep: Callable[[str, Sequence[Any], Sequence[Any]], Any]) -> dict[str, Any]:
    """Hooks that log only the metrics and parameters that `keep` gives back."""

    def log_metric(log: Callable[..., Any], run_id: str, metric: Any) -> Any:
        return log(run_id, metric) if keep(run_id, [metric], ())[0] else None

    def log_param(log: Callable[..., Any], run_id: str, param: Any) -> Any:
        return log(run_id, param) if keep(run_id, (), [param])[1] else None

    def log_batch(
        log: Callable[..., Any], run_id: str, metrics: Any, params: Any, tags: Any
    ) -> Any:
        return log(run_id, *keep(run_id, metrics, params), tags)

    batches = dict.fromkeys(["log_batch", "log_batch_async"], log_batch)
    return {"log_metric": log_metric, "log_param": log_param, **batches}


class _LeadersRuns:
    def __init__(self, record: RunRecord) -> None:
        self._record, self._earlier = record, record.runs_of(_TRACKER)
        # By run: its parameters, and by key and step its values, that are there and may come again.
        self._params: dict[str, set[str]] = {}
        self._values: dict[tuple[str, str], dict[int, list[float]]] = {}
        self._is_making_up = False

    def hooks_for(self, store: Any) -> dict[str, Any]:
        create_run = functools.partial(self._create_run, store)
        return {"create_run": create_run, **_filtered(functools.partial(self._new_in, store))}

    def _create_run(self, store: Any, create: Callable[..., Any], *given: Any, **named: Any) -> Any:
        running = importlib.import_module("mlflow.entities").RunStatus.RUNNING
        refusal = importlib.import_module("mlflow.exceptions").MlflowException
        if len(_runs) >= len(self._earlier):
            run = create(*given, **named)
        else:
            run_id = self._earlier[len(_runs)]
            try:
                run = store.get_run(run_id)
                store.update_run_info(run_id, running, None, run.info.run_name)
                mlflow_hooks.draw_as_for_a_new_run(store, named.get("tags"), named.get("run_name"))
            except refusal:  # A store in the script's folder comes back with a save.
                with mlflow_hooks.giving_run_id(run_id):
                    run = create(*given, **named)
            self._params[run.info.run_id] = set(run.data.params)
        _runs.append((store, run.info.run_id))
        ids = [*(each for _, each in _runs), *self._earlier[len(_runs) :]]
        self._record.note_runs(_TRACKER, ids)
        return run

    def _new_in(
        self, store: Any, run_id: str, metrics: Sequence[Any], params: Sequence[Any]
    ) -> Any:
        if run_id not in self._params or self._is_making_up:
            return metrics, params
        new = [each for each in metrics if not self._is_repeat(store, run_id, each)]
        return new, [each for each in params if each.key not in self._params[run_id]]

    def _is_repeat(self, store: Any, run_id: str, metric: Any) -> bool:
        if (key := (run_id, metric.key)) not in self._values:
            self._values[key] = defaultdict(list)
            for each in store.get_metric_history(*key):
                self._values[key][each.step].append(each.value)
        values = self._values[key][metric.step]
        # Another number of tasks rounds in another way.
        same = [each for each in values if math.isclose(each, metric.value, rel_tol=1e-3)]
        if same:
            values.remove(same[0])
        return bool(same)

    def add_missing(self, theirs: Iterable[Point]) -> None:
        from_peers = [each for each in theirs if each[0] < len(_runs)]
        there: dict[tuple[int, str], Counter[int]] = {}
        self._is_making_up = True
        try:
            for number, key, value, time, step in from_peers:
                store, run_id = _runs[number]
                if (number, key) not in there:
                    history = store.get_metric_history(run_id, key)
                    there[number, key] = Counter(each.step for each in history)
                there[number, key][step] -= 1
                if there[number, key][step] < 0:
                    entities = importlib.import_module("mlflow.entities")
                    store.log_metric(run_id, entities.Metric(key, value, time, step))
        finally:
            self._is_making_up = False
