"""Where the API server keeps the kinds of object that qnd uses."""

from typing import NamedTuple

from qnd_api import names


class Resource(NamedTuple):
    api_version: str
    plural: str
    is_namespaced: bool = True

    def path(self, namespace: str | None, name: str = "") -> str:
        root = "api" if self.api_version == "v1" else "apis"
        scope = f"/namespaces/{namespace}" if namespace and self.is_namespaced else ""
        return f"/{root}/{self.api_version}{scope}/{self.plural}/{name}".rstrip("/")


JOBS = Resource(names.API_VERSION, names.PLURAL)
PODS = Resource("v1", "pods")
EVENTS = Resource("v1", "events")
SERVICES = Resource("v1", "services")
CLAIMS = Resource("v1", "persistentvolumeclaims")
CONFIG_MAPS = Resource("v1", "configmaps")
SECRETS = Resource("v1", "secrets")
QUOTAS = Resource("v1", "resourcequotas")
NODES = Resource("v1", "nodes", is_namespaced=False)
STORAGE_CLASSES = Resource("storage.k8s.io/v1", "storageclasses", is_namespaced=False)
ACCESS_REVIEWS = Resource(
    "authorization.k8s.io/v1", "selfsubjectaccessreviews", is_namespaced=False
)
DEPLOYMENTS = Resource("apps/v1", "deployments")
NETWORK_POLICIES = Resource("networking.k8s.io/v1", "networkpolicies")
LEASES = Resource("coordination.k8s.io/v1", "leases")
POD_GROUPS = {
    "Coscheduling": Resource("scheduling.x-k8s.io/v1alpha1", "podgroups"),
    "Volcano": Resource("scheduling.volcano.sh/v1beta1", "podgroups"),
}
