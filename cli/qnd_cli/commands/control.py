"""Verbs that change jobs."""

import click

from qnd_api.errors import Error
from qnd_api.kube.resources import JOBS
from qnd_cli.commands.options import (
    cluster_options,
    confirmer,
    connect,
    count_option,
    job_argument,
    jobs_or_sweep,
    yes_option,
)


def _set_suspended(jobs: tuple[str, ...], sweep: str | None, *, suspended: bool) -> None:
    from qnd_client.cluster.waiting import has_ended
    from qnd_client.jobs.on_cluster import ClusterJob, select

    api = connect()
    for body in select(api, jobs, sweep):
        job = ClusterJob(api, body)
        if job.name in jobs or not has_ended(body):
            (job.suspend if suspended else job.resume)()
            click.echo(f"{job.name} {'suspended' if suspended else 'resumed'}")


@click.command()
@jobs_or_sweep
@cluster_options
def suspend(jobs: tuple[str, ...], sweep: str | None) -> None:
    """Save and stop jobs, which frees their GPUs."""
    _set_suspended(jobs, sweep, suspended=True)


@click.command()
@jobs_or_sweep
@cluster_options
def resume(jobs: tuple[str, ...], sweep: str | None) -> None:
    """Go on with suspended jobs."""
    _set_suspended(jobs, sweep, suspended=False)


@click.command()
@job_argument
@count_option("--workers", "--replicas", help="The new number of workers.")
@count_option("--ps", help="The new number of parameter servers.")
@cluster_options
def scale(job: str, workers: int | None, ps: int | None) -> None:
    """Go on with another number of tasks."""
    from qnd_client.jobs.on_cluster import ClusterJob

    api = connect()
    ClusterJob(api, api.job(job)).scale(workers=workers, ps=ps)
    click.echo(f"{job} scaled")


@click.command()
@jobs_or_sweep
@click.option("--all", "everything", is_flag=True, help="All jobs in the namespace.")
@click.option("--with-output", is_flag=True, help="Also delete the claim JOB-output, for good.")
@yes_option
@cluster_options
def delete(
    jobs: tuple[str, ...], sweep: str | None, everything: bool, with_output: bool, yes: bool
) -> None:
    """Delete jobs. Their output stays."""
    from qnd_client.jobs import on_cluster
    from qnd_client.submission import output_deletion

    if everything == bool(jobs or sweep):
        raise Error("give the names of jobs, --sweep NAME or --all")
    api = connect()
    # The claim of a deleted job goes by that job's name.
    named = [
        name for name in jobs if api.get(JOBS, name) or (with_output and api.output_claim(name))
    ]
    groups = [name for name in jobs if name not in named]
    bodies = api.items(JOBS) if everything else []
    if groups or sweep:
        bodies = on_cluster.select(api, groups, sweep)
    members = [body["metadata"]["name"] for body in bodies]
    if with_output and members:
        output_deletion.approve(
            [f"the outputs of {', '.join(members)}"], yes=yes, confirm=confirmer()
        )
    for name in dict.fromkeys([*named, *members]):
        on_cluster.delete(api, name, with_output=with_output)
