"""One run of a job on this machine: its set-up, its loop and its last words."""

import asyncio
import contextlib
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from qnd_api import exit_codes, fit, install_packages
from qnd_api.errors import Error
from qnd_api.job import TFQndJob
from qnd_api.launch import flag_value, gpu_counts, leader_container, pip_bounds, uses_trainer
from qnd_api.spec import JobSpec
from qnd_api.status import Phase
from qnd_api.stores import downloads
from qnd_client import store_credentials
from qnd_client.console import describe_ending, warn
from qnd_client.local import machine, reaper
from qnd_client.local.control_loop import ControlLoop
from qnd_client.local.programs import LocalResources
from qnd_client.local.records import Record
from qnd_client.local.run_log import RunLog
from qnd_client.local.scratch import scratch_folder
from qnd_client.merged_log import MergedLog


class LocalRun:
    """One go at a job whose record is held. `prefix` stands before its tasks on the screen."""

    def __init__(self, record: Record, screen: MergedLog | None, prefix: str) -> None:
        self._record, self._log = record, RunLog(record, screen, prefix)
        self._has_terminal = bool(screen and not prefix)
        job = self._job = record.job.model_copy(deep=True)
        job.spec.suspend = False
        # A process cannot be left for later as a pod can.
        job.spec.run_policy.clean_pod_policy = "Running"
        if sys.platform != "linux" and job.spec.restarts_in_place:
            job.spec.run_policy.restart_in_place, job.spec.worker.min_replicas = False, None
            warn("restarts in place need Linux, so here a fault restarts all tasks")
        self.interrupted_by: int | None = None
        self._runner: ControlLoop | None = None

    @property
    def has_begun(self) -> bool:
        return self._runner is not None

    def interrupt(self, number: int) -> None:
        """From any thread. The first has the job save and stop, and the second kills it."""
        self.interrupted_by = number
        if self._runner:
            self._runner.interrupt_soon(number)

    def execute(self) -> int:
        """Returns the exit code."""
        job, gpus, settings = self._job, machine.visible_gpus(), self._record.settings
        with (
            contextlib.closing(self._log),
            scratch_folder() as scratch,
            contextlib.closing(machine.Ports()) as ports,
        ):
            here = LocalResources(
                ports=ports,
                output_dir=self._record.output,
                folders=_with_stored_data(job, settings.data, scratch),
                gpus=machine.share_gpus(job.spec, gpus),
                size_file=scratch / "size.json",
                terminal=machine.terminal() if self._has_terminal else None,
                marks=scratch,
                packages=_install(job.spec, scratch / "packages", settings.workdir),
            )
            for warning in _warnings(job, here, len(gpus)):
                self._log.say(f"warning: {warning}")
            runner = ControlLoop(job, self._record, here, self._log, scratch=scratch)

            async def run() -> None:
                runner.loop, self._runner = asyncio.get_running_loop(), runner
                if self.interrupted_by:
                    job.spec.suspend, runner.interrupted_by = True, self.interrupted_by
                await runner.run()

            asyncio.run(run())
        return self._sum_up(runner.interrupted_by)

    def _sum_up(self, interrupted_by: int | None) -> int:
        job, output = self._job, self._record.output
        if interrupted_by:
            saved = job.status.checkpoint_step
            again = f"; run it again to resume from step {saved}" if saved else ""
            self._log.show(f"stopped{again}")
            return exit_codes.SIGNAL_BASE + interrupted_by
        self._log.show(describe_ending(job.metadata.name, job.status.to_json()))
        if job.status.phase == Phase.FAILED:
            return exit_codes.FAILURE
        leader = leader_container(job.spec)
        if fit.runs_fit(leader):
            has_files = Path(output, fit.FILES_FOLDER).is_dir()
            files = f", and what the script wrote in its {fit.FILES_FOLDER}/" if has_files else ""
            self._log.show(f"output is in {output}{files}")
        elif job.spec.inject_flags:
            self._log.show(f"output is in {flag_value(leader, 'output_dir') or output}")
        return exit_codes.SUCCESS


def _with_stored_data(job: TFQndJob, folders: dict[str, str], scratch: Path) -> dict[str, str]:
    """The tasks share one copy of each URL that no folder stands in for."""
    copies = {}
    for number, mount in enumerate(job.spec.data):
        if mount.url and (path := mount.mount_path.rstrip("/")) not in folders:
            copies[path] = str(copy := scratch / f"data-{number}")
            downloads.fetch_data(store_credentials.local_client(job.spec), mount.url, copy)
    return copies | folders


def _install(spec: JobSpec, target: Path, folder: Path) -> Path | None:
    if not spec.pip:
        return None
    words = ["resolve", str(target), pip_bounds(spec), *spec.pip]
    # Without -P, the modules beside that file would hide the standard library's.
    command = [sys.executable, "-P", install_packages.__file__, *words]
    with subprocess.Popen(
        reaper.command(command),
        cwd=folder,
        stdin=subprocess.PIPE,
        stdout=sys.stderr,
        start_new_session=True,
    ) as pip:
        if pip.wait():
            raise Error(f"pip could not install {' '.join(spec.pip)}")
    return target


def _warnings(job: TFQndJob, here: LocalResources, gpus: int) -> Iterable[str]:
    spec = job.spec
    wanted = gpu_counts(spec)
    if lacking := [t.name for t in spec.tasks if wanted[t.role] and not here.gpus[t]]:
        yield f"this machine has too few GPUs, so these run on the CPU: {', '.join(lacking)}"
    own_variables = {variable.get("name") for variable in leader_container(spec).get("env", ())}
    has_chosen = (
        any(wanted.values())
        or "gpus" in spec.role(spec.leader.role).model_fields_set
        or "CUDA_VISIBLE_DEVICES" in own_variables
    )
    if gpus and not has_chosen:
        yield (
            f"this machine has {gpus} GPU{'s' * (gpus > 1)}, but the job asks for none and so runs"
            " on the CPU: give --gpus 1, or --gpus 0 to keep it so"
        )
    # The trainer closes its own port to other machines.
    if not uses_trainer(spec, leader_container(spec)) and len(spec.training_tasks) > 1:
        yield (
            "TensorFlow listens on all interfaces and runs what it is sent:"
            " use a firewall or a network that you trust"
        )
    if spec.env_from:
        yield "envFrom is not read locally: tasks get this shell's variables"
