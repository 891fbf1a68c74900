"""Writes predictions as JSON Lines, a part for each input file.

A part takes its name only once it is whole, and one that has its name is never made again.
"""

import dataclasses
import hashlib
import itertools
import json
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from typing import IO, Any

from qnd.batch import keys
from qnd.batch.trained import TrainedModel
from qnd.contracts.cluster import Cluster
from qnd.distributed import work_queue
from qnd.inputs.bad_files import naming_bad_files
from qnd.inputs.source_fn import SourceFn
from qnd.process import exits, logs, supervisor_link
from qnd.process.errors import UserError
from qnd.runtime.predictions import each_example, to_json
from qnd.storage import files, origin, output_folder
from qnd.storage.records import RecordFile
from qnd_api.progress import ProgressLine

_RECORD, _WHOLE = RecordFile(".qnd-predictions.json"), "_SUCCESS"


def infer(
    model: TrainedModel, source: SourceFn, cluster: Cluster, folder: str, key: str | None
) -> None:
    parts = _parts(source)
    sizes: Sequence[int | None] = source.sizes or [None] * len(parts)
    inputs = dict(zip(parts, sizes, strict=True))
    record = {"model": model.digest, "key": key, "inputs": inputs}
    identity = hashlib.sha256(json.dumps(record).encode()).hexdigest()
    split = keys.splitter(key, model.features)

    def do(number: int, out: IO[bytes]) -> None:
        own = dataclasses.replace(source, files=source.files and [source.files[number]])
        rows = itertools.count()
        with naming_bad_files(own):
            for given, batch in model.engine.predict(own, model.checkpoint, split=split):
                supervisor_link.note_step()
                for own_key, prediction in each_example((given, batch)):
                    line = {"key": next(rows) if key is None else own_key, "prediction": prediction}
                    out.write(f"{json.dumps(to_json(line))}\n".encode())

    if not cluster.is_leader:
        work_queue.follow(cluster, identity, do)
        return
    with output_folder.claimed(folder):
        done = _begin(folder, record)
        origin.record(folder, cluster)
        _report(len(done), len(parts))

        def keep(number: int, result: IO[bytes]) -> None:
            with files.created(os.path.join(folder, parts[number])) as file:
                shutil.copyfileobj(result, file)
                file.flush()
                with suppress(AttributeError):  # Or a node's crash could leave it short.
                    os.fsync(file.fileno())
            done.add(parts[number])
            _report(len(done), len(parts))

        left = [number for number, part in enumerate(parts) if part not in done]
        work_queue.lead(cluster, identity, left, do, keep)
        files.replace_text(os.path.join(folder, _WHOLE), "")
    logs.say(f"the predictions of {model.checkpoint} are in {folder}")


def _parts(source: SourceFn) -> list[str]:
    """Named as their files are, under the folder that those share."""
    if not source.files:
        return ["predictions.jsonl"]
    places = (n.replace("://", "/") if "://" in n else os.path.abspath(n) for n in source.files)
    paths = [os.path.join("/", place) for place in places]
    common = os.path.commonpath([os.path.dirname(path) for path in paths])
    parts = [f"{os.path.relpath(path, common)}.jsonl" for path in paths]
    if len(set(parts)) < len(parts):
        raise UserError("--infer_file names a file twice, by two paths: give one")
    return parts


def _begin(folder: str, record: dict[str, Any]) -> set[str]:
    """The parts that an earlier attempt has finished."""
    parts = record["inputs"]
    inner = {os.path.dirname(part) for part in parts}
    there = {os.path.join(f, name) for f in inner for name in files.names(os.path.join(folder, f))}
    done, before = there & set(parts), _RECORD.read(folder)
    if before:
        changed = [what for what in ("model", "key") if before[what] != record[what]]
        changed += ["input"] * (not before["inputs"].items() <= parts.items())
        olds = (os.path.join(folder, part) for part in before["inputs"])
        if changed and any(map(files.exists, olds)):
            raise UserError(
                f"{folder} holds predictions of another {changed[0]}: "
                "give another --predictions_dir, or submit with --fresh"
            )
    elif done:
        raise UserError(f"{folder} holds {min(done)} already: give another --predictions_dir")
    files.remove(os.path.join(folder, _WHOLE))
    _RECORD.write(folder, record)
    if done:
        logs.say(f"{len(done)} of {len(parts)} files were done before")
    return done


def _report(done: int, total: int) -> None:
    """A file is a step, and one that is done is as safe as a checkpoint."""
    exits.record(step=done, steps=total, checkpoint=done)
    logs.line(
        ProgressLine(step=done, steps=total, checkpoint=done, crashes=supervisor_link.crashes())
    )
