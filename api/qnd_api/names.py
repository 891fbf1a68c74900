"""The names under which jobs and their parts appear in Kubernetes."""

GROUP = "tfqnd.dev"
VERSION = "v1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "TFQndJob"
PLURAL = "tfqndjobs"

JOB_LABEL = f"{GROUP}/job"
ROLE_LABEL = f"{GROUP}/role"
INDEX_LABEL = f"{GROUP}/index"
ATTEMPT_LABEL = f"{GROUP}/attempt"
LEADER_LABEL = f"{GROUP}/leader"
SWEEP_LABEL = f"{GROUP}/sweep"
# JSON that the leader adds to its output's record: the code's digest and commit, and so on.
ORIGIN_ANNOTATION = f"{GROUP}/origin"
# On a job that was given --resume or --replace.
RESUME_ANNOTATION = f"{GROUP}/resume"
# Those of a job that reach its tasks.
ANNOTATIONS = (ORIGIN_ANNOTATION, RESUME_ANNOTATION)
# On a job that runs as processes: its output's folder or URL.
LOCAL_ANNOTATION = f"{GROUP}/local-output"
# On a pod: JSON of the job's resolved requirements. It is empty until they are known.
REQUIREMENTS_ANNOTATION = f"{GROUP}/requirements"

# On the leader's pod: JSON of the number of workers, which may change while it runs.
SIZE_ANNOTATION = f"{GROUP}/size"

CONTAINER = "trainer"
RESOLVE_CONTAINER = "qnd-resolve"
TASK_PORT = 2222
# Where the leader takes the logs of tasks that do not mount the output.
LOG_PORT = 2221
TENSORBOARD_PORT = 6006
OUTPUT_PATH = "/output"
MODEL_PATH = "/model"
CODE_PATH = "/workspace"
# The key in `spec.code`'s ConfigMap that holds a packed folder.
CODE_ARCHIVE = "code.tar.gz"
# In the output of a job that runs as processes: the job itself.
RECORD_FOLDER = ".qnd-job"


def output_claim(job: str) -> str:
    return f"{job}-output"


def secret(job: str, uid: str) -> str:
    """With a part of the UID, so that a job never gets that of an earlier one of its name."""
    return f"{job}-{uid[:8]}"


def tensorboard(job: str) -> str:
    return f"{job}-tensorboard"
