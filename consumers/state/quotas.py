"""What each quota allows, and how much of it the ledger has charged. Nothing of it is stored."""

import copy
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from consumers.state.ledger import Charge, Ledger, Reason
from consumers.state.refusals import Refusal
from pipeline.assignment import Load
from pipeline.events import Card
from pipeline.quotas import (
    CORES,
    DEVICES,
    MEMORY,
    NOS_COMPOSITE,
    PLUGINS_QUOTA,
    Amounts,
    Quota,
    QuotaKind,
)
from pipeline.request import ALL


def total(costs: Iterable[Amounts]) -> dict[str, int]:
    found: dict[str, int] = {}
    for cost in costs:
        for unit, amount in cost.items():
            found[unit] = found.get(unit, 0) + amount
    return found


def exceeds(cost: Amounts, left: Amounts) -> bool:
    """A quota that is overdrawn in one unit does not stop a pod that takes none of it."""
    return any(cost.get(unit, 0) > max(0, amount) for unit, amount in left.items())


def less(left: Amounts, cost: Amounts) -> dict[str, int]:
    return {unit: amount - cost.get(unit, 0) for unit, amount in left.items()}


def tightest(one: Amounts, other: Amounts) -> dict[str, int]:
    return {**one, **{unit: min(amount, one.get(unit, amount)) for unit, amount in other.items()}}


class Room(NamedTuple):
    """What a namespace may still be charged. A unit that is absent has no limit."""

    own: Amounts
    pool: Amounts
    """Of the sum of all guarantees."""

    def refusal(self, cost: Amounts) -> Refusal | None:
        if exceeds(cost, self.own):
            return Refusal.QUOTA
        return Refusal.NOTHING_TO_BORROW if exceeds(cost, self.pool) else None

    def less(self, cost: Amounts) -> "Room":
        return Room(less(self.own, cost), less(self.pool, cost))

    def plus(self, cost: Amounts) -> "Room":
        return self.less({unit: -amount for unit, amount in cost.items()})


@dataclass(eq=False, slots=True)
class Account:
    """One quota as it is enforced. That of an elastic quota is called a team."""

    quota: Quota
    namespaces: list[str] = field(default_factory=list)
    min: Amounts = field(default_factory=dict)
    used: dict[str, int] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)

    def unused(self) -> dict[str, int]:
        """Of its guarantee. It is negative for what is borrowed."""
        return less(self.min, self.used)


@dataclass(slots=True)
class _Table:
    accounts: dict[tuple[QuotaKind, str], Account] = field(default_factory=dict)
    by_namespace: dict[str, list[Account]] = field(default_factory=dict)
    teams: dict[str, Account] = field(default_factory=dict)
    """By namespace."""
    pool: dict[str, int] = field(default_factory=dict)
    """The sum of all guarantees, less all that their teams use."""


