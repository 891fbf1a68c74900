"""The checkpoints in an output folder, named as `tf.estimator` names them."""

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from qnd.contracts.config import RunConfig
from qnd.contracts.data_position import DataPosition
from qnd.process import logs
from qnd.process.errors import UserError
from qnd.storage import bucket, files, integrity
from qnd.storage.records import RecordFile
from qnd_api import checkpoint_names, fit, stores

# What is of no use without an index. Other files with a checkpoint's name are the user's.
_PART = re.compile(
    r"model\.ckpt-([0-9]+)\.(?:data-[0-9]+-of-[0-9]+|requested|offered)|place-([0-9]+)\.json"
)
_UNFINISHED = re.compile(rf"{files.UNFINISHED}model\..*|model\.ckpt-[0-9]+\..*\.tempstate[0-9]+")
_MAX_NAMED = 4
_DAMAGED = ".damaged"


@dataclass(frozen=True)
class Checkpoints:
    folder: str
    keep: int | None = None
    keep_every_hours: float | None = None

    @classmethod
    def of(cls, config: RunConfig) -> "Checkpoints":
        hours = config.keep_checkpoint_every_n_hours
        return cls(str(config.model_dir), config.keep_checkpoint_max, hours)

    def path(self, step: int) -> str:
        return os.path.join(self.folder, f"model.ckpt-{step}")

    def steps(self) -> list[int]:
        """Oldest first. A checkpoint counts once its index has its name, which is the commit."""
        return checkpoint_names.steps_among(files.names(self.folder))

    def latest(self) -> str | None:
        steps = self.steps()
        return self.path(steps[-1]) if steps else None

    def newest_whole_step(self) -> int | None:
        return next((step for step in reversed(self.steps()) if not self.find_damage(step)), None)

    def to_use(self) -> str:
        """The checkpoint to evaluate, infer or export with. It changes nothing in the folder."""
        step = self.newest_whole_step()
        if step is None:
            raise UserError(f"{self.folder} holds no whole checkpoint: {self._way_to_one()}")
        if step != self.steps()[-1]:
            logs.warn(f"using {self.path(step)}, since the newer checkpoints are damaged")
        return self.path(step)

    def _way_to_one(self) -> str:
        if not files.names(os.path.join(self.folder, fit.STATE_FOLDER)):
            return "train first"
        saved = files.names(os.path.join(self.folder, fit.FILES_FOLDER))
        models = sorted(name for name in saved if name.endswith((".keras", ".h5")))
        return (
            "it is a --fit job's output, so in place of the model give the name under which "
            f'the script has saved it, such as "{next(iter(models), "model.keras")}"'
        )

    def whole(self, step: int) -> str:
        """That step's checkpoint, and no other in its place."""
        if step not in (steps := self.steps()):
            kept = ", ".join(map(str, steps))
            advice = f"give --checkpoint one of {kept}" if steps else self._way_to_one()
            raise UserError(f"{self.folder} holds no checkpoint of step {step}: {advice}")
        if cause := self.find_damage(step):
            raise UserError(
                f"{self.path(step)} is damaged ({cause}): "
                "restore it, or pick another with --checkpoint"
            )
        return self.path(step)

    def take_over(self) -> None:
        """For a new leader, before it looks: no commit that is under way can land any more."""
        if stores.is_url(self.folder):
            bucket.change(self.folder)

    def sweep(self) -> list[str]:
        """Remove what is left of saves and removals that did not finish, and return its names."""
        names = files.names(self.folder)

        def is_orphan(name: str) -> bool:
            part = _PART.fullmatch(name)
            return part is not None and f"model.ckpt-{part[1] or part[2]}.index" not in names

        left = [name for name in names if _UNFINISHED.fullmatch(name) or is_orphan(name)]
        for name in left:
            files.remove(os.path.join(self.folder, name))
        return left

    def note_position(self, step: int, position: DataPosition | None) -> None:
        if position:
            _position_file(step).write(self.folder, position.encode())
        else:
            files.remove(_position_file(step).path(self.folder))

    def tidy(self, *, spare: Collection[int | None] = ()) -> None:
        """After a save: update the state file that other tools read, and drop old checkpoints."""
        steps = self.steps()
        kept = {*(steps[-self.keep :] if self.keep else steps), *self._milestones(steps), *spare}
        self._write_state([step for step in steps if step in kept])
        for step in steps:
            if step not in kept:
                self.remove(step)

    def _milestones(self, steps: list[int]) -> Iterator[int]:
        due = 0.0
        for step in steps if self.keep_every_hours else ():
            saved_at = files.modified_at(f"{self.path(step)}.index")
            if saved_at >= due:
                due = saved_at + 3600 * (self.keep_every_hours or 0)
                yield step

    def remove(self, step: int) -> None:
        for path in self._files(step):
            files.remove(path)

    def to_resume_from(self) -> str | None:
        """The newest whole checkpoint. Says which it is, and what was wrong with any newer."""
        damaged: dict[int, str] = {}
        whole = None
        for step in reversed(self.steps()):
            if not (cause := self.find_damage(step)):
                whole = step
                break
            damaged[step] = cause
        if whole is None and (damaged or checkpoint_names.STATE in files.names(self.folder)):
            why = "; ".join(f"model.ckpt-{step}: {why}" for step, why in damaged.items())
            raise UserError(
                f"{self.folder} was trained in, but holds no whole checkpoint "
                f"({why or 'it has a checkpoint state file and no model.ckpt-N.index'}): "
                "restore one, or empty the folder to start from step 0"
            )
        for step, why in damaged.items():
            logs.warn(f"{self.path(step)} is damaged ({why}): renaming it to *{_DAMAGED}")
            for path in self._files(step):
                files.rename(path, os.path.basename(path) + _DAMAGED)
        for name in self.sweep():
            logs.warn(f"removed {name}, which was left from a save that did not finish")
        if whole is None:
            logs.say(f"{self.folder} holds no checkpoint: starting from step 0")
            return None
        self._write_state(self.steps())
        logs.say(f"resuming from {self.path(whole)}")
        return self.path(whole)

    def find_damage(self, step: int) -> str | None:
        return integrity.find_damage(self.path(step))

    def _write_state(self, kept: list[int]) -> None:
        path = os.path.join(self.folder, checkpoint_names.STATE)
        files.replace_text(path, checkpoint_names.state_text(kept))

    def _files(self, step: int) -> list[str]:
        """The index first, so that a checkpoint that is half gone never looks whole."""
        prefix = f"model.ckpt-{step}.", _position_file(step).name
        own = [
            n for n in files.names(self.folder) if n.startswith(prefix) and not n.endswith(_DAMAGED)
        ]
        own.sort(key=lambda name: not name.endswith(".index"))
        return [os.path.join(self.folder, name) for name in own]


