"""The objects beside a job's pods: Service, NetworkPolicy, output claim, PodGroup, TensorBoard."""

import asyncio
import hashlib
import json
from collections.abc import Awaitable, Iterable

from qnd_api import names
from qnd_api.job import TFQndJob
from qnd_api.kube import resources
from qnd_api.kube.protocol import ApiError
from qnd_api.kube.resources import Resource
from qnd_api.model import Json
from qnd_api.quantities import parse_quantity
from qnd_api.spec import DEFAULT_STORAGE
from qnd_api.status import JobStatus
from qnd_api.tasks import Cause
from qnd_operator import blockers, placement, pods, quotas, tensorboard, volumes
from qnd_operator.blockers import BlockedError
from qnd_operator.cache import Cache
from qnd_operator.client import ApiClient
from qnd_operator.pod_states import missing_claim
from qnd_operator.rendering import render
from qnd_operator.settings import Settings
from qnd_operator.store import controller_uid

# Tells an object that is as we want it from one that is not, whatever the server has added.
_DIGEST = f"{names.GROUP}/digest"
_GENERATION = f"{names.GROUP}/generation"


async def all_of(work: Iterable[Awaitable[object]]) -> None:
    """Run side by side, and raise the first error only when nothing is under way any more."""
    for outcome in await asyncio.gather(*work, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome


class Dependents:
    def __init__(
        self, client: ApiClient, settings: Settings, cache: Cache, job: TFQndJob, before: JobStatus
    ) -> None:
        self._client, self._settings, self._cache, self._job = client, settings, cache, job
        self._namespace = job.metadata.namespace
        self._seen_generation = before.observed_generation
        self._claim: Json = {}
        self._data_claims: list[Json] = []

    @property
    def disks(self) -> volumes.Disks:
        modes = self._claim.get("spec", {}).get("accessModes", ())
        return volumes.Disks(
            output_is_shared="ReadWriteMany" in modes,
            one_node_data=tuple(filter(volumes.is_for_one_node, self._data_claims)),
        )

    async def provide_for_tasks(self) -> None:
        job = self._job
        service = self._apply(resources.SERVICES, render("service", job))
        if job.spec.network_policy:
            policy = self._apply(resources.NETWORK_POLICIES, render("network_policy", job))
        else:
            policy = self._remove(resources.NETWORK_POLICIES, job.metadata.name)
        await all_of([service, policy, self._provide_output(), self._provide_pod_group()])
        # After the output, whose claim may serve as data too.
        if not job.status.ended:
            self._data_claims = [await self._existing_claim(name) for name in job.spec.data_claims]

    async def provide_tensorboard(self, node: str | None, *, may_start: bool) -> None:
        """`node` is where a task uses the output."""
        job, name = self._job, names.tensorboard(self._job.metadata.name)
        if not job.spec.tensorboard.enabled:
            await all_of(
                self._remove(kind, name) for kind in (resources.DEPLOYMENTS, resources.SERVICES)
            )
            return
        await self._apply(resources.SERVICES, render("tensorboard_service", job))
        if not may_start:
            return
        follows = bool(volumes.output_claim_name(job)) and not self.disks.output_is_shared
        node = node if follows else None
        generation = str(job.metadata.generation)
        found = await self._client.get(resources.DEPLOYMENTS.path(self._namespace, name))
        if found and controller_uid(found) == job.metadata.uid:
            self._cache.dependents[resources.DEPLOYMENTS].learned(found)
            pinned = placement.node_of(found["spec"]["template"])
            # With no task to follow it stays where it serves, and otherwise goes where it can.
            if node is None and found.get("status", {}).get("availableReplicas"):
                node = pinned
            annotations = found["metadata"].get("annotations", {})
            made_for = annotations.get(_GENERATION, str(self._seen_generation))
            # A new release of the operator is no reason to restart it.
            if (pinned, made_for) == (node, generation):
                return
        body = tensorboard.deployment(job, self._settings, follows=follows, node=node)
        body["metadata"]["annotations"] = {_GENERATION: generation}
        await self._apply(resources.DEPLOYMENTS, body)

    async def _existing_claim(self, name: str) -> Json:
        if claim := await self._client.get(resources.CLAIMS.path(self._namespace, name)):
            return claim
        raise BlockedError(missing_claim(name))

    async def _provide_output(self) -> None:
        job, name = self._job, volumes.output_claim_name(self._job)
        if name is None:
            return
        if job.spec.output.makes_claim:
            storage = job.spec.output.storage or DEFAULT_STORAGE
            body = render("output_claim", job, storage=storage)
            claim = await self._find_or_create(resources.CLAIMS, body)
            if claim["metadata"].get("labels", {}).get(names.JOB_LABEL) != job.metadata.name:
                advice = "name it in output.claimName to use it, or rename the job"
                raise BlockedError(Cause("NameTaken", f"claim {name} is not qnd's: {advice}"))
        else:
            claim = await self._existing_claim(name)
        if "deletionTimestamp" in claim["metadata"]:
            raise BlockedError(Cause("ClaimMissing", f"claim {name} is being deleted"))
        self._claim = claim

    async def grow_output(self) -> None:
        wanted = self._job.spec.output.storage
        if wanted and parse_quantity(wanted) > parse_quantity(
            self._claim["spec"]["resources"]["requests"]["storage"]
        ):
            change = {"op": "replace", "path": "/spec/resources/requests/storage", "value": wanted}
            await self._patch(resources.CLAIMS, self._claim, [change])

    async def _provide_pod_group(self) -> None:
        gang = self._job.spec.scheduling.gang
        try:
            if gang == "Kueue":
                if await self._client.get("/apis/kueue.x-k8s.io") is None:
                    raise _gang_missing(gang)
            elif gang:
                resource = resources.POD_GROUPS[gang]
                requests = quotas.requests(pods.sketch(self._job, self._settings))
                body = render(
                    "pod_group", self._job, api_version=resource.api_version, requests=requests
                )
                await self._apply(resource, body)
        except ApiError as error:
            raise _gang_missing(gang) if error.code == 404 else error from None

    async def _apply(self, resource: Resource, body: Json) -> None:
        digest = hashlib.sha256(json.dumps(body["spec"], sort_keys=True).encode()).hexdigest()[:16]
        marks = body["metadata"].setdefault("annotations", {})
        marks[_DIGEST] = digest
        found = await self._find_or_create(resource, body)
        if controller_uid(found) != self._job.metadata.uid:
            raise blockers.name_taken(body["kind"], body["metadata"]["name"])
        if store := self._cache.dependents.get(resource):
            store.learned(found)
        annotations = found["metadata"].get("annotations", {})
        # A Service's spec never varies, and holds addresses that the server chose.
        if (marked := annotations | marks) != annotations and resource != resources.SERVICES:
            changes = [
                {"op": "add", "path": "/spec", "value": body["spec"]},
                {"op": "add", "path": "/metadata/annotations", "value": marked},
            ]
            await self._patch(resource, found, changes)

    async def _find_or_create(self, resource: Resource, body: Json) -> Json:
        name = body["metadata"]["name"]
        path = resource.path(self._namespace, name)
        # A new job has nothing yet, so creating without looking saves half the requests.
        if self._seen_generation and (found := await self._client.get(path)):
            return found
        try:
            return await self._client.create(resource.path(self._namespace), body)
        except ApiError as error:
            # Admission, a quota's too, comes before the check for an object of the same name.
            may_exist = error.code == 403 or error.is_about_a_taken_name
            if may_exist and (found := await self._client.get(path)):
                return found
            raise blockers.explain(error, body["kind"], name) from None

    async def _patch(self, resource: Resource, found: Json, changes: list[Json]) -> None:
        name = found["metadata"]["name"]
        same_object = {"op": "test", "path": "/metadata/uid", "value": found["metadata"]["uid"]}
        try:
            await self._client.patch(resource.path(self._namespace, name), [same_object, *changes])
        except ApiError as error:
            raise blockers.explain(error, found["kind"], name) from None

    async def _remove(self, resource: Resource, name: str) -> None:
        # Only an edit can have made an object unwanted.
        if self._job.metadata.generation == 1:
            return
        path = resource.path(self._namespace, name)
        found = await self._client.get(path)
        if found and controller_uid(found) == self._job.metadata.uid:
            await self._client.delete(path, uid=found["metadata"]["uid"])


def _gang_missing(gang: str | None) -> BlockedError:
    message = f"{gang}'s CRDs are not installed: install {gang}, or remove scheduling.gang"
    return BlockedError(Cause("GangSchedulerMissing", message))
