"""Whom a pod may evict where there are quotas, and who else has to go for a quota's sake."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from consumers.placement.preemption.scene import Choice, Scene
from consumers.placement.preemption.victims import ByPriority, VictimRule
from consumers.placement.quota import Pricing, covered
from consumers.state.ledger import Charge, Reason, Stage
from consumers.state.pods import GpuPod, charge_for
from consumers.state.quotas import Account, Room, namespace_of, tightest, total
from consumers.state.view import View
from pipeline.kube.stamps import seconds
from pipeline.quotas import Amounts

_CANDIDATES = 256
"""So many of the pods that had best go are weighed for a quota's sake."""


class _Borrowed(NamedTuple):
    """What may be taken from each team. It is a copy, so a thread may read it."""

    teams: Mapping[str, Account]
    spare: Mapping[Account, Amounts]
    """Only of the teams and units that are over."""
    price: Callable[[Charge], Amounts]

    def allows(self, victims: Iterable[Charge]) -> bool:
        """No team falls below what it is owed, in some unit that each of its victims takes."""
        by_team: dict[Account, list[Amounts]] = {}
        for charge in victims:
            team = self.teams.get(namespace_of(charge))
            if team is None or team not in self.spare:
                return False
            if charge.loads or charge.whole_cards:  # Else it only goes with its gang.
                by_team.setdefault(team, []).append(self.price(charge))
        return all(
            any(
                all(cost.get(unit) for cost in costs) and sum(c[unit] for c in costs) <= spare
                for unit, spare in self.spare[team].items()
            )
            for team, costs in by_team.items()
        )

    def over(self, charge: Charge) -> float:
        """How far its team is over, as a part of its guarantee."""
        team = self.teams.get(namespace_of(charge))
        spare = self.spare.get(team, {}) if team else {}
        return max((n / (team.min[u] or 1) for u, n in spare.items() if team), default=0)


@dataclass(frozen=True)
class Reclaim:
    """Takes back what other teams have borrowed, at any priority."""

    borrowed: _Borrowed
    owed: Amounts
    """The most that the job may cost."""

    def allows(self, victims: Sequence[Charge]) -> bool:
        return self.borrowed.allows(victims)

    def worth(self, charge: Charge) -> tuple[float, ...]:
        """The team that is furthest over loses first, then a low priority, then the newest pod."""
        started = seconds(charge.started_at) if charge.started_at else float("inf")
        return -self.borrowed.over(charge), charge.priority, -started


@dataclass(frozen=True)
class _WithinTeams:
    """By priority, but never at the cost of another team's guarantee."""

    priority: int
    team: Account | None
    borrowed: _Borrowed
    guaranteed: bool

    def allows(self, victims: Sequence[Charge]) -> bool:
        if any(charge.priority >= self.priority for charge in victims):
            return False
        teams = self.borrowed.teams
        others = [c for c in victims if teams.get(namespace_of(c)) is not self.team]
        if others and self.team and not self.guaranteed:
            return False
        return self.borrowed.allows(c for c in others if namespace_of(c) in teams)


class Reclaimer:
    def __init__(self, view: View, pricing: Pricing) -> None:
        self._view = view
        self._pricing = pricing
        self._quotas = pricing.quotas
        self._known: tuple[object, _Borrowed, _Borrowed, Mapping[Account, Amounts]] | None = None

    def by_priority(self, pods: Sequence[GpuPod], priority: int) -> VictimRule:
        if not (teams := self._quotas.teams):
            return ByPriority(priority)
        team, guaranteed = teams.get(pods[0].namespace), self._pricing.guaranteed(pods)
        return _WithinTeams(priority, team, self._standing()[0], guaranteed)

    def rule(self, pods: Sequence[GpuPod]) -> Reclaim | None:
        """For a job within its guarantee, or else within its fair part of what is lent."""
        namespace, quotas = pods[0].namespace, self._quotas
        if namespace not in quotas.teams or not all(pod.may_preempt for pod in pods):
            return None
        over_min, over_fair, fair_parts = self._standing()
        if not over_min.spare:
            return None
        least = self._pricing.least(pods)
        owed = quotas.guarantee(namespace, [pod.uid for pod in pods])
        if covered(least, owed):
            return Reclaim(over_min, owed)
        owed = total([owed, fair_parts[quotas.teams[namespace]]])
        return Reclaim(over_fair, owed) if over_fair.spare and covered(least, owed) else None

    def bound(self, pods: Sequence[GpuPod], rule: VictimRule | None) -> Room | None:
        """What the job's cards may cost. A limit that victims have to open is left to `settle`."""
        if (room := self._pricing.room(pods)) is None:
            return None
        least = self._pricing.least(pods)
        own, pool = ({u: n for u, n in left.items() if least.get(u, 0) <= n} for left in room)
        return Room(tightest(own, rule.owed), {}) if isinstance(rule, Reclaim) else Room(own, pool)

    def protected_claims(self, namespace: str) -> set[str]:
        """Those that do not give way to a higher priority of this namespace."""
        ledger = self._view.ledger
        return {u for u in ledger.claims if self._quotas.protects(ledger.tentative[u], namespace)}

    def _standing(self) -> tuple[_Borrowed, _Borrowed, Mapping[Account, Amounts]]:
        quotas = self._quotas
        if self._known is None or self._known[0] != (quotas.edition, quotas.changes):
            parts, over_min, over_fair = quotas.fair_parts(), {}, {}
            leaving = self._leaving()
            for team, part in parts.items():
                left = total([team.unused(), *leaving.get(team, ())])
                if over := {u: -left[u] for u in team.min if left[u] < 0}:
                    over_min[team] = over
                if over := {u: n - part[u] for u, n in over.items() if n > part[u]}:
                    over_fair[team] = over
            found = (_Borrowed(quotas.teams, each, quotas.cost) for each in (over_min, over_fair))
            self._known = (quotas.edition, quotas.changes), next(found), next(found), parts
        return self._known[1:]

    def _leaving(self) -> dict[Account, list[Amounts]]:
        """What each team is about to give back, or has yet to get, and so cannot lose."""
        view, found = self._view, dict[Account, list[Amounts]]()
        uids = {*view.stopping, *view.ledger.claims} - view.stuck
        charges = filter(None, map(view.ledger.get, uids))
        for namespace, cost in self._quotas.priced(charges):
            if team := self._quotas.teams.get(namespace):
                found.setdefault(team, []).append(cost)
        return found


