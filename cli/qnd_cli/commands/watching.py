"""Verbs that look at jobs."""

import re

import click

from qnd_cli.commands.options import (
    cluster_options,
    connect,
    job_argument,
    jobs_argument,
    output_option,
)

_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600}


def _duration(text: str) -> float:
    if not re.fullmatch(r"(\d+(\.\d+)?[smh])*(\d+(\.\d+)?)?", text) or not text:
        raise ValueError(f"{text!r} is not a time such as 90s, 10m or 1h30m")
    return sum(
        float(number) * _UNITS[unit] for number, unit in re.findall(r"([\d.]+)([smh]?)", text)
    )


@click.command("list")
@click.option("-A", "--all-namespaces", is_flag=True)
@output_option
@cluster_options
def list_jobs(all_namespaces: bool, output: str | None) -> None:
    """List jobs."""
    from qnd_api.resources import JOBS
    from qnd_cli import display

    api = connect()
    jobs = api.items(JOBS, everywhere=all_namespaces)
    if output:
        display.print_objects(jobs, output, as_list=True)
    elif jobs:
        display.print_table(jobs, with_namespace=all_namespaces)
    else:
        click.echo(
            "no jobs" + ("" if all_namespaces else f" in namespace {api.namespace}"), err=True
        )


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
    "--role", "roles", multiple=True, type=click.Choice(["master", "worker", "ps", "evaluator"])
)
@click.option(
    "--tail", type=click.IntRange(min=0), metavar="N", help="Begin with each task's last N lines."
)
@cluster_options
def logs(job: str, follow: bool, roles: tuple[str, ...], tail: int | None) -> None:
    """Print the tasks' logs, merged."""
    from qnd_cli.cluster import following

    api = connect()
    if follow:
        raise SystemExit(following.follow(api, [api.job(job)], roles=roles, tail=tail))
    following.print_logs(api, api.job(job), roles=roles, tail=tail)


@click.command()
@jobs_argument
@click.option("--timeout", type=_duration, metavar="TIME", help="Such as 90s or 2h. Then exit 3.")
@cluster_options
def wait(jobs: tuple[str, ...], timeout: float | None) -> None:
    """Wait for jobs to end. Exits 0 if all succeeded, else 1."""
    from qnd_cli.cluster import waiting

    api = connect()
    raise SystemExit(waiting.wait(api, [api.job(job) for job in jobs], timeout))


@click.command()
@job_argument
@click.option("--port", type=click.IntRange(0, 65535), help="By default 6006, or else any.")
@click.option("--no-browser", is_flag=True, help="Only print the address.")
@cluster_options
def board(job: str, port: int | None, no_browser: bool) -> None:
    """Open a job's TensorBoard, starting it if need be."""
    from qnd_cli.cluster import tensorboard

    tensorboard.show(connect(), job, port=port, opens_browser=not no_browser)
