"""The steps that raise a limit or a guarantee by as much as a waiting job lacks."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from consumers.explain.answers import Step
from consumers.explain.budgets import limits_by_key, title
from consumers.placement.quota import QuotaCost
from consumers.state.cards import counted, exceeds
from consumers.state.pods import GpuPod
from consumers.state.quotas import Quotas
from consumers.state.teams import Account, in_words
from pipeline.quotas import ANY_MODEL, CARD, CARDS, RESOURCE_QUOTA, Amounts, Quota


def raises(quota_cost: QuotaCost, pods: Sequence[GpuPod]) -> list[Step]:
    """Of all the bounds that stop them."""
    quotas, least = quota_cost.quotas, quota_cost.least(pods)
    seat, steps = quotas.seat(pods[0].payer), list[Step]()
    for account in (each for each in seat.limited if each is not seat.kept):
        used = quota_cost.used_beside(pods, account)
        if account.quota.in_tree:
            need = least[CARDS] + quotas.spoken_for.get(account, {}).get(CARDS, 0)
            steps += _in_cards(account, used, need, quota_cost.scope(pods))
        else:
            steps += _in_units("raise-quota", account, account.max, used, least)
    if (room := quota_cost.room(pods)) and exceeds(least, room.pool):
        used = quota_cost.used_beside(pods, seat.team)
        steps += _in_units("raise-guarantee", seat.team, seat.team.min, used, least)
    return steps


def _in_cards(team: Account, used: Amounts, need: int, scope: frozenset[str]) -> Iterator[Step]:
    for key, most, units in limits_by_key(team):
        wanted = counted(used, CARDS if key == ANY_MODEL else "|".join(units)) + need
        if wanted > most and (key == ANY_MODEL or not scope.isdisjoint(units)):
            value = (cards := -(-wanted // CARD)) * CARD
            text = f"raise the limit of {title(team)} to {in_words({key: value})}"
            name = object_name(team.quota)
            yield Step("raise-quota", text, resource=key, value=value, old=name, new=str(cards))


def _in_units(
    kind: str, account: Account, bounds: Amounts, used: Amounts, least: Amounts
) -> Iterator[Step]:
    quota = account.quota
    field = "min" if kind == "raise-guarantee" else "max"
    field = "hard" if quota.kind == RESOURCE_QUOTA else field
    for name, key in quota.keys.items():
        wanted = used.get(key.unit, 0) + least.get(key.unit, 0)
        if least.get(key.unit) and wanted > bounds.get(key.unit, wanted):
            new = key.write(wanted)
            value = wanted if key.sized else int(new) * key.scale
            text = f"raise {name} in spec.{field} of {title(account)} to {new}"
            yield Step(kind, text, resource=name, value=value, old=object_name(quota), new=new)


def raise_bound(quotas: Quotas, step: Step) -> None:
    quota = next(each for each in quotas.objects.values() if object_name(each) == step.old)
    key, field = step.resource or "", "min" if step.kind == "raise-guarantee" else "max"
    amounts = {**getattr(quota, field), key if quota.in_tree else quota.keys[key].unit: step.value}
    quotas.put(quota.kind, quota.key, replace(quota, **{field: amounts}))


def object_name(quota: Quota) -> str:
    """Such as `teams.gpubus.io/speech`, or `resourcequotas/speech/gpus`."""
    return f"{quota.kind.resource}/{quota.key}"
