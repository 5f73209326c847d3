"""How answers name a team, and read its amounts by the keys that its owner wrote."""

from collections.abc import Iterator

from consumers.explain.sight import Sight
from consumers.state.cards import model_of, units_by_key
from consumers.state.quotas import Quotas
from consumers.state.teams import Account
from pipeline.quotas import CARD, KAI_QUEUE, NAMESPACE


def title(account: Account) -> str:
    quota = account.quota
    return f"the {'namespace' if quota.kind == NAMESPACE else quota.kind.kind} {quota.key}"


def sees_use(sight: Sight, account: Account, quotas: Quotas) -> bool:
    """Whether its use is all of the reader's own teams. A parent's would give away a sibling's.

    A pod joins a Queue by a mere label, so a Queue is theirs only while all its pods are.
    """
    if sight.everything:
        return True
    if account.quota.kind == KAI_QUEUE:
        payers = (payer for payer in quotas.costs if account in quotas.seat(payer).accounts)
        return all(sight.sees(payer.namespace) for payer in payers)
    own = not account.namespaces or any(map(sight.sees, account.namespaces))
    return own and all(sees_use(sight, child, quotas) for child in account.children)


def cards(thousandths: float) -> str:
    return f"{round(thousandths / CARD, 2):g}"


def limits_by_key(team: Account) -> Iterator[tuple[str, int, list[str]]]:
    """Each key of a tree's limit, with its amount and the units of its models. `*` has none."""
    if team.limit:
        units = units_by_key(team.limit, list(filter(None, map(model_of, team.unused()))))
        yield from ((key, most, units.get(key, [])) for key, most in team.limit.items())
