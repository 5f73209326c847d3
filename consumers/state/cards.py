"""Amounts of GPU, and a team's guarantee and limit in cards of the models that the cluster has."""

from collections.abc import Collection, Iterable, Mapping
from functools import cached_property, lru_cache

from pipeline.models import closest, words
from pipeline.quotas import ANY_MODEL, CARDS, Amounts

_OF_MODEL = f"{CARDS}/"


@lru_cache(maxsize=1024)
def unit_of(model: str) -> str:
    """The unit that counts cards of one model. Units that `|` joins count together."""
    return _OF_MODEL + model.replace("|", " ")


def model_of(unit: str) -> str | None:
    return unit.replace(_OF_MODEL, "") if unit.startswith(_OF_MODEL) else None


def counted(cost: Amounts, unit: str) -> int:
    if "|" in unit:
        return sum(cost.get(part, 0) for part in unit.split("|"))
    return cost.get(unit, 0)


def total(costs: Iterable[Amounts]) -> dict[str, int]:
    found: dict[str, int] = {}
    for cost in costs:
        for unit, amount in cost.items():
            found[unit] = found.get(unit, 0) + amount
    return found


def exceeds(cost: Amounts, left: Amounts) -> bool:
    """A quota that is overdrawn in one unit does not stop a pod that takes none of it."""
    return any(counted(cost, unit) > max(0, amount) for unit, amount in left.items())


def less(left: Amounts, cost: Amounts) -> dict[str, int]:
    return {unit: amount - counted(cost, unit) for unit, amount in left.items()}


def tightest(one: Amounts, other: Amounts) -> dict[str, int]:
    return {**one, **{unit: min(amount, one.get(unit, amount)) for unit, amount in other.items()}}


def units_by_key(keys: Iterable[str], models: Collection[str]) -> dict[str, list[str]]:
    """For each key but `*`, the units of the models to which it is the closest."""
    named = {words(key): key for key in keys if key != ANY_MODEL}
    found: dict[str, list[str]] = {key: [] for key in named.values()}
    for model in sorted(models) if named else ():
        for name in closest(named, model)[:1]:
            found[named[name]].append(unit_of(model))
    return found


def limits_of(written: Amounts, models: Collection[str]) -> dict[str, int]:
    """`*` limits all cards together, also those that another key limits."""
    found = {
        "|".join(units): written[key]
        for key, units in units_by_key(written, models).items()
        if units
    }
    return found | ({CARDS: written[ANY_MODEL]} if ANY_MODEL in written else {})


def deduct(have: Amounts, wanted: Amounts) -> tuple[dict[str, int], dict[str, int]]:
    """What is left of `have`, and what it lacks of `wanted`. Both have keys as users write them."""
    left, lacking = dict(have), {}
    sources = sorted(have, key=lambda key: -len(words(key)))
    for key in sorted(wanted, key=lambda key: -len(words(key))):
        need, name = wanted[key], words(key)
        for source in sorted(sources, key=lambda source: words(source) != name):
            if name <= words(source) or words(source) <= name:
                taken = min(need, left[source])
                need, left[source] = need - taken, left[source] - taken
        if need:
            lacking[key] = need
    return left, lacking


class Guarantee:
    """An amount in each unit that it names, as an elastic quota has."""

    def __init__(self, amounts: Amounts) -> None:
        self.amounts = amounts

    def __bool__(self) -> bool:
        return any(self.amounts.values())

    @property
    def named(self) -> "Guarantee":
        """Without its cards of any model."""
        return self

    def left(self, used: Amounts) -> dict[str, int]:
        """What one more job may cost, and be within it."""
        return less(self.amounts, used)

    def borrowed(self, used: Amounts) -> dict[str, int]:
        """The units in which the use is over it, and by how much."""
        return {unit: -left for unit, left in self.left(used).items() if left < 0}


class CardGuarantee(Guarantee):
    """So many cards of each key's models, and under `*` so many more of any model."""

    def __init__(self, amounts: Mapping[str, int], models: Collection[str]) -> None:
        super().__init__(amounts)
        self.units = units_by_key(amounts, models)
        self._parts = [(units, amounts[key]) for key, units in self.units.items() if units]
        self._anywhere = amounts.get(ANY_MODEL, 0)
        self._models = models

    @cached_property
    def named(self) -> Guarantee:
        amounts = {key: amount for key, amount in self.amounts.items() if key != ANY_MODEL}
        return CardGuarantee(amounts, self._models)

    def left(self, used: Amounts) -> dict[str, int]:
        rests, beyond = self._drawn(used)
        free = max(0, -beyond)
        found = dict.fromkeys(map(unit_of, self._models), free) | {CARDS: free}
        for (units, _), rest in zip(self._parts, rests, strict=True):
            for unit in (*units, CARDS):
                found[unit] += max(0, rest)
        return found

    def borrowed(self, used: Amounts) -> dict[str, int]:
        """By model. A card that `*` could cover as well as another counts under both."""
        rests, beyond = self._drawn(used)
        if beyond <= 0:
            return {}
        found = {unit: min(n, beyond) for unit, n in used.items() if unit.startswith(_OF_MODEL)}
        for (units, _), rest in zip(self._parts, rests, strict=True):
            for unit in found.keys() & units:
                found[unit] = min(found[unit], -rest)
        return {unit: amount for unit, amount in found.items() if amount > 0}

    def covers(self, used: Amounts) -> int:
        """How much of the use is within it."""
        return used.get(CARDS, 0) - max(0, self._drawn(used)[1])

    def among(self, scope: Collection[str], used: Amounts) -> int:
        """How much of it these units can have, beside the use of the others."""
        elsewhere = {u: n for u, n in used.items() if u.startswith(_OF_MODEL) and u not in scope}
        rests, beyond = self._drawn(elsewhere | {CARDS: sum(elsewhere.values())})
        parts = zip(self._parts, rests, strict=True)
        return max(0, -beyond) + sum(
            max(0, rest) for (units, _), rest in parts if any(unit in scope for unit in units)
        )

    def _drawn(self, used: Amounts) -> tuple[list[int], int]:
        """What is left of each key's amount, and how far the rest of the use is beyond `*`."""
        rests, beyond = [], used.get(CARDS, 0) - self._anywhere
        for units, amount in self._parts:
            use = sum(used.get(unit, 0) for unit in units)
            rests.append(amount - use)
            beyond -= min(use, amount)
        return rests, beyond
