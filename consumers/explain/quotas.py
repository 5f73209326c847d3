"""What its quotas and its team's budget mean for one job, in sentences."""

from collections.abc import Iterator, Sequence

from consumers.explain.budgets import cards, limits_by_key, sees_use, title
from consumers.explain.sight import ANOTHER_TEAM, EVERYTHING, Sight
from consumers.placement.quota import QuotaCost
from consumers.state.cards import CardGuarantee, counted, exceeds
from consumers.state.pods import GpuPod
from consumers.state.quotas import Quotas
from consumers.state.teams import Account, in_words
from pipeline.quotas import ANY_MODEL, CARDS, CORES, DEVICES, MEMORY, Amounts, in_unit, memory_unit

_NOUNS = {CORES: "cores", DEVICES: "device(s)"}
OR_WAIT = ", or wait for one of its pods to end"
_MARKED = "is marked not to be evicted, and such pods have to fit their team's own guarantee"


def quota_sentences(
    quota_cost: QuotaCost, pods: Sequence[GpuPod], sight: Sight = EVERYTHING
) -> list[str]:
    """How each of their quotas stands, in figures, and what would let them past it."""
    quotas, seat = quota_cost.quotas, quota_cost.quotas.seat(pods[0].payer)
    least, found = quota_cost.least(pods), list[str]()
    for account in (each for each in seat.limited if each is not seat.kept):
        used = quota_cost.used_beside(pods, account)
        if not sees_use(sight, account, quotas):
            found.append(_shared_limit(account, stops=exceeds(least, account.allowance(used))))
            continue
        if account.quota.in_tree:
            found += _limits(account, least[CARDS], quota_cost.scope(pods), used)
        else:
            found += _maxima(account, least, used)
        if account.quota.in_tree and (owed := quotas.spoken_for.get(account, {}).get(CARDS)):
            whom = "jobs that wait within their guarantees"
            found.append(f"{cards(owed)} card(s) under that limit are kept for {whom}.")
    figures = sees_use(sight, team := seat.team, quotas)
    if team.min:
        where = "is within" if quota_cost.guaranteed(pods) else "would borrow beyond"
        uses = f", which uses {_uses(team, quota_cost.used_beside(pods, team))}" * figures
        found.append(f"It {where} the guarantee of {title(team)}{uses}.")
    if seat.kept and mark_stops(quota_cost, pods):
        uses = _uses(seat.kept, quota_cost.used_beside(pods, seat.kept)) if figures else "too much"
        state = (
            f"Those of {title(team)} use {uses}" if team.min else f"There is none for {title(team)}"
        )
        found.append(f"It {_MARKED}. {state}.")
    room = quota_cost.room(pods)
    for unit, left in room.pool.items() if room else ():
        if exceeds(least, {unit: left}):
            found.append(
                f"All guarantees together have {_amount(max(0, left), unit)} left for it, and it "
                f"needs at least {_beside(least[unit], left, unit)}."
                + _borrowers(quotas, team, unit, sight)
            )
    return found


def mark_stops(quota_cost: QuotaCost, pods: Sequence[GpuPod]) -> bool:
    """Whether their do-not-evict mark needs more of a guarantee than is left."""
    kept = quota_cost.quotas.seat(pods[0].payer).kept
    return kept is not None and _beyond(quota_cost, pods, kept, quota_cost.used_beside(pods, kept))


def beyond_max(quota_cost: QuotaCost, pod: GpuPod) -> list[str]:
    """For each bound that the pod alone exceeds, even on the cheapest cards."""
    seat, least = quota_cost.quotas.seat(pod.payer), quota_cost.least([pod])
    found, scope = [], quota_cost.scope([pod])
    for account in (each for each in seat.limited if each is not seat.kept):
        if account.quota.in_tree:
            over = [
                (f"{cards(least[CARDS])} card(s)", in_words({key: most}))
                for key, most, units in limits_by_key(account)
                if least.get(CARDS, 0) > most and _binds(key, units, scope)
            ]
        else:
            over = [
                (_amount(least[unit], unit), _beside(most, least[unit], unit))
                for unit, most in account.max.items()
                if least.get(unit, 0) > most
            ]
        fate = "until a window allows more" if account.quota.windows else "for ever"
        found += [
            f"the request is at least {need}, and {title(account)} allows {most} in all, so it "
            f"will wait {fate}; ask for less, or raise the quota"
            for need, most in over
        ]
    if seat.kept and _beyond(quota_cost, [pod], seat.kept, {}):
        found.append(
            f"the pod {_MARKED}; {title(seat.team)} has too small a one, or none, so it will wait"
        )
    return found


