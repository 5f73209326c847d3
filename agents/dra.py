"""Keeps `share` mode off a node whose cards NVIDIA's DRA driver hands out too."""

import asyncio

from msgspec import Raw, Struct

from pipeline.claims import DRIVER
from pipeline.errors import GpubusError
from pipeline.events import decode
from pipeline.kube.client import KubeClient
from pipeline.kube.failures import attempt, ignoring
from pipeline.kube.watch import Page
from pipeline.tasks import Outage

_VERSIONS = ("v1", "v1beta2", "v1beta1")
_TIMEOUT_S = 3.0
_RECHECK_S = 120.0


class _Spec(Struct):
    devices: list[Raw] | None = None


class _Slice(Struct):
    spec: _Spec


class DraGuard:
    def __init__(self, api: KubeClient, node: str) -> None:
        self._api = api
        self._params = {
            "fieldSelector": f"spec.nodeName={node},spec.driver={DRIVER}",
            "resourceVersion": "0",
        }
        self._outage = Outage(
            __name__, "cannot tell whether NVIDIA's DRA driver has this node's GPUs"
        )

    async def check(self) -> None:
        """Raises GpubusError if the driver publishes a card here. A failed call is only logged."""
        slices = []
        with attempt(self._outage, cure="the agent needs `list` on resourceslices"):
            slices = await self._slices()
        if any(each.spec.devices for each in slices):
            raise GpubusError(
                f"NVIDIA's DRA driver ({DRIVER}) publishes this node's GPUs, so a card could be "
                "given out twice; turn off the driver's GPU part here, or take the label "
                "gpubus.io/mode off the node"
            )

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_RECHECK_S)
            await self.check()

    async def _slices(self) -> list[_Slice]:
        for version in _VERSIONS:
            path = f"/apis/resource.k8s.io/{version}/resourceslices"
            with ignoring(404):
                body = await self._api.call("GET", path, params=self._params, timeout_s=_TIMEOUT_S)
                return decode(body, Page[_Slice]).items or []
        return []
