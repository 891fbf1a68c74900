"""Turns the templates into objects. Whatever goes into one stays a value, never YAML."""

import json
import re

import jinja2
import yaml

from qnd_api import names
from qnd_api.job import Job
from qnd_api.model import Json

# JSON is YAML, except that YAML refuses or folds these characters unless they are escaped.
_UNPRINTABLE = re.compile("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def _as_value(value: object) -> str:
    if isinstance(value, jinja2.Undefined):
        return str(value)  # Raises, and names the variable.
    text = json.dumps(value, ensure_ascii=False)
    return _UNPRINTABLE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("qnd_operator"),
    undefined=jinja2.StrictUndefined,
    finalize=_as_value,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_ENVIRONMENT.globals["names"] = names


def render(template: str, job: Job, **values: object) -> Json:
    text = _ENVIRONMENT.get_template(f"{template}.yaml.j2").render(
        name=job.metadata.name, spec=job.spec, owner=_owner_reference(job), **values
    )
    rendered: Json = yaml.load(text, Loader=_LOADER)
    return rendered


def _owner_reference(job: Job) -> Json:
    return {
        "apiVersion": names.API_VERSION,
        "kind": names.KIND,
        "name": job.metadata.name,
        "uid": job.metadata.uid,
        "controller": True,
        "blockOwnerDeletion": True,
    }
