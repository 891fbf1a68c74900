"""Finds the address and the keys with which the command reaches a store."""

import base64
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

from qnd_api import stores
from qnd_api.errors import Error
from qnd_api.kube.resources import CONFIG_MAPS, SECRETS
from qnd_api.launch import expand, leader_container
from qnd_api.spec import JobSpec
from qnd_api.stores import clouds
from qnd_api.stores.client import Client
from qnd_client import console

if TYPE_CHECKING:
    from qnd_client.cluster.api import Api


def own_client(jobs_variables: Mapping[str, str] | None = None) -> Client:
    return _client(_merged(jobs_variables or {}, _shell()))


def local_client(spec: JobSpec) -> Client:
    return own_client({each.name: each.value for each in spec.env if each.value is not None})


def client_for(api: "Api", spec: JobSpec) -> Client:
    return _client(variables_for(_variables_of(api, spec), _shell()))


def variables_for(job: Mapping[str, str], shell: Mapping[str, str]) -> dict[str, str]:
    """With the job's own keys for each cloud for which the shell has none."""
    shell, usable = dict(shell), set[str]()
    for cloud in clouds.BY_SCHEME.values():
        settings = {name for spellings in cloud.SETTINGS.values() for name in spellings}
        account = cloud.account_in(job)
        if account and cloud.account_in(shell) not in (None, account):
            shell = {n: v for n, v in shell.items() if n not in settings.union(cloud.KEYS)}
        if shell.keys() & {*cloud.KEYS, *cloud.CHOICES} or not job.keys() & cloud.KEYS:
            usable.update(cloud.WHEREABOUTS)
        else:
            # A choice names a file or a profile in the job's pods.
            usable |= settings.union(cloud.KEYS).difference(cloud.CHOICES)
    return _merged({name: value for name, value in job.items() if name in usable}, shell)


def _merged(job: Mapping[str, str], shell: Mapping[str, str]) -> dict[str, str]:
    """The shell's win under any name, so that a store can be reached by another address."""
    settings = (names for cloud in clouds.BY_SCHEME.values() for names in cloud.SETTINGS.values())
    taken = {name for names in settings if shell.keys() & names for name in names}
    return {name: value for name, value in job.items() if name not in taken} | dict(shell)


def _shell() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if value.strip()}


def _client(environment: Mapping[str, str]) -> Client:
    return Client(environment=environment, warn=console.warn, error=lambda text, _: Error(text))


def _variables_of(api: "Api", spec: JobSpec) -> dict[str, str]:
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
        if stores.is_setting(name):
            found[name] = expand(variable.get("value", ""), found)
            for kind in source.keys() & {"secretKeyRef", "configMapKeyRef"}:
                found[name] = values_in(kind, source[kind]["name"]).get(source[kind]["key"], "")
    return {name: value for name, value in found.items() if value.strip()}
