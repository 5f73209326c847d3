"""The one evaluation: node checks, rank and cards. Filter, bind, plan, why and replay all call it.

It reads the view or a snapshot of it, and changes neither.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache
from msgspec.structs import replace

from consumers.placement.evaluator import Evaluator
from consumers.placement.fit import fit
from consumers.placement.fit.card import FITS, RANK, gap
from consumers.placement.index import Floats, Index, Ints
from consumers.placement.policy import Policy
from consumers.placement.quota import Pricing, cost_on, fit_within
from consumers.placement.replicas import Replicas, avoiding
from consumers.state.facts import KubeNode
from consumers.state.ledger import Charge, Ledger, Stage
from consumers.state.nodes import NodeSource, NodeState
from consumers.state.pods import GpuPod, charge_for
from consumers.state.quotas import Quotas, Room
from consumers.state.refusals import Refusal
from pipeline.assignment import Assignment
from pipeline.kube.selectors import rules_of
from pipeline.request import GpuRequest

REFUSALS = list(Refusal)
"""By rank."""
_CURABLE = np.arange(FITS + 1) >= RANK[Refusal.NO_WHOLE_CARD]
_CURABLE[RANK[Refusal.WHOLE_ONLY]] = False
_ROOM_ALONE = _CURABLE.copy()
_ROOM_ALONE[[RANK[Refusal.RESERVED], RANK[Refusal.CPU], RANK[Refusal.HOST_MEMORY]]] = True
_RULES_KEPT = 128
_UNKNOWN = -1

Held = Mapping[str, Sequence[Charge]]
"""By node, the room that is held for pods that are ahead in the queue."""


def nothing_held() -> Held:
    return {}


class Placed(NamedTuple):
    pod: GpuPod
    node: str
    assignment: Assignment


def host_refusal(node: NodeState, pod: GpuPod) -> Refusal | None:
    cpu, memory = pod.host.short_of(node.spare.cpu_milli, node.spare.memory_mib)
    return Refusal.CPU if cpu else Refusal.HOST_MEMORY if memory else None


def fit_pod(node: NodeState, pod: GpuPod) -> Assignment | Refusal:
    """CPU, memory and cards on one node, for a what-if that needs no policy."""
    assert pod.request is not None
    return host_refusal(node, pod) or fit(node, pod.request, gap)


def rule_refusal(kube: KubeNode | None, pod: GpuPod, *, vetted: bool = False) -> Refusal | None:
    """What no room would cure. A `vetted` node has passed the scheduler's own filters."""
    if kube is None:
        return None
    if not vetted and kube.traits and (obstacle := rules_of(pod.rules).obstacle(kube.traits)):
        return Refusal(obstacle)
    # The kubelet would fail the pod for good. To it, `4Gi` is four billion units.
    counted = kube.gpushare_units is not None and kube.gpushare_units < pod.gpushare_units
    return Refusal.UNITS if counted else None


def charged(node: NodeState, charges: Sequence[Charge]) -> NodeState:
    """The node with these charges on top of what it has."""
    if not charges:
        return node
    cards, host_free = {card.card.uuid: card for card in node.cards}, node.host_free
    for charge in charges:
        host_free -= charge.host
        for uuid in charge.loads.keys() & cards.keys():
            card, load = cards[uuid], charge.loads[uuid]
            cards[uuid] = replace(card, load=card.load + load, held=card.held + load)
    node = replace(node, cards=tuple(cards.values()), host_free=host_free)
    count = sum(charge.whole_cards for charge in charges)
    if node.units is not None:
        return replace(node, units=node.units - count)
    return replace(node, unplaced=node.unplaced + count)