def settle(
    view: View,
    choice: Choice,
    immovable: Collection[str] = (),
    scene: Scene | None = None,
    rule: VictimRule | None = None,
) -> Choice | None:
    """The choice, if the job's quota allows it once its victims and all that stops are gone.

    Given a scene and its rule, further victims are taken from any node, since a quota can be
    used up while cards are free.
    """
    quotas, (pod, first) = view.quotas, choice[0]
    if not quotas.of(pod.namespace):
        return choice
    cost = total(
        quotas.cost(charge_for(p, found.node, found.assignment, Stage.CLAIMED))
        for p, found in choice
    )
    own = filter(None, (view.ledger.get(p.uid) for p, _ in choice))
    evicted = [charge for _, found in choice for charge in found.evicted]
    gone = {c.uid: c for c in (*own, *evicted, *(c for _, f in choice for c in f.leaving))}

    def lacking(*more: Charge) -> int:
        """By how much the job is over, in millionths of its own cost."""
        room = quotas.room_without(pod.namespace, quotas.priced([*gone.values(), *more]))
        over = ((cost[u] - n, cost[u]) for left in room for u, n in left.items() if cost.get(u))
        return sum(-(-(10**6) * short // whole) for short, whole in over if short > 0)

    leaving = []
    for charge in filter(None, map(view.ledger.get, view.stopping)):
        if charge.uid not in gone and charge.uid not in immovable and lacking(charge) < lacking():
            leaving.append(gone.setdefault(charge.uid, charge))
    for charge in _lesser_turns(view, pod) if lacking() else ():
        if charge.uid not in gone and charge.uid not in immovable and lacking(charge) < lacking():
            leaving.append(gone.setdefault(charge.uid, charge))
    more: Sequence[Charge] | None = ()
    if lacking():
        if scene is None or rule is None:
            return None
        more = _fewest(_candidates(view, pod, gone, rule), evicted, scene, lacking)
    if more is None:
        return None
    first = first._replace(evicted=(*first.evicted, *more), leaving=(*first.leaving, *leaving))
    return [(pod, first), *choice[1:]]


def _lesser_turns(view: View, pod: GpuPod) -> list[Charge]:
    """Room that its team's lower priorities were given, but have yet to take. It costs no work."""
    ledger, found = view.ledger, []
    team = {name for account in view.quotas.of(pod.namespace) for name in account.namespaces}
    for uid, reservation in ledger.reservations.items():
        charge, gang = ledger.tentative[uid], view.gangs.name_of(uid)
        if (
            reservation.reason is Reason.TURN
            and charge.priority < pod.priority
            and namespace_of(charge) in team
            and not (gang and view.gangs.get(gang).unfinished)
        ):
            found.append(charge)
    return sorted(found, key=lambda charge: charge.priority)


def _candidates(view: View, pod: GpuPod, gone: Collection[str], rule: VictimRule) -> list[Charge]:
    """Running pods whose end would help, those that had best go first."""
    quotas = view.quotas
    if isinstance(rule, Reclaim):
        namespaces = [name for team in rule.borrowed.spare for name in team.namespaces]
    else:
        namespaces = sorted({name for a in quotas.of(pod.namespace) for name in a.namespaces})
    uids = (uid for name in namespaces for uid in quotas.costs.get(name, ()) if uid not in gone)
    charges = [
        charge
        for charge in filter(None, map(view.ledger.get, uids))
        if charge.stage is Stage.BOOKED and charge.uid not in view.stopping
    ]
    charges.sort(key=rule.worth if isinstance(rule, Reclaim) else lambda c: (c.priority,))
    return charges


def _fewest(
    candidates: Sequence[Charge],
    evicted: Sequence[Charge],
    scene: Scene,
    lacking: Callable[..., int],
) -> Sequence[Charge] | None:
    """Each time the victim that does most for each pod that it costs; then spare those we can."""
    known = {charge.uid for charge in evicted}

    def beyond(picked: Sequence[Charge]) -> list[Charge] | None:
        whole = scene.victims([*evicted, *picked])
        return None if whole is None else [c for c in whole if c.uid not in known]

    picked: list[Charge] = []
    taken: list[Charge] = []
    while short := lacking(*taken):
        best, weighed, seen = None, 0, {charge.uid for charge in taken}
        for charge in (charge for charge in candidates if charge.uid not in seen):
            if (found := beyond([*picked, charge])) is None:
                continue
            seen.update(each.uid for each in found)
            gain = (short - lacking(*found)) / max(1, len(found) - len(taken))
            if gain > 0 and (best is None or gain > best[0]):
                best = gain, charge, found
            if (weighed := weighed + 1) >= _CANDIDATES // (len(picked) + 1) and best:
                break
            if gain == short:
                break
        if best is None:
            return None
        picked, taken = [*picked, best[1]], best[2]
    for charge in picked[-2::-1]:
        rest = [each for each in picked if each is not charge]
        if (found := beyond(rest)) is not None and not lacking(*found):
            picked, taken = rest, found
    return taken
