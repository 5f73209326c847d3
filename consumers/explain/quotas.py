"""Each quota's standing, and what it means for one pod. A public format: see docs/quota.md."""

from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec import Struct

from consumers.placement.quota import QuotaCost
from consumers.scheduler.scheduler import Scheduler
from consumers.state.cards import exceeds, total
from consumers.state.pods import GpuPod
from consumers.state.quotas import Quotas
from consumers.state.teams import Account
from pipeline.quotas import CORES, DEVICES, MEMORY, Amounts

_NOUNS = {MEMORY: "MiB", CORES: "cores", DEVICES: "device(s)"}


class QuotaLimit(Struct, kw_only=True):
    unit: str
    """`memory_mib`, `cores`, `devices`, or a MIG profile."""
    min: int | None
    max: int | None
    used: int
    """Booked, or promised to a pod that is being placed."""
    borrowed: int
    lent: int
    """Its part of what others borrow, in proportion to the guarantee that it does not use."""


class QuotaItem(Struct, kw_only=True):
    namespace: str
    name: str
    kind: str
    api_version: str
    namespaces: list[str]
    limits: list[QuotaLimit]
    waiting_pods: int
    stopped_pods: int
    """Those of the waiting pods that a quota stops."""
    blocked_pods: int
    """Those that are owed quota, which a disruption budget keeps them from taking back."""
    problems: list[str]

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"


def quota_items(scheduler: Scheduler) -> Iterator[QuotaItem | None]:
    """The Nones are pauses for a caller that works in slices."""
    queue, quota_cost = scheduler.queue, scheduler.evaluation.quota_cost
    quotas, stopped, blocked = quota_cost.quotas, Counter[str](), Counter[str]()
    waiting = Counter(e.pod.namespace for e in queue.entries.values() if not e.asleep)
    for line in list(queue.lines.values()):
        if line.jobs:
            pods, count = line.jobs[0].pods, len(line.jobs) * len(line.jobs[0].pods)
            stopped[pods[0].namespace] += count * bool(quota_cost.stops(pods))
            blocked[pods[0].namespace] += len(pods) * queue.budget_blocks(line.jobs[0])
        yield None
    idle, borrowed = Counter[str](), Counter[str]()
    for account in quotas.accounts:
        for unit, amount in account.unused().items():
            (idle if amount > 0 else borrowed)[unit] += abs(amount)
    lent = {unit: min(1, borrowed[unit] / amount) for unit, amount in idle.items()}
    for account in sorted(quotas.accounts, key=lambda each: each.quota.key):
        quota, names, left = account.quota, account.namespaces, account.unused()
        limits = [
            QuotaLimit(
                unit=unit,
                min=account.min.get(unit),
                max=quota.max.get(unit),
                used=account.used.get(unit, 0),
                borrowed=max(0, -left.get(unit, 0)),
                lent=round(max(0, left.get(unit, 0)) * lent.get(unit, 0)),
            )
            for unit in ({**account.min, **quota.max} if names else ())
        ]
        yield QuotaItem(
            namespace=quota.namespace,
            name=quota.name,
            kind=quota.kind.kind,
            api_version=quota.kind.api_version,
            namespaces=list(names),
            limits=limits,
            waiting_pods=sum(waiting[name] for name in names),
            stopped_pods=sum(stopped[name] for name in names),
            blocked_pods=sum(blocked[name] for name in names),
            problems=quotas.problems(account),
        )


def quota_sentences(quota_cost: QuotaCost, pods: Sequence[GpuPod]) -> list[str]:
    """How each of their quotas stands, in figures, and what would let them past it."""
    quotas, seat = quota_cost.quotas, quota_cost.quotas.seat(pods[0].payer)
    if (room := quota_cost.room(pods)) is None:
        return []
    least = quota_cost.least(pods)
    own = total(cost for _, cost in quotas.own((pod.payer, pod.uid) for pod in pods).values())
    found = [text for account in seat.limited for text in _maxima(account, least, own)]
    if (team := seat.team).min:
        where = "is within" if quota_cost.guaranteed(pods) else "would borrow beyond"
        uses = ", ".join(
            f"{team.used.get(unit, 0) - own.get(unit, 0)} of {_amount(amount, unit)}"
            for unit, amount in team.min.items()
        )
        found.append(f"It {where} the guarantee of {_name(team)}, which uses {uses}.")
    for unit, left in room.pool.items():
        if exceeds(least, {unit: left}):
            found.append(
                f"All guarantees together have {_amount(max(0, left), unit)} left for it, and it "
                f"needs at least {least[unit]}.{_borrowers(quotas, team, unit)}"
            )
    return found


def beyond_max(quota_cost: QuotaCost, pod: GpuPod) -> list[str]:
    """For each quota whose maximum the pod alone exceeds, even on the cheapest cards."""
    least = quota_cost.least([pod])
    return [
        f"the request is at least {_amount(least[unit], unit)}, and {_name(account)} allows "
        f"{most} in all, so it will wait for ever; ask for less, or raise the quota"
        for account in quota_cost.quotas.seat(pod.payer).limited
        for unit, most in account.quota.max.items()
        if least.get(unit, 0) > most
    ]


def _maxima(account: Account, least: Amounts, own: Amounts) -> Iterator[str]:
    for unit, most in account.quota.max.items():
        used, need = account.used.get(unit, 0) - own.get(unit, 0), least.get(unit, 0)
        if need:
            text = f"Of the {_amount(most, unit)} that {_name(account)} allows, {used} are used"
            cure = "" if used + need <= most else " Raise it, or wait for one of its pods to end."
            cure = " It can never run unless that is raised." if need > most else cure
            yield f"{text}, and it needs at least {need}.{cure}"


def _borrowers(quotas: Quotas, own: Account | None, unit: str) -> str:
    over = [(a.unused().get(unit, 0), a.quota.key) for a in quotas.accounts if a is not own]
    names = [f"{key} borrows {-left}" for left, key in sorted(over)[:3] if left < 0]
    return f" {', '.join(names)}." if names else " Raise a min, or set --lend-unguaranteed."


def _name(account: Account) -> str:
    return f"the {account.quota.kind.kind} {account.quota.key}"


def _amount(amount: int, unit: str) -> str:
    return f"{amount} {_NOUNS.get(unit, f'instance(s) of {unit}')}"
