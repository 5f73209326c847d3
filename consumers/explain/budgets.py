"""How answers name a team, and read its amounts by the keys that its owner wrote."""

from collections.abc import Iterator

from consumers.state.cards import model_of, units_by_key
from consumers.state.teams import Account
from pipeline.quotas import CARD, NAMESPACE


def title(account: Account) -> str:
    quota = account.quota
    return f"the {'namespace' if quota.kind == NAMESPACE else quota.kind.kind} {quota.key}"


def cards(thousandths: float) -> str:
    return f"{round(thousandths / CARD, 2):g}"


def limits_by_key(team: Account) -> Iterator[tuple[str, int, list[str]]]:
    """Each key of a tree's limit, with its amount and the units of its models. `*` has none."""
    if team.limit:
        units = units_by_key(team.limit, list(filter(None, map(model_of, team.unused()))))
        yield from ((key, most, units.get(key, [])) for key, most in team.limit.items())
