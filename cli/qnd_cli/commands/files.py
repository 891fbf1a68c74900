"""Verbs that move files to and from the cluster."""

from pathlib import Path
from typing import Any

import click

import qnd_client
from qnd_api import stores
from qnd_api.kube.resources import CLAIMS, JOBS
from qnd_cli.commands.options import (
    FOLDER,
    cluster_options,
    confirmer,
    connect,
    is_local,
    job_argument,
    login,
    scope_options,
    yes_option,
)

_image_option = click.option("--image", help="The helper pod's image. busybox is enough.")


@click.command()
@click.argument(
    "folder", metavar="DIR", type=click.Path(exists=True, file_okay=False, path_type=Path)
)
@click.argument("claim", metavar="CLAIM|URL")
@click.option(
    "--size", metavar="QUANTITY", help="The size of a new claim. By default twice the data's."
)
@click.option(
    "--storage-class", metavar="NAME", help="The class of a new claim. By default a shared one."
)
@click.option("--shared", is_flag=True, help="Insist that a new claim is ReadWriteMany.")
@_image_option
@cluster_options
def push(folder: Path, claim: str, **options: Any) -> None:
    """Upload a folder's files to a claim, which is made if need be, or to a store's URL."""
    qnd_client.push(folder, claim, **options, **login())


@click.command()
@job_argument
@click.argument("folder", metavar="DIR", type=FOLDER)
@click.option(
    "--all", "whole", is_flag=True, help="For a --fit job, download its checkpoints and events too."
)
@_image_option
@scope_options
def pull(job: str, folder: Path, whole: bool, image: str | None) -> None:
    """Download a job's output, also after it has ended. JOB may be a store's URL."""
    qnd_client.pull(job, folder, all=whole, image=image, local=is_local(), **login())


@click.command("ls")
@click.argument("place", metavar="[CLAIM[:PATH]|URL]", required=False)
@cluster_options
def list_files(place: str | None) -> None:
    """List the claims, or the files on one or at a store's URL."""
    from qnd_cli import display
    from qnd_client.transfer import claim_files
    from qnd_client.transfer import store_files as store

    if place is None:
        api = connect()
        display.print_claims(api.items(CLAIMS), api.items(JOBS), api.namespace)
    elif stores.is_url(place):
        display.print_entries(store.entries(place))
    else:
        claim, _, path = place.partition(":")
        display.print_entries(claim_files.entries(connect(), claim, path))


@click.command("rm")
@click.argument("places", metavar="CLAIM[:PATH]|URL...", nargs=-1, required=True)
@click.option("-r", "--recursive", is_flag=True, help="Delete a folder with all that it holds.")
@yes_option
@cluster_options
def remove(places: tuple[str, ...], recursive: bool, yes: bool) -> None:
    """Delete files on a claim or at a store's URL, or a whole claim."""
    from qnd_client.submission import output_deletion
    from qnd_client.transfer import claim_files
    from qnd_client.transfer import store_files as store

    claims = [place for place in places if ":" not in place]
    for claim in claims:
        claim_files.claim_of(connect(), claim)
        claim_files.check_unused(connect(), claim)
    large = [
        f"claim {place}" if place in claims else place
        for place in (places if recursive else claims)
    ]
    output_deletion.approve(large, yes=yes, confirm=confirmer())
    for place in places:
        claim, _, path = place.partition(":")
        if stores.is_url(place):
            store.remove(place, recursive=recursive)
        elif place in claims:
            claim_files.remove_claim(connect(), claim)
        else:
            claim_files.remove_path(connect(), claim, path, recursive=recursive)
        click.echo(f"{place} deleted")
