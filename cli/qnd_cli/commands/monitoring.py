"""Verbs that look at jobs."""

from typing import Any

import click

from qnd_api.errors import Error
from qnd_cli.commands.options import (
    cluster_options,
    connect,
    count_option,
    job_argument,
    jobs_or_sweep,
    output_option,
    scope,
    scope_options,
    sweep_option,
)
from qnd_client.durations import parse_duration


@click.command("list")
@click.option(
    "-A", "--all-namespaces", is_flag=True, help="List the jobs of every namespace and folder."
)
@sweep_option
@output_option
@scope_options
def list_jobs(all_namespaces: bool, sweep: str | None, output: str | None) -> None:
    """List the jobs on the cluster, and those that were run in this folder."""
    from qnd_cli import display
    from qnd_client.jobs.selection import everything

    found = everything(where := scope(), sweep, everywhere=all_namespaces)
    jobs = [job.last_seen() for job in found]
    if output:
        display.print_objects(jobs, output, as_list=True)
    elif jobs:
        display.print_table(jobs, with_namespace=all_namespaces)
    else:
        is_bounded = not (all_namespaces or where.is_local or where.here)
        click.echo(
            f"no jobs in namespace {where.api.namespace}" if is_bounded else "no jobs", err=True
        )


@click.command()
@job_argument
@output_option
@scope_options
def status(job: str, output: str | None) -> None:
    """Show a job's progress, its tasks and its last failure."""
    from qnd_cli import display
    from qnd_client.jobs.selection import select_one

    found = select_one(scope(), job).last_seen()
    if output:
        display.print_objects([found], output)
    else:
        display.print_status(found)


@click.command()
@job_argument
@click.option("-f", "--follow", is_flag=True, help="Go on, across restarts, until the job ends.")
@click.option(
    "--role",
    "roles",
    multiple=True,
    type=click.Choice(["master", "worker", "ps", "evaluator"]),
    help="Show only the tasks of this role.",
)
@count_option("--tail", help="Begin with each task's last N lines.")
@scope_options
def logs(job: str, follow: bool, roles: tuple[str, ...], tail: int | None) -> None:
    """Print the tasks' logs, merged, also after their pods or the job are gone."""
    from qnd_client.cluster import waiting
    from qnd_client.jobs import leftovers
    from qnd_client.jobs.selection import NoSuchJobError, select_one

    try:
        found = select_one(where := scope(), job)
    except NoSuchJobError as error:
        click.echo(leftovers.logs(where, job, error, role=roles, tail=tail), nl=False)
        return
    if follow:
        found.follow(role=roles, tail=tail)
        raise SystemExit(waiting.exit_code([found.last_seen()]))
    found.print_logs(role=roles, tail=tail)


@click.command()
@jobs_or_sweep
@click.option(
    "--timeout",
    type=parse_duration,
    metavar="TIME",
    help="Exit 3 after this long, such as 90s or 2h.",
)
@scope_options
def wait(jobs: tuple[str, ...], sweep: str | None, timeout: float | None) -> None:
    """Wait for jobs to end. Exits 0 if all succeeded, else 1."""
    from qnd_client import console
    from qnd_client.cluster import waiting
    from qnd_client.jobs import groups
    from qnd_client.jobs.selection import select

    ended = groups.wait(select(scope(), jobs, sweep), timeout)
    for job in ended:
        click.echo(console.describe_ending(job["metadata"]["name"], job["status"]))
    raise SystemExit(waiting.exit_code(ended))


@click.command()
@jobs_or_sweep
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    help="The local port. By default 6006, or any free one.",
)
@click.option("--no-browser", is_flag=True, help="Only print the address.")
@scope_options
def board(jobs: tuple[str, ...], sweep: str | None, port: int | None, no_browser: bool) -> None:
    """Open one TensorBoard for a job, or for several."""
    from qnd_client.jobs.board import show
    from qnd_client.jobs.selection import select

    show(select(scope(), jobs, sweep), port=port, opens_browser=not no_browser)


@click.command()
@jobs_or_sweep
@click.option("--by", metavar="METRIC", help="Put the best by this metric first.")
@click.option(
    "--mode",
    type=click.Choice(["min", "max"]),
    help="Which end is best. By default min for a loss or an error, else max.",
)
@click.option(
    "--plot/--no-plot",
    default=None,
    help="Plot the metric against each value that differs. On for a sweep with a --goal.",
)
@click.option(
    "-o", "--output", type=click.Choice(["json", "name"]), help="Print in this format, for scripts."
)
@scope_options
def compare(jobs: tuple[str, ...], sweep: str | None, **options: Any) -> None:
    """Show the values in which jobs differ, and their results."""
    from qnd_cli import display
    from qnd_client.jobs.selection import select

    display.print_comparison([job.manifest() for job in select(scope(), jobs, sweep)], **options)


@click.command("exec")
@job_argument
@click.argument("command", metavar="[-- COMMAND...]", nargs=-1, type=click.UNPROCESSED)
@click.option("--task", metavar="NAME", help="The task, such as worker-1. By default the leader.")
@scope_options
def execute(job: str, command: tuple[str, ...], task: str | None) -> None:
    """Open a shell in a running task, or run a command there. Exits as that does."""
    from qnd_client.jobs.selection import select_one

    raise SystemExit(select_one(scope(), job).execute(command, task))


@click.command()
@cluster_options
def doctor() -> None:
    """Check TensorFlow, the cluster, the operator, storage and GPUs. Exits 2 on a problem."""
    from qnd_client.cluster.doctor import examine

    levels = set()
    for finding in examine(connect):
        levels.add(finding.level)
        click.echo(f"{finding.level:8}{finding.topic:13}{finding.text}")
    raise SystemExit(Error.exit_code * ("problem" in levels))
