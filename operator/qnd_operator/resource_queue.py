"""Tells the planner of the other jobs that are short of the same quota or GPUs."""

from collections.abc import Iterator

from qnd_api.job import TFQndJob
from qnd_api.kube.resources import QUOTAS
from qnd_api.model import Json
from qnd_api.planner import Capacity
from qnd_api.planner.queueing import Competitor, are_competitors, is_ahead
from qnd_api.status import Lack
from qnd_operator import pods, quotas
from qnd_operator.cache import Cache
from qnd_operator.client import ApiClient
from qnd_operator.settings import Settings
from qnd_operator.store import JobKey


class ResourceQueue:
    def __init__(self, client: ApiClient, settings: Settings, cache: Cache) -> None:
        self._client, self._settings, self._cache = client, settings, cache

    async def capacity(self, key: JobKey, job: TFQndJob, refusal: Lack | None) -> Capacity:
        """`refusal` is what a quota said to the job's last pod."""
        status = job.status
        if (shortage := status.planner_state.shortage) is None:
            about_to_start = not (status.planner_state.created or status.ended or job.spec.suspend)
            if about_to_start and not refusal:
                refusal = self._kept_for_older(key, job)
            return Capacity(refusal=refusal)

        lack, competitors = shortage.lack, []
        for competitor in self._others(key):
            if are_competitors(competitor.shortage.lack, lack):
                competitors.append(competitor)
                if is_ahead(competitor):
                    return Capacity(refusal=refusal, competitors=competitors)
        fits = can_fit = True
        if lack.quota and shortage.gave_back:
            quota = await self._client.get(QUOTAS.path(*lack.quota.split("/")))
            if room := quota and quotas.room(quota, lack.resource):
                needed = quotas.demand(pods.sketch(job, self._settings), lack)
                fits, can_fit = (needed <= amount for amount in room)
        will_free = can_fit and self._is_used_by_whole_job(key, lack)
        return Capacity(refusal=refusal, competitors=competitors, fits=fits, will_free=will_free)

    def _kept_for_older(self, key: JobKey, job: TFQndJob) -> Lack | None:
        """A newcomer must not take the room in a quota that an older job is waiting for."""
        seen = set()
        for competitor in filter(is_ahead, self._others(key)):
            lack = competitor.shortage.lack
            is_ours = lack.quota and lack.quota.startswith(f"{key.namespace}/")
            if is_ours and (lack.quota, lack.resource) not in seen:
                seen.add((lack.quota, lack.resource))
                if quotas.demand(pods.sketch(job, self._settings), lack):
                    return lack
        return None

    def _others(self, key: JobKey) -> Iterator[Competitor]:
        own_age = _age(key, self._cache.job(key) or {})
        for other, shortage in list(self._cache.shortages.items()):
            if other != key:
                older = _age(other, self._cache.job(other) or {}) < own_age
                holds = self._takes_room(other, shortage.lack)
                yield Competitor(shortage=shortage, older=older, holds=holds)

    def _takes_room(self, key: JobKey, lack: Lack) -> bool:
        # Nobody can tell when a pod on a lost node will go.
        states = (pod.state for pod in self._cache.pods.of(key))
        return any(
            s and (s.node or lack.quota) and (s.lingers or not s.exited) and not s.node_unreachable
            for s in states
        )

    def _is_used_by_whole_job(self, key: JobKey, lack: Lack) -> bool:
        for other in self._cache.pods.job_keys():
            if other == key or (lack.quota and other.namespace != key.namespace):
                continue
            if other not in self._cache.shortages and self._takes_room(other, lack):
                resource = lack.resource.removeprefix("requests.")
                is_device = "/" in resource and not resource.startswith("count/")
                if not is_device or any(resource in p.devices for p in self._cache.pods.of(other)):
                    return True
        return False


def _age(key: JobKey, body: Json) -> tuple[str, JobKey]:
    return body.get("metadata", {}).get("creationTimestamp", ""), key
