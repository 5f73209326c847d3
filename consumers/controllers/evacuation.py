"""Evicts the pods of cards that need a repair, so that their controllers start them elsewhere."""

from collections.abc import Iterator, Sequence
from math import inf

from consumers.controllers.evictor import Evictor
from consumers.controllers.findings import Finding, Subject, card_name
from consumers.controllers.rounds import rounds
from consumers.placement.defrag.emptying import charges_on
from consumers.scheduler.actions import Evict
from consumers.scheduler.eviction.drain import NO_CONTROLLER, leaving, tenants_of
from consumers.state.ledger import Charge, Stage
from consumers.state.nodes import CardState
from consumers.state.view import View
from pipeline.cordon import EVACUATED_ANNOTATION
from pipeline.evictions import Cause
from pipeline.faults import needs_repair
from pipeline.kube.client import ApiError, KubeClient
from pipeline.kube.failures import attempt
from pipeline.kube.nodes import annotate_node
from pipeline.tasks import Outage

STAYS = "StaysOnFailedGPU"
SETTLE_S = 5.0
"""A pod goes once it has been on a failed card for so long.

By then a fault of many nodes shows as one, and the kubelet's list is not about a namesake.
"""
_PERIOD_S = 1.0
_HOUR_S = 3600.0
_WIDESPREAD_NODES = 3

_Failed = dict[str, list[CardState]]
"""By node."""


class EvacuationController:
    """A node takes one of the hour's turns, in which the pods of all its failed cards may go."""

    def __init__(self, view: View, client: KubeClient, evictor: Evictor, per_hour: int) -> None:
        self._view = view
        self._client = client
        self._evictor = evictor
        self._per_hour = per_hour
        self._outage = Outage(__name__, "evacuating failed cards")
        self._seen: dict[str, float] = {}
        """When each pod was first seen on a failed card, by UID."""
        self._turns: dict[str, float] = {}
        """When each node's turn began, in seconds since 1970. One outlasts its Node."""
        self._stays: list[Finding] = []

    def findings(self) -> list[Finding]:
        """Why each pod that is left on a failed card is still there."""
        return self._stays

    async def run(self) -> None:
        self._seen, self._stays = {}, []
        async for now in rounds(self._view, _PERIOD_S):
            await self.step(now)

    async def step(self, now: float) -> None:
        failed = self._failed()
        uids = {node: [c.uid for c in self._tenants(node, cards)] for node, cards in failed.items()}
        self._seen = {uid: self._seen.get(uid, now) for own in uids.values() for uid in own}
        first_seen = {node: min(map(self._seen.__getitem__, u)) for node, u in uids.items() if u}
        closed = self._why_no_turns(failed) if first_seen else ""
        stays: list[Finding] = []
        for node in sorted(first_seen, key=first_seen.__getitem__):
            stays += await self._evacuate(node, closed, now)
        self._stays = stays

    def _failed(self) -> _Failed:
        return {node: cards for node in self._view.names() if (cards := self._failed_on(node))}

    def _failed_on(self, node: str) -> list[CardState]:
        """Nothing while the report may be stale: the card may have been repaired since."""
        view = self._view
        if not any(needs_repair(card.fault) for card in view.cards(node)):
            return []
        state = view.node(node)
        current = state.alive and view.agents.blind_for <= view.settings.lease_s
        return [each for each in state.cards if current and needs_repair(each.card.fault)]

    def _tenants(self, node: str, cards: Sequence[CardState]) -> list[Charge]:
        """On an `observe` node, a pod that another scheduler placed is none of our business."""
        view, uuids = self._view, [each.card.uuid for each in cards]
        shared = view.node(node).mode == "share"
        return [
            charge
            for charge in (tenants_of(view, node, uuids) if cards else ())
            if charge.stage is Stage.BOOKED and (shared or charge.assignment)
        ]

    def _why_no_turns(self, failed: _Failed) -> str:
        """Also learns of the turns that earlier leaders gave."""
        view, wall_s = self._view, self._view.wall_s(self._view.now)
        kubes = ((name, view.kube_node(name)) for name in view.kube_names())
        written = {name: kube.evacuated_at for name, kube in kubes if kube and kube.evacuated_at}
        turns = (*written.items(), *self._turns.items())
        self._turns = {node: at for node, at in turns if abs(wall_s - at) < _HOUR_S}
        if not self._per_hour:
            return "evicting from failed cards is turned off; delete the pod to move it"
        lost, total = sum(map(len, failed.values())), sum(map(len, map(view.cards, view.names())))
        if len(failed) >= _WIDESPREAD_NODES and 2 * lost > total:
            return "most of the cluster's cards have failed, so the driver may be at fault"
        return ""

    async def _evacuate(self, node: str, closed: str, now: float) -> list[Finding]:
        view, cards, stays = self._view, self._failed_on(node), list[Finding]()
        tenants = self._tenants(node, cards)
        settled = [
            charge for charge in tenants if now - self._seen.get(charge.uid, inf) >= SETTLE_S
        ]
        for each in list(leaving(view, settled, force=False)):
            # Where the plugin's devices name no card, all of the node's cards have failed.
            own = [card for card in cards if charges_on([card], each.charges)] or cards
            obstacle = each.obstacle
            if obstacle == NO_CONTROLLER:
                obstacle = "no controller would replace it elsewhere; delete it to move it"
            if each.due(view):
                obstacle = closed or await self._take_turn(node)
                obstacle = obstacle or await self._evict(node, own[0], each.victims)
            if obstacle:
                stays += _staying(node, own[0], each.charges, obstacle)
        return stays

    async def _take_turn(self, node: str) -> str:
        """Returns why it cannot. The turn is written first, so that the next leader counts it."""
        if node not in self._turns and len(self._turns) >= self._per_hour:
            return f"the failed cards of only {self._per_hour} node(s) are emptied in an hour"
        if node not in self._turns:
            wall_s = int(self._view.wall_s(self._view.now))
            with attempt(self._outage, f"{node}: "):
                await annotate_node(self._client, node, {EVACUATED_ANNOTATION: str(wall_s)})
                self._turns[node] = wall_s
        return "" if node in self._turns else "gpubus cannot edit its Node; see the server's log"

    async def _evict(self, node: str, card: CardState, victims: Sequence[str]) -> str:
        """Returns the API server's refusal."""

        def needed() -> bool:
            return any(each.card.uuid == card.card.uuid for each in self._failed_on(node))

        text = f"Evicted as {_failure(node, card)}"
        try:
            await self._evictor.evict(Evict(victims, Cause.FAULT, text, needed=needed))
        except ApiError as error:
            return str(error)
        return ""


def _failure(node: str, card: CardState) -> str:
    return f"{card_name(node, card)} has failed: {card.card.fault}"


def _staying(node: str, card: CardState, charges: Sequence[Charge], why: str) -> Iterator[Finding]:
    for charge in charges:
        text = f"{_failure(node, card)}. This pod is not evicted, as {why}"
        yield Finding(Subject(STAYS, node, card.card.uuid, charge.uid), charge.pod, text)
