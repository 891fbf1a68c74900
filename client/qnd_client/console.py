"""What the client tells whoever is watching, in a terminal or in a notebook."""

from typing import TYPE_CHECKING

import click

from qnd_api.metrics import MetricsSource
from qnd_api.model import Json

if TYPE_CHECKING:
    from rich.progress import Progress


def say(text: str) -> None:
    click.echo(text)


def note(text: str) -> None:
    """For people, and not for a script that reads the output."""
    click.echo(text, err=True)


def warn(*texts: str) -> None:
    for text in texts:
        click.echo(f"warning: {text}", err=True)


def describe_metrics(metrics: Json | None) -> str:
    return " ".join(f"{name}={float(value):.4g}" for name, value in (metrics or {}).items())


def describe_ending(name: str, status: Json) -> str:
    text = f"{name} {describe_phase(status).lower()}: {status['message']}"
    if status["phase"] != "Succeeded" or not (metrics := describe_metrics(status.get("metrics"))):
        return text
    source = describe_source(status)
    return f"{text}; {metrics}" + (source and f" ({source})")


def describe_phase(status: Json) -> str:
    return "Pruned" if status.get("reason") == "Pruned" else str(status.get("phase", "Pending"))


def describe_source(status: Json) -> str:
    return str(MetricsSource.of_json(status.get("metricsSource")) or "")


def describe_size(size: int) -> str:
    from rich.filesize import decimal

    return decimal(size)


def progress_bar(*, of_bytes: bool) -> "Progress":
    """On standard error, and only if that is a terminal."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    label = progress.TextColumn("{task.description}", markup=False)
    amounts: list[progress.ProgressColumn] = [progress.MofNCompleteColumn()]
    if of_bytes:
        amounts = [progress.DownloadColumn(), progress.TransferSpeedColumn()]
    columns = (label, progress.BarColumn(), *amounts, progress.TimeRemainingColumn())
    return progress.Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    )