def step_of(checkpoint: str) -> int | None:
    return next(iter(checkpoint_names.steps_among([f"{os.path.basename(checkpoint)}.index"])), None)


def position_of(checkpoint: str) -> DataPosition | None:
    """Where in the data it was saved, if that is known."""
    record = _position_file(step_of(checkpoint)).read(os.path.dirname(checkpoint))
    return DataPosition.decode(record) if record else None


def _position_file(step: int | None) -> RecordFile:
    return RecordFile(f"place-{step}.json")


def shapes_in(checkpoint: str) -> dict[str, list[int]]:
    return dict(integrity.read(checkpoint, tf.train.list_variables))


def value_of(checkpoint: str, name: str) -> Any:
    return integrity.read(checkpoint, lambda prefix: tf.train.load_variable(prefix, name))


def report_fresh(names: Sequence[str]) -> None:
    """Of an optimizer's variables that are new since the checkpoint."""
    if names:
        logs.say(f"the checkpoint lacks {logs.listed(names, _MAX_NAMED)}, which start fresh")


def check_fit(checkpoint: str, shapes: Mapping[str, Any]) -> None:
    """Raise unless the checkpoint has a value of the right shape for each of these variables."""
    saved = shapes_in(checkpoint)
    for name, shape in shapes.items():
        if name not in saved or not tf.TensorShape(shape).is_compatible_with(saved[name]):
            raise UserError(
                f"{checkpoint} does not fit the model, whose {name} has shape {shape} and is "
                f"{saved.get(name, 'missing')} there: use another output folder"
            ) from None
