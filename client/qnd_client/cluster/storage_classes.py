"""Which kind of claim `qnd push` makes: one that many nodes can mount, if that is to be had."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from qnd_api import names
from qnd_api.errors import Error
from qnd_api.kube.resources import CLAIMS, STORAGE_CLASSES
from qnd_api.model import Json
from qnd_client import console
from qnd_client.cluster.api import Api

# A class does not say which access modes it gives, so its provisioner must tell, or this.
SHARED_ANNOTATION = f"{names.GROUP}/shared"
_DEFAULT_ANNOTATION = "storageclass.kubernetes.io/is-default-class"
_FILE_SERVERS = re.compile(r"\b(nfs|cephfs|efs|azure-file)\b|^file\.csi\.azure\.com$")
# Each claim is a server of its own, of 100 GiB to terabytes, so nobody should get one unasked.
_COSTLY_FILE_SERVERS = re.compile(r"\b(filestore|fsx|lustre|azurelustre)\b")
_DISKS = re.compile(r"\b(ebs|pd|azure-disk|cinder|rbd|local-path)\b|^disk\.csi\.azure\.com$")


@dataclass(frozen=True, kw_only=True)
class NewClaim:
    size: str | None = None
    storage_class: str | None = None
    is_shared: bool = False


def make_claim(api: Api, name: str, wish: NewClaim, data_bytes: int) -> Json:
    classes = api.items_if_allowed(STORAGE_CLASSES)
    storage_class, is_shared = choose(wish, classes or [])
    if classes is not None and storage_class is None and not default_class(classes):
        console.warn(
            f"the cluster has no default StorageClass: if claim {name} stays Pending, delete it"
            f" and give --storage-class (it has: {', '.join(map(_name, classes)) or 'none'})"
        )
    size = wish.size or f"{max(1, math.ceil(2 * data_bytes / 2**30))}Gi"
    spec = {
        "accessModes": ["ReadWriteMany" if is_shared else "ReadWriteOnce"],
        "storageClassName": storage_class,
        "resources": {"requests": {"storage": size}},
    }
    claim = api.create(CLAIMS, {"metadata": {"name": name}, "spec": spec})
    kind = claim["spec"].get("storageClassName")
    console.note(
        f"made claim {name} of {size}"
        + (f" in class {kind}" if kind else "")
        + (", for many nodes" if is_shared else ", for one node at a time"),
    )
    return claim


def choose(wish: NewClaim, classes: Sequence[Json]) -> tuple[str | None, bool]:
    """The class, with None for the default, and whether to ask it for ReadWriteMany."""
    if wish.storage_class is not None:
        named = [each for each in classes if _name(each) == wish.storage_class]
        return wish.storage_class, wish.is_shared or any(map(_is_shared, named))
    default = default_class(classes)
    if default and _is_shared(default):
        return None, True
    fitting = [c for c in classes if _is_shared(c) and (wish.is_shared or not _is_costly(c))]
    if fitting:
        # Of a family such as azurefile and azurefile-premium, the plain one.
        return _name(min(fitting, key=lambda c: (_is_costly(c), len(_name(c)), _name(c)))), True
    if wish.is_shared and default and _DISKS.search(default["provisioner"]):
        raise Error(
            f"--shared needs a file server, and the default StorageClass {_name(default)} gives"
            f" disks: name another with --storage-class (it has: {', '.join(map(_name, classes))})"
        )
    return None, wish.is_shared


def default_class(classes: Sequence[Json]) -> Json | None:
    defaults = [each for each in classes if _annotation(each, _DEFAULT_ANNOTATION) == "true"]
    # Of several, Kubernetes takes the newest.
    return max(defaults, key=lambda each: each["metadata"]["creationTimestamp"], default=None)


def _is_shared(storage_class: Json) -> bool:
    if said := _annotation(storage_class, SHARED_ANNOTATION):
        return said == "true"
    provisioner = storage_class["provisioner"]
    if provisioner == "efs.csi.aws.com":  # Without parameters it makes no volumes.
        return "fileSystemId" in storage_class.get("parameters", {})
    return bool(_FILE_SERVERS.search(provisioner) or _COSTLY_FILE_SERVERS.search(provisioner))


def _is_costly(storage_class: Json) -> bool:
    is_chosen = _annotation(storage_class, SHARED_ANNOTATION) == "true"
    return not is_chosen and bool(_COSTLY_FILE_SERVERS.search(storage_class["provisioner"]))


def _annotation(storage_class: Json, key: str) -> str:
    return str(storage_class["metadata"].get("annotations", {}).get(key, ""))


def _name(storage_class: Json) -> str:
    return str(storage_class["metadata"]["name"])
