"""Where a pod fits and what each fit costs, for many nodes at once."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from cachetools import LRUCache

from consumers.placement.drawbacks import beyond_arrays, drawbacks, link_losses
from consumers.placement.fit import fit
from consumers.placement.fit.card import FITS, RANK, gap
from consumers.placement.fit.containers import CardCost
from consumers.placement.fit.mig import instance_cost
from consumers.placement.index import Flags, Floats, Index, Ints, Nodes
from consumers.placement.index.cache import RowCache
from consumers.placement.index.verdicts import filter_nodes
from consumers.placement.leftover import leftover
from consumers.placement.policy import Binpack, Move, Policy, Spread, preference
from consumers.state.nodes import CardState, NodeSource, NodeState
from consumers.state.refusals import Refusal
from pipeline.assignment import Assignment, Load
from pipeline.host import Host
from pipeline.request import GpuRequest, Packing

_PACKINGS: dict[Packing | None, Policy] = {"binpack": Binpack(), "spread": Spread()}
_NOTHING = Load()
_FITS_KEPT = 64


class CardFits:
    """It reads the index as it stands, so catch that up first."""

    def __init__(self, view: NodeSource, index: Index, policy: Policy) -> None:
        self._view = view
        self._index = index
        self._policy = policy
        self._edition = policy.edition
        self._verdicts = RowCache(index, np.int8)
        self._costs = RowCache(index, np.float64)
        self._fitted: LRUCache[object, tuple[NodeState, Assignment | Refusal]]
        self._fitted = LRUCache(_FITS_KEPT)

    def verdicts(self, request: GpuRequest, rows: Ints) -> Ints:
        """For each row FITS, or the rank of its refusal."""
        judge = partial(self._judge, request)
        return self._verdicts.answers(request, rows, judge, by_uuid=_by_uuid(request))

    def overrule(self, request: GpuRequest, row: int, refusal: Refusal) -> None:
        self._verdicts.overrule(request, row, RANK[refusal])

    def costs(self, request: GpuRequest | None, need: Host, rows: Ints) -> Floats:
        """Of rows that fit. A pod without GPUs has no request."""
        if self._edition != self._policy.edition:
            self._edition = self._policy.edition
            self._costs.clear()
            self._fitted.clear()
        price = partial(self._price, request, need)
        return self._costs.answers((request, need), rows, price, by_uuid=_by_uuid(request))

    def fit(self, node: NodeState, request: GpuRequest) -> Assignment | Refusal:
        """The exact answer for one node, with the cards that the pod's policy prefers."""
        # At bind the node is mostly just as it was before the hold.
        earlier = self._fitted.get((node.name, request))
        if earlier and earlier[0] == node:
            return earlier[1]
        result = fit(node, request, self._card_cost(request))
        self._fitted[node.name, request] = node, result
        return result

    def _card_cost(self, request: GpuRequest) -> CardCost:
        policy, kind_of = self._for_cards(request), self._index.kind_of

        def cost(card: CardState, added: Load) -> float:
            before, after = gap(card, _NOTHING), gap(card, added)
            return float(preference(policy, kind_of(card), card.usable_mib, before, after))

        return cost

    def _for_cards(self, request: GpuRequest) -> Policy:
        return _PACKINGS.get(request.card_packing, self._policy)

    def _judge(self, request: GpuRequest, rows: Ints) -> Ints:
        nodes, kinds = self._index.take(rows), self._index.kinds
        verdicts = filter_nodes(nodes, kinds, request)
        doubtful: Flags = np.count_nonzero(nodes.cards.layout, axis=0) > 0
        if len(request.asks) > 1 and (verdicts == FITS).any():
            _, sure = leftover(nodes, kinds, request, self._for_cards(request))
            doubtful |= (verdicts == FITS) & ~sure
        if request.numa_bind:
            doubtful |= verdicts == FITS
        if doubtful.any():
            for alike, _, result in self._search(request, rows, nodes, doubtful):
                verdicts[alike] = RANK[result] if isinstance(result, Refusal) else FITS
        return verdicts

    def _price(self, request: GpuRequest | None, need: Host, rows: Ints) -> Floats:
        nodes = self._index.take(rows)
        if request is None:
            return self._policy.node_cost(Move(nodes, nodes.cards.gap, need))
        gaps, sure = leftover(nodes, self._index.kinds, request, self._for_cards(request))
        sure &= ~nodes.cards.layout.any(axis=0)
        surcharge, sliced = np.zeros(len(rows)), np.zeros(gaps.shape, np.bool_)
        if request.topology_aware or any(ask.count > 1 for ask in request.asks):
            wirings = self._index.wirings(rows)
            wired = np.array([bool(wiring.scores) for wiring in wirings], np.bool_)
            sure &= ~beyond_arrays(nodes, wired, request)
            if wired.any():
                surcharge += sure * link_losses(nodes, wirings, self._index.kinds, request)
        if not sure.all():
            spans = {ask.container: ask.span for ask in request.asks}
            for alike, node, result in self._search(request, rows, nodes, ~sure):
                loads = {}
                if isinstance(result, Assignment):
                    loads = result.peak_loads(spans)
                    surcharge[alike] += drawbacks(node, request, result)
                for position, card in enumerate(node.cards):
                    load = loads.get(card.card.uuid, _NOTHING)
                    gaps[position, alike] = gap(card, load)
                    if load.instances:  # A MIG card has no gap, so the policy sees no cost in it.
                        surcharge[alike] += instance_cost(card, load.instances)
                        sliced[position, alike] = True
        policy = _PACKINGS.get(request.node_packing, self._policy)
        return policy.node_cost(Move(nodes, gaps, need, sliced)) + surcharge

    def _search(
        self, request: GpuRequest, rows: Ints, nodes: Nodes, doubtful: Flags
    ) -> Iterator[tuple[list[int], NodeState, Assignment | Refusal]]:
        """`fit` on the doubtful nodes, once for each group of them with alike cards and links."""
        cards = nodes.cards if _by_uuid(request) else nodes.cards[:-1]
        positions = np.flatnonzero(doubtful)
        states = np.concatenate([field[:, positions] for field in cards]).T
        wirings = self._index.wirings(rows[positions])
        groups: dict[object, list[int]] = {}
        for position, state, wiring in zip(positions.tolist(), states, wirings, strict=True):
            mode = nodes.observed[position], nodes.unplaced[position]
            groups.setdefault((state.tobytes(), wiring, mode), []).append(position)
        for alike in groups.values():
            node = self._view.node(self._index.names[rows[alike[0]]])
            yield alike, node, self.fit(node, request)


def _by_uuid(request: GpuRequest | None) -> bool:
    return request is not None and bool(request.cards.uuids or request.cards.excluded_uuids)
