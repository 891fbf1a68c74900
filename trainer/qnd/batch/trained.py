"""The trained model that a command uses: a checkpoint of its builder's, or a Keras file."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qnd.contracts.config import RunConfig
from qnd.contracts.engine import Engine
from qnd.process.errors import UserError
from qnd.runtime import startup
from qnd.storage import files, input_signature, integrity
from qnd_api.fit import FILES_FOLDER


@dataclass(frozen=True, kw_only=True)
class TrainedModel:
    engine: Engine
    checkpoint: str
    # Of the weights, since a path says nothing of what is there.
    digest: str
    # What the model was trained on, in that structure. None if that is not known.
    features: Any


def from_checkpoint(engine: Engine, checkpoint: str) -> TrainedModel:
    batch = None
    with suppress(UserError):
        batch = input_signature.read(checkpoint)
    # The index holds each value's checksum.
    index = integrity.read(checkpoint, lambda prefix: Path(f"{prefix}.index").read_bytes())
    features = batch[0] if isinstance(batch, tuple) else batch
    digest = hashlib.sha256(index).hexdigest()
    return TrainedModel(engine=engine, checkpoint=checkpoint, digest=digest, features=features)


def from_keras_file(name: str, config: RunConfig, make: Callable[[str], Any]) -> TrainedModel:
    """`name` is the one under which a script saved it. `make` gives the engine for a path."""
    folder = str(config.model_dir)
    places = (os.path.join(folder, FILES_FOLDER, name), os.path.join(folder, name), name)
    there = filter(files.exists, places[: 2 + (not files.names(folder))])
    if (path := next(there, None)) is None:
        saved = files.names(os.path.join(folder, FILES_FOLDER)) or files.names(folder)
        raise UserError(
            f"{folder} has no {name} (it has: {', '.join(sorted(saved)[:8]) or 'nothing'}): "
            "give the name that the script saved it under, and --model JOB or --model_dir"
        )
    startup.prepare(config)
    engine = make(path)
    return TrainedModel(
        engine=engine, checkpoint=path, digest=engine.digest, features=engine.features
    )
