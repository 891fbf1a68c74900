"""Jobs as people and scripts read them. rich leaves colour out of pipes."""

import dataclasses
import json
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING

import click

from qnd_api import names
from qnd_api.errors import Error
from qnd_api.metrics import for_json
from qnd_api.model import Json
from qnd_api.quantities import format_size
from qnd_client.console import describe_metrics, describe_phase, describe_size, describe_source
from qnd_client.manifests.scalars import to_yaml

if TYPE_CHECKING:
    from qnd_client.jobs.comparison import Mode, Row
    from qnd_client.transfer.claim_files import DirectoryEntry

_PHASE_STYLES = {"Running": "cyan", "Succeeded": "green", "Failed": "red", "Restarting": "yellow"}
# A pipe has no width, and a row must stay one line in it.
_PIPE_WIDTH = 10_000
_LISTED_METRICS = 2


def print_objects(objects: Sequence[Json], form: str, *, as_list: bool = False) -> None:
    if form == "name":
        for each in objects:
            group = f".{names.GROUP}" if each["kind"] == names.KIND else ""
            click.echo(f"{each['kind'].lower()}{group}/{each['metadata']['name']}")
        return
    if as_list or (form == "json" and len(objects) != 1):
        objects = [{"apiVersion": "v1", "kind": "List", "items": list(objects)}]
    if form == "json":
        click.echo(json.dumps(objects[0], indent=2))
    else:
        click.echo("---\n".join(map(to_yaml, objects)), nl=False)


def print_table(jobs: Sequence[Json], *, with_namespace: bool) -> None:
    rows = [_summary(job) for job in jobs]
    is_mixed = (
        len({names.LOCAL_ANNOTATION in job["metadata"].get("annotations", {}) for job in jobs}) > 1
    )
    columns = list(rows[0])[0 if with_namespace or is_mixed else 1 :]
    _print_rows([columns, *([row[column] for column in columns] for row in rows)])


def _summary(job: Json) -> Json:
    metadata, status = job["metadata"], job.get("status", {})
    metrics = dict(list(status.get("metrics", {}).items())[:_LISTED_METRICS])
    return {
        "NAMESPACE": _place(metadata),
        "NAME": metadata["name"],
        "PHASE": describe_phase(status),
        "READY": status.get("ready", "-"),
        "STEP": _step(status),
        "LOSS": status.get("progress", {}).get("loss", "-"),
        "RESTARTS": status.get("restarts", 0),
        "AGE": _age(metadata["creationTimestamp"]),
        "METRICS": describe_metrics(metrics) or "-",
        "MESSAGE": status.get("message", ""),
    }


def print_status(job: Json) -> None:
    metadata, status = job["metadata"], job.get("status", {})
    progress, failure = status.get("progress", {}), status.get("lastFailure", {})
    rate = progress.get("examplesPerSecond")
    facts = {
        "Name": f"{metadata['name']} in {_place(metadata)}",
        "Phase": status.get("phase", "Pending"),
        "Reason": status.get("reason"),
        "Message": status.get("message") if status else "no operator has seen this job yet",
        "Age": _age(metadata["creationTimestamp"]),
        "Step": progress and _step(status),
        "Loss": progress.get("loss"),
        "Rate": rate and f"{rate:g} examples a second",
        "Checkpoint": status.get("checkpointStep"),
        "Values": " ".join(
            [*status.get("trial", {}).get("values", ()), *job["spec"].get("set", ())]
        ),
        "Metrics": describe_metrics(status.get("metrics")),
        "Metrics from": describe_source(status),
        **{
            role.capitalize(): ", ".join(f"{n} {state}" for state, n in counts.items() if n)
            for role, counts in status.get("roles", {}).items()
        },
        **{
            f"{role.capitalize()} uses": _usage(used)
            for role, used in status.get("usage", {}).items()
        },
        "Advice": status.get("advice"),
        "Restarts": status.get("restarts"),
        "Last failure": failure.get("message"),
    }
    _print_rows([[f"{name}:", value] for name, value in facts.items() if value])
    for line in failure.get("logTail", "").splitlines():
        click.echo(f"  {line}")


