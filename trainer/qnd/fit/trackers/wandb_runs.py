"""Has each `wandb.init` of a new leader resume the run that the same call made in the lost one.

WANDB_RUN_ID would put all runs of a script into one.
"""

import os
from collections.abc import Callable
from typing import Any

from qnd.adapter import wandb_hooks
from qnd.fit.resume.run_record import RunRecord

_TRACKER = "wandb"
_CHOICES = ("id", "resume", "resume_from", "fork_from")
_SETTINGS = ("run_id", *_CHOICES[1:])
_VARIABLES = ("WANDB_RUN_ID", "WANDB_RESUME", "WANDB_SWEEP_ID")
# That of `id` among the positional arguments.
_ID_AT = 3


def resume_in_the_leader(record: RunRecord) -> None:
    """Takes effect when the script imports wandb, if it ever does."""
    earlier, made = record.runs_of(_TRACKER), list[str]()

    def init(start: Callable[..., Any], /, *positional: Any, **named: Any) -> Any:
        if len(made) < len(earlier) and not _chooses_a_run(positional, named):
            named |= {"id": earlier[len(made)], "resume": "allow"}
            wandb_hooks.allow_config_changes()
        run = start(*positional, **named)
        made.append(run.id)
        record.note_runs(_TRACKER, [*made, *earlier[len(made) :]])
        return run

    wandb_hooks.intercept_init(init)


def _chooses_a_run(positional: tuple[Any, ...], named: dict[str, Any]) -> bool:
    settings = named.get("settings") or {}
    fields = settings if isinstance(settings, dict) else vars(settings)
    chosen = [*map(named.get, _CHOICES), *map(fields.get, _SETTINGS), *map(os.getenv, _VARIABLES)]
    return len(positional) > _ID_AT or any(chosen)
