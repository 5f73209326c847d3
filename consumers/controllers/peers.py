"""Looks out for a live KAI, and for Volcano's and Kueue's queues. Every server does."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from http import HTTPStatus
from urllib.parse import quote

from msgspec import Struct, field

from consumers.state.peers import NAMED
from consumers.state.view import View
from pipeline.events import MalformedError, decode
from pipeline.kube.client import ApiError, KubeClient
from pipeline.kube.failures import ignoring
from pipeline.kube.objects import Named
from pipeline.kube.pods import passing
from pipeline.kube.watch import Page, list_of
from pipeline.tasks import Outage

_PERIOD_S = 5.0
_KAI = "KAI installation"
_KAI_CONFIGS = "/apis/kai.scheduler/v1/configs"
_QUEUES = {
    ("Volcano", "Queue"): ["/apis/scheduling.volcano.sh/v1beta1/queues"],
    ("Kueue", "ClusterQueue"): [
        f"/apis/kueue.x-k8s.io/{version}/clusterqueues" for version in ("v1beta2", "v1beta1")
    ],
}


class _ConfigSpec(Struct):
    namespace: str = ""


class _Config(Struct):
    spec: _ConfigSpec = field(default_factory=_ConfigSpec)


class _DeploymentSpec(Struct):
    replicas: int = 1


class _Deployment(Named):
    spec: _DeploymentSpec


class PeerLookout:
    def __init__(self, view: View, client: KubeClient) -> None:
        self._view, self._client = view, client
        self._answered = False
        self._outage = Outage(__name__, "looking for KAI")
        view.await_list(_KAI)

    async def run(self) -> None:
        while True:
            await self.step()
            await asyncio.sleep(_PERIOD_S)

    async def step(self) -> None:
        await self._look_for_kai()
        for name, paths in _QUEUES.items():
            with suppress(ApiError, MalformedError):  # Only a note depends on them.
                self._view.peers.queues[name] = await self._first_names(paths)

    async def _look_for_kai(self) -> None:
        """After a failure the last answer stands. With none, KAI is taken to run."""
        view = self._view
        try:
            runs = await self._kai_runs()
        except (ApiError, MalformedError) as error:
            self._outage.failed(str(error))
            if self._answered or (isinstance(error, ApiError) and passing(error)):
                return
            runs, view.peers.kai_unknown = True, str(error).replace(";", ",")[:300]
        else:
            self._outage.over()
            self._answered, view.peers.kai_unknown = True, ""
        view.quotas.kai_seen(runs=runs)
        view.listed(_KAI)

    async def _kai_runs(self) -> bool:
        """KAI's Config is cluster-scoped, so only an administrator can say where KAI lives.

        Its shards and queues outlast an uninstall. Its scheduler's Deployment does not, and unlike
        a pod it stays through a restart.
        """
        configs: list[_Config] = []
        with ignoring(HTTPStatus.NOT_FOUND):
            configs = await list_of(self._client, _KAI_CONFIGS, _Config)
        for namespace in {config.spec.namespace or "kai-scheduler" for config in configs}:
            path = f"/apis/apps/v1/namespaces/{quote(namespace, safe='')}/deployments"
            for each in await list_of(self._client, path, _Deployment):
                owners = {owner.kind for owner in each.metadata.owner_references or ()}
                if each.spec.replicas and "SchedulingShard" in owners:
                    return True
        return False

    async def _first_names(self, paths: Sequence[str]) -> list[str]:
        """From the first of the versions that is served."""
        for path in paths:
            with ignoring(HTTPStatus.NOT_FOUND):
                body = await self._client.call("GET", path, params={"limit": str(NAMED + 1)})
                return [each.metadata.name for each in decode(body, Page[Named]).items or ()]
        return []
