"""The objects of one namespace, by their kind and name."""

import difflib
import os
import re
from pathlib import Path
from typing import Any

from qnd_api import names
from qnd_api.errors import Error
from qnd_api.kube.credentials import Credentials
from qnd_api.kube.protocol import ApiError
from qnd_api.kube.resources import CLAIMS, JOBS, Resource
from qnd_api.model import Json
from qnd_client.cluster.http import BlockingClient

_PATIENCE_VARIABLE = "QND_SILENCE_SECONDS"
# Half of the shortest idle limit that the clouds' load balancers have by default.
_PATIENCE_SECONDS = 30


class Api:
    def __init__(
        self,
        kubeconfig: str | Path | None = None,
        context: str | None = None,
        namespace: str | None = None,
    ) -> None:
        path = str(kubeconfig) if kubeconfig else None
        self.login = {"kubeconfig": path, "context": context}
        # How long a connection may be silent before it is doubted.
        self.patience = _patience()
        self.credentials = Credentials(path, context)
        self.namespace = _checked(namespace or self.credentials.namespace)
        self.namespace_is_chosen = namespace is not None
        self.client = BlockingClient(self.credentials, self.patience)

    def path(self, resource: Resource, name: str = "", part: str = "") -> str:
        return resource.path(self.namespace, name and _checked(name)) + (part and f"/{part}")

    def get(self, resource: Resource, name: str, *, if_allowed: bool = False) -> Json | None:
        """None if it does not exist. With `if_allowed`, empty if the user may not look."""
        try:
            return self.client.get(self.path(resource, name))
        except ApiError as error:
            if error.code == 403 and if_allowed:
                return {}
            raise

    def items(self, resource: Resource, *, everywhere: bool = False, **query: str) -> list[Json]:
        path = resource.path(None if everywhere else self.namespace)
        return list(self.client.read(path, **query)["items"])

    def items_if_allowed(self, resource: Resource, **options: Any) -> list[Json] | None:
        try:
            return self.items(resource, **options)
        except ApiError as error:
            if error.code != 403:
                raise
            return None

    def create(self, resource: Resource, body: Json, **query: str) -> Json:
        return self.client.create(self.path(resource), body, fieldValidation="Strict", **query)

    def patch(self, resource: Resource, name: str, change: Json) -> Json:
        return self.client.patch(self.path(resource, name), change)

    def delete(self, resource: Resource, found: Json) -> None:
        metadata = found["metadata"]
        self.client.delete(self.path(resource, metadata["name"]), uid=metadata["uid"])

    def job(self, name: str) -> Json:
        if found := self.get(JOBS, name):
            return found
        raise Error(self.no_job(name))

    def no_job(self, name: str) -> str:
        others = [job["metadata"]["name"] for job in self.items_if_allowed(JOBS) or ()]
        close = difflib.get_close_matches(name, others, n=1)
        advice = f"did you mean {close[0]}?" if close else "see `qnd list -A`"
        return f"no job {name} in namespace {self.namespace}: {advice}"

    def output_claim(self, job: str) -> Json | None:
        """The claim that the operator made for a job of this name."""
        claim = self.get(CLAIMS, names.output_claim(job), if_allowed=True) or {"metadata": {}}
        is_ours = claim["metadata"].get("labels", {}).get(names.JOB_LABEL) == job
        return claim if is_ours and "deletionTimestamp" not in claim["metadata"] else None


def _patience() -> int:
    text = os.environ.get(_PATIENCE_VARIABLE) or str(_PATIENCE_SECONDS)
    if not re.fullmatch(r"[1-9][0-9]{0,3}", text):
        raise Error(f"{_PATIENCE_VARIABLE} is {text!r}: give a whole number from 1 to 9999")
    return int(text)


def _checked(name: str) -> str:
    """A name becomes part of a URL, where it must stay one."""
    if not re.fullmatch(r"[a-z0-9]([-a-z0-9.]*[a-z0-9])?", name):
        raise Error(f"{name!r} is no Kubernetes name: those have lower-case letters, digits and -")
    return name
