"""Verbs that change jobs."""

import click

from qnd_api.errors import Error
from qnd_cli.commands.options import (
    confirmer,
    count_option,
    job_argument,
    jobs_or_sweep,
    scope,
    scope_options,
    yes_option,
)


def _set_suspended(jobs: tuple[str, ...], sweep: str | None, *, suspended: bool) -> None:
    from qnd_client.jobs import groups
    from qnd_client.jobs.selection import select

    found = {job: job.status().ended for job in select(scope(), jobs, sweep)}
    for job, has_ended in found.items():
        if has_ended and job.name in jobs:
            job.suspend()  # Says why it cannot be.
    (groups.suspend if suspended else groups.resume)(live := [j for j in found if not found[j]])
    for job in live:
        click.echo(f"{job.name} {'suspended' if suspended else 'resumed'}")


@click.command()
@jobs_or_sweep
@scope_options
def suspend(jobs: tuple[str, ...], sweep: str | None) -> None:
    """Save and stop jobs, which frees their GPUs."""
    _set_suspended(jobs, sweep, suspended=True)


@click.command()
@jobs_or_sweep
@scope_options
def resume(jobs: tuple[str, ...], sweep: str | None) -> None:
    """Go on with suspended jobs."""
    _set_suspended(jobs, sweep, suspended=False)


@click.command()
@job_argument
@count_option("--workers", "--replicas", help="The new number of workers.")
@count_option("--ps", help="The new number of parameter servers.")
@scope_options
def scale(job: str, workers: int | None, ps: int | None) -> None:
    """Go on with another number of tasks."""
    from qnd_client.jobs.selection import select_one

    select_one(scope(), job).scale(workers=workers, ps=ps)
    click.echo(f"{job} scaled")


@click.command()
@jobs_or_sweep
@click.option(
    "--all", "everything", is_flag=True, help="All jobs in the namespace, or of this folder."
)
@click.option(
    "--with-output",
    is_flag=True,
    help="Also delete the claim JOB-output, or a local output, for good.",
)
@yes_option
@scope_options
def delete(
    jobs: tuple[str, ...], sweep: str | None, everything: bool, with_output: bool, yes: bool
) -> None:
    """Delete jobs. Their output stays."""
    from qnd_client.jobs import groups, leftovers, on_cluster, selection
    from qnd_client.submission import output_deletion

    if everything == bool(jobs or sweep):
        raise Error("give the names of jobs, --sweep NAME or --all")
    where, claims = scope(), []
    found = selection.everything(where, deletes=True) if everything else []
    for word in jobs:
        try:
            found += selection.select(where, [word], deletes=True)
        except selection.NoSuchJobError:
            # The claim of a deleted job goes by that job's name.
            if not (with_output and leftovers.has_claim(where, word)):
                raise
            claims.append(word)
    found = selection.distinct(
        [*found, *(selection.select(where, (), sweep, deletes=True) if sweep else ())]
    )
    if with_output and (unnamed := [job.name for job in found if job.name not in jobs]):
        output_deletion.approve(
            [f"the outputs of {', '.join(unnamed)}"], yes=yes, confirm=confirmer()
        )
    groups.delete(found, with_output=with_output)
    for name in claims:
        on_cluster.delete(where.api, name, with_output=True)