def _beyond(quota_cost: QuotaCost, pods: Sequence[GpuPod], kept: Account, used: Amounts) -> bool:
    left, scope = kept.allowance(used), quota_cost.scope(pods)
    if scope and isinstance(kept.guarantee, CardGuarantee):
        left[CARDS] = min(left[CARDS], sum(left.get(unit, 0) for unit in scope))
    return exceeds(quota_cost.least(pods), left)


def _binds(key: str, units: Sequence[str], scope: frozenset[str]) -> bool:
    """Whether a limit counts every model that a job accepts."""
    return key == ANY_MODEL or bool(scope and scope.issubset(units))


def _limits(account: Account, need: int, scope: frozenset[str], used: Amounts) -> Iterator[str]:
    for key, most, units in limits_by_key(account):
        use = used.get(CARDS, 0) if key == ANY_MODEL else counted(used, "|".join(units))
        text = f"Of the {in_words({key: most})} that {title(account)} allows, {cards(use)} are used"
        if _binds(key, units, scope):
            yield f"{text}, and it needs at least {cards(need)}.{_cure(use, need, most)}"
        elif use + need > most and not scope.isdisjoint(units):
            yield f"{text}, so it needs cards of another model."


def _shared_limit(account: Account, *, stops: bool) -> str:
    text = (
        f"It shares the {in_words(account.limit)} that {title(account)} allows with {ANOTHER_TEAM}"
    )
    return f"{text}, and too little of that is left." if stops else f"{text}."


def _maxima(account: Account, least: Amounts, used: Amounts) -> Iterator[str]:
    for unit, most in account.max.items():
        if need := least.get(unit, 0):
            use = used.get(unit, 0)
            text = f"Of the {_amount(most, unit)} that {title(account)} allows, "
            text += f"{_beside(use, most, unit)} are used, and it needs at least "
            yield f"{text}{_beside(need, most, unit)}.{_cure(use, need, most)}"


def _cure(used: int, need: int, most: int) -> str:
    if need > most:
        return " It can never run unless that is raised."
    return "" if used + need <= most else f" Raise it{OR_WAIT}."


def _uses(team: Account, used: Amounts) -> str:
    """Such as `3 of 8 H100`."""
    guarantee = team.guarantee
    if not isinstance(guarantee, CardGuarantee):
        return ", ".join(
            f"{_beside(used.get(u, 0), n, u)} of {_amount(n, u)}" for u, n in team.min.items()
        )
    uses = {key: counted(used, "|".join(units)) for key, units in guarantee.units.items()}
    uses[ANY_MODEL] = used.get(CARDS, 0) - sum(min(n, team.min[key]) for key, n in uses.items())
    return ", ".join(f"{cards(uses[key])} of {in_words({key: n})}" for key, n in team.min.items())


def _borrowers(quotas: Quotas, own: Account, unit: str, sight: Sight) -> str:
    over = [(a.unused().get(unit, 0), a.quota.key) for a in quotas.forest.elastic if a is not own]
    if any(left < 0 and not sight.sees(key) for left, key in over):
        return f" {ANOTHER_TEAM.capitalize()} borrows."
    names = [f"{key} borrows {_amount(-left, unit)}" for left, key in sorted(over)[:3] if left < 0]
    return f" {', '.join(names)}." if names else " Raise a min, or set --lend-unguaranteed."


def _amount(amount: int, unit: str) -> str:
    if unit == MEMORY:
        noun, size = memory_unit(amount)
        return f"{in_unit(amount, size)} {noun}"
    return f"{amount} {_NOUNS.get(unit, f'instance(s) of {unit}')}"


def _beside(amount: int, other: int, unit: str) -> str:
    """Without its noun, if the other amount in its sentence has the same."""
    figure, _, noun = _amount(amount, unit).partition(" ")
    return figure if not amount or _amount(other, unit).endswith(noun) else f"{figure} {noun}"
