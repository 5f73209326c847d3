"""The one model of teams: a forest of accounts, built from the objects of every kind.

A `Team` or `Queue` is a node of a tree, and counts cards. An elastic quota is a root that counts in
its own units, and shares a pool with the others. A namespace with neither is a root with no bounds.
A ResourceQuota is a cap beside all that.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from consumers.state.cards import (
    CardGuarantee,
    Guarantee,
    deduct,
    less,
    limits_of,
    total,
    units_by_key,
)
from consumers.state.recent import Recent
from pipeline.models import words
from pipeline.quotas import (
    ANY_MODEL,
    CARD,
    KAI_QUEUE,
    NAMESPACE,
    NOS_COMPOSITE,
    PLUGINS_QUOTA,
    TEAM,
    Amounts,
    Quota,
    QuotaKind,
)
from pipeline.teams import DEFAULT_QUEUE, UNLIMITED, Keep, Payer, over_limit

DEEPEST = 16
_SEATS_KEPT = 50_000
_NOTHING = Guarantee({})


@dataclass(eq=False, slots=True)
class Account:
    """One quota as it is enforced. All but a cap's are called teams."""

    quota: Quota
    namespaces: list[str] = field(default_factory=list)
    guarantee: Guarantee = _NOTHING
    limit: Amounts = field(default_factory=dict)
    """With its keys as they were written, and raised by an open window."""
    max: Amounts = field(default_factory=dict)
    """The same by unit."""
    used: dict[str, int] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    discreet: dict[str, str] = field(default_factory=dict)
    """What a tenant is told in place of a problem that names another team's object."""
    path: tuple["Account", ...] = ()
    """From its root down to itself."""
    children: list["Account"] = field(default_factory=list)
    direct: bool = False
    """It stands for the pods of a team that has children too, and has what those leave."""
    capped_at_guarantee: bool = False
    recent: Recent = field(default_factory=Recent)
    people: dict[str, Recent] = field(default_factory=dict)
    changes: int = 0
    """Rises whenever it or a team below it uses, or asks for, another amount."""

    @property
    def min(self) -> Amounts:
        return self.guarantee.amounts

    def unused(self) -> dict[str, int]:
        """Of its guarantee. An elastic quota's is negative for what is borrowed."""
        return self.guarantee.left(self.used)

    def allowance(self, used: Amounts) -> dict[str, int]:
        """What it may be charged on top of this."""
        return self.guarantee.left(used) if self.capped_at_guarantee else less(self.max, used)

    def apart_from(self, other: "Account") -> tuple["Account", ...]:
        """Its path below the lowest team that both are in."""
        shared = sum(own is theirs for own, theirs in zip(self.path, other.path, strict=False))
        return self.path[shared:]


class Seat(NamedTuple):
    """Where a payer's pods stand."""

    team: Account
    """A leaf."""
    accounts: tuple[Account, ...]
    """All that count them."""
    limited: tuple[Account, ...]
    """Those of them that can stop a pod."""
    marked: bool
    """They ask never to be evicted."""
    kept: Account | None
    """If so, and there are guarantees: what counts all such pods of the team."""


