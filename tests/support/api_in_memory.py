"""The operator on a cluster that exists only as dicts, with a clock that a test moves."""

import asyncio
import copy
import itertools
from datetime import timedelta
from types import SimpleNamespace

from pydantic_core import from_json, to_json

from qnd_api.kube.protocol import ApiError
from qnd_api.kube.resources import JOBS, PODS
from qnd_operator import provisioning, reconciler
from qnd_operator.cache import Cache
from qnd_operator.poller import Poller
from qnd_operator.settings import Settings
from qnd_operator.store import JobKey
from world import NOON, make_job

GPU = "nvidia.com/gpu"
QUOTA = "/api/v1/namespaces/lab/resourcequotas/few"


class Api:
    """Answers as `ApiClient` does, and tells the cache of each change as a watch does."""

    def __init__(self):
        self.objects, self.writes, self.logs, self.watchers = {}, [], {}, {}
        self.max_pods, self.now = None, NOON
        self._versions = itertools.count(1)

    def under(self, path):
        return [body for at, body in self.objects.items() if at.rpartition("/")[0] == path]

    def put(self, path, body):
        body = self.objects[path] = from_json(to_json(body))
        body["metadata"]["resourceVersion"] = str(next(self._versions))
        self._tell(path, body, deleted=False)
        return copy.deepcopy(body)

    def remove(self, path):
        self._tell(path, self.objects.pop(path), deleted=True)

    def _tell(self, path, body, *, deleted):
        if store := self.watchers.get(path.split("/")[-2]):
            store.heard(copy.deepcopy(body), deleted=deleted)

    def _pods_in_quota(self):
        return sum(p["status"].get("phase") != "Succeeded" for p in self.under(PODS.path("lab")))

    async def get(self, path):
        if path == QUOTA and self.max_pods is not None:
            used = {"pods": self._pods_in_quota()}
            return {"spec": {"hard": {"pods": self.max_pods}}, "status": {"used": used}}
        return copy.deepcopy(self.objects.get(path))

    async def pages(self, path, labelSelector="", fieldSelector=""):
        job = labelSelector.partition(",")[0].partition("=")[2]
        items = [o for o in self.under(path) if not job or job in o["metadata"]["labels"].values()]
        yield {"metadata": {"resourceVersion": str(next(self._versions))}, "items": items}

    async def text(self, path, *, tailLines, limitBytes=1 << 30, **_):
        lines = self.logs.get(path.split("/")[-2], "").splitlines(keepends=True)
        pieces = [line[at : at + 16384] for line in lines for at in range(0, len(line), 16384)]
        return "".join(pieces[-int(tailLines) :])[: int(limitBytes)]

    async def create(self, path, body, **_):
        await asyncio.sleep(0)
        at = f"{path}/{body['metadata']['name']}"
        if at in self.objects:
            raise ApiError(409, "exists", "AlreadyExists")
        if body["kind"] == "Pod" and self._pods_in_quota() == self.max_pods:
            raise ApiError(403, "is forbidden: exceeded quota: few, requested: pods=1, used: ...")
        self.writes.append(("create", at))
        own = {"uid": f"uid-{next(self._versions)}", "namespace": "lab"}
        return self.put(at, {"status": {}} | body | {"metadata": body["metadata"] | own})

    async def replace(self, path, body):
        at = path.removesuffix("/status")
        if body["metadata"]["resourceVersion"] != self.objects[at]["metadata"]["resourceVersion"]:
            raise ApiError(409, "conflict", "Conflict")
        self.writes.append(("replace", at))
        return self.put(at, self.objects[at] | {"status": body["status"]})

    async def patch(self, path, operations):
        self.writes.append(("patch", path))
        body = self.objects[path]
        for operation in operations:
            *parents, last = (x.replace("~1", "/") for x in operation["path"].split("/")[1:])
            parent = body
            for field in parents:
                parent = parent[field]
            if operation["op"] == "remove":
                del parent[int(last)]
            elif operation["op"] != "test":
                parent[last] = operation["value"]
        return self.put(path, body)

    async def delete(self, path, *, uid, force=False):
        body = self.objects.get(path)
        if body is None or body["metadata"]["uid"] != uid:
            return None
        self.writes.append(("force" if force else "delete", path))
        body["metadata"]["deletionTimestamp"] = (self.now + timedelta(seconds=30)).isoformat()
        answer = self.put(path, body)
        if force and not body["metadata"].get("finalizers"):
            self.remove(path)
        return answer


