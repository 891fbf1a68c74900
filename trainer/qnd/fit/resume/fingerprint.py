"""Whether a call of `fit` is the same in all tasks, and the one that was saved."""

import base64
import copy
import marshal
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from types import CodeType
from typing import Any

import keras

from qnd.adapter import keras_models
from qnd.fit import checksums
from qnd.fit.resume import data_digest
from qnd.fit.resume.replay import Stage
from qnd.fit.resume.run_record import SCRIPT, RunRecord
from qnd.fit.workdir import write_hooks
from qnd.fit.worker_group import SyncPoint, WorkerGroup, first_to_differ
from qnd.process import logs
from qnd.process.errors import UserError
from qnd.storage import origin

_PRIMITIVE = (bool, int, float, str, type(None))
# How Keras stores a lambda, in whichever form of config. It holds the path of its file.
_MARSHALLED_CODE = re.compile(r"(4w|Yw)[\w+/]AAA[\w+/]{70}\n")
_DATA = ("x", "y", "sample_weight", "validation_data")
_ARGUMENTS = (
    *("batch_size", "initial_epoch", "steps_per_epoch", "shuffle", "class_weight"),
    *("validation_split", "validation_steps", "validation_freq"),
)
# Each Keras has other settings for these, and each Python other code for a lambda.
_CONFIGURED = ("model", "optimizer", "loss")
_FIRST_BATCH = "the first batch"


class Fingerprint:
    def __init__(
        self,
        group: WorkerGroup,
        number: int,
        output_dir: str,
        model: Any,
        arguments: Mapping[str, Any],
        *,
        root: str,
    ) -> None:
        """`root` is where the script runs."""
        self._group, self._number, self._output_dir = group, number, output_dir
        self._root, self._model, self._arguments = root, model, arguments
        self._saved: Mapping[str, Any] = {}
        self._is_same_job = False
        self._sources: str | None = None
        if group.is_leader:
            with write_hooks.paused():
                self._sources = data_digest.of([arguments[name] for name in _DATA])
        # Taken before any callback can change them, since a replay runs none.
        self._settings = [_settings_of(each) for each in keras_models.layers_of(model)]
        # By the words that an error has for each.
        self._parts = {
            **{name: copy.copy(arguments[name]) for name in _ARGUMENTS},
            "optimizer": _settings_of(model.optimizer),
            "loss": [_settings_of(each) for each in keras.tree.flatten(model.loss)],
        }
        self._clues: dict[str, Any] = {}

    def begins_elsewhere(self, saved: Mapping[str, Any]) -> bool:
        """As a script does that resumes itself. `saved` is the record of this call's save."""
        return bool(saved["description"]["initial_epoch"] != _digest(self._parts["initial_epoch"]))

    def hold_to(self, saved: Mapping[str, Any], run: RunRecord) -> None:
        """For the leader, which goes on from this save."""
        self._saved, self._is_same_job = saved, run.is_same_job
        self._check_unchanged(self._parts)
        if run.is_same_job or saved.get("sources", self._sources) == self._sources:
            return
        if not run.is_asked_to_resume:
            raise run.refusal(f"the data of its fit number {self._number} has changed since")
        if saved["stage"] == Stage.RETURN and not gets_more_epochs(saved, self._arguments):
            raise self._changed(["data"])
        logs.warn(f"fit number {self._number} goes on from its save, on data that has changed")

    def meet(self, batch: Any, steps: int | None, script: str) -> None:
        """At the first batch, once the model is built. `script` is the script's digest."""
        group, saved = self._group, self._saved
        built = [_settings_of(each) for each in keras_models.layers_of(self._model)]
        own = checksums.of_value(portable([built, self._shapes()], self._root))
        (models,) = group.all_gather(SyncPoint.MODEL, own)
        if odd := first_to_differ(models):
            raise UserError(
                f"{group.name(odd)} has built another model than {group.name(0)}: have the script "
                "build the same in every task"
            )
        first, are_arrays = checksums.of_batch(batch), _is_arrays(self._arguments["x"])
        self._parts["data"] = [steps, are_arrays and first]
        # These may differ with no harm done: a fix further down, or random augmentation.
        self._clues = {SCRIPT: script, _FIRST_BATCH: first}
        if not saved:
            return
        description = self._description()
        if self._is_same_job and saved.get("steps", ...) == steps:
            # What a model has predicted, say, is rounded in another way on other tasks.
            del description["data"]
        changed = [name for name, clue in self._clues.items() if saved["clues"][name] != clue]
        has_same_rows = saved.get("sources", self._sources) == self._sources
        if _FIRST_BATCH in changed and has_same_rows and self._comes_from_other_libraries():
            changed.remove(_FIRST_BATCH)
            if "data" in description:
                description["data"] = [steps, are_arrays and saved["clues"][_FIRST_BATCH]]
        self._check_unchanged(description)
        if changed and not self._is_same_job:
            logs.warn(
                f"fit number {self._number} goes on from its save, despite a change in "
                f"{' and '.join(changed)}. If that should train anew, give --fresh"
            )
        if saved.get("has_altered_layers"):  # Only earlier formats lack those.
            logs.warn_once(
                f"a callback had changed a layer's settings, such as trainable, in fit number "
                f"{self._number}. Its save lacks those, so they are again as the script made them"
            )

    def record(self) -> dict[str, Any]:
        return {
            "description": {
                name: _digest(portable(part, self._root))
                for name, part in self._description().items()
            },
            "clues": self._clues,
            "sources": self._sources,
            "steps": self._parts["data"][0],
            "epochs": self._arguments["epochs"],
            "versions": origin.versions(),
            "shapes": _digest(self._shapes()),
        }

    def _description(self) -> dict[str, Any]:
        return self._parts | {"model": [self._settings, self._shapes()]}

    def _shapes(self) -> list[Any]:
        return [tuple(each.shape) for each in self._model.weights]

    def _check_unchanged(self, parts: Mapping[str, Any]) -> None:
        if not (saved := self._saved):
            return
        # The first format of save has the digest of each part as it is.
        changed = [
            name
            for name, part in parts.items()
            if saved["description"].get(name)
            not in map(_digest, (portable(part, self._root), part))
        ]
        if set(changed) & set(_CONFIGURED) and self._comes_from_other_libraries():
            changed = [name for name in changed if name not in _CONFIGURED]
            if "model" in parts and saved.get("shapes") not in (None, _digest(self._shapes())):
                changed.append("model")
        epochs = self._arguments["epochs"]
        if epochs < saved["epochs"] and (
            saved["stage"] == Stage.RETURN or epochs <= saved["epoch"]
        ):
            changed.append("epochs")
        if changed:
            raise self._changed(changed)

    def _comes_from_other_libraries(self) -> bool:
        """For a save that differs in what those decide. If so, it says what cannot be checked."""
        # Earlier formats name none, and may come from any run of the output.
        if own := self._saved.get("versions"):
            used = [own]
        else:
            with write_hooks.paused():
                used = origin.versions_in(self._output_dir)
        now = _libraries(origin.versions())
        if other := next((each for each in map(_libraries, used) if each != now), None):
            logs.warn_once(
                f"going on from saves of {other}, which has other defaults and may shuffle "
                "otherwise. If the model's settings have changed too, give --fresh"
            )
        return bool(other)

    def _changed(self, parts: list[str]) -> UserError:
        return UserError(
            f"the script has changed since its fit number {self._number} was saved in "
            f"{self._output_dir} (its {' and '.join(parts)}): "
            "undo that, or start again with --fresh"
        )


