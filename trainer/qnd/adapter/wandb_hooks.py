"""Where a run of Weights & Biases starts."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import wrapt

from qnd.adapter.capability import needed_to
from qnd.adapter.patching import for_good, intercepted


def intercept_init(hook: Callable[..., Any]) -> None:
    """Once wandb is imported, a call of `wandb.init` is `hook(init, ...)`."""

    def take_over(wandb: Any) -> None:
        if hasattr(wandb, "init"):  # Else it is the folder in which wandb keeps its runs.
            for_good(intercepted(wandb, "init", hook))

    wrapt.register_post_import_hook(take_over, "wandb")


@functools.cache
@needed_to("resume a run of Weights & Biases")
def allow_config_changes() -> None:
    """A resumed run has its config already, and would refuse a value such as the present time."""

    def sanitize(original: Any, config: Any, key: str, value: Any, *_: Any, **__: Any) -> Any:
        return original(config, key, value, allow_val_change=True)

    config = importlib.import_module("wandb.sdk.wandb_config").Config
    for_good(intercepted(config, "_sanitize", sanitize))
