"""Makes cases with a tree of teams from a seed: mixed work, or floods of like pods."""

from collections import Counter
from dataclasses import replace
from random import Random

from benchmarks.judge.case import ANY, MODELS, SYSTEM_CRITICAL, USABLE_MIB, Case, Delete, Edit, Json
from benchmarks.judge.generator import Generator
from benchmarks.judge.manifests import SUCCEED, Builder, Size, Workload

# The part of all cases that has each feature.
FEATURES = {
    "no-objects": 0.12,
    "kai": 0.25,
    "limits": 0.4,
    "models": 0.35,
    "shares": 0.15,
    "outsiders": 0.3,
    "people": 0.3,
    "marks": 0.2,
    "critical": 0.1,
    "min-runtime": 0.25,
    "too-much": 0.08,
    "gangs": 0.45,
    "budgets": 0.12,
    "cpu": 0.1,
    "selectors": 0.15,
    "never": 0.15,
    "slow": 0.15,
    "time": 0.4,
}
_MOST_ENDS = 8


def generate_tree(seed: int) -> Case:
    return _TreeGenerator(seed, FEATURES, "trees-").make()


def generate_flood(seed: int) -> Case:
    """Teams come one by one with one-card pods, most with more than fit. Then pods end."""
    random, builder = Random(seed), Builder(f"floods-{seed}", f"f{seed}", flood=True)
    cards = sum(
        builder.node(random.choice([2, 4, 4, 8])).cards for _ in range(random.randint(2, 3))
    )
    features = {name for name in ("kai", "limits") if random.random() < 0.4}
    leaves = _plant(builder, random, features, Counter({ANY: cards}))
    keys = [
        key
        for leaf in random.sample(leaves, len(leaves))
        for count in [random.choice([cards + _MOST_ENDS] * 3 + [random.randint(1, cards)])]
        for key in builder.create(Workload("sweep", [Size()] * count, leaf, owner="ReplicaSet"))[:4]
    ]
    ending = random.sample(keys, min(len(keys), _MOST_ENDS))
    for key in ending:
        builder.case.steps.append(Edit((key,), SUCCEED) if random.choice([0, 1]) else Delete(key))
    return builder.case


def _plant(builder: Builder, random: Random, features: set[str], cards: Counter[str]) -> list[str]:
    """Adds up to three levels of teams, guaranteed some of these cards. Returns the leaves."""
    pick, leaves = random.choice, list("abcd")[: random.choice([2, 3, 3, 4])]
    parents = {"x": "", "y": "", "z": "x"} | {leaf: pick(["", *"xxyz"]) for leaf in leaves}

    def path(name: str) -> list[str]:
        return [name, *path(parents[name])] if name else []

    names = [name for name in parents if any(name in path(leaf) for leaf in leaves)]
    guarantees = {name: Counter[str]() for name in names}
    part = 1.6 if "too-much" in features else pick([0.3, 0.7, 1, 1])
    for model, count in cards.items():
        keys = [ANY] if "kai" in features else pick([[model], [model], [ANY], [model, ANY]])
        for owner in random.choices(names + leaves * 2, k=int(part * count)):
            key = pick(keys)
            for name in path(owner):
                guarantees[name][key] += 1
    for name in names:
        spec: Json = {"guarantee": dict(guarantees[name]), "weight": pick([1, 1, 1, 2, 3, 0])}
        below = sum((guarantees[each] for each in names if parents[each] == name), Counter[str]())
        if below == guarantees[name] and "kai" not in features and random.random() < 0.5:
            del spec["guarantee"]
        if "limits" in features and random.random() < 0.5:
            key = ANY if "kai" in features else pick([ANY, *cards])
            least = guarantees[name].total() if key == ANY else guarantees[name][key]
            spec["limit"] = {key: least + pick([0, 1, 2, 3])}
        if "min-runtime" in features and random.random() < 0.5:
            spec["minRuntime"] = pick(["300s", "1800s"])
        if "kai" in features:
            builder.queue(name, parents[name], priority=pick([100, 100, 100, 200]), **spec)
        else:
            builder.team(name, parents[name], listed=name in leaves, **spec)
    return leaves


class _TreeGenerator(Generator):
    def _quotas(self) -> None:
        if "models" in self.features:  # A share's part of a card would depend on its model.
            self.features.discard("shares")
        cards = Counter[str]()
        for node in self.nodes:
            cards[MODELS[node.model]] += node.cards
        if "no-objects" in self.features:
            self.teams = ["a", "b", "c"]
        else:
            self.teams = _plant(self.builder, self.random, self.features, cards)
        if "outsiders" in self.features:
            self.teams.insert(self.random.choice([0, len(self.teams)]), "free")

    def _size(self, counts: list[int]) -> Size:
        """Shares have one size of memory, so that rounding decides nothing."""
        size = super()._size(counts)
        return replace(size, mib=int(0.45 * USABLE_MIB[self.model])) if size.mib else size

    def _workload(self, stem: str, sizes: list[Size], priority: int, fussy: float) -> Workload:
        priority = SYSTEM_CRITICAL if self._uses("critical", 0.3) else priority
        work = super()._workload(stem, sizes, priority, fussy)
        work.marked = self._uses("marks", 0.35)
        if "people" in self.features:
            work.person = self.random.choice(["ann", "ann", "bob"])
        return work

    def _gang(self, work: Workload) -> None:
        super()._gang(work)
        if "models" in self.features:  # The oracle gives a job one model at a time.
            work.model = MODELS[self.random.choice(self.nodes).model]