class Lab:
    """One namespace with an operator, a scheduler and kubelets."""

    def __init__(self, monkeypatch, *, gpus=0):
        self.api, self.gpus, self.events, self.silent = Api(), gpus, [], set()
        clock = SimpleNamespace(monotonic=lambda: (self.api.now - NOON).total_seconds())
        for module in (provisioning, reconciler):
            monkeypatch.setattr(module, "time", clock)
        self._loop = asyncio.new_event_loop()
        self.restart_operator()

    def close(self):
        self._loop.close()

    def run(self, work):
        return self._loop.run_until_complete(work)

    def restart_operator(self):
        api, settings = self.api, Settings(namespaces=("lab",))
        self._due = {}
        cache = self.cache = Cache(api, settings, lambda key: self._due.update({key: NOON}))
        dependents = {resource.plural: store for resource, store in cache.dependents.items()}
        api.watchers = {"tfqndjobs": cache.jobs, "pods": cache.pods, **dependents}
        self.poller = Poller(api, cache, lambda key: self._due.update({key: NOON}))
        events = SimpleNamespace(post=lambda job, event: self.events.append(event.reason))
        self._reconciler = reconciler.Reconciler(
            api, settings, cache, self.poller, events, now=lambda: api.now
        )
        self.run(cache.resync())

    def submit(self, name="job", **spec):
        body = make_job(name, **{"output": {"ephemeral": True}} | spec).to_json()
        self.api.now += timedelta(seconds=1)
        body["metadata"] |= {"uid": f"uid-{name}", "creationTimestamp": self.api.now.isoformat()}
        del body["status"]
        self.api.put(JOBS.path("lab", name), body)

    def edit(self, name="job", **spec):
        body = self.api.objects[path := JOBS.path("lab", name)]
        body["metadata"]["generation"] += 1
        self.api.put(path, body | {"spec": body["spec"] | spec})

    def status(self, name="job"):
        return self.api.objects[JOBS.path("lab", name)].get("status", {})

    def pods(self, job=None):
        return {
            pod["metadata"]["name"]: pod
            for pod in self.api.under(PODS.path("lab"))
            if job in (None, pod["metadata"]["labels"]["tfqnd.dev/job"])
        }

    def change(self, name, *, metadata=(), **status):
        pod = self.pods()[name]
        pod["metadata"].update(metadata)
        self.api.put(PODS.path("lab", name), pod | {"status": pod["status"] | status})

    def exit(self, name, code, message="", **status):
        ended = {"exitCode": code, "startedAt": NOON.isoformat(), "message": message}
        containers = [{"name": "trainer", "state": {"terminated": ended}}]
        phase = "Failed" if code else "Succeeded"
        self.change(name, **{"phase": phase, "containerStatuses": containers} | status)

    def lose_node_of(self, name):
        self.silent.add(self.pods()[name]["metadata"]["uid"])
        ready = {"type": "Ready", "status": "False"}
        self.change(name, conditions=[ready, {"type": "ContainersReady", "status": "True"}])

    def reconcile(self, name):
        key = JobKey("lab", name)
        self._due.pop(key, None)
        delay = self.run(self._reconciler.reconcile(key))
        if delay is not None:
            self._due.setdefault(key, self.api.now + timedelta(seconds=delay))

    def settle(self, seconds=0, *, shuffle=lambda items: None):
        end = self.api.now + timedelta(seconds=seconds)
        for _ in range(10_000):
            due = [key.name for key, at in self._due.items() if at <= self.api.now]
            shuffle(due)
            for name in due:
                self.reconcile(name)
            pods = list(self.pods())
            shuffle(pods)
            for name in pods:
                self._obey(name)
            next_visit = min(self._due.values(), default=None)
            if next_visit is None or next_visit > end:
                self.api.now = end
                return
            self.api.now = max(self.api.now, next_visit)
        raise AssertionError("the operator never came to rest")

    def _obey(self, name):
        pod = self.pods()[name]
        if pod["metadata"]["uid"] in self.silent:
            return
        if "deletionTimestamp" in pod["metadata"]:
            self.api.remove(PODS.path("lab", name))
        elif "nodeName" not in pod["spec"]:
            running = (p for p in self.pods().values() if p["status"].get("phase") == "Running")
            if sum(map(gpus_of, running)) + gpus_of(pod) <= self.gpus:
                pod["spec"]["nodeName"] = f"node-of-{pod['metadata']['uid']}"
                containers = [{"name": "trainer", "state": {"running": {}}}]
                self.change(name, phase="Running", containerStatuses=containers, conditions=[])
            elif not pod["status"]:
                message = f"0/3 nodes are available: 3 Insufficient {GPU}. preemption: 0/3 nodes"
                full = {"type": "PodScheduled", "status": "False", "message": message}
                self.change(name, conditions=[full])


def gpus_of(pod):
    return pod["spec"]["containers"][0]["resources"].get("limits", {}).get(GPU, 0)
