"""Writing SavedModels into numbered folders, as TensorFlow Serving expects them."""

import os
import time
from dataclasses import KW_ONLY, dataclass

from qnd.contracts.engine import Engine, InputFn
from qnd.process import allocator, logs
from qnd.process.arguments import refusing_unknown
from qnd_api import stores


@refusing_unknown
@dataclass(frozen=True)
class FinalExporter:
    """Exports the job's result to `<model_dir>/export/<name>`."""

    name: str
    serving_input_receiver_fn: InputFn | None = None


@refusing_unknown
@dataclass(frozen=True)
class LatestExporter:
    """Exports each evaluated checkpoint to `<model_dir>/export/<name>`."""

    name: str
    serving_input_receiver_fn: InputFn | None = None
    _: KW_ONLY
    exports_to_keep: int | None = 5


def export_version(
    engine: Engine, base: str, checkpoint: str, receiver_fn: InputFn | None, keep: int | None = None
) -> str:
    from qnd.storage import files

    files.make_folder(base)
    versions = []
    for name in files.names(base):
        path, is_version = os.path.join(base, name), name.isdecimal()
        # A store cannot rename a folder, so there an unfinished one has its name already.
        if is_version and (not stores.is_url(base) or files.MODEL_GRAPH in files.names(path)):
            versions.append(int(name))
        elif name.removeprefix(files.UNFINISHED).isdecimal():
            files.remove(path)
    versions.sort()
    folder = os.path.join(base, str(max([int(time.time()), *(v + 1 for v in versions)])))
    allocator.release_freed_memory()  # An export holds the whole model, which training may not.
    # A server that watches the base must never see half a model.
    with files.replacing(folder) as unfinished:
        engine.export(unfinished, checkpoint, receiver_fn)
    for version in versions[: max(0, len(versions) + 1 - keep)] if keep else ():
        files.remove(os.path.join(base, str(version)))
    logs.say(f"exported {checkpoint} to {folder}")
    return folder
