"""Runs the user's script as `python` would, in a child of the process that delivers its files."""

import atexit
import os
import traceback
from collections.abc import Sequence

from qnd.contracts.cluster import PS, Cluster, find_cluster
from qnd.fit import ending, script_env
from qnd.fit.script import Script
from qnd.fit.settings import FitSettings
from qnd.process import exits, main_module
from qnd.process.errors import ScriptError, UsageError, UserError
from qnd_api import exit_codes, variables


def main(words: Sequence[str]) -> None:
    with exits.reported():
        script, settings, tasks = Script.parse(words), FitSettings.from_environment(), _cluster()
        # The script must find itself alone, as it is under plain `python`.
        os.environ.pop(variables.TF_CONFIG, None)
        os.environ[variables.OUTPUT_DIR] = settings.output_dir
        with script_env.applied(script.source()):
            from qnd.fit import job, parent
            from qnd.fit.trainers import task_process

        trainer = task_process.fork_trainers(tasks, script.source())
        cluster = trainer.cluster
        os.environ[variables.IS_LEADER] = str(int(cluster.is_leader))
        handover = parent.fork(trainer, settings, script)
        atexit.register(main_module.keep_for_clean_up)
        try:
            with ending.on_failure(), job.running(cluster, settings, script, handover) as workspace:
                script.run(workspace.path_of("." if script.is_module else script.name))
        except ScriptError as error:
            exits.fail(UserError(str(error)))
        except Exception as error:
            _print_scripts_traceback(error)
            place = (
                f"{error.__notes__[-1]}: " if script.cells and "__notes__" in vars(error) else ""
            )
            text = f"{place}{type(error).__name__}: {error}"
            exits.record(error=handover.workspace.with_users_paths(text))
            raise SystemExit(exit_codes.FAILURE) from None


def _cluster() -> Cluster:
    cluster = find_cluster()
    if cluster.tasks(PS) or cluster.has_evaluator or cluster.task not in cluster.trainers:
        role = "ps" if cluster.tasks(PS) else "evaluator"
        raise UsageError(
            f"a script's fit is shared among a master and workers, so the job can have no {role}: "
            "remove it, or port the script to qnd.def_run"
        )
    return cluster


def _print_scripts_traceback(error: Exception) -> None:
    """From the script's first frame on."""
    trace = error.__traceback__
    while trace and trace.tb_frame.f_globals.get("__name__") != "__main__":
        trace = trace.tb_next
    traceback.print_exception(type(error), error, trace or error.__traceback__)
