"""Which pods keep their logs, and how their command starts the keeper."""

from collections.abc import Sequence

from qnd_api import stores
from qnd_api.job import TFQndJob
from qnd_api.launch import trainer_container, user_template
from qnd_api.supervision import is_python
from qnd_api.tasks import Role

# A job keeps its image through an upgrade, and a user's own Python may be too old for qnd.
_START = """\
import os, signal, sys
sys.path = list(filter(None, sys.path))
try:
    from qnd_api.task_logs.keeper import main
except Exception:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execvp(sys.argv[1], sys.argv[1:])
sys.exit(main(sys.argv[1:]))"""


def keeps_logs(job: TFQndJob, role: Role) -> bool:
    """It takes an output that lasts, and an image that is known to have a Python."""
    spec, ours = job.spec, job.status.default_images
    container = trainer_container(user_template(spec, role))
    is_lasting = not spec.output.ephemeral and (
        not spec.output.url or stores.is_url(spec.output.url)
    )
    if not (is_lasting and (command := container.get("command"))):
        return False
    own = {variable.get("name") for variable in container.get("env", ())}
    is_ours = container.get("image") in (None, *((ours.cpu, ours.gpu) if ours else ()))
    finds_python = "PYTHONHOME" not in own and "PATH" not in own if is_ours else spec.inject_runtime
    return finds_python or is_python(command[0])


def keeping(command: Sequence[str]) -> list[str]:
    """An injected runtime sees to it that there is a `python`."""
    return [command[0] if is_python(command[0]) else "python", "-c", _START, *command]


def is_keeper(argv: Sequence[str]) -> bool:
    return list(argv[1:3]) == ["-c", _START]
