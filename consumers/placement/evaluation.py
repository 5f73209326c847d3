"""The one evaluation: node checks, rank and cards. Filter, bind, plan, why and replay all call it.

It reads the view or a snapshot of it, and changes neither.
"""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
from cachetools import LRUCache
from msgspec.structs import replace

from consumers.placement.card_fits import CardFits
from consumers.placement.fit import fit
from consumers.placement.fit.card import FITS, RANK, gap
from consumers.placement.index import Flags, Floats, Index, Ints, Kinds
from consumers.placement.maintenance import outlasted, stay_of, without
from consumers.placement.neighbours import Census
from consumers.placement.policy import Policy
from consumers.placement.quota import QuotaCost, fit_within
from consumers.placement.replicas import Replicas, avoiding
from consumers.placement.rules import Demands, demands_of, rule_refusal
from consumers.state.facts import KubeNode, NodeFacts
from consumers.state.ledger import Charge, Ledger
from consumers.state.nodes import NodeSource, NodeState
from consumers.state.pods import GpuPod
from consumers.state.quotas import Quotas, Room
from consumers.state.refusals import BESIDE_CARDS, Refusal
from consumers.state.residents import Residents
from consumers.state.volumes import Volumes
from pipeline.assignment import Assignment
from pipeline.request import GpuRequest

REFUSALS = list(Refusal)
"""By rank."""
_CURABLE = np.arange(FITS + 1) >= RANK[Refusal.NO_WHOLE_CARD]
_CURABLE[RANK[Refusal.WHOLE_ONLY]] = False
_ROOM_ALONE = _CURABLE.copy()
_ROOM_ALONE[[RANK[Refusal.RESERVED], *(RANK[refusal] for refusal in BESIDE_CARDS)]] = True
_RULES_KEPT = 128
_UNKNOWN = -1
_BORROWED = 1e9
"""More than any policy's cost, so that a pod takes its own team's cards before another's."""
_DRAINED = 4 * _BORROWED
_SHORT_OF = {"cpu": Refusal.CPU, "memory": Refusal.HOST_MEMORY, "pods": Refusal.PODS}

Earmarked = Mapping[str, Sequence[Charge]]
"""By node, the room that is held for pods that are ahead in the queue."""


def no_earmarks() -> Earmarked:
    return {}


class Placed(NamedTuple):
    pod: GpuPod
    node: str
    assignment: Assignment


class Cluster(Protocol):
    """The view, or a snapshot of it."""

    residents: Residents
    volumes: Volumes
    traits_edition: int

    @property
    def time_s(self) -> float: ...

    @property
    def planned_drains(self) -> Collection[str]:
        """The names of the nodes that have any."""

    def node(self, name: str) -> NodeState: ...

    def facts(self, name: str) -> NodeFacts | None: ...

    def kube_node(self, name: str) -> KubeNode | None: ...


def host_refusal(node: NodeState, pod: GpuPod) -> Refusal | None:
    lacking = pod.host.shortfall(node.spare)
    return _SHORT_OF.get(next(iter(lacking)), Refusal.RESOURCE) if lacking else None


