"""The device plugin that the kubelet sees. It knows no pod and no card, and outlasts the agent.

The kubelet fails a pod for good if Allocate fails, and admits no other pod while it waits. So
Allocate gets a ticket at once. PreStartContainer holds up only its own pod and is tried again, so
that is where a container waits for the agent.
"""

import asyncio
import contextlib
import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from agents.errors import HandoverError, ReadError
from agents.plugin.line import AbsentError, Ask
from agents.plugin.offers import SLOT, Offer, is_retired, with_new_ticket
from agents.plugin.registration import Registration
from agents.plugin.service import DevicePlugin
from agents.plugin.wire import wire
from pipeline.tasks import Outage, until_first

log = logging.getLogger(__name__)

PATIENCE_S = 25.0
"""The kubelet gives PreStartContainer 30 s."""
POLL_S = 0.25
_PAUSE_S = 0.1


class Holder:
    def __init__(self, folder: Path, ask: Ask) -> None:
        self._folder = folder
        self._ask = ask
        self._edition: str | None = None
        self._offers: dict[str, Offer] = {}
        self._ids: dict[str, list[str]] = {}
        self._plugins: list[DevicePlugin] = []
        self._outage = Outage(log, "containers with GPUs wait")

    async def run(self) -> None:
        """Offers nothing until an agent says so, and then goes on until an agent says otherwise."""
        while True:
            self._plugins = [self._plugin(offer) for offer in self._offers.values()]
            registrations = (Registration(self._folder, each).run() for each in self._plugins)
            await until_first(self._until_other_resources(), *registrations)

    async def _until_other_resources(self) -> None:
        resources = list(self._offers)
        while resources == list(self._offers):
            await asyncio.sleep(POLL_S)
            watched = bool(self._plugins) and self._plugins[0].watched
            try:
                news = await self._call("offers", known=self._edition, watched=watched)
            except (HandoverError, ReadError) as error:
                self._outage.failed(str(error))
                continue
            self._outage.over()
            if news:
                self._edition = news["edition"]
                self._offers = {each[0]: Offer(*each) for each in news["offers"]}
                for offer in self._offers.values():
                    log.info("%s is answered %s", offer.resource, offer.describe_answer())
                # A new agent that cannot read its cards yet must not fail the pods on their way.
                self._ids |= {
                    name: offer.ids()
                    for name, offer in self._offers.items()
                    if any(offer.counts.values()) or name not in self._ids
                }

    def _plugin(self, offer: Offer) -> DevicePlugin:
        resource = offer.resource
        return DevicePlugin(
            resource,
            offer.socket_name,
            lambda: self._ids[resource],
            partial(self._allocate, resource),
            partial(self._pre_start, resource),
            is_retired if SLOT in offer.counts else None,
        )

    async def _allocate(self, resource: str, slots: int) -> Any:
        if (offer := self._offers.get(resource)) and offer.answer is not None:
            return with_new_ticket(offer.answer)
        return wire.Answer.FromString(bytes.fromhex(await self._call("allocate", slots=slots)))

    async def _pre_start(self, resource: str, ids: Sequence[str]) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(PATIENCE_S):
                while True:
                    with contextlib.suppress(AbsentError):
                        await self._ask("pre_start", {"resource": resource, "ids": list(ids)})
                        return
                    await asyncio.sleep(_PAUSE_S)
        raise HandoverError("the node's agent does not answer; the container starts once it does")

    async def _call(self, method: str, **arguments: object) -> Any:
        try:
            async with asyncio.timeout(PATIENCE_S):
                return await self._ask(method, arguments)
        except TimeoutError:
            raise HandoverError("the node's agent does not answer; check its log") from None
