"""Where a model trains, what it starts from, how often it is saved, and when it stops early."""

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from qnd.contracts.cluster import PS, Cluster, find_cluster
from qnd.process.arguments import refusing_unknown
from qnd.process.errors import UsageError, UserError

DEFAULT_CHECKPOINT_SECS = 600
DEFAULT_SUMMARY_STEPS = 100
DEFAULT_KEPT_CHECKPOINTS = 5
# Longer than a first step that compiles, or a save, should take.
DEFAULT_STALL_SECS = 600


@dataclass(frozen=True, kw_only=True)
class StoppingRule:
    metric: str
    patience: int
    # "min", "max", or None to tell from the metric's name.
    mode: str | None = None
    # Evaluations up to this step use up no patience.
    patience_from: int = 0


@refusing_unknown
@dataclass(frozen=True)
class WarmStartSettings:
    """Where a new job's first weights come from.

    - `ckpt_to_initialize_from`: an output folder, a checkpoint, or for a Keras model a `.keras`
      or weights file.
    - `vars_to_warm_start`: regular expressions for the start of a variable's name.
    - `var_name_to_prev_var_name`: the earlier name of each variable that has been renamed.
    """

    ckpt_to_initialize_from: str | os.PathLike[str]
    vars_to_warm_start: str | Sequence[str] = ".*"
    _: dataclasses.KW_ONLY
    var_name_to_prev_var_name: Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        try:
            os.fspath(self.ckpt_to_initialize_from)
            for pattern in self._patterns:
                re.compile(pattern)
        except (TypeError, re.error) as error:
            raise UserError(
                f"a warm start takes a path, and a regular expression or a list of them: {error}"
            ) from None

    @property
    def _patterns(self) -> Sequence[str]:
        given = self.vars_to_warm_start
        return [given] if isinstance(given, str) else given

    def selects(self, name: str) -> bool:
        # In `tf.estimator` a pattern met the name with ":0" after it.
        return any(re.match(p, text) for p in self._patterns for text in (name, f"{name}:0"))


@refusing_unknown
@dataclass(frozen=True)
class RunConfig:
    """An Estimator's settings, as in `tf.estimator`. The cluster is read from `TF_CONFIG`.

    Options that have the name of one of the trainer's flags mean the same as that flag.
    """

    model_dir: str | os.PathLike[str] | None = None
    tf_random_seed: int | None = None
    save_summary_steps: int | None = DEFAULT_SUMMARY_STEPS
    save_checkpoints_steps: int | None = None
    save_checkpoints_secs: float | None = None
    session_config: Any = None
    keep_checkpoint_max: int | None = DEFAULT_KEPT_CHECKPOINTS
    keep_checkpoint_every_n_hours: float | None = None
    # Progress lines at these steps, beside the one each second.
    log_step_count_steps: int | None = None
    _: dataclasses.KW_ONLY
    num_cores: int = 0
    log_device_placement: bool = False
    stall_timeout_secs: float = DEFAULT_STALL_SECS
    profile_steps: tuple[int, int] | None = None
    eval_every_epoch: bool = False
    lazy_updates: bool = False
    warm_start: WarmStartSettings | None = None
    cluster: Cluster = field(default_factory=find_cluster)

    def __post_init__(self) -> None:
        if self.save_checkpoints_steps and self.save_checkpoints_secs:
            raise UsageError("give save_checkpoints_steps or save_checkpoints_secs, not both")

    def replace(self, **changes: Any) -> "RunConfig":
        """A copy with these options changed."""
        return RunConfig(**vars(self) | changes)

    @property
    def task_type(self) -> str:
        return self.cluster.task.job

    @property
    def task_id(self) -> int:
        return self.cluster.task.index

    @property
    def is_chief(self) -> bool:
        return self.cluster.is_leader

    @property
    def num_ps_replicas(self) -> int:
        return len(self.cluster.tasks(PS))

    @property
    def num_worker_replicas(self) -> int:
        return len(self.cluster.trainers)
