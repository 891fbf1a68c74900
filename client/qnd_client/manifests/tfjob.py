"""Kubeflow's TFJob as a TFQndJob that runs the same program, with notes on what differs."""

import json
from pathlib import Path
from typing import Any

from qnd_api import names
from qnd_api.errors import Error
from qnd_api.gpus import DEFAULT_RESOURCE
from qnd_api.job import MAX_NAME_LENGTH, to_job_name
from qnd_api.model import Json
from qnd_client.manifests import tfjob_schema
from qnd_client.manifests.documents import Document, read_documents
from qnd_client.manifests.jobs import parse_job

_ROLES = {
    "chief": "master",
    "master": "master",
    "worker": "worker",
    "ps": "ps",
    "evaluator": "evaluator",
}
# From the strictest to the most lenient.
_RESTART_POLICIES = {
    "Never": "Never",
    "ExitCode": "OnTransientFailure",
    "OnFailure": "OnFailure",
    "Always": "OnFailure",
}
_SAME_POLICIES = (
    "cleanPodPolicy",
    "ttlSecondsAfterFinished",
    "activeDeadlineSeconds",
    "backoffLimit",
)
_KUEUE_LABEL = "kueue.x-k8s.io/queue-name"
_GROUP_ANNOTATION = "scheduling.k8s.io/group-name"


def convert_file(path: Path) -> tuple[list[Json], list[str]]:
    """All objects of the file, its TFJobs converted, and the notes."""
    objects, notes = [], []
    for document in read_documents(path):
        if document.value.get("kind") != "TFJob":
            objects.append(document.value)
            continue
        tfjob_schema.check(document)
        if not _ROLES.keys() & map(str.lower, document.value["spec"]["tfReplicaSpecs"]):
            place = document.locate(("spec", "tfReplicaSpecs"))
            raise Error(f"{place}: no role is Chief, Master, Worker, PS or Evaluator")
        # Through JSON, so that roles which share an anchor each get a copy of their own.
        conversion = _Conversion(json.loads(json.dumps(document.value)))
        name = parse_job(
            Document(f"{document.file}, once converted", conversion.job, {})
        ).metadata.name
        objects.append(conversion.job)
        notes += [f"{name}: {note}" for note in dict.fromkeys(conversion.notes)]
    if not notes:
        raise Error(f"{path} holds no TFJob")
    return objects, notes


