"""The teams, and what the ledger's charges cost each of them. Nothing of it is stored."""

import copy
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from math import inf
from typing import Self

from consumers.state.cards import less, total, unit_of
from consumers.state.ledger import Charge, Ledger
from consumers.state.recent import Recent
from consumers.state.teams import Account, Forest, Seat, overdrawn
from pipeline.assignment import Load
from pipeline.events import Card
from pipeline.quotas import CARD, CARDS, CORES, DEVICES, MEMORY, Amounts, Quota, QuotaKind
from pipeline.request import ALL
from pipeline.teams import Payer

_ASK_AN_ADMINISTRATOR = "it has a problem, which `gpubus quota` shows to an administrator"
_PRUNE_EVERY_S = 3600.0
_FORGOTTEN = 1.0
"""Recent use of under a thousandth of a card."""

Sizes = Mapping[str, tuple[str, int]]
"""The model and usable memory of a node's cards, by UUID."""
Priced = tuple[Payer, Amounts]


def sizes_of(cards: Iterable[Card]) -> Sizes:
    return {card.uuid: (card.model, card.usable_mib) for card in cards}


def part_of_card(load: Load, card_mib: int) -> int:
    """In thousandths: its part of the memory, or of the compute if that is more."""
    whole = not card_mib or (load.exclusive and not load.instances)
    part = CARD if whole else max(1, min(CARD, load.memory_mib * CARD // card_mib))
    return max(part, load.cores * CARD // ALL)


class Spending:
    def __init__(
        self,
        ledger: Ledger,
        cards: Callable[[str], Sequence[Card]],
        wall_s: Callable[[], float] = float,
        *,
        lend_unguaranteed: bool = False,
        card_mib: int | None = None,
    ) -> None:
        """`card_mib` is what a whole card costs in memory, if not its real size."""
        self._ledger = ledger
        self._cards, self._wall_s = cards, wall_s
        self.lend_unguaranteed, self.card_mib = lend_unguaranteed, card_mib
        self.objects: dict[tuple[QuotaKind, str], Quota] = {}
        self.kai_runs = False
        self.edition = 0
        """Rises whenever a quota comes, goes or is edited, and as a window opens or closes."""
        self.fleet_edition = 0
        """Rises whenever a node's cards change."""
        self.changes = 0
        """Rises whenever use changes, or is about to."""
        self.costs: dict[Payer, dict[str, Amounts]] = {}
        """Of every charge, by its UID."""
        self.touched: set[Account] = set()
        """The objects whose use has changed, for the one who writes it down."""
        self.spoken_for: Mapping[Account | None, Amounts] = {}
        """What work within a guarantee waits for, and is not lent: of a parent's limit, or under
        None of the pool."""
        self.next_window_s = inf
        """When a window next opens or closes."""
        self._used: dict[Payer, dict[str, int]] = {}
        self._recent: dict[tuple[Payer, str], Recent] = {}
        self._written_off: set[str] = set()
        self._sizes: dict[str, Sizes] = {}
        self._gone: set[str] = set()
        self.models: frozenset[str] = frozenset()
        self._built: Forest | None = None
        self._overdrawn: tuple[object, dict[Account, str]] = (None, {})
        self._pruned_s = 0.0
        ledger.listeners["quotas"] = self.charged

    # Following the cluster.

    def put(self, kind: QuotaKind, key: str, quota: Quota | None) -> None:
        if self.objects.get((kind, key)) == quota:
            return
        if quota:
            self.objects[kind, key] = quota
        else:
            del self.objects[kind, key]
        self._outdate()

    def kai_seen(self, *, runs: bool) -> None:
        """While KAI itself serves its queues, they are only shown."""
        if runs != self.kai_runs:
            self.kai_runs = runs
            self._outdate()

    def tick(self) -> None:
        wall_s = self._wall_s()
        if wall_s >= self.next_window_s:
            self._outdate()
        if wall_s >= self._pruned_s + _PRUNE_EVERY_S:
            self._pruned_s = wall_s
            kept = {k: r for k, r in self._recent.items() if r.rank(wall_s) >= _FORGOTTEN}
            if 2 * len(kept) < len(self._recent):
                self._recent = kept
                self._outdate()

    def charged(self, old: Charge | None, new: Charge | None) -> None:
        if new is None or new.uid in self._written_off:
            cost = None
        elif old and old is not new and _cost_alike(old, new):  # Only its stage has changed.
            cost = self.costs[old.payer][old.uid]
        else:
            cost = self.cost(new)
        if old and new and (old.payer, old.person) == (new.payer, new.person):
            sized_anew = old is new and cost is not None
            self._recharge(new, cost, (sized_anew and new.bound_at) or self._wall_s())
            return
        if old:
            self._written_off.discard(old.uid)
            self._recharge(old, None, self._wall_s())
        if new:
            self._recharge(new, cost, new.bound_at or self._wall_s())

    def write_off(self, charge: Charge) -> None:
        """A pod that should long have stopped keeps its cards, but no longer costs its team."""
        self._written_off.add(charge.uid)
        self.charged(charge, charge)

    def book(self, payer: Payer, uid: str, cost: Amounts | None) -> Amounts:
        """Returns what it had cost until now."""
        self.changes += 1
        costs = self.costs.setdefault(payer, {})
        before = costs.pop(uid, {})
        if cost is not None:
            costs[uid] = cost
        if cost != before:
            change = total([cost or {}, {unit: -amount for unit, amount in before.items()}])
            _add(self._used.setdefault(payer, {}), change)
            if self._built:
                self._count(self._built, payer, change)
        if not costs:
            del self.costs[payer]
            self._used.pop(payer, None)
        return before

    def recall(self, payer: Payer, person: str, cards: float, since: float, until: float) -> None:
        """Add the use of a pod that had ended before this view began."""
        self._remember(payer, person, round(cards * CARD), since)
        self._remember(payer, person, -round(cards * CARD), until)

    def nodes_reported(self, names: Collection[str]) -> None:
        """Cards may have been booked before their size was known. It stays known if they go."""
        for name in names:
            sizes = sizes_of(self._cards(name))
            if bool(sizes) == (name in self._gone) and name in self._sizes:
                self._gone ^= {name}
                self.fleet_edition += 1
            if sizes and sizes != self._sizes.get(name):
                self._sizes[name] = sizes
                self.fleet_edition += 1
                if not (models := {model for model, _ in sizes.values()}) <= self.models:
                    self.models |= models
                    self._outdate()
                for charge in self._ledger.on(name):
                    self.charged(charge, charge)
        for name in [name for name in self._gone if not self._ledger.on(name)]:
            self._gone.remove(name)
            del self._sizes[name]

    def copy(self) -> Self:
        """For a what-if, which changes it through `book`. It shares nothing that changes."""
        other = copy.copy(self)
        other._ledger, other._built, other.touched = Ledger(), None, set()
        other.objects, other._sizes, other._recent = dict(self.objects), dict(self._sizes), {}
        other.costs = {payer: dict(costs) for payer, costs in self.costs.items()}
        other._used = {payer: dict(used) for payer, used in self._used.items()}
        other.spoken_for = {None: self.spoken_for.get(None, {})}
        return other

    # Reading.

    @property
    def forest(self) -> Forest:
        if self._built is None:
            wall_s, quotas = self._wall_s(), self.objects.values()
            self._built = forest = Forest(quotas, self.models, wall_s, kai_runs=self.kai_runs)
            edges = (at for quota in quotas for each in quota.windows for at in each[:2])
            self.next_window_s = min((at for at in edges if at > wall_s), default=inf)
            for payer, used in self._used.items():
                self._count(forest, payer, used)
            for (payer, person), recent in self._recent.items():
                for each in _recents(forest.seat(payer).team, person):
                    each.add(recent)
        return self._built

    @property
    def accounts(self) -> Collection[Account]:
        """Of the objects."""
        return self.forest.accounts.values()

    def account(self, kind: QuotaKind, key: str) -> Account | None:
        return self.forest.accounts.get((kind, key))

    def problems(self, account: Account, *, discreet: bool = False) -> list[str]:
        """What is wrong with its object. `discreet` is for a tenant, and names no other team."""
        found = [*account.problems, *filter(None, [self.overdrawn.get(account)])]
        if discreet and account.quota.in_tree:  # Only administrators can mend these.
            return [_ASK_AN_ADMINISTRATOR] if found else []
        return [account.discreet.get(text, text) for text in found] if discreet else found

    @property
    def overdrawn(self) -> Mapping[Account, str]:
        """The roots whose guarantees add up to more than the cluster has, each with a text."""
        if self._overdrawn[0] != (moment := (self.forest, self.fleet_edition)):
            nodes = (sizes for name, sizes in self._sizes.items() if name not in self._gone)
            cards = [card for sizes in nodes for card in sizes.values()]
            memory = sum(max(mib, self.card_mib or 0) for _, mib in cards)
            fleet = {MEMORY: memory, CORES: len(cards) * ALL, DEVICES: len(cards)}
            by_model = total({model: CARD} for model, _ in cards)
            self._overdrawn = moment, overdrawn(self.forest, by_model, fleet) if cards else {}
        return self._overdrawn[1]

    def seat(self, payer: Payer) -> Seat:
        return self.forest.seat(payer)

    def team(self, payer: Payer) -> Account:
        return self.forest.seat(payer).team

    def cost(self, charge: Charge) -> Amounts:
        booked = charge.assignment.card_mib if charge.assignment else 0
        sizes = self._sizes.get(charge.node, {})
        return self.cost_of(charge.loads, charge.whole_cards, sizes, booked)

    def cards_in(self, charges: Iterable[Charge]) -> float:
        """A share counts as its part of a card."""
        return sum(self.cost(charge)[CARDS] for charge in charges) / CARD

    def cost_of(
        self, loads: Mapping[str, Load], whole_cards: int, sizes: Sizes, unknown_mib: int = 0
    ) -> Amounts:
        """`whole_cards` are of the kubelet's choosing, so each costs as the node's largest."""
        cost = {MEMORY: 0, CORES: 0, DEVICES: 0, CARDS: 0}
        if whole_cards:
            model, mib = max(sizes.values(), key=lambda card: card[1], default=("", unknown_mib))
            each = {MEMORY: self.card_mib or mib or unknown_mib, CORES: ALL, DEVICES: 1}
            each |= {CARDS: CARD, unit_of(model): CARD}
            cost = {unit: whole_cards * amount for unit, amount in each.items()}
        for uuid, load in loads.items():
            whole = load.exclusive and not load.instances
            model, mib = sizes.get(uuid, ("", 0))
            part = part_of_card(load, mib)
            cost[MEMORY] += (whole and self.card_mib) or load.memory_mib
            cost[CORES] += load.cores
            cost[DEVICES] += load.shares
            cost[CARDS] += part
            cost[unit_of(model)] = cost.get(unit_of(model), 0) + part
            for slot in load.instances:
                cost[slot.profile] = cost.get(slot.profile, 0) + 1
        return cost

    def priced(self, charges: Iterable[Charge]) -> dict[str, Priced]:
        """What each is charged now, by UID."""
        return {c.uid: (c.payer, self.costs.get(c.payer, {}).get(c.uid, {})) for c in charges}

    def used_without(self, account: Account, gone: Iterable[Priced]) -> Amounts:
        """Its use once these charges have ended."""
        ended = [cost for payer, cost in gone if account in self.seat(payer).accounts]
        return less(account.used, total(ended)) if ended else account.used

    def own(self, pods: Iterable[tuple[Payer, str]]) -> dict[str, Priced]:
        """What these pods, each given by its payer and its UID, are charged now."""
        found = ((uid, payer, self.costs.get(payer, {}).get(uid)) for payer, uid in pods)
        return {uid: (payer, cost) for uid, payer, cost in found if cost}

    def _outdate(self) -> None:
        self.edition += 1
        self._built, self.next_window_s, self.touched = None, inf, set()

    def _recharge(self, charge: Charge, cost: Amounts | None, at: float) -> None:
        before = self.book(charge.payer, charge.uid, cost)
        if cards := (cost[CARDS] if cost else 0) - before.get(CARDS, 0):
            self._remember(charge.payer, charge.person, cards, at)
        if self._built and self.objects:  # Its stage may be all that has changed.
            self.touched.update(self._built.seat(charge.payer).accounts)

    def _remember(self, payer: Payer, person: str, cards: int, at: float) -> None:
        if (own := self._recent.get((payer, person))) is None:
            own = self._recent[payer, person] = Recent()
        others = _recents(self._built.seat(payer).team, person) if self._built else ()
        for each in (own, *others):
            each.change(cards, at)

    def _count(self, forest: Forest, payer: Payer, change: Amounts) -> None:
        forest.top.changes += 1
        for account in forest.seat(payer).accounts:
            account.changes += 1
            _add(account.used, change)
            for unit in account.min if forest.pool and in_pool(account) else ():
                forest.pool[unit] -= change.get(unit, 0)


def _cost_alike(one: Charge, other: Charge) -> bool:
    return one.takes_same_room(other) and not (one.whole_cards or other.whole_cards)


def in_pool(account: Account) -> bool:
    return bool(account.path) and account.quota.elastic


def _add(used: dict[str, int], change: Amounts) -> None:
    for unit, amount in change.items():
        used[unit] = used.get(unit, 0) + amount


def _recents(team: Account, person: str) -> list[Recent]:
    if person not in team.people:
        team.people[person] = Recent()
    return [*(each.recent for each in team.path), team.people[person]]
