"""The `qnd` command, which is also `kubectl qnd`.

Command modules import what is slow inside their functions, so that `--help` is quick.
"""

import io
import signal
import sys
from pathlib import Path
from typing import Any

import click

from qnd_api import exit_codes
from qnd_api.errors import Error
from qnd_cli.commands import control, files, launch, monitoring, offline, options


def _leave(number: int, _: object) -> None:
    # As an exception, a signal lets helper pods and half-written files be removed.
    sys.exit(exit_codes.SIGNAL_BASE + number)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        # Windows has no SIGHUP.
        for number in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
            if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                signal.signal(number, _leave)
        try:
            return super().invoke(ctx)
        except Error as error:
            shown = click.ClickException(error.message)
            vars(shown)["exit_code"] = error.exit_code
            raise shown from None
        except KeyboardInterrupt:
            ctx.exit(exit_codes.SIGNAL_BASE + signal.SIGINT)


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    commands=[
        *(offline.init, launch.run, launch.submit),
        *(monitoring.list_jobs, monitoring.status, monitoring.logs, monitoring.wait),
        *(monitoring.board, monitoring.compare, monitoring.execute, monitoring.doctor),
        *(control.suspend, control.resume, control.scale, control.delete),
        *(files.push, files.pull, files.list_files, files.remove),
        *(offline.validate, offline.convert, offline.completion),
    ],
)
@options.cluster_options
@click.version_option(package_name="tfqnd")
def qnd() -> None:
    """Train TensorFlow models on Kubernetes, or as processes on this machine.

    Exit codes: 0 done, 1 the job failed, 2 a mistake or no cluster, 3 timed out, 130 Ctrl-C.
    """


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Logs and file names may hold what the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    qnd(prog_name="kubectl qnd" if Path(sys.argv[0]).stem == "kubectl-qnd" else "qnd")