class _Conversion:
    """Takes fields out of the TFJob as it goes, so that whatever is left can be reported."""

    def __init__(self, old: Json) -> None:
        self.notes: list[str] = []
        self._restart_policies: set[str] = set()
        old_spec = old.get("spec", {})
        metadata = self._metadata(old.get("metadata", {}))
        roles = self._roles(old_spec.pop("tfReplicaSpecs"))
        spec = (
            self._shared_by(roles) | {"injectFlags": False, "output": {"ephemeral": True}} | roles
        )
        spec.setdefault("master", {"replicas": 0})
        # Older files have the policies directly under spec.
        policy = old_spec.pop("runPolicy", {}) | old_spec
        if queue := metadata.get("labels", {}).pop(_KUEUE_LABEL, None):
            spec["scheduling"] = {"gang": "Kueue", "queue": queue}
            self._changed(f"the label {_KUEUE_LABEL} becomes scheduling")
        spec |= self._policies(policy, has_gang="scheduling" in spec)
        self._changed(
            "each task gets TF_CONFIG and no flags (injectFlags: false); its address is now "
            "POD.JOB.NAMESPACE.svc:2222"
        )
        if "evaluator" in spec:
            spec["output"] = {"storage": "1Gi"}
            self._changed("an evaluator needs a shared output, so a 1Gi claim is made")
        else:
            self._changed(
                "output is ephemeral, so no claim is made; the program's own volumes carry over"
            )
        self._changed(
            "only the job's own pods can reach its pods (networkPolicy), pods get fsGroup 1000, "
            "and they get a service-account token only if the template names an account"
        )
        self.job = {
            "apiVersion": names.API_VERSION,
            "kind": names.KIND,
            "metadata": metadata,
            "spec": spec,
        }

    def _changed(self, note: str) -> None:
        self.notes.append(f"changed: {note}")

    def _dropped(self, note: str) -> None:
        self.notes.append(f"dropped: {note}")

    def _drop_rest(self, fields: Json, where: str) -> None:
        for field in fields:
            self._dropped(f"{where}{field} has no counterpart")

    def _metadata(self, old: Json) -> Json:
        old_name = old.get("name") or old.get("generateName", "")
        name = to_job_name(old_name)
        if name != old.get("name"):
            self._changed(
                f"the name {old_name!r} becomes {name}: a fixed DNS label of at most "
                f"{MAX_NAME_LENGTH} characters"
            )
        old.get("annotations", {}).pop("kubectl.kubernetes.io/last-applied-configuration", None)
        return {"name": name} | {
            k: old[k] for k in ("namespace", "labels", "annotations") if old.get(k)
        }

    def _roles(self, old: Json) -> Json:
        roles: Json = {}
        for old_name, replica in old.items():
            role = _ROLES.get(old_name.lower())
            if role is None or role in roles:
                self._dropped(
                    f"the role {old_name}: there are master, worker, ps and evaluator, once each"
                )
                continue
            replicas = replica.pop("replicas", 1)
            if role in ("master", "evaluator") and replicas > 1:
                self._changed(f"{old_name} has 1 replica, not {replicas}")
                replicas = 1
            if old_name.lower() == "master":
                self._changed("TF_CONFIG calls the master chief")
            if role == "evaluator":
                self._changed(
                    "the job ends only when the evaluator does, which is not in TF_CONFIG's cluster"
                )
            self._restart_policies.add(replica.pop("restartPolicy", "Never"))
            roles[role] = {"replicas": replicas} | self._pod(replica.pop("template"), old_name)
            self._drop_rest(replica, f"{old_name}.")
        return roles

    def _pod(self, template: Json, role: str) -> Json:
        old_metadata, pod = template.get("metadata", {}), template["spec"]
        if old_metadata.get("annotations", {}).pop(_GROUP_ANNOTATION, None):
            self._dropped(f"the annotation {_GROUP_ANNOTATION}: for a gang, set scheduling.gang")
        metadata = {k: v for k in ("labels", "annotations") if (v := old_metadata.pop(k, None))}
        self._drop_rest(old_metadata, f"{role}.template.metadata.")
        if pod.pop("restartPolicy", None):
            self._dropped("the pod's own restartPolicy: the job's decides")

        containers = pod["containers"]
        main = next((each for each in containers if each["name"] == "tensorflow"), containers[0])
        self._changed(f"the container {main['name']} is now called {names.CONTAINER}")
        main["name"] = names.CONTAINER
        for port in [each for each in main.get("ports", ()) if each.get("name") == "tfjob-port"]:
            main["ports"].remove(port)
            if port["containerPort"] != names.TASK_PORT:
                self._changed(
                    f"tasks listen on port {names.TASK_PORT}, not {port['containerPort']}"
                )

        tasks: Json = {}
        resources = main.pop("resources", {})
        gpus = [resources.get(kind, {}).pop(DEFAULT_RESOURCE, 0) for kind in ("limits", "requests")]
        if count := max(map(int, gpus)):
            tasks["gpus"] = count
        if resources := _without_empty(resources):
            tasks["resources"] = resources
        return tasks | {"template": _without_empty({"metadata": metadata, "spec": pod})}

    def _shared_by(self, roles: Json) -> Json:
        """Moves to the job what all roles' main containers have in common."""
        mains = [
            next(c for c in tasks["template"]["spec"]["containers"] if c["name"] == names.CONTAINER)
            for tasks in roles.values()
        ]
        shared = {"image": mains[0]["image"]}
        shared |= {
            field: mains[0][field]
            for field in ("command", "args")
            if field in mains[0] and all(main.get(field) == mains[0][field] for main in mains)
        }
        for tasks, main in zip(roles.values(), mains, strict=True):
            for field in [f for f, value in main.items() if value == [] or value == shared.get(f)]:
                del main[field]
            if tasks["template"] == {"spec": {"containers": [{"name": names.CONTAINER}]}}:
                del tasks["template"]
        return shared

    def _policies(self, old: Json, *, has_gang: bool) -> Json:
        chosen = max(self._restart_policies, key=list(_RESTART_POLICIES).index)
        policy = {"restartPolicy": _RESTART_POLICIES[chosen]}
        policy |= {field: old.pop(field) for field in _SAME_POLICIES if field in old}
        if chosen == "Never":
            self._changed(
                "restartPolicy Never also fails the job on an eviction; "
                "OnTransientFailure would not"
            )
        else:
            self._changed(
                f"restartPolicy {' and '.join(sorted(self._restart_policies))} becomes "
                f"{policy['restartPolicy']} for all roles, and a lost ps or leader "
                "restarts all tasks"
            )
            if "backoffLimit" not in policy:
                self._changed("backoffLimit is 6, where there was none")
        if "cleanPodPolicy" not in policy:
            self._changed("cleanPodPolicy is Running, whatever your Kubeflow's default was")
        fields: Json = {"runPolicy": policy}
        if old.pop("suspend", False) and not has_gang:
            fields["suspend"] = True
        if (scheduling := old.pop("schedulingPolicy", None)) is not None and has_gang:
            self._dropped("schedulingPolicy, since Kueue schedules the job")
        elif scheduling is not None:
            fields["scheduling"] = self._scheduling(scheduling)
        if old.pop("successPolicy", ""):
            self._dropped("successPolicy: the job succeeds when its master, or else worker 0, does")
        if old.pop("enableDynamicWorker", False):
            self._dropped("enableDynamicWorker: scaling restarts all tasks")
        self._drop_rest(old, "")
        return fields

    def _scheduling(self, old: Json) -> Json:
        new = {"gang": "Volcano", "queue": old.pop("queue", None)}
        new["priorityClassName"] = old.pop("priorityClass", None)
        self._changed(
            "schedulingPolicy becomes a Volcano gang of all tasks; or set gang: Coscheduling"
        )
        self._drop_rest(old, "schedulingPolicy.")
        return _without_empty(new)


def _without_empty(fields: dict[str, Any]) -> Json:
    return {name: value for name, value in fields.items() if value}
