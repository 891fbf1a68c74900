"""Finds the address and the keys with which the command reaches a store."""

import base64
import os
from typing import TYPE_CHECKING

from qnd_api.errors import Error
from qnd_api.kube.resources import CONFIG_MAPS, SECRETS
from qnd_api.launch import expand, leader_container
from qnd_api.spec import JobSpec
from qnd_api.stores.client import Client
from qnd_client import console

if TYPE_CHECKING:
    from qnd_client.cluster.api import Api

_PREFIX = "AWS_"


def own_client(jobs_variables: dict[str, str] | None = None) -> Client:
    """This shell's variables win, so that a store can be reached by another address."""
    environment = dict(jobs_variables or {})
    if any(name.startswith("AWS_ENDPOINT") for name in os.environ):
        environment = {n: v for n, v in environment.items() if not n.startswith("AWS_ENDPOINT")}
    return Client(
        environment=environment | dict(os.environ),
        warn=console.warn,
        error=lambda text, _: Error(text),
    )


def local_client(spec: JobSpec) -> Client:
    return own_client({each.name: each.value for each in spec.env if each.value is not None})


def client_for(api: "Api", spec: JobSpec) -> Client:
    """With the job's own variables, unless this shell has keys."""
    if os.environ.get("AWS_ACCESS_KEY_ID"):
        return own_client()

    def values_in(kind: str, name: str) -> dict[str, str]:
        is_secret = kind.startswith("secret")
        source = api.get(SECRETS if is_secret else CONFIG_MAPS, name, if_allowed=True) or {}
        return {
            key: base64.b64decode(value).decode(errors="replace") if is_secret else value
            for key, value in source.get("data", {}).items()
        }

    container = leader_container(spec)
    found: dict[str, str] = {}
    for source in container.get("envFrom", ()):
        for kind in source.keys() & {"secretRef", "configMapRef"}:
            values = values_in(kind, source[kind]["name"])
            found |= {source.get("prefix", "") + key: value for key, value in values.items()}
    for variable in container.get("env", ()):
        name, source = variable["name"], variable.get("valueFrom", {})
        if name.startswith(_PREFIX):
            found[name] = expand(variable.get("value", ""), found)
            for kind in source.keys() & {"secretKeyRef", "configMapKeyRef"}:
                found[name] = values_in(kind, source[kind]["name"]).get(source[kind]["key"], "")
    return own_client({name: value for name, value in found.items() if name.startswith(_PREFIX)})
