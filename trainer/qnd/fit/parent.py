"""The process that outlives the script. It holds the output, and delivers the script's files.

So it does not matter how the script ends, or what its threads and exit handlers write afterwards.
"""

import functools
import os
import shutil
import signal
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from qnd.fit import ending, follower_output
from qnd.fit.resume.run_record import RunRecord
from qnd.fit.script import Script
from qnd.fit.script_process import ScriptProcess
from qnd.fit.settings import FitSettings
from qnd.fit.trainers.trainer import Trainer
from qnd.fit.workdir.workspace import Workspace
from qnd.process import children, logs, supervisor_link
from qnd.storage import fence, files, origin, output_folder
from qnd_api import exit_codes, variables
from qnd_api.fit import FAILED_FOLDER, FILES_FOLDER

# These end a script that a restart will run again. Any other signal is a crash of its own.
_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


@dataclass(frozen=True)
class Handover:
    """What the script's process gets from its parent."""

    trainer: Trainer
    scratch: Path
    workspace: Workspace
    # The leader's.
    run: RunRecord | None


def fork(trainer: Trainer, settings: FitSettings, script: Script) -> Handover:
    """Returns only in the child, once that may run the script."""
    cluster, folder = trainer.cluster, supervisor_link.new_folder()
    scratch, output = Path(folder), settings.output_dir
    workspace = Workspace(output if cluster.is_leader else None, folder)
    # A client of a store does not survive a fork, so nothing has looked at the output yet.
    if (process := ScriptProcess()).pid:
        if trainer.listener:
            trainer.listener.close()
        _exit_as(_outlive(process, trainer, settings, script, workspace), process.stopped_by)
    ending.begin(scratch)
    with ending.on_failure():
        fence.share(output, process.await_start())
        os.environ[variables.SCRATCH] = folder
        if not (cluster.is_leader or settings.shows_all_output):
            follower_output.hold_back(scratch, says_so=trainer.number == 0)
        run = RunRecord(settings, script) if cluster.is_leader else None
        return Handover(trainer, scratch, workspace, run)


def _outlive(
    process: ScriptProcess,
    trainer: Trainer,
    settings: FitSettings,
    script: Script,
    workspace: Workspace,
) -> int:
    cluster, output, scratch = trainer.cluster, settings.output_dir, Path(workspace.scratch)
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        stack.callback(process.kill)
        if cluster.is_leader:
            stack.enter_context(output_folder.claimed(output))
            RunRecord(settings, script).check()
            origin.record(output, trainer.tasks, [script.name, *script.arguments])
        code = process.run(fence.name_in(output), functools.partial(ending.tell_of_stop, scratch))
        was_ended = code == exit_codes.TRANSIENT or -code in _FROM_OUTSIDE or process.stopped_by
        is_own_end = not (was_ended or ending.was_cut_short(scratch))
        if cluster.is_leader and is_own_end:
            _deliver(workspace, settings, script, code)
        # The kernel kills so when memory runs out, and the last lines may say why.
        elif code and (is_own_end or (code == -signal.SIGKILL and not process.stopped_by)):
            follower_output.show(scratch)
    return code


def _deliver(workspace: Workspace, settings: FitSettings, script: Script, code: int) -> None:
    output, publisher = settings.output_dir, workspace.publisher
    publisher.take_over()
    workspace.deliver_strays()
    # A crash may have cut a file short, and a run that has saved nothing must not undo a good one.
    is_spoilt = code < 0 or (
        code and not publisher.has_published and files.names(os.path.join(output, FILES_FOLDER))
    )
    if not is_spoilt:
        publisher.publish(workspace.changes(), is_last=True)
    elif publisher.set_aside(workspace.changes()):
        failed = os.path.join(output, FAILED_FOLDER)
        logs.say(f"the script has failed, so its files are in {failed}")
    if not code:
        RunRecord(settings, script).note_finished()


def _exit_as(code: int, stopped_by: int | None) -> NoReturn:
    """The child has written the result."""
    if stopped_by and code in (exit_codes.SUCCESS, -signal.SIGKILL, -signal.SIGTERM):
        code = exit_codes.SIGNAL_BASE + stopped_by
    children.exit_as(code)
