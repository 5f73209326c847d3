"""Adds the parts up to one cost, in GPUs, and keeps them fresh. See docs/placement.md."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from consumers.placement.index import Floats, Index, Ints, Kind
from consumers.placement.policy import Move
from consumers.placement.priced.demand import Demand, Sliced, pressure, surcharge, tabulate
from consumers.placement.priced.gaps import FACE_VALUES, value_gaps
from consumers.placement.priced.mix import Mix
from consumers.placement.priced.prior import Prior, opens
from consumers.placement.priced.reserve import Reserve, tabulate_reserve
from consumers.placement.priced.stranding import COLUMNS, Stranding, tabulate_stranding
from consumers.placement.priced.turnover import Turnover, draining
from consumers.state.pods import Arrival
from pipeline.request import ALL

CPU_WEIGHT, MEMORY_WEIGHT, RESERVE_WEIGHT = 0.35, 0.2, 0.25
_CHURN_RESERVE_WEIGHT, _DRAINING_WEIGHT = 1.0, 0.4
"""At full turnover."""
_PLAIN_PODS = 0.8
_EMPTY_CARD = 0.005
"""Between equal costs, spare the empty card."""
_FREE_GPU = 0.005 / 8
"""And then the emptier node."""

_CARDS_A_POD, _SHORTEST_PERIOD, _LONGEST_PERIOD = 30, 20, 200
_SHAPES_AN_EVENT = 8
"""A refresh reads every shape of the mix, so among many it comes more seldom."""
_PERIODS_A_TABLE = 5
_LEARNT, _TRUSTED = 40, 1024
"""In cards asked for: when the learnt prices take over, and when the prior has faded out."""
_TIE_BREAK = 1e-6


class Prices(NamedTuple):
    """One edition, which a refresh replaces whole. Kind 0 serves for cards that are newer."""

    values: Floats
    """By kind and gap: how much of a GPU the gap is good for."""
    charges: Floats
    """The same with the surcharge."""
    cpu: Stranding
    memory: Stranding
    reserve: Reserve


def _charges(values: Floats, surcharges: Floats) -> Floats:
    charges: Floats = (values + _EMPTY_CARD * (FACE_VALUES == 1)) * (1 + surcharges[:, None])
    return charges


def _prior_weight(mix: Mix) -> float:
    """Prices count cards, and a size in MiB is a smaller part of a larger card.

    So they draw such shares to the best cards, which is right only if no pod that needs those is
    coming. It takes a long mix to show that.
    """
    doubted = mix.cards_seen < _TRUSTED and mix.has_sizes
    return 1 - mix.cards_seen / _TRUSTED if doubted else _TIE_BREAK


class Priced:
    def __init__(self) -> None:
        self.edition = 0
        self._mix = Mix()
        self._turnover = Turnover()
        values, nothing = FACE_VALUES[None, :], Stranding(np.zeros((1, COLUMNS + 1, 2)), 1)
        reserve = Reserve(np.zeros((1, 1, COLUMNS + 1)), 1)
        self._prices = Prices(values, _charges(values, np.zeros(1)), nothing, nothing, reserve)
        self._share_prices: dict[int, Floats] = {}
        self._refresh: Sliced[None] | None = None
        self._refreshed_at = (0, 0)
        self._events = self._tabulated_at = 0
        self._prior, self._prior_weight, self._learnt = Prior((Kind("", 0),)), 1.0, False
        self._young = True

    def card_cost(self, kind: Ints | int, before: Ints | int, after: Ints | int) -> Floats | float:
        cost = self._card_price(kind, before, after)
        return cost + self._prior.opening_cost(kind, opens(before, after)) if self._young else cost

    def node_cost(self, move: Move) -> Floats:
        costs, cards = self._node_price(move), move.nodes.cards
        if self._young:
            opened = opens(cards.gap, move.gaps) | (move.sliced & (cards.shares == 0))
            costs += self._prior.opening_cost(cards.kind, opened).sum(axis=0)
        return costs

    def _card_price(
        self, kind: Ints | int, before: Ints | int, after: Ints | int
    ) -> Floats | float:
        if not self._learnt:
            return self._prior.card_cost(kind, before, after)
        charges = self._prices.charges
        start: Ints | int = kind * (kind < len(charges)) * (ALL + 1)
        flat: Any = charges.ravel()
        cost: Floats | float = flat[start + before] - flat[start + after]
        return cost + self._prior_weight * self._prior.value(kind)

    def _node_price(self, move: Move) -> Floats:
        if not self._learnt:
            return self._prior.node_cost(move).round(9)
        prices, nodes = self._prices, move.nodes
        kinds = nodes.cards.kind * (nodes.cards.kind < len(prices.values))
        # From here on, the first axis is "before" and "after".
        gaps = np.array([nodes.cards.gap, move.gaps])
        cells = kinds * (ALL + 1) + gaps
        gpus = prices.values.take(cells).sum(axis=1)
        cpu = nodes.cpu_milli - np.array([[0], [move.need.cpu_milli]], np.float64)
        memory = nodes.memory_mib - np.array([[0], [move.need.memory_mib]], np.float64)
        kind = kinds[0]
        worth = (
            prices.charges.take(cells).sum(axis=1)
            - CPU_WEIGHT * prices.cpu.at(kind, cpu, gpus)
            - MEMORY_WEIGHT * prices.memory.at(kind, memory, gpus)
            + prices.reserve.at(kind, (gaps == ALL).sum(axis=1), cpu)
        )
        costs: Floats = worth[0] - worth[1] + _FREE_GPU / ALL * gaps[0].sum(axis=0)
        costs += self._prior_weight * self._prior.value_taken(move)
        return costs.round(9)  # Or rounding errors would decide between equals.

    def study(self, arrivals: Sequence[Arrival], index: Index) -> bool:
        had_sizes = self._mix.has_sizes
        if arrivals:
            self._mix.learn(arrivals)
        if self._mix.has_sizes and not had_sizes:  # A burst of them would not wait for a refresh.
            self._prior_weight = _prior_weight(self._mix)
            self.edition += 1
        if len(index.kinds) > len(self._prior.values) and not self._learnt:
            self._prior = Prior(index.kinds)
            self.edition += 1
        if self._refresh is None:
            self._refresh = self._start_refresh(index)
            return self._refresh is not None
        try:
            next(self._refresh)
        except StopIteration:
            self._refresh = None
        return True

    def _seen_enough(self) -> bool:
        """A pod that names its model is enough: the prior might fill the very cards it needs."""
        return self._mix.cards_seen >= _LEARNT or self._mix.names_models

    def _start_refresh(self, index: Index) -> Sliced[None] | None:
        """Often while little is known, and then whenever a small part of the cluster has moved."""
        seen, changes = self._refreshed_at
        events = max(self._mix.seen - seen, index.changes - changes if seen else 0)
        period = min(max(index.card_count // _CARDS_A_POD, _SHORTEST_PERIOD), _LONGEST_PERIOD)
        period = max(period, len(self._mix.counts) // _SHAPES_AN_EVENT)
        new_cards = len(index.kinds) > len(self._prices.values)
        if not self._mix.seen or not index.card_count:
            return None
        now_learnt = not self._learnt and self._seen_enough()
        if not new_cards and not now_learnt and events < min(period, max(1, self._events / 2)):
            return None
        self._refreshed_at = (self._mix.seen, index.changes)
        self._events += events
        table_age = self._events - self._tabulated_at
        tables = table_age >= min(period * _PERIODS_A_TABLE, self._tabulated_at / 2)
        return self._work_out(index, tables=tables or now_learnt)

    def _work_out(self, index: Index, *, tables: bool) -> Sliced[None]:
        """The index may change at any pause, so all that depends on it is read before the first."""
        kinds, nodes, host = index.kinds, index.everything(), index.largest_host
        if tables := tables or len(kinds) > len(self._prices.values):
            self._tabulated_at = self._events
        cards, churn = nodes.cards, self._turnover.measure(index.taken, index.freed)
        cells = (cards.kind * (ALL + 1) + cards.gap).ravel()
        census = np.bincount(cells, minlength=len(kinds) * (ALL + 1)).reshape(len(kinds), -1)
        yield
        counts, enough = self._mix.counts.copy(), self._seen_enough()
        demand = yield from tabulate(counts, kinds)
        values = yield from self._value_gaps(demand, kinds, census.astype(np.float64))
        supply = (values * census).sum(axis=1)
        weights = pressure(demand, supply)
        surcharges = surcharge(demand, weights)
        charges = _charges(values, surcharges)
        yield
        cpu_step, memory_step = max(1, host.cpu_milli / COLUMNS), max(1, host.memory_mib / COLUMNS)
        reserve = tabulate_reserve(demand, supply.sum(), nodes, cpu_step)
        hosting = (
            RESERVE_WEIGHT + churn * (_CHURN_RESERVE_WEIGHT - RESERVE_WEIGHT)
        ) * reserve.worth
        together = churn * _DRAINING_WEIGHT * draining(demand, len(cards.gap))
        reserve = Reserve(hosting + together[:, None], cpu_step)
        cpu, memory = self._prices.cpu, self._prices.memory
        if tables:
            yield
            cpu = yield from tabulate_stranding(
                demand, weights, demand.cpu_milli, _PLAIN_PODS, cpu_step, len(cards.gap)
            )
            memory = yield from tabulate_stranding(
                demand, weights, demand.memory_mib, 0, memory_step, len(cards.gap)
            )
        self._prices = Prices(values, charges, cpu, memory, reserve)
        if enough:
            self._prior, self._learnt = Prior(kinds, surcharges), True
            self._prior_weight = _prior_weight(self._mix)
            self._young = self._mix.cards_seen < _TRUSTED
        self.edition += 1

    def _value_gaps(self, demand: Demand, kinds: Sequence[Kind], census: Floats) -> Sliced[Floats]:
        """Kinds on which the mix makes the same shares are one market, with one set of prices."""
        markets: dict[bytes, list[int]] = {}
        for kind in range(1, len(kinds)):
            markets.setdefault(demand.shares[kind].tobytes(), []).append(kind)
        values, footprint = np.tile(FACE_VALUES, (len(kinds), 1)), demand.mean_footprint
        for market in markets.values():
            values[market], prices = yield from value_gaps(
                self._share_prices.get(market[0], FACE_VALUES),
                demand.shares[market[0]],
                census[market].sum(axis=0),
                footprint,
            )
            self._share_prices |= dict.fromkeys(market, prices)
        return values
