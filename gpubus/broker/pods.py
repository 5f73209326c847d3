"""The release's own pods."""

import logging
import time

from pipeline.kube.client import KubeClient
from pipeline.kube.objects import Pod
from pipeline.kube.stamps import seconds
from pipeline.kube.watch import LIVE_PODS, list_of

log = logging.getLogger(__name__)

_LOST_AFTER_S = 60


def is_lost(pod: Pod) -> bool:
    """It is so long past its grace period that its node must have died."""
    end = pod.metadata.deletion_timestamp
    return end is not None and time.time() > seconds(end) + _LOST_AFTER_S


class ReleasePods:
    def __init__(self, client: KubeClient, namespace: str) -> None:
        self._client = client
        self._path = f"/api/v1/namespaces/{namespace}/pods"

    async def list(self, components: str) -> list[Pod]:
        """`components` are joined by commas."""
        labels = f"app.kubernetes.io/name=gpubus,app.kubernetes.io/component in ({components})"
        selector = {"labelSelector": labels, "fieldSelector": LIVE_PODS}
        return await list_of(self._client, self._path, Pod, selector)

    async def restart_broker(self) -> None:
        for pod in await self.list("broker"):
            await self._client.call("DELETE", f"{self._path}/{pod.metadata.name}")

    async def remove_lost_broker(self) -> None:
        """Kubernetes moves a volume to another node only once its last pod there is gone."""
        for pod in filter(is_lost, await self.list("broker")):
            log.warning("removing %s, whose node does not answer", pod.metadata.name)
            at_once = {"gracePeriodSeconds": 0}
            await self._client.call("DELETE", f"{self._path}/{pod.metadata.name}", at_once)
