"""Learns from the Node's annotations which faults an operator has cleared."""

import asyncio
from collections.abc import Iterable

from pipeline.cordon import CLEAR_PREFIX, by_card
from pipeline.events import Card, decode
from pipeline.kube.client import KubeClient
from pipeline.kube.failures import attempt
from pipeline.kube.objects import Node
from pipeline.tasks import Outage


class Clearances:
    """A healthy node asks the API server nothing, and a slow one delays no heartbeat."""

    def __init__(self, api: KubeClient, node: str) -> None:
        self._api = api
        self._path = f"/api/v1/nodes/{node}"
        self._wanted = asyncio.Event()
        self._outage = Outage(__name__, f"`gpubus uncordon` cannot reach {node}")
        self.fault_ids: dict[str, str] = {}

    def refresh_for(self, cards: Iterable[Card]) -> None:
        if any(card.fault_id for card in cards):
            self._wanted.set()

    async def run(self) -> None:
        while True:
            await self._wanted.wait()
            with attempt(self._outage, cure="the agent needs `get` on its Node"):
                body = await self._api.call("GET", self._path, params={"resourceVersion": "0"})
                self.fault_ids = by_card(decode(body, Node), CLEAR_PREFIX)
            self._wanted.clear()