class Forest:
    """It is built anew whenever an object changes, or a window opens or closes."""

    def __init__(
        self, quotas: Iterable[Quota], models: Collection[str], wall_s: float, *, kai_runs: bool
    ) -> None:
        self._models, self._kai_runs = models, kai_runs
        self.accounts: dict[tuple[QuotaKind, str], Account] = {}
        """Of the objects, with the oldest first."""
        self.top = Account(Quota(kind=NAMESPACE, namespace="", name="", namespaces=()))
        """Its children are the roots."""
        self.pool: dict[str, int] = {}
        """The sum of the elastic quotas' guarantees, less all that they use."""
        self.elastic: list[Account] = []
        self._teams: dict[str, Account] = {}
        self._caps: dict[str, list[Account]] = {}
        self._alone: dict[str, Account] = {}
        self._queues: dict[str, Account] = {}
        self._kept: dict[Account, Account] = {}
        self._seats: dict[Payer, Seat] = {}
        for quota in sorted(quotas, key=lambda q: (q.kind != NOS_COMPOSITE, q.created, q.key)):
            self.accounts[quota.kind, quota.key] = Account(quota, problems=list(quota.problems))
        nodes = [account for account in self.accounts.values() if account.quota.in_tree]
        self._plant(nodes, wall_s)
        self.has_tree = bool(self.top.children)
        self._trees_guarantee = any(node.guarantee for node in nodes if self._enforces(node))
        self._add_flat([a for a in self.accounts.values() if not a.quota.in_tree])
        self.guarantees = self._trees_guarantee or any(team.guarantee for team in self.elastic)
        """Whether any team is guaranteed something."""

    def seat(self, payer: Payer) -> Seat:
        if (seat := self._seats.get(payer)) is None:
            if len(self._seats) >= _SEATS_KEPT:  # Tenants choose the labels that make a payer.
                self._seats.clear()
            team = self._leaf(payer)
            caps = [cap for cap in self._caps.get(payer.namespace, ()) if cap is not team]
            marked = payer.keep >= (Keep.IN_A_QUEUE if team.quota.kind == KAI_QUEUE else Keep.YES)
            # An elastic quota, which a tenant may have written, holds back only its like.
            bound = self.guarantees if team.quota.elastic else self._trees_guarantee
            kept = self._kept_by(team) if marked and bound else None
            accounts = (*team.path, *caps, *filter(None, [kept]))
            limited = tuple(a for a in accounts if a.max or a.capped_at_guarantee)
            seat = self._seats[payer] = Seat(team, accounts, limited, marked, kept)
        return seat

    def queue_named(self, name: str) -> Account | None:
        return self._queues.get(name)

    def _leaf(self, payer: Payer) -> Account:
        """An administrator's list of namespaces counts for more than a pod's label."""
        team = self._teams.get(payer.namespace)
        if team is None or not team.quota.in_tree:
            team = self._queues.get(payer.queue) or team or self._queues.get(DEFAULT_QUEUE)
        if team is None and (team := self._alone.get(payer.namespace)) is None:
            name = payer.namespace
            quota = Quota(kind=NAMESPACE, namespace=name, name=name, namespaces=(name,))
            team = self._alone[name] = self._adopt(Account(quota, [name]), self.top)
        return self._direct(team) if team.children else team

    def _direct(self, team: Account) -> Account:
        if not team.children[-1].direct:
            rest, _ = deduct(team.min, total(child.min for child in team.children))
            quota = replace(team.quota, weight=CARD, rank=self.top.quota.rank)
            own = Account(quota, team.namespaces, CardGuarantee(rest, self._models), direct=True)
            self._adopt(own, team)
        return team.children[-1]

    def _kept_by(self, team: Account) -> Account:
        if team not in self._kept:
            guarantee = team.guarantee if team.min else CardGuarantee({}, self._models)
            self._kept[team] = Account(team.quota, guarantee=guarantee, capped_at_guarantee=True)
        return self._kept[team]

    def _adopt(self, child: Account, parent: Account) -> Account:
        child.path = (*parent.path, child)
        parent.children.append(child)
        parent.changes += 1
        return child

    # Teams and queues.

    def _plant(self, nodes: list[Account], wall_s: float) -> None:
        below: dict[Account | None, list[Account]] = {}
        for node, parent in self._parents(nodes).items():
            below.setdefault(parent, []).append(node)
        shown_only = Account(self.top.quota)
        planted = [
            self._adopt(root, self.top if self._enforces(root) else shown_only)
            for root in below.get(None, ())
        ]
        for parent in planted:
            for child in below.get(parent, ()):
                if too_deep := len(parent.path) >= DEEPEST:
                    child.problems.append(
                        f"it is over {DEEPEST} levels deep, and counts as a sibling of its parent; "
                        "flatten the tree"
                    )
                planted.append(self._adopt(child, parent.path[-2] if too_deep else parent))
        for node in reversed(planted):
            self._give_budget(node, wall_s)
        for node in nodes:
            node.problems += self._in_vain(node, wall_s)
            if node.quota.kind == TEAM:
                self._give_namespaces(node)
            elif self._enforces(node):
                self._queues[node.quota.name] = node

    def _enforces(self, node: Account) -> bool:
        return not (self._kai_runs and node.quota.kind == KAI_QUEUE)

    def _parents(self, nodes: list[Account]) -> dict[Account, Account | None]:
        """A team whose parent is missing, or that is part of a cycle, becomes a root."""
        parents = {n: self.accounts.get((n.quota.kind, n.quota.parent)) for n in nodes}
        walked: dict[Account, Account] = {}
        for start in nodes:
            if start.quota.parent and (start.quota.kind, start.quota.parent) not in self.accounts:
                start.problems.append(
                    f"its parent {start.quota.parent[:253]} does not exist, so it counts as a "
                    "root; create that, or correct the name"
                )
            node: Account | None = start
            trail = []
            while node and node not in walked:
                walked[node] = start
                trail.append(node)
                node = parents[node]
            cycle = trail[trail.index(node) :] if node and trail and walked[node] is start else []
            names = ", ".join(sorted(each.quota.name for each in cycle)[:8])
            for each in cycle:
                parents[each] = None
                each.problems.append(
                    f"its parents form a cycle ({names}), so it counts as a root; remove one parent"
                )
        return parents

    def _give_budget(self, node: Account, wall_s: float) -> None:
        quota, theirs = node.quota, total(child.min for child in node.children)
        least, most = dict(quota.min), dict(quota.max)
        if quota.kind == TEAM and not least:
            least = _merged(theirs.items())
        for window in (each for each in quota.windows if each.since <= wall_s < each.until):
            replaced = set(map(words, window.min))
            least = {key: n for key, n in least.items() if words(key) not in replaced}
            least |= window.min
            for key in most:
                inside = (n for name, n in least.items() if words(key) <= words(name))
                most[key] = max(most[key], sum(inside))
        node.guarantee = CardGuarantee(least, self._models)
        node.limit, node.max = most, limits_of(most, self._models)
        if (lacking := deduct(least, theirs)[1]) and max(theirs.values()) < UNLIMITED:
            node.problems.append(
                f"its children are guaranteed {in_words(lacking)} more than it is; raise its own"
            )

    def _in_vain(self, node: Account, wall_s: float) -> Iterator[str]:
        """A limit that bounds nothing, and a guarantee that a parent's limit does not allow."""
        quota = node.quota
        for key, units in units_by_key(quota.max, self._models).items():
            if self._models and not units:
                known = ", ".join(sorted(self._models)[:8])
                yield f"its limit of {key} fits none of the cluster's models, which are {known}"
        promised = [quota.min, *(each.min for each in quota.windows if each.until > wall_s)]
        for parent in (each for each in node.path[:-1] if each.limit):
            if any(over_limit(each, parent.quota.max) for each in promised):
                yield f"it is guaranteed more than the limit of {parent.quota.name}; raise that"

    def _give_namespaces(self, team: Account) -> None:
        for name in team.quota.namespaces:
            if (first := self._teams.setdefault(name, team)) is team:
                team.namespaces.append(name)
                continue
            for one, other in ((team, first), (first, team)):
                one.problems.append(
                    f"the namespace {name[:253]} is also in the Team {other.quota.name}, and "
                    f"counts for the older, {first.quota.name}; keep it in one"
                )

    # Elastic quotas and caps.

    def _add_flat(self, accounts: list[Account]) -> None:
        """A namespace has one elastic quota: a composite before a plain one, then the oldest."""
        ways = {frozenset(account.quota.min) for account in accounts}
        pool = Counter[str]()
        for account in accounts:
            quota = account.quota
            account.limit = account.max = quota.max
            for name in quota.namespaces if quota.keys else ():
                first = self._teams.setdefault(name, account) if quota.elastic else account
                if first is not account:
                    scope = "only its max applies" if first.quota.in_tree else "it does not apply"
                    text = f"{scope} to the namespace {name}, which has"
                    problem = f"{text} the {first.quota.kind.kind} {first.quota.key}; keep one"
                    account.problems.append(problem)
                    if quota.namespace not in (name, first.quota.namespace):
                        account.discreet[problem] = f"{text} another team's quota; keep one"
                if first is account or first.quota.in_tree:
                    account.namespaces.append(name)
                    self._caps.setdefault(name, []).append(account)
            if any(self._teams.get(name) is account for name in account.namespaces):
                account.guarantee = Guarantee(
                    dict.fromkeys(_unnamed(quota, ways), 0) | {**quota.min}
                )
                self.elastic.append(self._adopt(account, self.top))
                pool.update(account.min)
        self.pool = dict(pool)


