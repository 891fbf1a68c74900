"""What early stopping keeps in the output folder, and so which checkpoint is a job's result.

Each file has one writer while a job runs: the scores whoever evaluates, and the run the leader.
"""

import dataclasses
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from qnd.process import logs
from qnd.process.errors import UserError
from qnd.storage.checkpoints import Checkpoints
from qnd.storage.records import RecordFile
from qnd_api.metrics import natural_mode

_SCORES = RecordFile("early_stopping.json", format=None)
_RUN = RecordFile("early_stopping_run.json")


@dataclass(frozen=True, kw_only=True)
class StoppingState:
    """How early stopping last judged the folder's checkpoints."""

    metric: str
    mode: str
    # False once a later run has gone without it.
    is_on: bool = True
    # Evaluations up to this step use up no patience.
    patience_from: int = 0
    # The step that the job ended with, which a late evaluation must not change.
    result: int | None = None


def read_state(folder: str) -> StoppingState | None:
    record, fields = _RUN.read(folder), dataclasses.fields(StoppingState)
    return StoppingState(**{f.name: record[f.name] for f in fields}) if record else None


def write_state(folder: str, run: StoppingState) -> None:
    _RUN.write(folder, dataclasses.asdict(run))


def turn_off(folder: str) -> None:
    """This run does not stop early, so its result is its last checkpoint."""
    if (run := read_state(folder) or _guessed_run(folder)) and run.is_on:
        write_state(folder, dataclasses.replace(run, is_on=False, result=None))


def _guessed_run(folder: str) -> StoppingState | None:
    """For a folder of version 0.1, which kept only the scores."""
    metric = next(iter(_read(folder)), None)
    return None if metric is None else StoppingState(metric=metric, mode=natural_mode(metric))


def read(folder: str, metric: str) -> dict[int, float]:
    return _read(folder).get(metric, {})


def _read(folder: str) -> dict[str, dict[int, float]]:
    path = _SCORES.path(folder)
    try:
        return {
            metric: {int(step): float(value) for step, value in values.items()}
            for metric, values in (_SCORES.read(folder) or {}).items()
        }
    except (AttributeError, TypeError, ValueError):
        raise UserError(f'{path} is not like {{"loss": {{"100": 0.5}}}}: delete it') from None


def write(folder: str, metric: str, scores: Mapping[int, float]) -> None:
    _SCORES.write(folder, {metric: scores})


def best_of(scores: Mapping[int, float], mode: str, among: Collection[int]) -> int | None:
    """The earliest, of equals."""
    sign = 1 if mode == "min" else -1
    steps = sorted(step for step in among if not math.isnan(scores.get(step, math.nan)))
    return min(steps, key=lambda step: sign * scores[step], default=None)


def choose_checkpoint(folder: str, which: str | int | None = None) -> str:
    """The whole checkpoint that is "best", "latest" or of a step. By default, the job's result."""
    checkpoints = Checkpoints(folder)
    if isinstance(which, int):
        return checkpoints.whole(which)
    if which == "best":
        return _best(checkpoints)
    if which is None and (run := read_state(folder)):
        if run.is_on and run.result is not None:
            return _announced(checkpoints.whole(run.result), "the job's result")
        if run.is_on and read(folder, run.metric).keys() & checkpoints.steps():
            return _best(checkpoints)
    elif which is None and _guessed_run(folder):
        logs.warn(
            f"{folder} does not say whether its last run used early stopping: "
            "using the latest checkpoint. --checkpoint best picks the best"
        )
    return checkpoints.to_use()


def _best(checkpoints: Checkpoints) -> str:
    folder, steps = checkpoints.folder, checkpoints.steps()
    run = read_state(folder) or _guessed_run(folder)
    scores = read(folder, run.metric) if run else {}
    step = best_of(scores, run.mode, steps) if run else None
    if run is None or step is None:
        raise UserError(
            f"{folder} holds no checkpoint that early stopping has scored: "
            "train with --early_stopping_patience, or give --checkpoint latest or a step"
        )
    if (overall := best_of(scores, run.mode, scores)) != step:
        logs.warn(f"the checkpoint of step {overall} was better, but is no longer kept")
    if not run.is_on and steps[-1] > max(scores):
        logs.warn(f"the steps after {max(scores)} ran without early stopping, and have no score")
    extreme = "lowest" if run.mode == "min" else "highest"
    return _announced(checkpoints.whole(step), f"which has the {extreme} {run.metric}")


def _announced(checkpoint: str, why: str) -> str:
    logs.say_on_stderr(f"using {checkpoint}, {why}")
    return checkpoint