class Evaluation:
    def __init__(
        self,
        source: NodeSource,
        policy: Policy,
        kube: Callable[[str], KubeNode | None],
        traits_edition: Callable[[], int] = int,
        quotas: Quotas | None = None,
        replicas: Replicas | None = None,
    ) -> None:
        self.replicas = replicas or Replicas()
        self.index = Index(source)
        self.pricing = Pricing(quotas or Quotas(Ledger(), lambda name: ()), self.index)
        self.evaluator = Evaluator(source, self.index, policy)
        self._source = source
        self.kube = kube
        self._traits_edition = traits_edition
        self._by_rules: LRUCache[object, Ints] = LRUCache(_RULES_KEPT)

    @property
    def epoch(self) -> int:
        """The same for as long as the index has the same nodes, with the same labels and taints."""
        return self.index.roster + self._traits_edition()

    def rows(self, names: Sequence[str]) -> Ints:
        self.index.catch_up()
        return self.index.rows(names)

    def names(self, rows: Ints) -> list[str]:
        return [self.index.names[row] for row in rows.tolist()]

    def judge(
        self,
        pod: GpuPod,
        rows: Ints,
        held: Callable[[], Held] = nothing_held,
        contested: Callable[[str], bool] | None = None,
    ) -> Ints:
        """For each row FITS, or the rank of the first obstacle that the scheduler would meet.

        Give `contested` for nodes that the scheduler has offered. Its word on selectors, taints,
        CPU and memory then holds, except where we have promised room that it does not know of.
        """
        ranks = self._judge_nodes(pod, rows, held, contested)
        if room := self.pricing.bound([pod]):
            ranks = self._judge_quota(pod, rows, ranks, room)
        return ranks

    def _judge_quota(self, pod: GpuPod, rows: Ints, ranks: Ints, room: Room) -> Ints:
        """Where room would not help the pod past its quota, the quota is the obstacle."""
        assert pod.request is not None
        if (screened := self.pricing.screen(pod.request, rows, room)) is None:
            return ranks
        exact: dict[int, int] = {}
        by_uuid = pod.request.cards.uuids or pod.request.cards.excluded_uuids
        for at in np.flatnonzero((screened < 0) & (ranks == FITS)).tolist():
            row = rows[at]
            if (alike := row if by_uuid else self.index.likeness[row]) not in exact:
                node = self._source.node(self.index.names[row])
                found = self._fit(pod, node, room, with_host=False)
                exact[alike] = RANK[found] if isinstance(found, Refusal) else FITS
            screened[at] = exact[alike]
        return np.where((screened >= 0) & (screened < FITS) & _ROOM_ALONE[ranks], screened, ranks)

    def affordable(self, pod: GpuPod, rows: Ints, room: Room | None) -> Ints:
        """The rows on which some cards may cost no more than this."""
        assert pod.request is not None
        screened = self.pricing.screen(pod.request, rows, room) if room else None
        return rows if screened is None else rows.compress((screened < 0) | (screened == FITS))

    def _judge_nodes(
        self,
        pod: GpuPod,
        rows: Ints,
        held: Callable[[], Held] = nothing_held,
        contested: Callable[[str], bool] | None = None,
    ) -> Ints:
        assert pod.request is not None
        ranks = self.evaluator.verdicts(pod.request, rows)
        cpu, memory = pod.host.short_of(*self.index.spare(rows))
        if (short := cpu | memory).any():
            if contested:
                short[short] = [contested(name) for name in self.names(rows[short])]
            ranks[short] = np.where(cpu, RANK[Refusal.CPU], RANK[Refusal.HOST_MEMORY])[short]
        if contested is None or pod.gpushare_units:
            ruled = self.by_rules(pod, rows, vetted=contested is not None)
            ranks = np.where(ruled == FITS, ranks, ruled)
        if (fits := ranks == FITS).any() and (ahead := held()):
            for at in np.flatnonzero(fits & np.isin(rows, self.index.rows_of(ahead))).tolist():
                name = self.index.names[rows[at]]
                if isinstance(
                    self.fit(pod, charged(self._source.node(name), ahead[name])), Refusal
                ):
                    ranks[at] = RANK[Refusal.RESERVED]
        return ranks

    def by_rules(self, pod: GpuPod, rows: Ints, *, vetted: bool = False) -> Ints:
        key = (self.epoch, vetted or pod.rules, pod.gpushare_units)
        if (ranks := self._by_rules.get(key)) is None:
            ranks = self._by_rules[key] = np.full(len(self.index.names), _UNKNOWN, np.int8)
        for row in rows[ranks.take(rows) == _UNKNOWN].tolist():
            refusal = rule_refusal(self.kube(self.index.names[row]), pod, vetted=vetted)
            ranks[row] = RANK[refusal] if refusal else FITS
        return ranks.take(rows)

    def fitting(self, pod: GpuPod, rows: Ints) -> Ints:
        """The rows that `judge` would pass, quota aside, with no work spent on reasons."""
        assert pod.request is not None
        rows = rows[self.evaluator.verdicts(pod.request, rows) == FITS]
        found: Ints = rows[self._judge_nodes(pod, rows) == FITS] if len(rows) else rows
        return found

    def curable(self, pod: GpuPod, rows: Ints) -> Ints:
        """The rows that the pod accepts, and whose cards would do if they had the room."""
        assert pod.request is not None
        rows = rows[_CURABLE[self.evaluator.verdicts(pod.request, rows)]]
        return rows.compress(self.by_rules(pod, rows) == FITS)

    def ranked(self, pod: GpuPod, rows: Ints, most: int) -> list[str]:
        """The best of these rows, which all fit."""
        if len(rows) > 1:
            costs = self.evaluator.costs(pod.request, pod.host, rows)
            if beside := self._beside_replicas(pod, rows):
                at, request = beside
                crowded = self.evaluator.verdicts(request, rows[at])[0] != FITS
                costs[at] = np.inf if crowded else self.evaluator.costs(request, pod.host, rows[at])
            rows = rows[best_first(costs, rows, most)]
        return self.names(rows)

    def crowded(self, pod: GpuPod, rows: Ints) -> list[str]:
        """The node among these where the pod fits only on the card that has all of its replicas."""
        if beside := self._beside_replicas(pod, rows):
            at, request = beside
            return self.names(rows[at][self.evaluator.verdicts(request, rows[at]) != FITS])
        return []

    def _beside_replicas(self, pod: GpuPod, rows: Ints) -> tuple[Ints, GpuRequest] | None:
        """If its replicas are all on one card: its node's position, and a request for another."""
        if pod.request and (card := self.replicas.only_card(pod)):
            at = np.flatnonzero(np.isin(rows, self.index.rows_of([card[0]])))
            return (at, avoiding(pod.request, card[1])) if len(at) else None
        return None

    def fit(self, pod: GpuPod, node: NodeState, *, with_host: bool = True) -> Assignment | Refusal:
        """The exact answer for one node, with the cards that the pod's policy prefers."""
        return self._fit(pod, node, self.pricing.bound([pod], node), with_host=with_host)

    def _fit(
        self, pod: GpuPod, node: NodeState, room: Room | None, *, with_host: bool = True
    ) -> Assignment | Refusal:
        assert pod.request is not None
        if with_host and (refusal := host_refusal(node, pod)):
            return refusal
        if (card := self.replicas.only_card(pod)) and card[0] == node.name:
            apart = self._fit_request(avoiding(pod.request, card[1]), node, room)
            if isinstance(apart, Assignment):
                return apart
        return self._fit_request(pod.request, node, room)

    def _fit_request(
        self, request: GpuRequest, node: NodeState, room: Room | None
    ) -> Assignment | Refusal:
        if room is None:
            return self.evaluator.fit(node, request)
        on = partial(self.evaluator.fit, request=request)
        return fit_within(self.pricing.quotas, room, node, request, on)

    def place(
        self,
        pods: Sequence[GpuPod],
        reach: Callable[[GpuPod], Ints],
        held: Callable[[], Held] = nothing_held,
        freed: Mapping[str, NodeState] | None = None,
    ) -> list[Placed] | None:
        """A place for all of the pods at once, each within its reach, or for none.

        A node is filled before the next is begun. `freed` has nodes as they would be without some
        of their charges, and those are tried first.
        """
        states, placed = dict(freed or {}), []
        options: dict[object, tuple[Iterator[str], str | None]] = {}
        pricing = self.pricing
        if room := pricing.room(pods) if pods else None:
            if room.refusal(least := pricing.least(pods)):
                return None
            room = room.less(least)  # So that the first members leave enough for the last.
        for pod in sorted(pods, key=_size, reverse=True):
            rows = reach(pod)
            room = room and room.plus(pricing.least([pod]))
            shape = (pod.request, pod.host, pod.rules, pod.gpushare_units, rows.tobytes())
            if shape not in options:
                names = self._options(
                    pod, self.affordable(pod, rows, room), list(states), len(pods)
                )
                options[shape] = names, next(names, None)
            names, name = options[shape]
            while name is not None:
                state = states.get(name) or self._source.node(name)
                result = self._fit(pod, charged(state, held().get(name, ())), room)
                if isinstance(result, Assignment):
                    break
                name = next(names, None)
            else:
                return None
            options[shape] = names, name
            placed.append(Placed(pod, name, result))
            if len(placed) < len(pods):
                assert pod.request is not None
                room = room and room.less(cost_on(pricing.quotas, state, pod.request, result))
                states[name] = charged(state, [charge_for(pod, name, result, Stage.HELD)])
        return placed

    def _options(self, pod: GpuPod, rows: Ints, first: list[str], count: int) -> Iterator[str]:
        if first:
            begun = self.index.rows_of(first)
            begun = begun[np.isin(begun, rows)]
            yield from self.names(begun[self.by_rules(pod, begun) == FITS])
        rows = self.fitting(pod, rows)
        yield from (best := self.ranked(pod, rows, count))
        if len(best) < len(rows):  # The best were held for others.
            yield from self.ranked(pod, rows, len(rows))[len(best) :]


def best_first(costs: Floats, rows: Ints, most: int) -> Ints:
    """The positions of the lowest costs, in order. Equal ones go by row, not by how they came."""
    near = np.arange(len(costs))
    if len(costs) > most:
        near = np.flatnonzero(costs <= np.partition(costs, most - 1)[most - 1])
    return near[np.lexsort((rows[near], costs[near]))[:most]]


def _size(pod: GpuPod) -> tuple[int, int, int]:
    assert pod.request is not None
    largest = max((ask.whole, ask.memory_mib or ask.memory_percent) for ask in pod.request.asks)
    return pod.request.peak_count, *largest