class Quotas:
    """It listens to the ledger only while there is a quota."""

    def __init__(
        self,
        ledger: Ledger,
        cards: Callable[[str], Sequence[Card]],
        *,
        lend_unguaranteed: bool = False,
        card_mib: int | None = None,
    ) -> None:
        """`card_mib` is what a whole card costs, if not its real memory."""
        self._ledger = ledger
        self._cards = cards
        self.lend_unguaranteed, self.card_mib = lend_unguaranteed, card_mib
        self.objects: dict[tuple[QuotaKind, str], Quota] = {}
        self.edition = 0
        """Rises whenever a quota comes, goes or is edited."""
        self.changes = 0
        """Rises whenever use changes, or is about to."""
        self.costs: dict[str, dict[str, Amounts]] = {}
        """Of every charge, by namespace and UID."""
        self.touched: set[str] = set()
        """The namespaces whose use has changed, for the one who writes it down."""
        self.spoken_for: Amounts = {}
        """The part of the pool that work within a guarantee waits for, and that is not lent."""
        self._used: dict[str, dict[str, int]] = {}
        self._largest: dict[str, int] = {}
        self._built: _Table | None = _Table()

    # Following the cluster.

    def put(self, kind: QuotaKind, key: str, quota: Quota | None) -> None:
        if self.objects.get((kind, key)) == quota:
            return
        was_active = bool(self.objects)
        if quota:
            self.objects[kind, key] = quota
        else:
            del self.objects[kind, key]
        self.edition += 1
        self._built = None
        if not self.objects:
            del self._ledger.listeners["quotas"]
            self.costs, self._used, self._largest = {}, {}, {}
        elif not was_active:
            self._ledger.listeners["quotas"] = self.charged
            for charge in self._ledger:
                self.charged(None, charge)

    def charged(self, old: Charge | None, new: Charge | None) -> None:
        charge = new or old
        assert charge is not None
        if old and new and not (old.whole_cards or new.whole_cards) and old.loads == new.loads:
            self.changes += 1  # Only its stage has changed.
            self.touched.add(namespace_of(charge))
            return
        if new and new.whole_cards:
            self._largest.setdefault(new.node, self._largest_on(new.node))
        self.book(namespace_of(charge), charge.uid, self.cost(new) if new else None)

    def book(self, namespace: str, uid: str, cost: Amounts | None) -> None:
        self.changes += 1
        costs = self.costs.setdefault(namespace, {})
        before = costs.pop(uid, {})
        if cost is not None:
            costs[uid] = cost
        if cost != before:
            self._add(namespace, before, -1)
            self._add(namespace, cost or {}, 1)
        if not costs:
            del self.costs[namespace]
            self._used.pop(namespace, None)

    def nodes_reported(self, names: Collection[str]) -> None:
        """The kubelet's cards may have been booked before their size was known."""
        for name in self._largest.keys() & names:
            if self._largest[name] != self._largest_on(name):
                del self._largest[name]
                for charge in self._ledger.on(name):
                    self.charged(charge, charge)

    def copy(self) -> "Quotas":
        """For a what-if, which changes it through `book`. It shares nothing that changes."""
        other = copy.copy(self)
        other._ledger, other._built, other.touched = Ledger(), None, set()
        other.objects = dict(self.objects)
        other.costs = {name: dict(costs) for name, costs in self.costs.items()}
        other._used = {name: dict(used) for name, used in self._used.items()}
        return other

    # Reading.

    @property
    def accounts(self) -> Collection[Account]:
        return self._table.accounts.values()

    def account(self, kind: QuotaKind, key: str) -> Account | None:
        return self._table.accounts.get((kind, key))

    @property
    def teams(self) -> Mapping[str, Account]:
        """By namespace."""
        return self._table.teams

    @property
    def pool(self) -> Amounts:
        return self._table.pool

    def of(self, namespace: str) -> Sequence[Account]:
        return self._table.by_namespace.get(namespace, ())

    def cost(self, charge: Charge) -> Amounts:
        booked = charge.assignment.card_mib if charge.assignment else 0
        largest = (self._largest_on(charge.node) or booked) if charge.whole_cards else 0
        return self.cost_of(charge.loads.values(), charge.whole_cards, largest)

    def cost_of(self, loads: Iterable[Load], whole_cards: int, largest_mib: int) -> Amounts:
        """`whole_cards` are of the kubelet's choosing, so each costs as the node's largest."""
        memory = whole_cards * (self.card_mib or largest_mib)
        cost = {MEMORY: memory, CORES: whole_cards * ALL, DEVICES: whole_cards}
        for load in loads:
            whole = load.exclusive and not load.instances
            cost[MEMORY] += (whole and self.card_mib) or load.memory_mib
            cost[CORES] += load.cores
            cost[DEVICES] += load.shares
            for slot in load.instances:
                cost[slot.profile] = cost.get(slot.profile, 0) + 1
        return cost

    def charge_of(self, namespace: str, uids: Iterable[str]) -> Amounts:
        """What these pods of one namespace are charged now."""
        costs = self.costs.get(namespace, {})
        return total(costs[uid] for uid in uids if uid in costs)

    def room(
        self, namespace: str, own: Collection[str] = (), gone: Iterable[Charge] = ()
    ) -> Room | None:
        """For the pods whose UIDs are `own`, once their charges and these others have ended.

        None is no limit.
        """
        if not self.of(namespace):
            return None
        costs = self.costs.get(namespace, {})
        ended = {uid: (namespace, costs[uid]) for uid in own if uid in costs} | self.priced(gone)
        room = self._room_without(namespace, ended.values())
        if claims := [self._ledger.tentative[u] for u in self._ledger.claims if u not in ended]:
            # A claim is charged on top of its victims, but the two never run together.
            victims = filter(None, map(self._ledger.get, {u for c in claims for u in c.victims}))
            one, other = (
                self._room_without(namespace, (ended | self.priced(each)).values())
                for each in (claims, victims)
            )
            room = Room(tightest(one.own, other.own), tightest(one.pool, other.pool))
        # Pods that have been given their turn are not sent back for an owner who came later.
        turn = own and all(self._has_turn(uid) for uid in own)
        if self.spoken_for and room.pool and not turn:
            team = self.teams[namespace]
            back = (cost for name, cost in ended.values() if self.teams.get(name) is team)
            owed, lent = total([team.unused(), *back]), less(room.pool, self.spoken_for)
            pool = {u: max(lent[u], min(left, owed[u])) for u, left in room.pool.items()}
            room = Room(room.own, pool)
        return room

    def _has_turn(self, uid: str) -> bool:
        reservation = self._ledger.reservations.get(uid)
        return reservation is not None and reservation.reason is Reason.TURN

    def _room_without(self, namespace: str, gone: Collection[tuple[str, Amounts]]) -> Room:
        """Once these charges have ended, each given with its namespace."""
        table, own = self._table, dict[str, int]()
        for account in table.by_namespace.get(namespace, ()):
            left = less(account.quota.max, account.used)
            for name, cost in gone:
                if name in account.namespaces:
                    left = {unit: amount + cost.get(unit, 0) for unit, amount in left.items()}
            own = tightest(own, left) if own else left
        team = table.teams.get(namespace)
        if team is None or self.lend_unguaranteed:
            return Room(own, {})
        pool = {unit: table.pool[unit] for unit in team.min}
        for name, cost in gone:
            for unit in pool.keys() & table.teams[name].min.keys() if name in table.teams else ():
                pool[unit] += cost.get(unit, 0)
        return Room(own, pool)

    def guarantee(self, namespace: str, own: Collection[str] = ()) -> Amounts:
        """What is left of its team's guarantee, as if the pods in `own` were not charged."""
        if (team := self._table.teams.get(namespace)) is None:
            return {}
        back = self.charge_of(namespace, own)
        return {unit: left + back.get(unit, 0) for unit, left in team.unused().items()}

    def fair_parts(self) -> dict[Account, Amounts]:
        """Each team's part of the guarantees that their owners do not use, by its own."""
        teams = dict.fromkeys(self.teams.values())
        all_min = total(team.min for team in teams)
        idle = total({u: max(0, left) for u, left in team.unused().items()} for team in teams)
        return {
            team: {u: least * idle[u] // (all_min[u] or 1) for u, least in team.min.items()}
            for team in teams
        }

    def protects(self, charge: Charge, namespace: str) -> bool:
        """Whether this hold or claim stands against a higher priority of that namespace.

        It does if a guarantee covers it, or if the other would borrow: that one could not evict
        the pod, and might be evicted for it again and again.
        """
        team, other = self.teams.get(namespace_of(charge)), self.teams.get(namespace)
        if team is None or team is other:
            return False
        borrows = other is not None and min(other.unused().values(), default=0) <= 0
        return borrows or min(team.unused().values(), default=-1) >= 0

    def borrows(self, charge: Charge, namespace: str) -> bool:
        """Whether the charge is of a team that is over its guarantee, and not this namespace's."""
        team = self.teams.get(namespace_of(charge))
        other = team is not None and team is not self.teams.get(namespace)
        return bool(team and other and min(team.unused().values(), default=0) < 0)

    def priced(self, charges: Iterable[Charge]) -> dict[str, tuple[str, Amounts]]:
        """The namespace and cost of each, by UID."""
        return {c.uid: (name := namespace_of(c), self.charge_of(name, [c.uid])) for c in charges}

    def _largest_on(self, node: str) -> int:
        known = self._largest.get(node, 0)
        return max((card.usable_mib for card in self._cards(node)), default=known)

    def _add(self, namespace: str, change: Amounts, sign: int) -> None:
        if not change:
            return
        table = self._built
        accounts = table.by_namespace.get(namespace, ()) if table else ()
        for used in (self._used.setdefault(namespace, {}), *(a.used for a in accounts)):
            for unit, amount in change.items():
                used[unit] = used.get(unit, 0) + sign * amount
        if table and accounts:
            self.touched.add(namespace)
            for unit in table.teams[namespace].min if namespace in table.teams else ():
                table.pool[unit] -= sign * change.get(unit, 0)

    @property
    def _table(self) -> _Table:
        if self._built is None:
            self._built = _table_of(self.objects.values(), self._used)
        return self._built


def namespace_of(charge: Charge) -> str:
    return charge.pod.partition("/")[0]


def _table_of(quotas: Iterable[Quota], used: Mapping[str, Amounts]) -> _Table:
    """A namespace has one elastic quota: a composite before a plain one, and then the oldest."""
    table, pool = _Table(), Counter[str]()
    ordered = sorted(quotas, key=lambda q: (q.kind != NOS_COMPOSITE, q.created, q.key, q.kind))
    pooled = {unit: 0 for quota in ordered for unit in quota.min}
    for quota in ordered:
        account = Account(quota, problems=list(quota.problems))
        table.accounts[quota.kind, quota.key] = account
        for name in quota.namespaces if quota.keys else ():
            if quota.elastic and (first := table.teams.setdefault(name, account)) is not account:
                account.problems.append(
                    f"it does not apply to the namespace {name}, which has the "
                    f"{first.quota.kind.kind} {first.quota.key}; keep one"
                )
            else:
                account.namespaces.append(name)
                table.by_namespace.setdefault(name, []).append(account)
        account.used = total(used.get(name, {}) for name in account.namespaces)
        if account.namespaces:
            # To scheduler-plugins a key that `min` lacks is 0, and to nos it is no limit.
            account.min = {**pooled, **quota.min} if quota.kind == PLUGINS_QUOTA else quota.min
            pool.update(account.unused())
    table.pool = dict(pool)
    return table
