#!/usr/bin/env python3
"""Write the manual's reference pages from the descriptions in the code: reference.py FOLDER.

Anything public that has no description is an error.
"""

import inspect
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import click

import qnd
import qnd_client
from qnd_api import crd
from qnd_cli import main as cli

Json = dict[str, Any]
Row = Sequence[str]

HEADER = "<!-- Written by `make docs`. Edit the descriptions in the code. -->"


def described(name: str, description: str | None) -> str:
    if not description:
        raise SystemExit(f"{name} has no description: give it one in the code")
    return description


def prose(text: str) -> str:
    """One line, with placeholders such as <job> kept from being read as HTML."""
    parts = " ".join(text.split()).split("`")
    parts[::2] = [part.replace("<", "&lt;") for part in parts[::2]]
    return "`".join(parts)


def table(head: Row, rows: Iterable[Row]) -> str:
    lines = (head, ["---"] * len(head), *rows)
    cells = ([prose(cell).replace("|", r"\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


# Shown as one row: Kubernetes documents the first five, and the others are no interface.
_UNOPENED = {"env", "envFrom", "resources", "template", "conditions", "ledger"}


def _field_type(schema: Json) -> str:
    if "enum" in schema:
        return ", ".join(f"`{value}`" for value in schema["enum"])
    if "items" in schema:
        return f"list of {_field_type(schema['items'])}"
    # Only a metric has no type, since JSON has NaN as text.
    return str(schema.get("format", schema.get("type", "number")))


def _field_rows(schema: Json, prefix: str = "") -> Iterator[Row]:
    for name, field in schema.get("properties", {}).items():
        path = prefix + name
        default = field.get("default", {})
        shown = "" if default == {} else f"`{json.dumps(default).strip(chr(34))}`"
        yield (
            f"`{path}`",
            _field_type(field),
            "required" if name in schema.get("required", ()) else shown,
            described(path, field.get("description")),
        )
        if name not in _UNOPENED:
            yield from _field_rows(field, f"{path}.")
            yield from _field_rows(field.get("items", {}), f"{path}[].")


def _rules(schema: Json, path: str) -> Iterator[str]:
    for rule in schema.get("x-kubernetes-validations", ()):
        yield f"- `{path}`: {prose(rule['message'])}."
    for name, field in schema.get("properties", {}).items():
        yield from _rules(field.get("items", field), f"{path}.{name}")


def job_page() -> Iterator[str]:
    fields = crd.job_schema()["properties"]
    longest = fields["metadata"]["properties"]["name"]["maxLength"]
    yield "# The TFQndJob"
    yield (
        "Its `apiVersion` is `tfqnd.dev/v1`, and its short name is `qnd`. A job's name is a DNS\n"
        f"label that starts with a letter, of at most {longest} characters.\n"
        "[Write a manifest](../tasks/manifest.md) has examples."
    )
    yield "## Spec"
    yield table(("field", "type", "default", "meaning"), _field_rows(fields["spec"]))
    yield "## Rules"
    yield "`kubectl apply` refuses a job that breaks one of these, and names the field."
    yield "\n".join(_rules(fields["spec"], "spec"))
    yield "## Status"
    rows = ((path, kind, meaning) for path, kind, _, meaning in _field_rows(fields["status"]))
    yield table(("field", "type", "meaning"), rows)


_FLAG = re.compile(r"(?m)^  (--\S+(?: \S+)*)\s+(.+) \(default: (.*)\)$")


def _flag_rows(definition: str) -> list[Row]:
    """What `--help` says in a script that has only this command."""
    script = f"import qnd; qnd.{definition}()(None, None)"
    # A default may depend on the job's variables and on the working directory.
    env = {name: value for name, value in os.environ.items() if not name.startswith("QND_")}
    with tempfile.TemporaryDirectory() as empty:
        text = subprocess.check_output(
            [sys.executable, "-c", script, "--help"],
            cwd=empty,
            env=env | {"COLUMNS": "1000", "NO_COLOR": "1"},
            text=True,
        )
    rows = {
        usage.split()[0]: (
            "`" + re.sub(rf" {usage.split()[0][2:].upper()}$", "", usage) + "`",
            {"None": "", "False": "off"}.get(default, f"`{default}`"),
            f"{meaning[0].upper()}{meaning[1:]}.",
        )
        for usage, meaning, default in _FLAG.findall(text)
    }
    for flag in re.findall(r"(?m)^  (--\S+)", text):
        described(flag, (flag in rows and rows[flag][-1]) or None)
    return [rows[flag] for flag in sorted(rows)]


def flags_page() -> Iterator[str]:
    commands = {
        name: _flag_rows(name) for name in ("def_run", "def_evaluate", "def_infer", "def_serve")
    }
    common = [row for row in commands["def_run"] if all(row in rows for rows in commands.values())]
    head = ("flag", "default", "meaning")
    yield "# The trainer's flags"
    yield (
        "A script that [imports qnd](../tasks/write-a-script.md) takes the flags of the `def_*`\n"
        "functions that it calls. With `prepare_filename_queues=False` it has no flags for files.\n"
        "A `--fit` script takes none of these, and reads [variables](environment.md) instead."
    )
    yield "## Every command"
    yield table(head, common)
    for name, rows in commands.items():
        yield f"## {name}"
        yield table(head, (row for row in rows if row not in common))


def _option_rows(command: click.Command) -> list[Row]:
    context = click.Context(command)
    options = [each for each in command.params if isinstance(each, click.Option)]
    records = (option.get_help_record(context) for option in options)
    return [(f"`{usage}`", described(usage, text)) for usage, text in filter(None, records)]


def commands_page() -> Iterator[str]:
    head = ("option", "meaning")
    common = [row for row in _option_rows(cli.qnd) if "--version" not in row[0]]
    yield "# The qnd command"
    yield inspect.cleandoc(described("qnd", cli.qnd.help))
    yield (
        "It is also installed as `kubectl qnd`. [Logs and exit codes](logs.md#exit-codes) has\n"
        "all of its exit codes. Commands that use a cluster take these options, before or after\n"
        "the verb:"
    )
    yield table(head, common)
    for name, command in cli.qnd.commands.items():
        usage = " ".join(command.collect_usage_pieces(click.Context(command)))
        yield f"## qnd {name}"
        yield f"```\nqnd {name} {usage}\n```"
        yield inspect.cleandoc(described(f"qnd {name}", command.help))
        if rows := [row for row in _option_rows(command) if row not in common]:
            yield table(head, rows)


def _signature(function: Any) -> str:
    """Without types, most of which are `Any` or private."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return str(inspect.Signature(parameters))


def _members(kind: type) -> Iterator[Row]:
    for name, member in vars(kind).items():
        is_method = inspect.isfunction(member)
        if (is_method or isinstance(member, property)) and member.__doc__ and name[0] != "_":
            yield f"`{name}{_signature(member) if is_method else ''}`", member.__doc__


def _entries(module: ModuleType) -> Iterator[str]:
    first_names: dict[int, str] = {}
    values = {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
    for name, value in values.items():
        if inspect.ismodule(value):
            continue
        yield f"### {name}"
        if (first := first_names.setdefault(id(value), name)) != name:
            yield f"Another name for `{first}`."
            continue
        # A dataclass that has no docstring is given its signature for one.
        text = re.sub(r"^\w+\(.*", "", value.__doc__ or "")
        if inspect.isfunction(value) or _is_made_by_users(value):
            call = f"{name}{_signature(value)}"
            yield f"```\n{click.wrap_text(call, 100, subsequent_indent='    ')}\n```"
        yield inspect.cleandoc(described(name, text))
        kind = value if callable(value) else type(value)
        if inspect.isclass(kind) and (rows := list(_members(kind))):
            yield table(("member", "meaning"), rows)


def _is_made_by_users(value: Any) -> bool:
    """The client's classes are only returned or raised."""
    return (
        inspect.isclass(value) and value.__module__.startswith("qnd.") and "__init__" in vars(value)
    )


def python_page() -> Iterator[str]:
    yield "# The Python API"
    yield (
        "`qnd` is for [training scripts](../tasks/write-a-script.md), and `qnd_client`\n"
        "[starts and follows jobs](../tasks/python.md). `qnd` also has the\n"
        "[session hooks](../tasks/port.md#from-tfestimator) of `tf.estimator`."
    )
    inner = [value for name in qnd.__all__ if inspect.ismodule(value := getattr(qnd, name))]
    for module in (qnd, *inner, qnd_client):
        yield f"## {module.__name__}"
        yield from _entries(module)


PAGES = {
    "tfqndjob.md": job_page,
    "flags.md": flags_page,
    "commands.md": commands_page,
    "python.md": python_page,
}


def main() -> None:
    if len(sys.argv) != 2 or not Path(sys.argv[1]).is_dir():
        raise SystemExit("give the folder to write to, such as docs/reference")
    for name, page in PAGES.items():
        Path(sys.argv[1], name).write_text("\n\n".join([HEADER, *page()]) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
