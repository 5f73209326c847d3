"""What the status of each kind of quota should say, as a merge patch. docs/formats.md shows it."""

from collections.abc import Mapping, Sequence
from typing import Any

from consumers.state.cards import model_of
from consumers.state.teams import Account
from pipeline.kube.times import timestamp
from pipeline.quantity import parse_quantity
from pipeline.quotas import CARD, CARDS, RESOURCE_QUOTA, TEAM, QuotaKind, QuotaObject, key_of
from pipeline.teams import VALID

_LONGEST = 4000

_Json = dict[str, Any]


def in_one_text(problems: Sequence[str]) -> str:
    return ". ".join(problems)[:_LONGEST]


def shown_problems(item: QuotaObject) -> str:
    """What its condition says now, as `in_one_text` has it."""
    return str(_condition(item).get("message", ""))


def status_patch(
    kind: QuotaKind, item: QuotaObject, account: Account | None, problems: str
) -> _Json | None:
    """None if it is right as it stands."""
    metadata = {"uid": item.metadata.uid}
    if account and account.quota.in_tree:
        status = _cards(item, account) if kind == TEAM else {}
        if conditions := _conditions(kind, item, problems):
            # The list is replaced whole, and others may have added to it.
            metadata["resourceVersion"] = item.metadata.resource_version
            status["conditions"] = conditions
    else:
        status = {"used": used} if (used := _corrections(kind, item, account)) else {}
    return {"metadata": metadata, "status": status} if status else None


def ours_in(kind: QuotaKind, item: QuotaObject) -> list[str]:
    """The keys of its `status.used` that only gpubus would write."""
    prefix = "limits." if kind == RESOURCE_QUOTA else ""
    return [key for key in item.used if key.startswith(prefix) and key_of(key[len(prefix) :])]


def _corrections(
    kind: QuotaKind, item: QuotaObject, account: Account | None
) -> dict[str, str | None]:
    """A figure that we no longer keep is removed, as it would otherwise stay for ever."""
    keys = account.quota.keys if account and account.namespaces else {}
    found: dict[str, str | None] = {key: None for key in ours_in(kind, item) if key not in keys}
    for written, key in keys.items():
        assert account is not None
        text = key.write(account.used.get(key.unit, 0))
        try:
            same = parse_quantity(str(item.used.get(written))).value == parse_quantity(text).value
        except ValueError:
            same = False
        if not same:
            found[written] = text
    return found


def _cards(item: QuotaObject, team: Account) -> _Json:
    old, cards = _map(item.status), team.used.get(CARDS, 0) / CARD
    found: _Json = {} if old.get("usedCards") == cards else {"usedCards": cards}
    used = {model: n for unit, n in team.used.items() if n and (model := model_of(unit))}
    for name, amounts in (("used", used), ("guarantee", team.min), ("limit", team.limit)):
        wanted = {key: amount / CARD for key, amount in amounts.items()}
        if (before := _map(old.get(name))) != wanted:
            found[name] = dict.fromkeys(before) | wanted if wanted else None
    return found


def _conditions(kind: QuotaKind, item: QuotaObject, problems: str) -> list[Any] | None:
    """All of them, if ours has to change."""
    old = _condition(item)
    status, reason = ("False", "NotEnforcedAsWritten") if problems else ("True", "AsWritten")
    since = old.get("status") == status and old.get("lastTransitionTime")
    new: _Json = {"type": VALID, "status": status, "reason": reason}
    new |= {"lastTransitionTime": since or timestamp()} | (
        {"message": problems} if problems else {}
    )
    if kind == TEAM:  # KAI's definition would drop it.
        new["observedGeneration"] = item.metadata.generation
    return None if new == old else [*(c for c in _listed(item) if c is not old), new]


def _condition(item: QuotaObject) -> Mapping[str, Any]:
    return next((each for each in _listed(item) if _map(each).get("type") == VALID), {})


def _listed(item: QuotaObject) -> list[Any]:
    found = _map(item.status).get("conditions")
    return found if isinstance(found, list) else []


def _map(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}
