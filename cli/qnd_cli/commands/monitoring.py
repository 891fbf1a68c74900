"""Verbs that look at jobs."""

from functools import partial
from typing import Any

import click

from qnd_api.errors import Error
from qnd_api.kube.resources import JOBS
from qnd_cli.commands.options import (
    cluster_options,
    connect,
    count_option,
    job_argument,
    jobs_or_sweep,
    output_option,
    sweep_option,
)
from qnd_client.durations import parse_duration


@click.command("list")
@click.option("-A", "--all-namespaces", is_flag=True, help="List the jobs of every namespace.")
@sweep_option
@output_option
@cluster_options
def list_jobs(all_namespaces: bool, sweep: str | None, output: str | None) -> None:
    """List jobs."""
    from qnd_cli import display
    from qnd_client.jobs.on_cluster import of_sweep

    api = connect()
    find = partial(of_sweep, api, sweep) if sweep else partial(api.items, JOBS)
    jobs = find(everywhere=all_namespaces)
    if output:
        display.print_objects(jobs, output, as_list=True)
    elif jobs:
        display.print_table(jobs, with_namespace=all_namespaces)
    else:
        where = "" if all_namespaces else f" in namespace {api.namespace}"
        click.echo(f"no jobs{where}", err=True)


@click.command()
@job_argument
@output_option
@cluster_options
def status(job: str, output: str | None) -> None:
    """Show a job's progress, its tasks and its last failure."""
    from qnd_cli import display

    found = connect().job(job)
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
@cluster_options
def logs(job: str, follow: bool, roles: tuple[str, ...], tail: int | None) -> None:
    """Print the tasks' logs, merged."""
    from qnd_client.cluster import job_logs

    api = connect()
    if follow:
        raise SystemExit(job_logs.follow(api, [api.job(job)], roles=roles, tail=tail))
    job_logs.print_logs(api, api.job(job), roles=roles, tail=tail)


@click.command()
@jobs_or_sweep
@click.option(
    "--timeout",
    type=parse_duration,
    metavar="TIME",
    help="Exit 3 after this long, such as 90s or 2h.",
)
@cluster_options
def wait(jobs: tuple[str, ...], sweep: str | None, timeout: float | None) -> None:
    """Wait for jobs to end. Exits 0 if all succeeded, else 1."""
    from qnd_client import console
    from qnd_client.cluster import waiting
    from qnd_client.jobs.on_cluster import select

    api = connect()
    ended = waiting.wait(api, select(api, jobs, sweep), timeout)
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
@cluster_options
def board(jobs: tuple[str, ...], sweep: str | None, port: int | None, no_browser: bool) -> None:
    """Open one TensorBoard for a job, or for several."""
    from qnd_client.cluster import tensorboard
    from qnd_client.jobs.on_cluster import select

    api = connect()
    tensorboard.show(api, select(api, jobs, sweep), port=port, opens_browser=not no_browser)


@click.command()
@jobs_or_sweep
@click.option("--by", metavar="METRIC", help="Put the best by this metric first.")
@click.option(
    "--mode",
    type=click.Choice(["min", "max"]),
    help="Which end is best. By default min for a loss or an error, else max.",
)
@click.option(
    "-o", "--output", type=click.Choice(["json", "name"]), help="Print in this format, for scripts."
)
@cluster_options
def compare(
    jobs: tuple[str, ...], sweep: str | None, by: str | None, mode: Any, output: str | None
) -> None:
    """Show the flags in which jobs differ, and their evaluations' metrics."""
    from qnd_cli import display
    from qnd_client.jobs import comparison
    from qnd_client.jobs.on_cluster import select

    rows = comparison.compare(select(connect(), jobs, sweep), by, mode)
    if output == "name":
        click.echo("\n".join(row.name for row in rows))
    else:
        display.print_comparison(rows, output)


@click.command("exec")
@job_argument
@click.argument("command", metavar="[-- COMMAND...]", nargs=-1, type=click.UNPROCESSED)
@click.option("--task", metavar="NAME", help="The task, such as worker-1. By default the leader.")
@cluster_options
def execute(job: str, command: tuple[str, ...], task: str | None) -> None:
    """Open a shell in a running task, or run a command there. Exits as that does."""
    from qnd_client.cluster import task_exec

    api = connect()
    raise SystemExit(task_exec.execute(api, api.job(job), task, command))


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
