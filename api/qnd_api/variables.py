"""Environment variables through which the operator and `qnd run` inform the trainer."""

from collections.abc import Mapping

TF_CONFIG = "TF_CONFIG"
# The file for the task's `Result`. In a pod it becomes the container's termination message.
RESULT_FILE = "QND_RESULT_FILE"
# Set when the job has an evaluator, which TF_CONFIG's cluster does not list.
HAS_EVALUATOR = "QND_HAS_EVALUATOR"
# The job's output folder.
OUTPUT_DIR = "QND_OUTPUT_DIR"
# "1" in the leader and "0" in every other task.
IS_LEADER = "QND_IS_LEADER"
# How many GPUs the task asked for. Unset when it asked for none.
GPUS = "QND_GPUS"
# The same for all tasks of one attempt, and different for every other attempt and job.
ATTEMPT_ID = "QND_ATTEMPT_ID"
# What the job's tasks prove to each other when they connect.
SECRET = "QND_SECRET"
# How many trainers a `--fit` task runs. By default one for each of its GPUs.
TRAINERS = "QND_TRAINERS"
# "1" in all tasks if any may run several. They then tell each other their trainers' ports.
SEVERAL_TRAINERS = "QND_SEVERAL_TRAINERS"
# For the leader: JSON of what the job knows of its origin.
ORIGIN = "QND_ORIGIN"
# JSON of what a task needs to report its usage: its name, its requests and the leader's address.
METER = "QND_METER"
# A file with JSON of the packages that `spec.pip` has installed.
REQUIREMENTS = "QND_REQUIREMENTS"
# The output of the job whose model this one uses.
MODEL_DIR = "QND_MODEL_DIR"
# The most that a task keeps on its disk of the input in a store, such as 10Gi.
CACHE_SIZE = "QND_CACHE_SIZE"
# Lets `qnd.fit` go on from a run that has finished, or whose script has changed since.
RESUME = "QND_RESUME"
# JSON of the values that `--set` and a sweep have given the program.
SET = "QND_SET"
# For a `--fit` script that sets no seed. The jobs of one sweep have the same.
SEED = "QND_SEED"
# Where a task makes its temporary folders, so that whoever has started it can remove them.
SCRATCH = "QND_SCRATCH"

# Under `qnd run`: the path of that command's input, and the folder of `run_marks`.
TERMINAL = "QND_TERMINAL"
RUN_FOLDER = "QND_RUN_FOLDER"

# For the keeper of a pod's log: JSON of whose it is and where it goes, and the pod's UID.
LOGS = "QND_LOGS"
POD_UID = "QND_POD_UID"

# For the supervisor of a task that restarts in place.
# How many workers are enough. Set only with `worker.minReplicas`.
MIN_WORKERS = "QND_MIN_WORKERS"
# For the leader: a file with the job's present `workers` and `min_workers`, as JSON.
SIZE_FILE = "QND_SIZE_FILE"
# Higher in a pod than in any that had its task before.
GENERATION = "QND_GENERATION"
# The descriptor of a fork server that the supervisors on one machine share.
FORK_SERVER = "QND_FORK_SERVER"
# A trainer's supervisor keeps its files here. For a supervisor, it is where to make that folder.
HOST_FOLDER = "QND_HOST_FOLDER"
# From the supervisor to its trainer: how many trainers have crashed so far.
CRASHES = "QND_CRASHES"


def attempt_id(job_uid: str | None, attempt: int) -> str:
    return f"{job_uid}-{attempt}"


def standing(environment: Mapping[str, str]) -> tuple[str, int, int]:
    """A task's job, attempt and generation. Those of its successor compare higher."""
    job, _, attempt = environment.get(ATTEMPT_ID, "").rpartition("-")
    numbers = (attempt, environment.get(GENERATION, ""))
    first, second = (int(text) if text.isdecimal() else 0 for text in numbers)
    return job, first, second
