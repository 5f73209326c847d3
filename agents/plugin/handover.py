"""Gives a container its booked cards in Allocate, and checks them in PreStartContainer."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from agents.admission import added_up, check_booking, peak_loads
from agents.delivery.routes import Delivery
from agents.errors import HandoverError, ReadError
from agents.kubelet import Channel
from agents.mig import Partitioner
from agents.mps import PIPE_VARIABLE
from agents.plugin.answer import OWN_SHM, STAMP, AnswerSettings, build_answer, stamp
from agents.plugin.checkpoint import Entry, read_checkpoint
from agents.plugin.identify import Candidate, awaiting_admission, candidates, without_slot
from agents.plugin.served import devices_given, is_inherited, mig_devices, served_pods
from agents.pod_resources import listed_pods
from pipeline.events import Card, MalformedError
from pipeline.kube.client import ApiError, KubeClient
from pipeline.kube.objects import Pod
from pipeline.kube.watch import LIVE_PODS, list_of
from pipeline.manifests import GPUSHARE_MEMORY

log = logging.getLogger(__name__)

IDENTIFY_WITHIN_S = 5.0
"""The kubelet sets no deadline, and admits no pod of any kind while it waits."""
_VERIFY_WITHIN_S = 20.0
_PAUSE_S = 0.05


@dataclass(eq=False)
class Handover:
    """Keeps no state, so an agent that restarts has nothing to recover."""

    node: str
    folder: Path
    pod_resources: Channel
    api: KubeClient
    cards: Callable[[], Sequence[Card]]
    partitioner: Partitioner
    settings: AnswerSettings
    delivery: Delivery | None
    driver: Callable[[], str | None]
    _turn: asyncio.Lock = field(default_factory=asyncio.Lock, init=False)

    async def allocate(self, slots: int) -> Any:
        """The answer for the container being admitted. A HandoverError fails its pod for good."""
        (pod, container, wanted), entries, pods = await self._identify()
        if wanted != slots:
            raise HandoverError(
                f"the kubelet wants {slots} slot(s) but {pod.key}, which it seems to be admitting, "
                f"asks for {wanted}; create the pod again"
            )
        cards = {card.uuid: card for card in self.cards()}
        served = served_pods(entries, pods, cards, self.settings.gpushare_unit)
        for other, given in served:
            if given.whole_cards:
                raise HandoverError(
                    f"{other.key} got its GPUs from an earlier plugin, and nothing readable says "
                    "which; delete that pod, then create this one again"
                )
        others = (peak_loads(other, given) for other, given in served if other is not pod)
        booking = check_booking(pod, cards, others, self.settings.gpushare_unit)
        booked = booking.assignment.containers
        for other, given in served:
            if other is pod and not given.containers.items() <= booked.items():
                raise HandoverError("the booking was edited during admission; create the pod again")
        shares = booked[container]
        uuids = await self.partitioner.provide(shares, booking.with_others)
        answer = build_answer(pod, container, booking, uuids, cards, self.settings, self.driver())
        if self.delivery:
            whole = any(ask.whole for ask in booking.request.asks if ask.container == container)
            await self.delivery.add_to(answer, shares, uuids, whole=whole)
        log.info("container %s of %s gets %s", container, pod.key, ", ".join(uuids))
        return answer

    async def awaited(self) -> list[str]:
        """The pods that would fail if the plugin went now."""
        return awaiting_admission(await self._pods())

    async def require_slot(self) -> None:
        """Raises unless the container being given gpushare's units will also ask for its card."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(IDENTIFY_WITHIN_S):
                while True:
                    with contextlib.suppress(ReadError, ApiError, MalformedError):
                        listed = await listed_pods(self.pod_resources)
                        lacking = without_slot(listed, await self._pods()).values()
                        if not any(lacking):
                            return
                        if all(lacking):
                            break
                    await asyncio.sleep(_PAUSE_S)
        raise HandoverError(
            f"a container that asks for {GPUSHARE_MEMORY} alone would get no card; create the pod "
            "again where gpubus's webhook sees it"
        )

    async def verify(self, device_ids: Collection[str]) -> None:
        """Raises unless the container may start. The kubelet tries again after an error."""
        try:
            async with asyncio.timeout(_VERIFY_WITHIN_S):
                await self._verify(frozenset(device_ids))
        except TimeoutError:
            raise HandoverError(
                f"the hand-over was not verified in {_VERIFY_WITHIN_S:g} s; check the node's load"
            ) from None

    async def _verify(self, device_ids: frozenset[str]) -> None:
        # Init containers pass their ids on, and the kubelet can issue one twice.
        entries = [entry for entry in await self._checkpoint() if entry.device_ids == device_ids]
        if not entries:
            raise HandoverError("the kubelet has no record of this container's GPU; delete the pod")
        if all(map(is_inherited, entries)):
            return  # It keeps the earlier plugin's cards, which `served_pods` counts as taken.
        if any(entry.env.get(STAMP) != stamp(entry.pod_uid, entry.container) for entry in entries):
            raise HandoverError(
                "the GPU handed over was not booked for this container; delete the pod"
            )
        if any(OWN_SHM in entry.env for entry in entries):
            raise HandoverError(
                "the container's own /dev/shm would hide the one through which this driver's MPS "
                "sets its limit; remove that volume mount, ask for a whole card, or use driver 580 "
                "or later"
            )
        if any(PIPE_VARIABLE in entry.env for entry in entries):
            if self.settings.mps is None:
                raise HandoverError("the container needs MPS, which is now off; delete the pod")
            # Without a daemon CUDA ignores the limits, and says nothing.
            if cause := await self.settings.mps.trouble():
                raise HandoverError(
                    f"the MPS daemon is down ({cause}), so no limit would hold; "
                    "run `gpubus mps` on this node"
                )
        if not all([await self.partitioner.intact(mig_devices([entry])) for entry in entries]):
            await self._restore(entries)
        if self.delivery:
            # Another container with these ids may have ended, and its MIG instance be gone.
            for entry in entries:
                if await self.partitioner.intact(mig_devices([entry])):
                    await self.delivery.verify(entry.env, devices_given(entry))

    async def _restore(self, own: list[Entry]) -> None:
        """Recreate MIG instances, as is needed after a reboot. Those of ended pods stay away."""
        entries = await self._checkpoint()
        try:
            pods = await self._pods()
        except (ApiError, MalformedError) as error:
            raise HandoverError(
                f"the container's MIG instance is gone and the node's pods cannot be listed "
                f"({error}); it is recreated once the API server answers"
            ) from error
        cards = {card.uuid: card for card in self.cards()}
        served = served_pods(entries, pods, cards, self.settings.gpushare_unit)
        live = {pod.metadata.uid for pod, _ in served}
        if not (own := [entry for entry in own if entry.pod_uid in live]):
            raise HandoverError("the pod has ended and its MIG instance is gone; delete the pod")
        await self.partitioner.restore(
            mig_devices(own),
            mig_devices(entry for entry in entries if entry.pod_uid in live),
            added_up(peak_loads(pod, given) for pod, given in served),
        )

    async def _identify(self) -> tuple[Candidate, list[Entry], list[Pod]]:
        cause = "the kubelet or the API server is too slow"
        try:
            async with asyncio.timeout(IDENTIFY_WITHIN_S), self._turn:
                while True:
                    try:
                        # In this order, each read is at least as new as the one before.
                        listed = await listed_pods(self.pod_resources)
                        entries = await self._checkpoint()
                        pods = await self._pods()
                    except (ReadError, ApiError, MalformedError) as error:
                        cause = str(error)
                    else:
                        found = candidates(listed, entries, pods)
                        if len(found) == 1:
                            return found[0], entries, pods
                        if not found:
                            raise HandoverError(
                                "no pod on this node is waiting for its GPU; create the pod again"
                            )
                        # The others drop out as their status reaches the API server.
                        cause = f"it could be any of {len(found)} pods"
                    await asyncio.sleep(_PAUSE_S)
        except TimeoutError:
            raise HandoverError(
                f"cannot tell which pod the kubelet is admitting ({cause}); create the pod again"
            ) from None

    async def _checkpoint(self) -> list[Entry]:
        return await asyncio.to_thread(read_checkpoint, self.folder)

    async def _pods(self) -> list[Pod]:
        """Read afresh: a cache that lags could hide the true pod."""
        selector = {"fieldSelector": f"spec.nodeName={self.node},{LIVE_PODS}"}
        return await list_of(self.api, "/api/v1/pods", Pod, selector)
