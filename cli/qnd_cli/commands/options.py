"""Options that several verbs share."""

import os
import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from qnd_api.errors import Error

if TYPE_CHECKING:
    from qnd_client.cluster.api import Api
    from qnd_client.jobs.selection import Scope

Command = TypeVar("Command", bound=Callable[..., Any])
Decorator = Callable[[Any], Any]


def together(*decorators: Decorator) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def _remember(ctx: click.Context, option: click.Parameter, value: str | bool | None) -> None:
    # All contexts share `meta`, so these may stand before the verb or after it.
    if value not in (None, False):
        ctx.meta[str(option.name)] = value


def count_option(*flags: str, help: str, least: int = 0) -> Decorator:
    return click.option(*flags, type=click.IntRange(min=least), metavar="N", help=help)


def list_option(*flags: str, metavar: str, help: str) -> Decorator:
    return click.option(*flags, multiple=True, metavar=metavar, help=help)


_remembered = partial(click.option, expose_value=False, callback=_remember)
cluster_options = together(
    _remembered(
        "-n", "--namespace", metavar="NAME", help="The namespace. By default the context's."
    ),
    _remembered("--context", metavar="NAME", help="The kubeconfig context to use."),
    _remembered("--kubeconfig", metavar="FILE", help="By default $KUBECONFIG or ~/.kube/config."),
)
scope_options = together(
    _remembered("--local", is_flag=True, help="Only the jobs that were run on this machine."),
    cluster_options,
)

FORMATS = ("json", "yaml", "name")
output_option = click.option(
    "-o", "--output", type=click.Choice(FORMATS), help="Print in this format, for scripts."
)

FILE = click.Path(dir_okay=False, allow_dash=True, path_type=Path)
FOLDER = click.Path(file_okay=False, path_type=Path)

sweep_option = click.option("--sweep", metavar="NAME", help="Select all jobs of this sweep.")
yes_option = click.option("-y", "--yes", is_flag=True, help="Delete without asking.")


def login(ctx: click.Context | None = None) -> dict[str, Any]:
    meta = (ctx or click.get_current_context()).meta
    return {name: meta.get(name) for name in ("kubeconfig", "context", "namespace")}


def confirmer() -> Callable[[str], bool] | None:
    """None where nobody could answer."""
    return (lambda question: click.confirm(question, err=True)) if sys.stdin.isatty() else None


def connect(ctx: click.Context | None = None) -> "Api":
    from qnd_client.cluster.api import Api

    return Api(**login(ctx))


def is_local(ctx: click.Context | None = None) -> bool:
    return bool((ctx or click.get_current_context()).meta.get("local"))


def scope(ctx: click.Context | None = None) -> "Scope":
    from qnd_client.jobs.selection import Scope

    return Scope(local=is_local(ctx), **login(ctx))


def _job_names(ctx: click.Context, _: click.Parameter, start: str) -> list[str]:
    from qnd_client.jobs.selection import everything

    try:
        names = dict.fromkeys(job.name for job in everything(scope(ctx)))
    except Error:
        return []
    return [name for name in names if name.startswith(start)]


def _without_kind(ctx: click.Context, option: click.Parameter, value: Any) -> Any:
    """Takes what `-o name` prints, here or in kubectl."""
    if isinstance(value, tuple):
        return tuple(_without_kind(ctx, option, each) for each in value)
    if not value or os.path.isdir(value):
        return value
    return re.sub(r"(?i)^(tfqndjobs?|qnd)(\.[a-z.0-9]+)?/", "", value)


job_argument = click.argument("job", shell_complete=_job_names, callback=_without_kind)
_jobs_argument = click.argument(
    "jobs", metavar="[JOB...]", nargs=-1, shell_complete=_job_names, callback=_without_kind
)
jobs_or_sweep = together(_jobs_argument, sweep_option)
