"""Exchanges a container's ticket for its booked cards, and checks them before each start."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from agents.admission import Bookings, added_up, check_booking, peak_loads
from agents.delivery.routes import Delivery
from agents.errors import HandoverError, ReadError, RefusedError
from agents.kubelet import Channel
from agents.mig import Partitioner
from agents.mps import PIPE_VARIABLE
from agents.plugin.answer import OWN_SHM, STAMP, AnswerSettings, build_answer, stamp
from agents.plugin.checkpoint import Entry, read_checkpoint
from agents.plugin.identify import Candidate, awaiting_admission, candidates
from agents.plugin.offers import with_new_ticket
from agents.plugin.served import (
    devices_given,
    is_inherited,
    is_new,
    is_slot,
    is_waiting,
    memory_given,
    mig_devices,
    served_pods,
    shares_given,
)
from agents.plugin.stand_in import without_slot
from agents.plugin.tickets import Grant, Tickets
from agents.pod_resources import listed_pods
from pipeline.assignment import Share
from pipeline.events import Card, MalformedError, RefusedPod
from pipeline.kube.client import ApiError, KubeClient
from pipeline.kube.objects import Pod
from pipeline.kube.watch import LIVE_PODS, list_of
from pipeline.manifests import GPUSHARE_MEMORY
from pipeline.tasks import Outage

log = logging.getLogger(__name__)

IDENTIFY_WITHIN_S = 5.0
"""The kubelet sets no deadline, and admits no pod of any kind while it waits."""
_VERIFY_WITHIN_S = 20.0
_PAUSE_S = 0.05
_TIDY_S = 5.0


class Start(NamedTuple):
    """A container that has its cards, and is about to start or to restart."""

    pod_uid: str
    container: str
    shares: Sequence[Share]


Guard = Callable[[Start], Awaitable[None]]
"""Holds a container back by waiting, or by raising HandoverError. The kubelet tries again."""


@dataclass(eq=False)
class Handover:
    """All that must outlast the agent is in the kubelet's checkpoint and in `tickets`."""

    node: str
    folder: Path
    pod_resources: Channel
    api: KubeClient
    cards: Callable[[], Sequence[Card]]
    partitioner: Partitioner
    settings: AnswerSettings
    delivery: Delivery | None
    driver: Callable[[], str | None]
    tickets: Tickets
    guards: list[Guard] = field(default_factory=list)
    """Run in this order before each start, once all else is checked, within `_VERIFY_WITHIN_S`."""
    held_slots: list[str] = field(default_factory=list, init=False)
    _refused: dict[tuple[str, str], str] = field(default_factory=dict, init=False)
    _turn: asyncio.Lock = field(default_factory=asyncio.Lock, init=False)
    _outage: Outage = field(default_factory=lambda: Outage(log, "removing old tickets"), init=False)

    def blank_ticket(self) -> str | None:
        """The holder's answer to every Allocate, if this node's runtime can take a ticket."""
        answer = self.delivery.blank_ticket() if self.delivery else None
        return None if answer is None else bytes(answer.SerializeToString()).hex()

    def refused(self) -> tuple[RefusedPod, ...]:
        causes = {uid: cause for (uid, _), cause in self._refused.items()}
        return tuple(RefusedPod(uid=uid, cause=cause) for uid, cause in causes.items())

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_TIDY_S)
            await self.tidy()

    async def tidy(self) -> None:
        """Forgets the containers that the kubelet has forgotten."""
        try:
            # What is listed before the checkpoint is read cannot be newer than that.
            kept, refused = await asyncio.to_thread(self.tickets.all), set(self._refused)
            specs = await asyncio.to_thread(self.delivery.ticket_files) if self.delivery else {}
            entries = await self._checkpoint()
            units = (
                await asyncio.to_thread(read_checkpoint, self.folder, GPUSHARE_MEMORY)
                if refused
                else ()
            )
            self.held_slots = sorted({i for e in entries for i in e.device_ids if is_slot(i)})
            for key in refused - {entry.key for entry in (*entries, *units)}:
                self._refused.pop(key, None)
            live = {entry.ticket or "" for entry in entries}
            await asyncio.to_thread(self.tickets.forget, kept - live)
            for file in (file for file, ticket in specs.items() if ticket not in live):
                await asyncio.to_thread(file.unlink, missing_ok=True)
            self._outage.over()
        except (ReadError, OSError) as error:
            self._outage.failed(str(error))

    async def allocate(self, slots: int) -> Any:
        """The answer for the container being admitted. A HandoverError fails its pod for good."""
        if (blank := self.blank_ticket()) is not None:  # The holder has yet to hear of it.
            return with_new_ticket(blank)
        (pod, container, wanted), entries, pods = await self._identify()
        if wanted != slots:  # Its name stays out of the error, which may go on another's pod.
            log.warning("the kubelet seems to be admitting %s", pod.key)
            raise HandoverError(
                f"the kubelet wants {slots} slot(s) but the pod that it seems to be admitting "
                f"asks for {wanted}; create the pod again"
            )
        answer, devices = await self._answer(pod, container, entries, pods)
        if self.delivery:
            await self.delivery.add_to(answer, devices)
        return answer

    async def _answer(
        self, pod: Pod, container: str, entries: list[Entry], pods: list[Pod]
    ) -> tuple[Any, dict[str, str]]:
        """Checks the booking. Gives the answer, and the card of each of its devices."""
        cards = {card.uuid: card for card in self.cards()}
        served = served_pods(entries, pods, cards, self.settings.gpushare_unit)
        for other, given in served:
            if given.whole_cards:
                log.warning("nothing readable says which GPUs %s has", other.key)
                own = other.metadata.namespace == pod.metadata.namespace
                name = other.key if own else "another team's pod, which the agent's log names,"
                raise HandoverError(
                    f"{name} got its GPUs from an earlier plugin, and nothing readable says "
                    "which; delete that pod, then create this one again"
                )
        others = (peak_loads(other, given) for other, given in served if other is not pod)
        booking = check_booking(pod, cards, others, self.settings.gpushare_unit)
        booked = booking.assignment.containers
        for other, given in served:
            if other is pod and not given.containers.items() <= booked.items():
                raise HandoverError("the booking was edited during admission; create the pod again")
        if not (shares := booked.get(container)):
            raise HandoverError(f"container {container} has no booking; create the pod again")
        uuids = await self.partitioner.provide(shares, booking.with_others)
        answer = build_answer(pod, container, booking, uuids, cards, self.settings, self.driver())
        log.info("container %s of %s gets %s", container, pod.key, ", ".join(uuids))
        return answer, {uuid: share.uuid for uuid, share in zip(uuids, shares, strict=True)}

    async def bookings(self) -> Bookings:
        """Of the pods that the kubelet remembers, some of which may have ended."""
        return memory_given(await self._checkpoint())

    async def awaited(self) -> list[str]:
        """The pods that would fail if the plugin went now."""
        return awaiting_admission(await self._pods())

    async def serve_the_waiting(self) -> None:
        """For the last moment, since the next agent may be one that knows no tickets."""
        if not self.delivery:
            return
        with contextlib.suppress(ReadError, OSError):
            served = set((await asyncio.to_thread(self.delivery.ticket_files)).values())
            entries = await self._checkpoint()
            left = {
                each.device_ids for each in entries if each.ticket and each.ticket not in served
            }
            for device_ids in left:  # In turn, so that none spends its time limit on the others.
                with contextlib.suppress(HandoverError):
                    await self.verify(device_ids)

    async def require_slot(self, device_ids: Collection[str]) -> None:
        """Raises unless the container with these units of gpushare's also gets a card."""
        for entry in await asyncio.to_thread(without_slot, self.folder, device_ids):
            with self._noting(entry):
                raise RefusedError(
                    f"a container that asks for {GPUSHARE_MEMORY} alone would get no card; create "
                    "the pod again where gpubus's webhook sees it"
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
        if any(map(is_waiting, entries)):
            entries = await self._exchange(device_ids)
        await self._check(entries)
        if not all([await self.partitioner.intact(mig_devices([entry])) for entry in entries]):
            await self._restore(entries)
        for entry in entries:
            # Another container with these ids may have ended, and its MIG instance be gone.
            if await self.partitioner.intact(mig_devices([entry])):
                with self._noting(entry):
                    await self._deliver(entry)

    async def _exchange(self, device_ids: frozenset[str]) -> list[Entry]:
        """Grants the bookings of the live containers with these ids, and returns their entries."""
        async with self._turn:  # Each booking is checked against all that came before it.
            try:
                pods = await self._pods()
            except (ApiError, MalformedError) as error:
                raise HandoverError(
                    f"the pod's booking cannot be read ({error}); the container starts once the "
                    "API server answers"
                ) from error
            if not self.cards():
                raise HandoverError("the agent cannot read the node's cards; check its log")
            live, entries = {pod.metadata.uid: pod for pod in pods}, await self._checkpoint()
            own = []
            for position, entry in enumerate(entries):
                if entry.device_ids == device_ids and (pod := live.get(entry.pod_uid)):
                    if is_waiting(entry):
                        entries[position] = await self._grant(entry, pod, entries, pods)
                    own.append(entries[position])
        if not own:
            raise HandoverError("the pod has ended; delete it")
        return own

    async def _grant(self, entry: Entry, pod: Pod, entries: list[Entry], pods: list[Pod]) -> Entry:
        try:
            answer, _ = await self._answer(pod, entry.container, entries, pods)
        except HandoverError as error:
            if is_new(pod):
                self._refused[entry.key] = str(error)
            raise
        grant = Grant(
            env={variable.key: variable.value for variable in answer.envs},
            mounts={mount.container_path: mount.host_path for mount in answer.mounts},
        )
        self._refused.pop(entry.key, None)
        await asyncio.to_thread(self.tickets.keep, entry.ticket or "", grant)
        return grant.added_to(entry)

    async def _deliver(self, entry: Entry) -> None:
        shares, devices = shares_given(entry), devices_given(entry)
        if entry.ticket and not self.delivery:
            raise RefusedError("the agent needs --host-root for this container; delete the pod")
        if self.delivery and not entry.ticket:
            await self.delivery.verify(entry.env, devices)
        if self.delivery:
            await self.delivery.limit(entry.pod_uid, shares, self.bookings)
        for guard in self.guards:
            await guard(Start(entry.pod_uid, entry.container, shares))
        if self.delivery and entry.ticket:  # Last, since a new container cannot start without it.
            await self.delivery.redeem(entry.ticket, entry.env, entry.mounts, shares, devices)

    @contextlib.contextmanager
    def _noting(self, entry: Entry) -> Iterator[None]:
        try:
            yield
        except RefusedError as error:
            self._refused[entry.key] = str(error)
            raise
        self._refused.pop(entry.key, None)

    async def _check(self, entries: list[Entry]) -> None:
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
        return await asyncio.to_thread(lambda: self.tickets.completed(read_checkpoint(self.folder)))

    async def _pods(self) -> list[Pod]:
        """Read afresh: a cache that lags could hide the true pod."""
        selector = {"fieldSelector": f"spec.nodeName={self.node},{LIVE_PODS}"}
        return await list_of(self.api, "/api/v1/pods", Pod, selector)
