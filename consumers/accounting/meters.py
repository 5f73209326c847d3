"""How much of each pod's time was within its team's guarantee.

At each moment a team's pods on one model are all guaranteed in the same part. So a team has one
running sum for each model, a pod has what that gained while it ran, and a start or an end touches
no other pod. A pod is use from its bind to its end, just as it is billed.
"""

from dataclasses import dataclass, field

from consumers.state.cards import CardGuarantee, Guarantee, model_of
from consumers.state.quotas import Quotas
from pipeline.quotas import CARDS, NAMESPACE, TREE_KINDS, Amounts, QuotaKind
from pipeline.teams import Payer

Path = tuple[str, ...]


def team_of(quotas: Quotas, payer: Payer) -> Path:
    """As an `Owner` has it."""
    team = quotas.team(payer)
    if team.quota.kind != NAMESPACE:
        return tuple([each.quota.key for each in team.path if not each.direct])
    namesake = any(quotas.account(kind, payer.namespace) for kind in TREE_KINDS)
    return (f"namespace:{payer.namespace}",) if namesake else ()


def guaranteed_parts(guarantee: Guarantee, used: Amounts) -> dict[str, float]:
    """From 0 to 1, for the unit of each model that is in use."""
    if not guarantee:
        return {}
    models = [unit for unit, amount in used.items() if amount and model_of(unit) is not None]
    if not isinstance(guarantee, CardGuarantee):
        over = guarantee.borrowed(used)
        return dict.fromkeys(models, min((1 - n / used[u] for u, n in over.items()), default=1.0))
    named, parts = 0, dict.fromkeys(models, 0.0)
    for key, units in guarantee.units.items():
        use = sum(used.get(unit, 0) for unit in units)
        named += (within := min(use, guarantee.amounts[key]))
        parts |= {unit: within / use for unit in units if unit in parts}
    # What `*` covers is spread over all the use that the other keys leave.
    spread = (guarantee.covers(used) - named) / max(1, used.get(CARDS, 0) - named)
    return {unit: part + (1 - part) * spread for unit, part in parts.items()}


@dataclass(slots=True)
class _Meter:
    key: tuple[QuotaKind, Path]
    guarantee: Guarantee
    at: float
    pods: int = 0
    used: dict[str, int] = field(default_factory=dict)
    parts: dict[str, float] = field(default_factory=dict)
    sums: dict[str, float] = field(default_factory=dict)
    """Of each part over time, until `at`."""

    def count(self, cost: Amounts, pods: int, at: float) -> None:
        """One pod more or less from this time on, or none if only the guarantee is new."""
        if at > self.at:
            for unit, part in self.parts.items():
                self.sums[unit] = self.sums.get(unit, 0.0) + part * (at - self.at)
            self.at = at
        self.pods += pods
        for unit, amount in cost.items():
            self.used[unit] = self.used.get(unit, 0) + pods * amount
        self.parts = guaranteed_parts(self.guarantee, self.used)

    def read(self, cost: Amounts, at: float) -> float:
        """The sums at this time, weighted by the pod's cards."""
        found = 0.0
        for unit, amount in cost.items():
            found += amount * (self.sums.get(unit, 0.0) + self.parts.get(unit, 0) * (at - self.at))
        return found / max(1, cost[CARDS])


@dataclass(slots=True)
class Metered:
    """One pod that runs."""

    meter: _Meter
    team: Path
    cost: Amounts
    guaranteed: Amounts
    """Its team's guarantee when it was last put."""
    offset_s: float = 0.0

    def seconds(self, at: float) -> float:
        return self.offset_s + self.meter.read(self.cost, at)

    def set(self, seconds: float, at: float) -> None:
        self.offset_s = seconds - self.meter.read(self.cost, at)


class Meters:
    def __init__(self, quotas: Quotas) -> None:
        self._quotas = quotas
        self._meters: dict[tuple[QuotaKind, Path], _Meter] = {}
        self.pods: dict[str, Metered] = {}

    def put(self, uid: str, payer: Payer, cost: Amounts, at: float, since: float) -> Metered:
        """Count a pod from `at` on. A new one is taken to have had the same part from `since`."""
        account, team = self._quotas.team(payer), team_of(self._quotas, payer)
        key, guarantee = (account.quota.kind, team or (payer.namespace,)), account.guarantee
        if (old := self.pods.get(uid)) and (old.meter.key, old.cost) == (key, cost):
            if old.meter.guarantee is not guarantee:
                old.meter.guarantee = guarantee
                old.meter.count({}, 0, at)
            old.guaranteed = guarantee.amounts
            return old
        before_s = old.seconds(at) if old else None
        self.remove(uid, at)
        if (meter := self._meters.get(key)) is None:
            meter = self._meters[key] = _Meter(key, guarantee, at)
        meter.guarantee = guarantee
        meter.count(cost, 1, at)
        pod = self.pods[uid] = Metered(meter, team, cost, guarantee.amounts)
        pod.set(before_s or 0.0, since if before_s is None else at)
        return pod

    def remove(self, uid: str, at: float) -> None:
        if pod := self.pods.pop(uid, None):
            pod.meter.count(pod.cost, -1, at)
            if not pod.meter.pods:
                del self._meters[pod.meter.key]
