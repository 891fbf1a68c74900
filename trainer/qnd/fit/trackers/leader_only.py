"""Every task runs the whole script, and only the leader may report to a service."""

import os

import keras

from qnd.adapter import tf_writers
from qnd.fit.resume.run_record import RunRecord
from qnd.fit.trackers import mlflow_runs, mlflow_stores, wandb_runs
from qnd.storage import files

_TRACKERS = frozenset(
    {
        "aim",
        "clearml",
        "comet_ml",
        "dvclive",
        "mlflow",
        "neptune",
        "neptune_tensorflow_keras",
        "wandb",
    }
)


def leave_reporting_to_the_leader(scratch: str) -> None:
    """For a follower, before its script starts. What it reports then ends under `scratch`."""
    scratch = os.path.abspath(scratch)
    os.environ.update(
        CLEARML_OFFLINE_MODE="1",
        COMET_OFFLINE_DIRECTORY=os.path.join(scratch, "comet"),
        COMET_START_ONLINE="0",
        NEPTUNE_MODE="debug",
        WANDB_MODE="disabled",
    )
    mlflow_stores.divert(os.path.join(scratch, "mlflow"))
    # The user's own callbacks stay in a follower, and may build on Keras'.
    tf_writers.divert_reports(os.path.join(scratch, "summaries"))


def report_as_the_leader(output_dir: str, record: RunRecord | None = None) -> None:
    """For the leader, before it enters its workspace."""
    if record:
        mlflow_runs.resume_in_the_leader(record)
        wandb_runs.resume_in_the_leader(record)
    # An MLflow database would note for good that artifacts go in the overlay, which does not last.
    if local := files.on_disk(output_dir):
        folder = os.path.abspath(local)
        os.environ.setdefault("_MLFLOW_SERVER_ARTIFACT_ROOT", os.path.join(folder, "files/mlruns"))


def only_reports(callback: object) -> bool:
    """Whether a follower can do without it. Code of the user's might also steer training."""
    kind = type(callback)
    if kind in (keras.callbacks.TensorBoard, keras.callbacks.RemoteMonitor):
        return True
    # A tracker's checkpoint writes files that the script may read back.
    is_checkpoint = issubclass(kind, keras.callbacks.ModelCheckpoint)
    return kind.__module__.partition(".")[0] in _TRACKERS and not is_checkpoint
