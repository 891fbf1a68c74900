"""Turns a task's container into a local command and environment, as a kubelet would."""

import dataclasses
import os
import secrets
import sys
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from qnd_api import debugger, install_packages, names, supervision, variables
from qnd_api.errors import Error
from qnd_api.fork_server import ForkServer
from qnd_api.job import TFQndJob
from qnd_api.launch import (
    Launcher,
    expand,
    trainer_container,
    user_template,
    uses_trainer,
    with_assignments,
)
from qnd_api.model import Json
from qnd_api.tasks import TaskId
from qnd_client.local import reaper
from qnd_client.local.machine import Ports, relocate

# As for pods.
GRACE_SECONDS = 30
LEADER_GRACE_SECONDS = 60


@dataclass(frozen=True, kw_only=True)
class Program:
    argv: list[str]
    env: dict[str, str]
    grace: timedelta
    descriptors: tuple[int, ...] = ()


@dataclass(frozen=True, kw_only=True)
class LocalResources:
    ports: Ports
    output_dir: str
    folders: dict[str, str]
    gpus: dict[TaskId, list[str]]
    packages: Path | None
    # Where the leader finds the number of workers.
    size_file: Path
    # For `breakpoint()`.
    terminal: str | None
    marks: Path
    secret: str = dataclasses.field(default_factory=lambda: secrets.token_hex(32), repr=False)


def program_of(job: TFQndJob, task: TaskId, here: LocalResources, *, result_file: Path) -> Program:
    pod = user_template(job.spec, task.role)
    container = trainer_container(pod)
    if "command" not in container:
        raise Error("`qnd run` uses no image, so the job needs a spec.command")
    launcher = Launcher(job, address_of=here.ports.address_of, output_dir=here.output_dir)
    completed = launcher.complete(container, task, result_file=str(result_file))
    container = with_assignments(job, container, task.role)
    folders = here.folders | {names.OUTPUT_PATH: here.output_dir}

    # Only the user's words name a pod's paths. Ours are this machine's already.
    own: dict[str, str] = {}
    for variable in completed["env"]:
        if (value := _value_of(variable, job, task, own)) is not None:
            is_users = variable in container.get("env", ())
            own[variable["name"]] = relocate(value, folders) if is_users else value
    words = [*completed["command"], *container.get("args", ())]
    flags = completed["args"][len(container.get("args", ())) :]
    argv = [relocate(expand(word, own), folders) for word in words]
    argv += [expand(flag, own) for flag in flags]

    env = _inherited() | {"CUDA_VISIBLE_DEVICES": ",".join(here.gpus[task])} | own
    env[variables.SECRET] = here.secret
    env.setdefault("PYTHONBREAKPOINT", debugger.HOOK)
    env[variables.RUN_FOLDER] = str(here.marks)
    env.pop(variables.TERMINAL, None)
    if here.terminal:
        env[variables.TERMINAL] = here.terminal
    if job.spec.resizes_in_place:
        env[variables.SIZE_FILE] = str(here.size_file)
    if uses_trainer(job.spec, container):
        # The trainer sets this too, but a script may import TensorFlow first.
        env.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    if not here.gpus[task]:
        env.pop(variables.GPUS, None)
    if here.packages:
        paths = [env.get("PYTHONPATH"), str(here.packages / install_packages.SITE)]
        env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        env[variables.REQUIREMENTS] = str(here.packages / install_packages.LIST)
    default_grace = LEADER_GRACE_SECONDS if task == job.spec.leader else GRACE_SECONDS
    grace = pod["spec"].get("terminationGracePeriodSeconds", default_grace)
    return Program(argv=argv, env=env, grace=timedelta(seconds=grace))


def _inherited() -> dict[str, str]:
    stale = (variables.TF_CONFIG, variables.HAS_EVALUATOR, variables.GPUS, variables.MIN_WORKERS)
    env = {name: value for name, value in os.environ.items() if name not in stale}
    # `python` should be the one that has qnd, even if its environment was never activated.
    env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), env.get("PATH", os.defpath)])
    return env | {"PYTHONUNBUFFERED": "1"}


def _value_of(variable: Json, job: TFQndJob, task: TaskId, earlier: dict[str, str]) -> str | None:
    name, source = variable["name"], variable.get("valueFrom")
    if source is None:
        return expand(variable.get("value", ""), earlier)
    fields = {
        "metadata.name": job.pod_name(task.name),
        "metadata.namespace": job.metadata.namespace,
    }
    value = fields.get(source.get("fieldRef", {}).get("fieldPath"), os.environ.get(name))
    if value is None and not any(selector.get("optional") for selector in source.values()):
        raise Error(f"in a pod, {name} comes from the cluster: export {name} to run locally")
    return value


class ForkServers:
    """Let the supervisors fork their trainers from one import of TensorFlow.

    There is one for each environment, since tasks may differ in their GPUs or in their variables.
    """

    def __init__(self, *, scratch: Path, folder: Path) -> None:
        self._scratch, self._folder = scratch, folder
        self._servers: dict[frozenset[tuple[str, str]], ForkServer] = {}

    def serve(self, program: Program) -> Program:
        if not supervision.is_supervised(program.argv):
            return dataclasses.replace(
                program, env=program.env | {variables.SCRATCH: str(self._scratch)}
            )
        env = {
            name: value
            for name, value in supervision.environment(program.argv, program.env).items()
            if name != variables.TF_CONFIG and not name.startswith("QND_")
        }
        if (key := frozenset(env.items())) not in self._servers:
            self._servers[key] = ForkServer.start(env, cwd=self._folder, under=reaper.command)
        descriptor = self._servers[key].fileno()
        told = {variables.FORK_SERVER: str(descriptor), variables.HOST_FOLDER: str(self._scratch)}
        return dataclasses.replace(program, env=program.env | told, descriptors=(descriptor,))

    def close(self) -> None:
        for server in self._servers.values():
            server.close()
