"""Finds the weights that a new job starts from, and says which of them fit its model."""

import os
import re
from collections.abc import Collection, Mapping, Sequence

import tensorflow as tf

from qnd.contracts.config import WarmStartSettings
from qnd.process import logs
from qnd.process.errors import UserError
from qnd.storage import eval_history, files, integrity, paths
from qnd.storage.checkpoints import Checkpoints
from qnd_api import checkpoint_names, stores

Shapes = Mapping[str, Sequence[int]]

KERAS_FILES = (".keras", ".h5", ".hdf5", ".weights.json")
_MAX_LOADED_NAMED = 8


def locate(settings: WarmStartSettings) -> str:
    """The path of a Keras file, or of a whole checkpoint."""
    path = os.path.expanduser(settings.ckpt_to_initialize_from).rstrip("/")
    paths.check_scheme(path, "--init_from")
    path = re.sub(f"{checkpoint_names.SUFFIX}$", "", path)
    folder, name = os.path.split(path)
    # A store's keys may hold for this folder alone, and not for the one around it.
    beside = [] if stores.is_url(path) and files.is_folder(path) else files.names(folder)
    if f"{name}.index" in beside:
        return _whole(path)
    if name in beside and name.endswith(KERAS_FILES):
        return path
    if files.is_folder(path):
        if Checkpoints(path).steps():
            return eval_history.choose_checkpoint(path)
        # Another program's checkpoints may have any name.
        state = files.read_bytes(os.path.join(path, checkpoint_names.STATE)) or b""
        if stores.is_url(path) and (named := re.match(rb'model_checkpoint_path: "(.*)"', state)):
            return _whole(os.path.join(path, os.path.basename(os.fsdecode(named[1]))))
        # `latest_checkpoint` would read the path as a pattern.
        latest = getattr(state and tf.train.get_checkpoint_state(path), "model_checkpoint_path", "")
        if latest and files.exists(f"{latest}.index"):
            return _whole(latest)
    raise UserError(
        f"there are no weights to start from at {path}: give an output folder, "
        "a checkpoint like DIR/model.ckpt-100, a .keras file or a .weights.h5 file"
    )


def _whole(checkpoint: str) -> str:
    if cause := integrity.find_damage(checkpoint):
        raise integrity.DamagedError(checkpoint, cause)
    return checkpoint


def match(
    settings: WarmStartSettings, source: str, own: Shapes, saved: Shapes, *, unused: Collection[str]
) -> dict[str, str]:
    """The saved name for each variable to load. `unused` are those to report if none takes them."""
    renames = settings.var_name_to_prev_var_name or {}
    for name, previous in renames.items():
        if name not in own:
            raise UserError(
                f"the model has no variable {name} to warm-start: it has {logs.listed(own)}"
            )
        if previous not in saved:
            raise UserError(f"{source} has no variable {previous}: it has {logs.listed(saved)}")
    found, left = {}, []
    for name, shape in own.items():
        previous = renames.get(name, name)
        if not settings.selects(name):
            left.append(f"{name} (not in vars_to_warm_start)")
        elif previous not in saved:
            left.append(f"{name} (no such value there)")
        elif tuple(saved[previous]) != tuple(shape):
            left.append(f"{name} (shape {tuple(shape)} here, {tuple(saved[previous])} there)")
        else:
            found[name] = previous
    if not found:
        raise UserError(
            f"nothing in {source} fits the model: {logs.listed(left) or 'it has no variables'}. "
            + (f"That has {logs.listed(unused)}. " if unused else "")
            + "Give the model's layers and variables the names and shapes that they had"
        )
    logs.say(
        f"loaded {len(found)} of {len(own)} variables from {source}: "
        + logs.listed(found, _MAX_LOADED_NAMED)
    )
    if left:
        logs.say(f"not loaded, so starting fresh: {logs.listed(left)}")
    if others := sorted(set(unused) - {renames.get(name, name) for name in own}):
        logs.say(f"not in this model: {logs.listed(others)}")
    return found
