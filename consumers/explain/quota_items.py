"""How each quota and each team stands."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from consumers.explain.budgets import limits_by_key, sees_use
from consumers.explain.sight import EVERYTHING, Sight
from consumers.explain.standings import Cards, QuotaItem, QuotaLimit, TeamWindow
from consumers.scheduler.scheduler import Scheduler
from consumers.scheduler.shares import use_of
from consumers.state.cards import CardGuarantee
from consumers.state.teams import Account
from pipeline.models import words
from pipeline.quotas import ANY_MODEL, CARD, CARDS, KAI_QUEUE, NAMESPACE, Quota, QuotaKind
from pipeline.teams import Payer

_Name = tuple[QuotaKind, str]
"""It outlasts an account, as the forest may be built anew in any pause."""


@dataclass(slots=True)
class _Pods:
    waiting: int = 0
    stopped: int = 0
    blocked: int = 0
    payers: set[Payer] = field(default_factory=set)


def quota_items(scheduler: Scheduler, sight: Sight = EVERYTHING) -> Iterator[QuotaItem | None]:
    """The Nones are pauses for a caller that works in slices."""
    return _Survey(scheduler, sight).items()


class _Survey:
    def __init__(self, scheduler: Scheduler, sight: Sight) -> None:
        self._sight = sight
        self._scheduler, self._quotas = scheduler, scheduler.view.quotas
        self._wall_s = scheduler.view.wall_s(scheduler.view.now)
        self._pods: dict[_Name, _Pods] = defaultdict(_Pods)
        self._lent: dict[str, float] = {}

    def items(self) -> Iterator[QuotaItem | None]:
        yield from self._count_pods()
        quotas, idle, borrowed = self._quotas, Counter[str](), Counter[str]()
        for account in quotas.forest.elastic:
            for unit, amount in account.unused().items():
                (idle if amount > 0 else borrowed)[unit] += abs(amount)
        self._lent = {unit: min(1, borrowed[unit] / amount) for unit, amount in idle.items()}
        places = {}
        for name, account in quotas.forest.accounts.items():
            path = [each.quota.key for each in account.path or [account]]
            places[name] = account.quota.in_tree, account.quota.kind == KAI_QUEUE, path
            yield None
        for name in sorted(places, key=places.__getitem__):
            if (found := quotas.account(*name)) and self._concerns(found):
                yield self._item(found)
        for name in sorted(name for name in self._pods if name[0] == NAMESPACE):
            team = quotas.team(min(self._pods[name].payers))
            if team.quota.kind == NAMESPACE:
                yield self._item(team)

    def _count_pods(self) -> Iterator[None]:
        queue, quota_cost = self._scheduler.queue, self._scheduler.evaluation.quota_cost
        stopped, blocked = Counter[Payer](), Counter[Payer]()
        waiting = Counter(e.pod.payer for e in queue.entries.values() if not e.asleep)
        for line in list(queue.lines.values()):
            if line.jobs:
                pods, count = line.jobs[0].pods, len(line.jobs) * len(line.jobs[0].pods)
                stopped[pods[0].payer] += count * bool(quota_cost.stops(pods))
                blocked[pods[0].payer] += len(pods) * queue.budget_blocks(line.jobs[0])
            yield None
        payers = {*waiting, *stopped, *self._quotas.costs}
        for payer in (each for each in payers if self._sight.sees(each.namespace)):
            for name in {(a.quota.kind, a.quota.key) for a in self._quotas.seat(payer).accounts}:
                own = self._pods[name]
                own.waiting += waiting[payer]
                own.stopped += stopped[payer]
                own.blocked += blocked[payer]
                own.payers.add(payer)
            yield None

    def _concerns(self, account: Account) -> bool:
        """Whether it is in one of the reader's namespaces, or would count their pods."""
        quota = account.quota
        return (
            any(map(self._sight.sees, (quota.namespace, *account.namespaces)))
            or (quota.kind, quota.key) in self._pods
            or any(map(self._concerns, account.children))
        )

    def _item(self, account: Account) -> QuotaItem:
        quota, names = account.quota, list(filter(self._sight.sees, account.namespaces))
        pods = self._pods.get((quota.kind, quota.key)) or _Pods()
        if quota.kind == KAI_QUEUE:
            names = sorted({p.namespace for p in pods.payers if self._is_own(p, account)})
        item = QuotaItem(
            namespace=quota.namespace,
            name=quota.name,
            kind=quota.kind.kind,
            api_version=quota.kind.api_version,
            namespaces=list(names),
            limits=self._limits(account) if names and not quota.in_tree else [],
            waiting_pods=pods.waiting,
            stopped_pods=pods.stopped,
            blocked_pods=pods.blocked,
            problems=self._quotas.problems(account, discreet=not self._sight.everything),
            enforced=not (quota.kind == KAI_QUEUE and self._quotas.kai_runs),
        )
        if account.path:
            self._add_team(item, account)
        if not sees_use(self._sight, account, self._quotas):
            for cards in filter(None, (item.cards, *item.models.values())):
                cards.used = cards.share = cards.borrowed = None
            item.recent_use = None
        elif quota.kind == KAI_QUEUE and not self._sight.everything:
            item.recent_use = None  # Others may have used it.
        return item

    def _is_own(self, payer: Payer, queue: Account) -> bool:
        return self._quotas.team(payer).quota.key == queue.quota.key

    def _limits(self, account: Account) -> list[QuotaLimit]:
        left = account.unused()
        return [
            QuotaLimit(
                unit=unit,
                min=account.min.get(unit),
                max=account.max.get(unit),
                used=account.used.get(unit, 0),
                borrowed=max(0, -left.get(unit, 0)),
                lent=round(max(0, left.get(unit, 0)) * self._lent.get(unit, 0)),
            )
            for unit in {**account.min, **account.max}
        ]

    def _add_team(self, item: QuotaItem, team: Account) -> None:
        item.depth, item.weight = len(team.path) - 1, team.quota.weight / CARD
        item.parent = team.path[-2].quota.name if item.depth else ""
        item.cards, item.window = Cards(), _window(team.quota, self._wall_s)
        guarantee, used = team.guarantee, team.used.get(CARDS, 0)
        covered = 0
        if isinstance(guarantee, CardGuarantee):
            item.cards.guarantee = _in_cards(sum(team.min.values()) if team.min else None)
            item.cards.limit = _in_cards(team.limit.get(ANY_MODEL))
            item.models = self._by_model(item, team, guarantee)
            covered = guarantee.covers(team.used)
        if item.enforced:
            item.recent_use = round(team.recent.mean(self._wall_s) / CARD, 3)
            item.cards.used = used / CARD
            if self._quotas.forest.has_tree:
                item.cards.share = self._share(item, team)
            if self._quotas.forest.guarantees and not team.quota.elastic:
                item.cards.borrowed = (used - covered) / CARD

    def _by_model(
        self, item: QuotaItem, team: Account, guarantee: CardGuarantee
    ) -> dict[str, Cards]:
        found = {key: Cards(guarantee=team.min[key] / CARD) for key in guarantee.units}
        units, spelt = dict(guarantee.units), {words(key): key for key in found}
        for written, most, own in limits_by_key(team):
            if written != ANY_MODEL:
                key = spelt.get(words(written), written)
                found.setdefault(key, Cards()).limit = most / CARD
                units.setdefault(key, own)
        borrowed = guarantee.borrowed(team.used) if found else {}
        for key, cards in found.items():
            used = use_of(scope := frozenset(units[key]), team.used)
            over = min(use_of(scope, borrowed), used - team.min.get(key, 0))
            cards.used, cards.borrowed = used / CARD, max(0, over) / CARD
            cards.share = self._share(item, team, scope) if scope else 0
        return found

    def _share(self, item: QuotaItem, team: Account, scope: Iterable[str] = ()) -> float:
        if not (item.waiting_pods or team.used.get(CARDS)):
            return 0
        return self._scheduler.queue.shares.share(team, frozenset(scope)) / CARD


def _in_cards(thousandths: int | None) -> float | None:
    return None if thousandths is None else thousandths / CARD


def _window(quota: Quota, wall_s: float) -> TeamWindow | None:
    coming = (each for each in quota.windows if each.until > wall_s)
    if (window := min(coming, key=lambda each: each.since, default=None)) is None:
        return None
    since, until = (f"{np.datetime64(int(at), 's')}Z" for at in window[:2])
    amounts = {key: amount / CARD for key, amount in window.min.items()}
    return TeamWindow(open=window.since <= wall_s, since=since, until=until, guarantee=amounts)
