"""Evicts the pods that have taken memory which was promised to a neighbour."""

from collections.abc import Iterable
from functools import partial

from consumers.controllers.calls import for_each
from consumers.controllers.evictor import Evictor
from consumers.controllers.findings import card_name
from consumers.controllers.rounds import rounds
from consumers.scheduler.actions import Evict
from consumers.state.overuse import Culprit, culprits
from consumers.state.view import View
from pipeline.events import UsageSnapshot
from pipeline.evictions import Cause
from pipeline.kube.failures import attempt
from pipeline.tasks import Outage

_PERIOD_S = 0.1


class Overusers:
    """It takes two samples to convict a pod, and the second must arrive after the first was judged.

    So neither a sample from before a booking, nor one that waited on the bus, evicts by itself.
    """

    def __init__(self, view: View, evictor: Evictor) -> None:
        self._view = view
        self._evictor = evictor
        self._suspects: dict[str, tuple[UsageSnapshot, set[str]]] = {}
        """By node: the last sample that was judged, and the UIDs of its culprits."""
        self._outage = Outage(__name__, "evicting a pod that has taken a neighbour's memory")

    async def run(self) -> None:
        with self._view.followed() as changes:
            changes.nodes.update(self._view.names())
            async for _ in rounds(self._view, _PERIOD_S):
                taken = changes.take()
                await self.inspect(taken.nodes | taken.sampled)

    async def inspect(self, nodes: Iterable[str]) -> None:
        convicted = {uid: (name, each) for name in nodes for uid, each in self._judge(name).items()}
        await for_each(list(convicted), lambda uid: self._evict(uid, *convicted[uid]))

    def _judge(self, name: str) -> dict[str, Culprit]:
        before = self._suspects.pop(name, None)
        if not (found := self._culprits(name)):
            return {}
        reports = self._view.agents.reports[name]
        if (sample := reports.usage.of(reports.run)) is not reports.caught_up or sample is None:
            return {}
        self._suspects[name] = sample, set(found)
        if before is None or before[0] is sample:
            return {}
        return {uid: found[uid] for uid in before[1] & found.keys()}

    def _culprits(self, name: str) -> dict[str, Culprit]:
        found = culprits(self._view, self._view.node(name))
        return {each.drift.pod_uid or "": each for each in found}

    def _is_culprit(self, uid: str, name: str) -> bool:
        return uid in self._culprits(name)

    async def _evict(self, uid: str, name: str, culprit: Culprit) -> None:
        card, drift, lacking_mib = culprit
        text = (
            f"Evicted. Uses {drift.measured_mib} MiB of {card_name(name, card)} but booked "
            f"{drift.booked_mib} MiB there, so its neighbours lack {lacking_mib} MiB of their "
            "shares; raise the request or use less"
        )
        action = Evict([uid], Cause.OVER_SHARE, text, needed=partial(self._is_culprit, uid, name))
        # A disruption budget answers 429; the next sample tries again.
        with attempt(self._outage, f"{self._view.pod_key(uid)}: "):
            await self._evictor.evict(action)
