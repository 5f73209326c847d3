"""The placeholder pods in the API server, and the ConfigMap that owns them.

The chart has that ConfigMap only while it has pools, so Kubernetes removes the placeholders with
the pools, at an uninstall and at a roll-back. Its annotations carry each pool's purchases over to
the next leader.
"""

import asyncio
import contextlib
import logging
from collections.abc import Mapping
from http import HTTPStatus
from urllib.parse import quote

from consumers.explain.purchases import Purchases
from consumers.explain.scale_up import Pool
from pipeline.events import MalformedError, decode, encode
from pipeline.kube.client import KubeClient, read_object
from pipeline.kube.failures import attempt, ignoring
from pipeline.kube.objects import Metadata, Named, Pod
from pipeline.kube.pods import evict
from pipeline.kube.watch import list_of
from pipeline.placeholders import (
    PLACEHOLDER_LABEL,
    PLACEHOLDER_SCHEDULER,
    UNSCHEDULABLE,
    placeholder,
)
from pipeline.tasks import Outage

log = logging.getLogger(__name__)

_OWNER = "gpubus-node-pools"
_PREFIX = "scale-up.gpubus.io/"
_SWEEP_S = 600.0


class Placeholders:
    def __init__(self, client: KubeClient, namespace: str) -> None:
        self._client = client
        self._namespace = namespace
        self._pods = f"/api/v1/namespaces/{quote(namespace)}/pods"
        self._maps = f"/api/v1/namespaces/{quote(namespace)}/configmaps"
        self._owner = Metadata()

    def how_to_retry(self, pool: str) -> str:
        return f"kubectl -n {self._namespace} annotate configmap {_OWNER} {_PREFIX}{pool}-"

    async def read(self) -> dict[str, Purchases]:
        """By pool. Call it first in each round."""
        path = f"{self._maps}/{_OWNER}"
        # Without the chart nobody else makes it. One that goes later is being uninstalled.
        if not self._owner.uid and not await read_object(self._client, path, Named):
            await self._client.call("POST", self._maps, {"metadata": {"name": _OWNER}})
        self._owner = decode(await self._client.call("GET", path), Named).metadata
        found = {}
        for key, text in self._notes().items():
            with contextlib.suppress(MalformedError):
                found[key.removeprefix(_PREFIX)] = decode(text.encode(), Purchases)
        return found

    def _notes(self) -> dict[str, str]:
        annotations = self._owner.annotations or {}
        return {key: text for key, text in annotations.items() if key.startswith(_PREFIX)}

    async def write(self, purchases: Mapping[str, Purchases]) -> None:
        notes = {_PREFIX + pool: encode(each).decode() for pool, each in purchases.items()}
        if notes != (old := self._notes()):
            # The version keeps us from bringing back what an operator has just removed.
            version, edits = self._owner.resource_version, dict.fromkeys(old) | notes
            patch = {"metadata": {"resourceVersion": version, "annotations": edits}}
            await self._client.call("PATCH", f"{self._maps}/{_OWNER}", patch)

    async def keep(self, wanted: Mapping[str, Pool]) -> None:
        """Names are by pool and number, so that a new leader makes no second one."""
        client, pods, there = self._client, self._pods, {}
        for pod in await self._list():
            name = pod.metadata.name
            pool = wanted.get(name)
            if pool and (pod.owner, pod.spec.node_selector) == (self._owner.uid, pool.labels):
                there[name] = pod
            else:
                with ignoring(HTTPStatus.NOT_FOUND):
                    await client.call("DELETE", f"{pods}/{quote(name)}")
        owner = {"apiVersion": "v1", "kind": "ConfigMap", "name": _OWNER, "uid": self._owner.uid}
        for name, pool in wanted.items():
            if name not in there:
                manifest = placeholder(name, pool.name, pool.labels, pool.taints)
                manifest["metadata"]["ownerReferences"] = [owner]
                await client.call("POST", pods, manifest)
        # Only now, and together: an autoscaler acts on the condition, and a gang needs all.
        for name in wanted:
            if name not in there or not there[name].status.conditions:
                status = {"status": {"conditions": [UNSCHEDULABLE]}}
                await client.call("PATCH", f"{pods}/{quote(name)}/status", status)

    async def sweep(self) -> None:
        """For a server with no pools. That may not delete pods, but it may evict them."""
        outage = Outage(log, "removing placeholders")
        while True:
            with attempt(outage):
                for pod in await self._list():
                    with ignoring(HTTPStatus.NOT_FOUND):
                        await evict(self._client, pod.key, pod.metadata.uid, dry_run=False)
            await asyncio.sleep(_SWEEP_S)

    async def _list(self) -> list[Pod]:
        pods = await list_of(self._client, self._pods, Pod, {"labelSelector": PLACEHOLDER_LABEL})
        return [pod for pod in pods if pod.spec.scheduler_name == PLACEHOLDER_SCHEDULER]
