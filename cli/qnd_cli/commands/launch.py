"""`qnd submit` and `qnd run`, which describe a job with the same words."""

from typing import Any

import click

from qnd_api import exit_codes
from qnd_cli.commands.options import (
    FILE,
    FORMATS,
    cluster_options,
    confirmer,
    count_option,
    list_option,
    login,
    together,
    yes_option,
)

_job_options = together(
    click.argument(
        "words", metavar="SCRIPT|NOTEBOOK|MANIFEST [-- ARGS...]", nargs=-1, type=click.UNPROCESSED
    ),
    click.option("-m", "--module", metavar="MODULE", help="Run a module in place of a script."),
    click.option("--fit", is_flag=True, help="Split an ordinary Keras script's `fit` calls."),
    click.option("--name", help="The job's name. By default the script's."),
    count_option("--ps", help="The number of parameter servers."),
    count_option("--workers", help="The number of workers beside the master."),
    count_option("--min-workers", help="Keep training while at least N workers are there."),
    click.option(
        "--restart-in-place/--no-restart-in-place",
        default=None,
        help="Keep the other tasks' pods after a fault. On by default where the image allows it.",
    ),
    count_option("--gpus", help="GPUs for the master and each worker."),
    click.option(
        "--gpu-type", metavar="TYPE", help="Use GPUs of this type, such as a100. Implies --gpus 1."
    ),
    list_option(
        "--node-selector", metavar="LABEL=VALUE", help="Run only on nodes that have this label."
    ),
    click.option(
        "--time-limit", metavar="TIME", help="Save and fail after this long, such as 90m or 2d."
    ),
    click.option(
        "--output-size", metavar="QUANTITY", help="The size of the output's claim. By default 10Gi."
    ),
    click.option("--cpu", metavar="QUANTITY", help="CPU request of each task, such as 2 or 500m."),
    click.option(
        "--memory", metavar="QUANTITY", help="Memory request and limit of each task, such as 4Gi."
    ),
    click.option(
        "--image", help="The tasks' image, which needs no qnd. By default the operator's."
    ),
    list_option(
        "--env",
        metavar="NAME[=VALUE]",
        help="Set a variable. Without a value, it is taken from your shell.",
    ),
    list_option(
        "--env-from-secret", metavar="SECRET", help="Set a variable for each key of the Secret."
    ),
    click.option(
        "--requirements",
        type=FILE,
        help="Install the packages of this file or pyproject.toml. By default requirements.txt.",
    ),
    click.option(
        "--no-requirements", is_flag=True, help="Leave out requirements.txt and pyproject.toml."
    ),
    click.option("--template", type=FILE, help="A pod template, or a TFQndJob to start from."),
    list_option(
        "--set",
        metavar="NAME=VALUE",
        help="Give a value to a top-level constant, or to env:NAME or arg:KEY.",
    ),
    list_option(
        "--sweep",
        metavar="NAME=A,B,C",
        help="Start a job for each value of a flag, a constant, env:NAME or arg:KEY. With --trials,"
        " also NAME=LOW..HIGH or NAME=log:LOW..HIGH.",
    ),
    count_option("--trials", least=1, help="Search the sweep's values with N jobs."),
    click.option("--goal", metavar="min|max:METRIC", help="What the sweep is after."),
    click.option("--prune", is_flag=True, help="Stop trials that fall behind the others."),
    count_option("--max-parallel", least=1, help="Run at most N of the sweep's jobs at once."),
    click.option("--model", metavar="JOB", help="Infer or evaluate with that job's model."),
    click.option("--fresh", is_flag=True, help="Delete the job's output, and start at step 0."),
    yes_option,
    click.option("--dry-run", is_flag=True, help="Print the manifest, and start nothing."),
)


def _program(words: tuple[str, ...], module: str | None) -> dict[str, Any]:
    if module is not None or not words:
        return {"module": module, "args": words}
    return {"target": words[0], "args": words[1:]}


@click.command()
@_job_options
@list_option(
    "--data", metavar="CLAIM|URL:PATH", help="Mount a claim, or a copy of a store's URL, read-only."
)
@click.option(
    "--resume", is_flag=True, help="Go on from the output of an earlier job of this name."
)
@click.option("--replace", is_flag=True, help="Swap the job's code or options, even while it runs.")
@click.option("-f", "--follow", is_flag=True, help="Show the logs, and exit with the job's result.")
@click.option(
    "--skip-checks", is_flag=True, help="Submit even if the cluster seems to lack something."
)
@click.option(
    "-o",
    "--output",
    "outputs",
    multiple=True,
    metavar=f"URL|{'|'.join(FORMATS)}",
    help="A URL for the job's output, in place of a claim. Or how to print the job.",
)
@cluster_options
def submit(
    words: tuple[str, ...],
    module: str | None,
    dry_run: bool,
    follow: bool,
    outputs: tuple[str, ...],
    **options: Any,
) -> None:
    """Run a script, a module or a manifest on the cluster."""
    from qnd_cli import display
    from qnd_client.cluster import job_logs, waiting
    from qnd_client.submission import submitter
    from qnd_client.submission.request import ClusterRequest

    output = next((each for each in reversed(outputs) if each in FORMATS), None)
    url = next((each for each in reversed(outputs) if each not in FORMATS), None)
    if url is not None and "://" not in url:
        raise click.UsageError(f"--output {url}: give a URL, or one of {', '.join(FORMATS)}")
    request = ClusterRequest(output=url, **_program(words, module), **options, **login())
    if dry_run:
        display.print_objects(submitter.manifests(request), output or "yaml")
        return
    api, created = submitter.submit(request, confirm=confirmer(), follows=follow)
    if output:
        display.print_objects(created, output)
    else:
        for name in (job["metadata"]["name"] for job in created):
            click.echo(f"{name} submitted" + f"; see it with: qnd logs -f {name}" * (not follow))
    if follow:
        raise SystemExit(waiting.exit_code(job_logs.follow(api, created)))


@click.command()
@_job_options
@list_option(
    "--data",
    metavar="FOLDER|URL:PATH",
    help="The folder that stands in for a claim at PATH, or a store's URL to copy.",
)
@click.option("--output", metavar="URL", help="Keep the output in a store instead of a folder.")
@click.option("--output-dir", metavar="DIR", help="The output folder. By default output/JOB.")
@click.option(
    "--resume",
    is_flag=True,
    help="With --fit, go on from a run that has finished, or whose script or data has changed.",
)
@click.option("-d", "--detach", is_flag=True, help="Return at once. The job outlives the terminal.")
@click.option("--replace", "resume", is_flag=True, hidden=True)
@click.option("-f", "--follow", is_flag=True, expose_value=False, hidden=True)
def run(words: tuple[str, ...], module: str | None, dry_run: bool, **options: Any) -> None:
    """Run a script, a module or a manifest as processes on this machine."""
    from qnd_cli import display
    from qnd_client.local import launch
    from qnd_client.submission.request import LocalRequest

    request = LocalRequest(**_program(words, module), **options)
    if dry_run:
        display.print_objects(launch.build(request).manifests(None, None), "yaml")
        return
    found = launch.prepare(request, confirmer())
    if request.detach:
        launch.start(found, detach=True)
        for record in (each for each in found if not each.job.status.ended):
            click.echo(f"{record.name} started; see it with: qnd logs -f {record.name}")
        return
    code = launch.run(found)
    has_metrics = any(each.job.status.metrics for each in found)
    if request.sweep and has_metrics and code < exit_codes.SIGNAL_BASE:
        display.print_comparison([each.manifest() for each in found])
    raise SystemExit(code)