def fit_pod(node: NodeState, pod: GpuPod) -> Assignment | Refusal:
    """The cards and other resources of one node, for a what-if that needs no policy."""
    assert pod.request is not None
    return host_refusal(node, pod) or fit(node, pod.request, gap)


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
        cluster: Cluster,
        source: NodeSource,
        policy: Policy,
        quotas: Quotas | None = None,
        replicas: Replicas | None = None,
    ) -> None:
        """`source` tells the index which of the cluster's nodes have changed."""
        self.cluster = cluster
        self.replicas = replicas or Replicas()
        self.index = Index(source)
        quotas = quotas or Quotas(Ledger(), lambda name: ())
        self.quota_cost = QuotaCost(quotas, self.index, self._usable_kinds)
        self.cards = CardFits(source, self.index, policy)
        self.fits = 0
        """How many times any trial has tried a pod on a node."""
        self._source = source
        self._by_rules: LRUCache[object, Ints] = LRUCache(_RULES_KEPT)
        self._usable: LRUCache[object, Kinds] = LRUCache(_RULES_KEPT)

    @property
    def epoch(self) -> int:
        """The same for as long as the index has the same nodes, with the same labels and taints."""
        return self.index.roster + self.cluster.traits_edition

    def rows(self, names: Sequence[str]) -> Ints:
        self.index.catch_up()
        return self.index.rows(names)

    def names(self, rows: Ints) -> list[str]:
        return [self.index.names[row] for row in rows.tolist()]

    def census(self, pod: GpuPod) -> Census:
        """The pod's neighbours, among which it does not count itself."""
        census = Census(self.cluster.residents)
        census.put(pod.uid, None)
        return census

    def demands(self, pod: GpuPod, *, offered: bool = False) -> Demands:
        return demands_of(pod, self.cluster.volumes, offered=offered)

    def shape(self, pod: GpuPod, census: Census | None = None) -> Hashable:
        """Equal for pods that every node would take or refuse alike, quotas aside."""
        census = census or Census(self.cluster.residents)
        neighbours = census.matters(pod) and census.signature(pod)
        stay = stay_of(pod) if self.cluster.planned_drains else None
        return pod.request, pod.host, self.demands(pod), neighbours, stay

    def refusal(self, pod: GpuPod, name: str, *, offered: bool = False) -> Refusal | None:
        """`by_rules`, for one node."""
        return rule_refusal(self.demands(pod, offered=offered), self.cluster.kube_node(name))

    def before_cards(self, pod: GpuPod, rows: Ints) -> Ints:
        """For each row FITS, or the rank of an obstacle that is no matter of cards or quota.

        With the stock rules alone, this is what kube-scheduler's own filters would say.
        """
        ranks = self.by_rules(pod, rows).astype(np.int64)
        ranks = np.where(ranks == FITS, self.index.host_ranks(pod.host, rows), ranks)
        if (census := self.census(pod)).matters(pod):
            for at in np.flatnonzero(ranks == FITS).tolist():
                if refusal := census.refusal(pod, self.index.names[rows[at]]):
                    ranks[at] = RANK[refusal]
        return ranks

    def unseen_neighbour(self, pod: GpuPod, name: str, census: Census) -> Refusal | None:
        """A conflict with a pod that we have promised room, of which kube-scheduler is unaware."""
        others = map(self.cluster.residents.all.__getitem__, census.in_the_way(pod, name))
        return None if all(other.bound for other in others) else census.refusal(pod, name)

    def judge(
        self,
        pod: GpuPod,
        rows: Ints,
        held: Callable[[], Earmarked] = no_earmarks,
        contested: Callable[[str], bool] | None = None,
    ) -> Ints:
        """For each row FITS, or the rank of the first obstacle that the scheduler would meet.

        Give `contested` for nodes that the scheduler has offered. Its word on all but cards then
        holds, except where we have promised room that it does not know of.
        """
        assert pod.request is not None
        ranks = self._verdicts(pod, rows)
        if contested is None:
            others = self.before_cards(pod, rows)
        else:
            others = self._despite_offer(pod, rows, ranks, contested)
        ranks = np.where(others == FITS, ranks, others)
        if (fits := ranks == FITS).any() and (ahead := held()):
            for at in np.flatnonzero(fits & np.isin(rows, self.index.rows_of(ahead))).tolist():
                name = self.index.names[rows[at]]
                found = self.fit(pod, charged(self._source.node(name), ahead[name]))
                if isinstance(found, Refusal) or self.census(pod).clashes(pod, name, ahead):
                    ranks[at] = RANK[Refusal.RESERVED]
        if room := self.quota_cost.bound([pod]):
            ranks = self._judge_quota(pod, rows, ranks, room)
        return ranks

    def _verdicts(self, pod: GpuPod, rows: Ints) -> Ints:
        """By the cards alone, for each row FITS or the rank of its refusal."""
        assert pod.request is not None
        ranks = self.cards.verdicts(pod.request, rows)
        if not self.cluster.planned_drains or stay_of(pod).evictable:
            return ranks
        shut = _CURABLE[ranks] & self.drained_first(pod, rows, if_full=True)
        return np.where(shut, RANK[Refusal.DRAIN_AHEAD], ranks)

    def drained_first(self, pod: GpuPod, rows: Ints, *, if_full: bool = False) -> Flags:
        """Where it fits on no cards but those that will be drained before it ends.

        With `if_full`, a node is left out if the end of pods on its other cards would help.
        """
        assert pod.request is not None
        found = np.zeros(len(rows), np.bool_)
        planned = self.index.rows_of(self.cluster.planned_drains)
        for at in np.flatnonzero(np.isin(rows, planned)).tolist() if len(planned) else ():
            node = self._source.node(self.index.names[rows[at]])
            if len(doomed := self._outlasted(pod, node)) >= len(node.cards):
                found[at] = True
            elif doomed:
                result = fit(without(node, doomed), pod.request, gap)
                busy = if_full and isinstance(fit(node, pod.request, gap), Refusal)
                found[at] = isinstance(result, Refusal) and not busy
        return found

    def _outlasted(self, pod: GpuPod, node: NodeState) -> set[str]:
        kube = node.name in self.cluster.planned_drains and self.cluster.kube_node(node.name)
        return outlasted(pod, kube.drains_at, self.cluster.time_s) if kube else set()

    def _judge_quota(self, pod: GpuPod, rows: Ints, ranks: Ints, room: Room) -> Ints:
        """Where room would not help the pod past its quota, the quota is the obstacle."""
        assert pod.request is not None
        if (screened := self.quota_cost.screen(pod.request, rows, room)) is None:
            return ranks
        exact: dict[int, int] = {}
        by_uuid = pod.request.cards.uuids or pod.request.cards.excluded_uuids
        for at in np.flatnonzero((screened < 0) & (ranks == FITS)).tolist():
            row = rows[at]
            if (alike := row if by_uuid else self.index.likeness[row]) not in exact:
                node = self._source.node(self.index.names[row])
                found = self.fit_within(pod, node, room, with_host=False)
                exact[alike] = RANK[found] if isinstance(found, Refusal) else FITS
            screened[at] = exact[alike]
        return np.where((screened >= 0) & (screened < FITS) & _ROOM_ALONE[ranks], screened, ranks)

    def affordable(self, pod: GpuPod, rows: Ints, room: Room | None) -> Ints:
        """The rows on which some cards may cost no more than this."""
        assert pod.request is not None
        screened = self.quota_cost.screen(pod.request, rows, room) if room else None
        return rows if screened is None else rows.compress((screened < 0) | (screened == FITS))

    def _despite_offer(
        self, pod: GpuPod, rows: Ints, by_cards: Ints, contested: Callable[[str], bool]
    ) -> Ints:
        ranks = self.index.host_ranks(pod.host, rows)
        if (short := ranks != FITS).any():
            short[short] = [not contested(name) for name in self.names(rows[short])]
            ranks[short] = FITS
        if (census := self.census(pod)).matters(pod):
            for at in np.flatnonzero((ranks == FITS) & (by_cards == FITS)).tolist():
                if refusal := self.unseen_neighbour(pod, self.index.names[rows[at]], census):
                    ranks[at] = RANK[refusal]
        if self.demands(pod, offered=True):
            ruled = self.by_rules(pod, rows, offered=True)
            ranks = np.where(ruled == FITS, ranks, ruled)
        return ranks

    def by_rules(self, pod: GpuPod, rows: Ints, *, offered: bool = False) -> Ints:
        """For each row FITS, or the rank of a refusal that no room would cure."""
        key = self.epoch, (demands := self.demands(pod, offered=offered))
        if (ranks := self._by_rules.get(key)) is None:
            ranks = self._by_rules[key] = np.full(len(self.index.names), _UNKNOWN, np.int8)
        for row in rows[ranks.take(rows) == _UNKNOWN].tolist():
            refusal = rule_refusal(demands, self.cluster.kube_node(self.index.names[row]))
            ranks[row] = RANK[refusal] if refusal else FITS
        return ranks.take(rows)

    def _usable_kinds(self, pod: GpuPod) -> Kinds:
        """A pod that selects the H100 nodes costs its quota an H100, though T4s are cheaper."""
        kinds = self.index.kinds
        if len(kinds) <= 2 or not self.quota_cost.quotas.objects:
            return kinds[1:]
        key = self.epoch, len(kinds), self.demands(pod)
        if (found := self._usable.get(key)) is None:
            rows = self.index.occupied()
            there = self.index.take(rows[self.by_rules(pod, rows) == FITS]).cards.kind
            found = tuple(kinds[number] for number in np.unique(there).tolist() if number)
            found = self._usable[key] = found or kinds[1:]
        return found

    def fitting(self, pod: GpuPod, rows: Ints) -> Ints:
        """The rows that have the room and satisfy the rules. Neighbours and quota are left out."""
        rows = rows[self._verdicts(pod, rows) == FITS]
        if len(rows):
            rows = rows[self.index.host_ranks(pod.host, rows) == FITS]
        found: Ints = rows[self.by_rules(pod, rows) == FITS] if len(rows) else rows
        return found

    def curable(self, pod: GpuPod, rows: Ints) -> Ints:
        """The rows that the pod accepts, and whose cards would do if they had the room."""
        rows = rows[_CURABLE[self._verdicts(pod, rows)]]
        return rows.compress(self.by_rules(pod, rows) == FITS)

    def ranked(self, pod: GpuPod, rows: Ints, most: int) -> list[str]:
        """The best of these rows, which all fit."""
        if len(rows) > 1:
            costs = self.cards.costs(pod.request, pod.host, rows)
            if beside := self._beside_replicas(pod, rows):
                at, request = beside
                crowded = self.cards.verdicts(request, rows[at])[0] != FITS
                costs[at] = np.inf if crowded else self.cards.costs(request, pod.host, rows[at])
            if (lent := self.quota_cost.borrowing(pod, rows)) is not None:
                costs[lent] += _BORROWED
            if self.cluster.planned_drains:
                costs[self.drained_first(pod, rows)] += _DRAINED
            rows = rows[best_first(costs, rows, most)]
        return self.names(rows)

    def last_resorts(self, pod: GpuPod, rows: Ints) -> list[str]:
        """Of rows that fit: those that will be drained first, if others will not.

        Or else the node where it fits only on the card that has all of its replicas.
        """
        if self.cluster.planned_drains and 0 < (
            drained := self.drained_first(pod, rows)
        ).sum() < len(rows):
            return self.names(rows[drained])
        if beside := self._beside_replicas(pod, rows):
            at, request = beside
            return self.names(rows[at][self.cards.verdicts(request, rows[at]) != FITS])
        return []

    def _beside_replicas(self, pod: GpuPod, rows: Ints) -> tuple[Ints, GpuRequest] | None:
        """If its replicas are all on one card: its node's position, and a request for another."""
        if pod.request and (card := self.replicas.only_card(pod)):
            at = np.flatnonzero(np.isin(rows, self.index.rows_of([card[0]])))
            return (at, avoiding(pod.request, card[1])) if len(at) else None
        return None

    def fit(self, pod: GpuPod, node: NodeState, *, with_host: bool = True) -> Assignment | Refusal:
        """The exact answer for one node, with the cards that the pod's policy prefers."""
        return self.fit_within(pod, node, self.quota_cost.bound([pod], node), with_host=with_host)

    def fit_within(
        self, pod: GpuPod, node: NodeState, room: Room | None, *, with_host: bool = True
    ) -> Assignment | Refusal:
        if with_host and (refusal := host_refusal(node, pod)):
            return refusal
        if doomed := self._outlasted(pod, node):
            safe = self._fit_apart(pod, without(node, doomed), room)
            if isinstance(safe, Assignment) or not stay_of(pod).evictable:
                return Refusal.DRAIN_AHEAD if safe is Refusal.CORDONED else safe
        return self._fit_apart(pod, node, room)

    def _fit_apart(self, pod: GpuPod, node: NodeState, room: Room | None) -> Assignment | Refusal:
        """Away from its replicas, if it can be."""
        assert pod.request is not None
        if (card := self.replicas.only_card(pod)) and card[0] == node.name:
            apart = self._fit_request(avoiding(pod.request, card[1]), node, room)
            if isinstance(apart, Assignment):
                return apart
        return self._fit_request(pod.request, node, room)

    def _fit_request(
        self, request: GpuRequest, node: NodeState, room: Room | None
    ) -> Assignment | Refusal:
        if room is None:
            return self.cards.fit(node, request)
        on = partial(self.cards.fit, request=request)
        return fit_within(self.quota_cost.quotas, room, node, request, on)


def best_first(costs: Floats, rows: Ints, most: int) -> Ints:
    """The positions of the lowest costs, in order. Equal ones go by row, not by how they came."""
    near = np.arange(len(costs))
    if len(costs) > most:
        near = np.flatnonzero(costs <= np.partition(costs, most - 1)[most - 1])
    return near[np.lexsort((rows[near], costs[near]))[:most]]
