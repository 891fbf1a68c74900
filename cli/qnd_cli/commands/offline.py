"""Verbs that need no cluster."""

from pathlib import Path

import click

from qnd_api.errors import Error
from qnd_cli.commands.options import FILE, FOLDER


@click.command()
@click.argument("folder", metavar="[DIR]", default=".", type=FOLDER)
@click.option("--fit", is_flag=True, help="Write a plain Keras script, which does not import qnd.")
def init(folder: Path, fit: bool) -> None:
    """Write a script, data and a manifest that train as they are."""
    from qnd_client.starter import write_starter

    click.echo(f"wrote {', '.join(write_starter(folder, fit=fit))} in {folder}")
    click.echo(f"train here:        qnd run {folder / 'job.yaml'}")
    click.echo(f"or on the cluster: qnd submit {folder / 'job.yaml'} --follow")


@click.command()
@click.argument("files", metavar="MANIFEST...", nargs=-1, required=True, type=FILE)
def validate(files: tuple[Path, ...]) -> None:
    """Check manifests, with no cluster."""
    from qnd_client.manifests.documents import read_documents
    from qnd_client.manifests.jobs import find_jobs, parse_job
    from qnd_client.submission.fit_jobs import check_fit

    problems = []
    for file in files:
        try:
            documents = find_jobs(file, read_documents(file))
        except Error as error:
            problems.append(error.message)
            continue
        for document in documents:
            try:
                job = parse_job(document)
            except Error as error:
                problems.append(error.message)
                continue
            try:
                check_fit(job.spec)
                click.echo(f"{document.file}: {job.metadata.name} is valid")
            except Error as error:
                problems.append(f"{document.locate(())}: {error.message}")
    if problems:
        click.echo("\n".join(problems), err=True)
        raise SystemExit(Error.exit_code)


@click.command()
@click.argument("file", metavar="TFJOB", type=FILE)
@click.option(
    "-o", "--output", type=click.Choice(["json", "yaml"]), default="yaml", help="By default yaml."
)
def convert(file: Path, output: str) -> None:
    """Print a Kubeflow TFJob as a TFQndJob, and what differs."""
    from qnd_cli import display
    from qnd_client.manifests.tfjob import convert_file

    objects, notes = convert_file(file)
    display.print_objects(objects, output)
    for note in notes:
        click.echo(note, err=True)


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(ctx: click.Context, shell: str) -> None:
    """Print the code for a shell's completion.

    Use it as: `source <(qnd completion bash)`
    """
    from click.shell_completion import get_completion_class

    completer = get_completion_class(shell)
    assert completer is not None
    click.echo(completer(ctx.find_root().command, {}, "qnd", "_QND_COMPLETE").source())
