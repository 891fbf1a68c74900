"""The checkpoints in an output folder, named as `tf.estimator` names them."""

import os
import re
from dataclasses import dataclass

import tensorflow as tf

from qnd.errors import UserError

_INDEX = re.compile(r"model\.ckpt-([0-9]+)\.index")


@dataclass(frozen=True)
class Checkpoints:
    folder: str
    keep: int | None = None

    def prepare(self) -> None:
        """Find out now, and not at the first save, that the folder cannot be written."""
        probe = os.path.join(self.folder, ".qnd-write-test")
        try:
            tf.io.gfile.makedirs(self.folder)
            with tf.io.gfile.GFile(probe, "w") as file:
                file.write("")
            tf.io.gfile.remove(probe)
        except tf.errors.OpError as error:
            raise UserError(f"cannot write to the output folder: {error.message}") from None

    def path(self, step: int) -> str:
        return os.path.join(self.folder, f"model.ckpt-{step}")

    def steps(self) -> list[int]:
        """Oldest first. TensorFlow writes a checkpoint's index last, so it marks a whole one."""
        names = tf.io.gfile.listdir(self.folder) if tf.io.gfile.isdir(self.folder) else []
        return sorted(int(match[1]) for name in names if (match := _INDEX.fullmatch(name)))

    def latest(self) -> str | None:
        steps = self.steps()
        return self.path(steps[-1]) if steps else None

    def tidy(self) -> None:
        """After a save: update the state file that other tools read, and drop old checkpoints."""
        steps = self.steps()
        kept = steps[-self.keep :] if self.keep else steps
        # Relative names, so that the folder can be moved.
        lines = [f'model_checkpoint_path: "model.ckpt-{kept[-1]}"\n']
        lines += [f'all_model_checkpoint_paths: "model.ckpt-{step}"\n' for step in kept]
        state = os.path.join(self.folder, "checkpoint")
        with tf.io.gfile.GFile(f"{state}.tmp", "w") as file:
            file.write("".join(lines))
        tf.io.gfile.rename(f"{state}.tmp", state, overwrite=True)
        names = tf.io.gfile.listdir(self.folder)
        for step in steps[: -len(kept)]:
            # The index goes first, so that a half-deleted checkpoint never looks whole.
            old = [name for name in names if name.startswith(f"model.ckpt-{step}.")]
            for name in sorted(old, key=lambda name: not name.endswith(".index")):
                tf.io.gfile.remove(os.path.join(self.folder, name))