def _usage(used: Json) -> str:
    cores, size, gpus = map(used.get, ("cpuRequested", "memoryRequested", "gpusRequested"))
    parts = [
        f"{used['cpu']:.2f}{f' of {cores:g}' if cores else ''} cores",
        f"up to {format_size(used['peakMemory'])}{f' of {format_size(size)}' if size else ''}",
    ]
    if "gpu" in used:
        parts.append(f"{used['gpu']:.0%} of {gpus} GPU{'s' * (gpus != 1)}")
    if "peakGpuMemory" in used:
        parts.append(f"up to {format_size(used['peakGpuMemory'])} on a GPU")
    waits = [f"{used[name]:.0%} for {name}" for name in ("input", "exchange") if name in used]
    return ", ".join(parts) + (f"; waits {', '.join(waits)}" if waits else "")


def print_comparison(
    jobs: Sequence[Json],
    *,
    by: str | None = None,
    mode: "Mode | None" = None,
    output: str | None = None,
    plot: bool | None = None,
) -> None:
    from qnd_client.jobs import comparison

    rows, goal = comparison.compare(jobs, by, mode), comparison.goal_of(jobs, by, mode)
    if plot and not goal:
        raise Error("say which metric to plot with --by METRIC")
    if output == "name":
        click.echo("\n".join(row.name for row in rows))
    elif output:
        click.echo(json.dumps(list(map(_as_json, rows)), indent=2))
    else:
        _print_rows(_as_table(rows))
        if goal and (plot or (plot is None and comparison.goal_of(jobs, None, None))):
            from qnd_cli import plots

            plots.print_trials(rows, goal)


def _as_json(row: "Row") -> Json:
    metrics = {name: for_json(value) for name, value in row.metrics.items()}
    return dataclasses.asdict(row) | {"metrics": metrics}


def _as_table(rows: Sequence["Row"]) -> list[list[object]]:
    flags, metrics = list(rows[0].flags), list(dict.fromkeys(n for r in rows for n in r.metrics))
    sources = ["FROM"] * any(str(row.source or "") for row in rows)
    table: list[list[object]] = [["NAME", "PHASE", "STEP", *flags, *metrics, *sources]]
    for row in rows:
        values = [f"{row.metrics[name]:.5g}" if name in row.metrics else None for name in metrics]
        cells = [row.name, row.phase, row.step, *row.flags.values(), *values]
        cells += [str(row.source or "") or None for _ in sources]
        table.append(["-" if cell is None else cell for cell in cells])
    return table


def print_claims(claims: Sequence[Json], jobs: Sequence[Json], namespace: str) -> None:
    from qnd_client.transfer.claim_files import claims_of

    if not claims:
        click.echo(f"no claims in namespace {namespace}", err=True)
        return
    rows = [["NAME", "SIZE", "NODES", "CLASS", "AGE", "JOBS"]]
    for claim in claims:
        name, spec = claim["metadata"]["name"], claim["spec"]
        users = [job["metadata"]["name"] for job in jobs if name in claims_of(job)]
        is_shared = any(mode.endswith("Many") for mode in spec["accessModes"])
        size, nodes = spec["resources"]["requests"]["storage"], "many" if is_shared else "one"
        kind, age = spec.get("storageClassName", "-"), _age(claim["metadata"]["creationTimestamp"])
        rows.append([name, size, nodes, kind, age, ", ".join(users) or "-"])
    _print_rows(rows)


def print_entries(entries: Sequence["DirectoryEntry"]) -> None:
    for entry in entries:
        size = "" if entry.size is None else describe_size(entry.size)
        name = entry.name if entry.name.isprintable() else repr(entry.name)
        click.echo(f"{size:>10}  {name}{'/' * (entry.size is None)}")


def _print_rows(rows: Sequence[Sequence[object]]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table.grid(padding=(0, 3))
    for number in range(len(rows[0])):
        table.add_column(no_wrap=number < len(rows[0]) - 1, overflow="fold")
    for row in rows:
        # As Text, so that brackets in a message are not read as markup.
        table.add_row(*(Text(str(cell), _PHASE_STYLES.get(str(cell), "")) for cell in row))
    console = Console(width=None if Console().is_terminal else _PIPE_WIDTH)
    with console.capture() as capture:
        console.print(table)
    click.echo("\n".join(line.rstrip() for line in capture.get().splitlines()))


def _place(metadata: Json) -> str:
    return str(metadata.get("annotations", {}).get(names.LOCAL_ANNOTATION, metadata["namespace"]))


def _step(status: Json) -> str:
    progress = status.get("progress", {})
    return "/".join(str(progress[key]) for key in ("step", "steps") if key in progress) or "-"


def _age(timestamp: str) -> str:
    seconds = max(0, int((datetime.now(UTC) - datetime.fromisoformat(timestamp)).total_seconds()))
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length}{unit}"
    return f"{seconds}s"
