"""Finds the jobs in a manifest, and says in the user's words what is wrong with them."""

import difflib
import json
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from qnd_api import names, quantities
from qnd_api.crd import job_schema
from qnd_api.errors import Error
from qnd_api.job import NAME_PATTERN, TFQndJob
from qnd_client.manifests.documents import Document, Place

MAX_PROBLEMS = 20

_PATTERN_ADVICE = {
    NAME_PATTERN: "must start with a lower-case letter, and hold only such letters, digits and -",
    quantities.PATTERN: "must be a quantity such as 10Gi",
}
_METADATA_FIELDS = [
    *("name", "namespace", "labels", "annotations", "uid", "generation", "resourceVersion"),
    *("creationTimestamp", "managedFields", "finalizers", "ownerReferences", "generateName"),
    *("selfLink", "deletionTimestamp", "deletionGracePeriodSeconds"),
]


def is_job(document: Document) -> bool:
    """Also true of a document whose kind or apiVersion is misspelt, so that it is reported."""
    kind, api_version = (str(document.value.get(field, "")) for field in ("kind", "apiVersion"))
    return kind.lower() == names.KIND.lower() or api_version.startswith(names.GROUP)


def find_jobs(path: Path, documents: list[Document]) -> list[Document]:
    if jobs := [document for document in documents if is_job(document)]:
        return jobs
    kinds = sorted(
        {str(document.value.get("kind", "an object with no kind")) for document in documents}
    )
    if "TFJob" in kinds:
        raise Error(f"{path} holds a TFJob: turn it into a {names.KIND} with `qnd convert`")
    raise Error(f"{path} holds no {names.KIND}" + (f", only {', '.join(kinds)}" if kinds else ""))


def parse_job(document: Document) -> TFQndJob:
    # A manifest saved from `kubectl get` has a status, which means nothing to a new job.
    fields = {key: value for key, value in document.value.items() if key != "status"}
    metadata = fields.get("metadata")
    problems: list[tuple[Place, str]] = [
        (("metadata", key), _unknown(key, _METADATA_FIELDS))
        for key in (metadata if isinstance(metadata, dict) else ())
        if key not in _METADATA_FIELDS
    ]
    try:
        job = TFQndJob.model_validate(fields, by_name=False)
    except ValidationError as error:
        problems += [(details["loc"], explain(details)) for details in error.errors()]
    if problems:
        raise refusal(document, problems)
    return job


def refusal(document: Document, problems: list[tuple[Place, str]]) -> Error:
    lines = [f"{document.locate(at)}: {_dotted(at)}: {what}" for at, what in problems]
    return Error("\n".join(lines[:MAX_PROBLEMS]))


def _dotted(place: Place) -> str:
    return "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in place).lstrip(".")


def explain(details: ErrorDetails) -> str:
    place, given, context = details["loc"], details["input"], details.get("ctx", {})
    match details["type"]:
        case "extra_forbidden":
            return _unknown(str(place[-1]), _fields_at(place[:-1]))
        case "missing":
            return "is required"
        case "string_type" if isinstance(given, dict):
            return "must be text, but YAML reads `: ` and braces as a map: put it in quotes"
        case "string_type" if not isinstance(given, list):
            return f"must be text, but YAML reads it as {_as_yaml(given)}: put it in quotes"
        case "string_pattern_mismatch":
            fallback = f"must match {context['pattern']}"
            return f"{given!r} {_PATTERN_ADVICE.get(context['pattern'], fallback)}"
        case "model_type" | "dict_type":
            fields = _fields_at(place)
            return "must be a map" + (f" with fields such as {fields[0]}" if fields else "")
        case "list_type":
            return "must be a list, such as [a, b]"
        case "value_error":
            return str(context["error"])
    message = details["msg"].replace("Input should", "must", 1)
    return message if isinstance(given, dict | list) else f"{message}, not {_as_yaml(given)}"


def _as_yaml(value: Any) -> str:
    return json.dumps(value) if value is None or isinstance(value, bool) else repr(value)[:80]


def _unknown(key: str, known: list[str]) -> str:
    by_letters = {field.lower(): field for field in known}
    close = difflib.get_close_matches(key.lower().replace("_", ""), by_letters, n=1)
    if close:
        return f"unknown field; did you mean {by_letters[close[0]]}?"
    return f"unknown field; the fields here are {', '.join(known)}"


def _fields_at(place: Place) -> list[str]:
    schema = job_schema()
    for part in place:
        is_item = isinstance(part, int)
        schema = schema.get("items", {}) if is_item else schema.get("properties", {}).get(part, {})
    return list(schema.get("properties", ()))
