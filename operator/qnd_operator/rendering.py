"""Turns the templates into objects. Whatever goes into one stays a value, never YAML.

Each `{{ expression }}` leaves only a numbered slot in the text, and its value is put there after
parsing. So the parser never sees a user's words, and sees each form of a template only once.
"""

import functools
from typing import Any

import jinja2
import yaml
from pydantic_core import to_jsonable_python

from qnd_api import names
from qnd_api.job import TFQndJob
from qnd_api.model import Json

_SLOT = "$slot-"


@jinja2.pass_context
def _leave_slot(context: jinja2.runtime.Context, value: object) -> str:
    if isinstance(value, jinja2.Undefined):
        return str(value)  # Raises, and names the variable.
    slots = context["slots"]
    slot = f"{_SLOT}{len(slots)}"
    slots[slot] = to_jsonable_python(value)
    return slot


_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("qnd_operator"),
    undefined=jinja2.StrictUndefined,
    finalize=_leave_slot,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_ENVIRONMENT.globals["names"] = names
_parse = functools.lru_cache(maxsize=256)(yaml.safe_load)


def render(template: str, job: TFQndJob, **values: object) -> Json:
    slots: Json = {}
    text = _ENVIRONMENT.get_template(f"{template}.yaml.j2").render(
        name=job.metadata.name, spec=job.spec, owner=_owner_reference(job), slots=slots, **values
    )
    rendered: Json = _fill(_parse(text), slots)
    return rendered


def _fill(form: Any, slots: Json) -> Any:
    if isinstance(form, dict):
        return {_fill(key, slots): _fill(value, slots) for key, value in form.items()}
    if isinstance(form, list):
        return [_fill(item, slots) for item in form]
    # An expression inside a longer string is a KeyError: join them with ~ instead.
    return slots[form] if isinstance(form, str) and _SLOT in form else form


def _owner_reference(job: TFQndJob) -> Json:
    return {
        "apiVersion": names.API_VERSION,
        "kind": names.KIND,
        "name": job.metadata.name,
        "uid": job.metadata.uid,
        "controller": True,
        "blockOwnerDeletion": True,
    }
