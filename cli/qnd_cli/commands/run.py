"""`qnd run`."""

from pathlib import Path

import click


@click.command()
@click.argument("manifest", type=click.Path(dir_okay=False, allow_dash=True, path_type=Path))
@click.option("--output-dir", metavar="DIR", help="For checkpoints and summaries. [output/JOB]")
@click.option(
    "--data",
    multiple=True,
    metavar="FOLDER:PATH",
    help="A local folder that stands in for the claim mounted at PATH.",
)
def run(manifest: Path, output_dir: str | None, data: tuple[str, ...]) -> None:
    """Run a job as processes on this machine."""
    from qnd_cli.local.runner import run_job
    from qnd_cli.manifests.jobs import read_one_job

    raise SystemExit(run_job(read_one_job(manifest), output_dir=output_dir, data=data))