def in_words(cards: Amounts) -> str:
    """Amounts by key, such as `8 H100 and 2.5 cards`."""
    named = (f"{n / CARD:g} {'card(s)' if key == ANY_MODEL else key}" for key, n in cards.items())
    return " and ".join(named)


def _merged(amounts: Iterable[tuple[str, int]]) -> dict[str, int]:
    """Keys that differ only in their spelling become one."""
    spelling: dict[frozenset[str], str] = {}
    return total({spelling.setdefault(words(key), key): amount} for key, amount in amounts)


def _unnamed(quota: Quota, ways: Collection[frozenset[str]]) -> Iterator[str]:
    """The units of which it is guaranteed 0.

    To nos a key that `min` lacks is no limit. To scheduler-plugins it is 0, which can only be
    meant among quotas that count alike.
    """
    for units in ways if quota.kind == PLUGINS_QUOTA else ():
        if not quota.min or not units.isdisjoint(quota.min):
            yield from sorted(units)


def overdrawn(forest: Forest, cards: Mapping[str, int], fleet: Amounts) -> dict[Account, str]:
    """The roots whose guarantees add up to more than the cluster has.

    `cards` is by model, and `fleet` by the elastic quotas' units.
    """
    found, cure = {}, "so not all can be kept; lower one, or add cards"
    roots = [a for a in forest.top.children if a.quota.in_tree and UNLIMITED not in a.min.values()]
    lacking = deduct(cards, _merged(each for root in roots for each in root.min.items()))[1]
    for root in roots if lacking else ():
        own = {words(key) for key, amount in root.min.items() if amount}
        if short := {key: amount for key, amount in lacking.items() if words(key) in own}:
            found[root] = f"all guarantees add up to {in_words(short)} beyond the cluster, {cure}"
    for unit, amount in total(team.min for team in forest.elastic).items():
        if amount > fleet.get(unit, amount):
            text = f"all guarantees of {unit} add up to {amount}, and the cluster has {fleet[unit]}"
            found |= {team: f"{text}, {cure}" for team in forest.elastic if team.min.get(unit)}
    return found