def gets_more_epochs(saved: Mapping[str, Any], arguments: Mapping[str, Any]) -> bool:
    """Whether a call that had returned would train on. Not if a callback had stopped it."""
    has_ended = saved["stage"] == Stage.RETURN and not saved["stops"]
    return bool(has_ended and arguments["epochs"] > saved["epochs"])


def _libraries(versions: Mapping[str, str]) -> str:
    return f"Keras {versions['keras']} on Python {versions['python'].rpartition('.')[0]}"


def _is_arrays(data: Any) -> bool:
    return all(x is None or hasattr(x, "shape") for x in keras.tree.flatten(data))


def portable(value: Any, root: str) -> Any:
    """Without what tells one process from another: addresses, and `root`, where its script runs."""
    if isinstance(value, dict):
        return {portable(key, root): portable(each, root) for key, each in value.items()}
    if isinstance(value, CodeType):
        return portable([value.co_code, value.co_names, value.co_consts], root)
    if isinstance(value, frozenset):
        return sorted(map(repr, value))
    if type(value) in (list, tuple):
        return type(value)(portable(each, root) for each in value)
    if isinstance(value, str) and _MARSHALLED_CODE.match(value):
        return portable(marshal.loads(base64.b64decode(value)), root)
    if isinstance(value, str):
        return re.sub(r" at 0x[0-9a-f]+", "", value.replace(root, "."))
    return value


def _digest(value: Any) -> str:
    return f"{checksums.of_value(value):x}"


def _settings_of(thing: Any) -> Any:
    if not hasattr(thing, "get_config"):
        return thing if isinstance(thing, _PRIMITIVE) else getattr(thing, "__name__", None)
    config: Any = {}
    # A model's config holds its layers', and fails for many subclasses.
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        config = {} if isinstance(thing, keras.Model) else thing.get_config()
    return [type(thing).__name__, _primitives(config)]


def _primitives(config: Any) -> Any:
    """Without what differs from one process to the next, such as Keras' numbered names."""
    if isinstance(config, dict):
        return {
            k: _primitives(v) for k, v in config.items() if k not in ("name", "shared_object_id")
        }
    if isinstance(config, list | tuple):
        return list(map(_primitives, config))
    return config if isinstance(config, _PRIMITIVE) else None
