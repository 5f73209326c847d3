"""Creates and deletes pods and Jobs as their owner would, trying again through any outage."""

import asyncio
from http import HTTPStatus

from benchmarks.audit import Json
from benchmarks.chaos.facts import name_of, team_of
from pipeline.kube.client import ApiError, KubeClient, pod_path

_RETRY_S = 0.25


class Owner:
    def __init__(self, client: KubeClient) -> None:
        self.webhook_refusals: dict[str, str] = {}
        """By pod. The webhook fails closed, so a pod's owner tries again."""
        self._client = client
        self._paths: dict[str, str] = {}

    async def create(self, manifest: Json) -> None:
        name = name_of(manifest)
        team, is_job = team_of(manifest), manifest.get("kind") == "Job"
        path = f"/apis/batch/v1/namespaces/{team}/jobs/{name}" if is_job else pod_path(team, name)
        self._paths[name] = path
        while True:
            try:
                await self._client.call("POST", path.rpartition("/")[0], manifest, timeout_s=70)
                return
            except ApiError as error:
                if error.status == HTTPStatus.CONFLICT:
                    return
                if "webhook" in str(error):
                    self.webhook_refusals[name] = str(error)
                if error.status in (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY):
                    raise
            await asyncio.sleep(_RETRY_S)

    async def delete(self, name: str, grace_s: int) -> bool:
        options = {"gracePeriodSeconds": grace_s, "propagationPolicy": "Background"}
        return await self._remove("DELETE", self._paths[name], options)

    async def evict(self, name: str) -> bool:
        """False if its disruption budget forbids that."""
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        return await self._remove("POST", f"{self._paths[name]}/eviction", eviction)

    async def _remove(self, method: str, path: str, body: Json) -> bool:
        while True:
            try:
                await self._client.call(method, path, body)
                return True
            except ApiError as error:
                if error.status == HTTPStatus.NOT_FOUND:
                    return True
                if error.status == HTTPStatus.TOO_MANY_REQUESTS and "budget" in str(error):
                    return False
            await asyncio.sleep(_RETRY_S)
