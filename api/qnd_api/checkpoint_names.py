"""What checkpoints are called in an output folder, as by `tf.estimator`."""

import re
from collections.abc import Iterable, Sequence

# Only other tools read it: the folder's listing cannot go stale, and this can.
STATE = "checkpoint"
# A pattern for the endings of the files that make one up.
SUFFIX = r"\.(index|data-[0-9]+-of-[0-9]+)"
_INDEX = re.compile(r"model\.ckpt-([0-9]+)\.index")


def steps_among(names: Iterable[str]) -> list[int]:
    """Oldest first."""
    return sorted(int(match[1]) for name in names if (match := _INDEX.fullmatch(name)))


def state_text(steps: Sequence[int]) -> str:
    # Relative names, so that the folder can be moved.
    lines = [f'model_checkpoint_path: "model.ckpt-{steps[-1]}"\n']
    lines += [f'all_model_checkpoint_paths: "model.ckpt-{step}"\n' for step in steps]
    return "".join(lines)
