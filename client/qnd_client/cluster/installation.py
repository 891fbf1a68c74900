"""What the operator's Deployment tells of it, where the user may see that."""

from dataclasses import dataclass

from qnd_api.kube.resources import DEPLOYMENTS
from qnd_api.model import Json
from qnd_client.cluster.api import Api

_SELECTOR = "app.kubernetes.io/name=qnd-operator"
_SUPERVISORS = "tfqnd.dev/restart-in-place"


@dataclass(frozen=True)
class Installation:
    # Those that serve the namespace.
    deployments: list[Json]

    def trouble_in(self, namespace: str) -> str | None:
        if not self.deployments:
            return f"no operator is installed for namespace {namespace}"
        if not any(each["status"].get("availableReplicas") for each in self.deployments):
            return "no operator is running"
        return None

    def setting(self, flag: str) -> list[str]:
        return [value for each in self.deployments[:1] for value in _values(each, flag)]

    @property
    def gpu_resource(self) -> str | None:
        return next(iter(self.setting("gpu-resource")), None)

    @property
    def version(self) -> str | None:
        labels = (each["metadata"].get("labels", {}) for each in self.deployments)
        return next((each.get("app.kubernetes.io/version") for each in labels), None)

    @property
    def has_supervisors(self) -> bool:
        """Whether it, and its default images, are known to restart in place."""
        notes = (each["metadata"].get("annotations", {}) for each in self.deployments[:1])
        return any(each.get(_SUPERVISORS) == "true" for each in notes)


def find_installation(api: Api) -> Installation | None:
    found = api.items_if_allowed(DEPLOYMENTS, everywhere=True, labelSelector=_SELECTOR)
    if found is None:
        return None
    own = api.namespace
    return Installation([each for each in found if own in (_values(each, "namespace") or [own])])


def _values(deployment: Json, flag: str) -> list[str]:
    args = deployment["spec"]["template"]["spec"]["containers"][0].get("args", ())
    return [arg.partition("=")[2] for arg in args if arg.startswith(f"--{flag}=")]
