"""Makes a case from a seed: a cluster that modest work fills, and jobs that then compete for it.

Each case uses only a few of the features, so that those few meet often.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from random import Random

from benchmarks.judge.case import (
    GPU,
    GPU_MEMORY,
    H100,
    HOSTNAME,
    T4,
    USABLE_MIB,
    ZONE,
    Case,
    Delete,
    Edit,
    Node,
    Wait,
)
from benchmarks.judge.fit import Site
from benchmarks.judge.manifests import (
    FOR_EVER,
    PULLING,
    SUCCEED,
    UNGATE,
    UNREADY,
    Builder,
    Size,
    Workload,
)
from benchmarks.judge.pods import read_pod

# The part of all cases that has each feature.
FEATURES = {
    "shares": 0.35,
    "mig": 0.12,
    "models": 0.15,
    "gangs": 0.55,
    "heads": 0.2,
    "quotas": 0.22,
    "budgets": 0.25,
    "cpu": 0.3,
    "memory": 0.12,
    "storage": 0.12,
    "rdma": 0.2,
    "max-pods": 0.12,
    "ports": 0.15,
    "selectors": 0.3,
    "taints": 0.15,
    "affinity": 0.12,
    "anti-affinity": 0.25,
    "spread": 0.15,
    "volumes": 0.15,
    "plain-pods": 0.25,
    "never": 0.35,
    "slow": 0.3,
    "gates": 0.1,
    "time": 0.25,
}
_MOST_TENANTS, _MOST_PODS = 15, 25
_PROFILES = ("1g.10gb", "1g.10gb", "2g.20gb", "3g.40gb", "3g.40gb", "4g.40gb", "7g.80gb")


def generate(seed: int) -> Case:
    return Generator(seed, FEATURES).make()


def _part(size: Size) -> float:
    """Roughly how many cards it fills."""
    return size.cards * (0.4 if size.mib or size.profile else 1)


class Generator:
    def __init__(self, seed: int, features: dict[str, float], family: str = "") -> None:
        self.random = Random(seed)
        self.features = {name for name, part in features.items() if self.random.random() < part}
        if "quotas" in self.features:  # A whole card then costs the same wherever it is.
            self.features -= {"mig", "models"}
        self.builder = Builder(f"{family}{seed}", f"c{seed}")
        self.model = H100 if "mig" in self.features else self.random.choice([T4, H100])
        self.teams = ["ml"]
        self.nodes: list[Node] = []
        self.made: list[tuple[Workload, tuple[str, ...]]] = []
        self.gated: list[tuple[str, ...]] = []

    def make(self) -> Case:
        self._nodes()
        self._quotas()
        if "plain-pods" in self.features:
            self._plain_pods()
        self._tenants()
        if "budgets" in self.features:
            self._budgets()
        self._create(self._contender)
        for _ in range(self.random.randint(2, 6)):
            if self._pods() < _MOST_PODS and self.random.random() < 0.6:
                self._create(self._contender)
            else:
                self._change()
            if self._uses("time", 0.4):
                self.builder.case.steps.append(
                    Wait(self.random.choice([70, 400, 700, 2000, 45000]))
                )
        self.builder.case.steps.extend(Edit(keys, UNGATE) for keys in self.gated)
        return self.builder.case

    def _uses(self, feature: str, chance: float = 0.5) -> bool:
        return feature in self.features and self.random.random() < chance

    def _pods(self) -> int:
        return sum(len(keys) for _, keys in self.made)

    def _create(self, draw: Callable[[], Workload]) -> Workload:
        """Most workloads that no empty cluster could run are drawn again."""
        case = self.builder.case
        while True:
            objects, work = len(case.objects), draw()
            pods = [read_pod(manifest) for manifest in self.builder.pods(work)]
            needed = pods if work.gang_size else pods[:1]
            if Site(case).fits(needed, [], loosely=True) or self.random.random() < 0.2:
                break
            del case.objects[objects:]
        self.made.append((work, keys := self.builder.create(work)))
        if work.gated:
            self.gated.append(keys)
        return work

    def _nodes(self) -> None:
        pick = self.random.choice
        count = pick([2, 2, 2, 3, 3, 4])
        small = count > 2 or self.features & {"shares", "mig"}
        for number in range(count):
            cards = pick([1, 2, 2, 4] if small else [2, 4, 4, 8])
            mig = "mig" in self.features and (number == 0 or self._uses("mig"))
            node = self.builder.node(
                cards,
                model=pick([T4, H100]) if "models" in self.features and not mig else self.model,
                mig_cards=min(cards, pick([1, 2])) if mig else 0,
                zone="ab"[number % 2] if number < 2 else pick("abc"),
                tainted=number > 0 and self._uses("taints"),
                cpu=pick([16, 24, 32]) if "cpu" in self.features else 64,
                memory_gib=pick([64, 96]) if "memory" in self.features else 256,
                storage_gib=pick([100, 200]) if "storage" in self.features else 500,
                rdma=pick([0, 1, 1, 2, cards]) if "rdma" in self.features else 0,
                pods=pick([2, 3, 4]) if self._uses("max-pods", 0.8) else 110,
            )
            self.nodes.append(node)
        if {"gangs", "heads"} <= self.features:
            self.builder.node(0)

    def _quotas(self) -> None:
        if "quotas" not in self.features:
            return
        self.teams = ["a", "b", "c"][: self.random.choice([2, 2, 3])]
        in_cards = "shares" not in self.features and self.random.random() < 0.4
        resource, unit = (GPU, 1) if in_cards else (GPU_MEMORY, USABLE_MIB[self.model])
        cards = sum(node.cards for node in self.nodes) - self.random.choice([0, 0, 0, 1])
        extra = max(0, cards - len(self.teams))
        owners = self.teams + self.random.choices([*self.teams, "b", "b"], k=extra)
        for team in self.teams:
            least = owners.count(team)
            most = self.random.choice([None, None, None, None, least + 1, least + 4])
            self.builder.quota(team, resource, least * unit, most and most * unit)
        if self.random.random() < 0.25:
            self.teams.append("free")

    def _plain_pods(self) -> None:
        """They come first and never preempt, so the default scheduler evicts nobody."""
        for number, node in enumerate(self.random.sample(self.nodes, 2)):
            owner = self.random.choice(["", "", "DaemonSet", "Node", *["ReplicaSet"] * number])
            cpu = int(node.allocatable["cpu"]) - self.random.choice([2, 4, 8])
            work = Workload(
                f"plain{number}",
                [Size(cards=0, cpu=cpu)],
                team=self.random.choice(self.teams),
                priority=self.random.choice([0, 0, 100]),
                never_preempts=True,
                owner=owner,
                node=node if owner != "ReplicaSet" else None,
                tolerates=True,
                port=8000 if self._uses("ports") else 0,
            )
            self.made.append((work, self.builder.create(work)))

    def _tenants(self) -> None:
        left: float = sum(node.cards for node in self.nodes) - self.random.choice([0, 0, 0, 1, 2])
        while left > 0 and self._pods() < _MOST_TENANTS:
            left -= sum(map(_part, self._create(partial(self._tenant, left)).sizes))

    def _tenant(self, left: float) -> Workload:
        size = self._size([1, 1, 1, 2] if left >= 2 else [1])
        count = max(1, min(self.random.randint(1, 4), int(left / _part(size))))
        work = self._workload("low", [size] * count, self.random.choice([0, 0, 0, 10, 100]), 0.4)
        if self.random.random() < 0.75:  # With quotas, the first team mostly borrows.
            work.team = self.teams[0]
        if count > 1 and self._uses("gangs"):
            self._gang(work)
        return work

    def _contender(self) -> Workload:
        priority = self.random.choice([0, 10, 100, 100, 1000, 1000])
        most = max(node.cards for node in self.nodes)
        cards = [count for count in (1, 1, 1, 2, 2, 3, 4, 8) if count <= most]
        if self._uses("gangs"):
            cards = [count for count in cards if count < 8]
            count, first = self.random.choice([2, 2, 2, 3, 3, 4]), self._size(cards)
            unlike = self.random.random() < 0.4
            sizes = [self._size(cards) if unlike else first for _ in range(count)]
            work = self._workload("gang", sizes, priority, 1)
            self._gang(work)
        else:
            sizes = [self._size(cards)] * self.random.choice([1, 1, 1, 1, 2, 3])
            work = self._workload("job", sizes, priority, 1)
        if len(self.teams) > 1 and self.random.random() < 0.6:
            work.team, work.priority = self.teams[1], self.random.choice([0, 0, priority])
        work.never_preempts = self._uses("never")
        work.gated = self._uses("gates")
        if self._uses("volumes", 0.6):
            node, topology = self.random.choice(self.nodes), self._topology()
            work.volume = self.builder.volume(work.team, node, topology)
        return work

    def _gang(self, work: Workload) -> None:
        work.owner = self.random.choice(["Job", "Job", ""])
        spare = len(work.sizes) > 2 and len(set(work.sizes)) == 1 and self.random.random() < 0.3
        if not spare and not work.spread and not work.near and self._uses("heads", 0.6):
            work.sizes = [Size(cards=0), *work.sizes]
        work.gang_size = len(work.sizes) - spare

    def _size(self, counts: list[int]) -> Size:
        pick = self.random.choice
        size = Size(pick(counts))
        if self._uses("mig", 0.65):
            size = Size(profile=pick(_PROFILES))
        elif "mig" in self.features:
            size = Size(mib=9000) if self._uses("shares") else size
        elif self._uses("shares", 0.65):
            mib = round(USABLE_MIB[self.model] * pick([0.24, 0.3, 0.45, 0.45, 0.7]), -2)
            size = Size(pick([1, 1, 1, min(2, max(counts))]), int(mib), pick([0, 0, 30, 45, 60]))
        return replace(
            size,
            cpu=pick([2, 4, 8, 12]) if self._uses("cpu", 0.8) else 1,
            memory_gib=pick([16, 32, 48]) if self._uses("memory", 0.7) else 1,
            storage_gib=pick([40, 80, 150, 250]) if self._uses("storage") else 0,
            rdma=pick([1, 1, 1, 2]) if self._uses("rdma") else 0,
        )

    def _topology(self) -> str:
        return self.random.choice([HOSTNAME, HOSTNAME, ZONE])

    def _workload(self, stem: str, sizes: list[Size], priority: int, fussy: float) -> Workload:
        """`fussy` scales the chance of each constraint."""
        pick, name = self.random.choice, f"{stem}{len(self.made)}"
        work = Workload(name, sizes, pick(self.teams), priority, owner=pick(["", "ReplicaSet"]))
        others = [other.name for other, _ in self.made] or [name]
        work.tolerates = self._uses("taints", 0.7)
        work.port = 8000 if self._uses("ports", 0.6 * fussy) else 0
        if self._uses("models", 0.5 * fussy):
            work.model = pick(["T4", "H100"])
        if self._uses("selectors", 0.4 * fussy):
            work.node = pick(self.nodes)
        elif self._uses("selectors", 0.4 * fussy):
            work.zone = pick("ab")
        if self._uses("anti-affinity", 0.7 * fussy):
            coming = f"{pick(['job', 'gang'])}{len(self.made) + self.random.randint(1, 4)}"
            target = pick([name, coming] if stem == "low" else [name, pick(others)])
            work.apart = target, self._topology()
        if self._uses("affinity", 0.6 * fussy):
            work.near = pick([name, pick(others)]), self._topology()
        if len(sizes) > 1 and self._uses("spread", 0.9 * fussy):
            work.spread = self._topology()
        if self._uses("slow", 0.4):
            work.stops_after = pick([1, 2, FOR_EVER])
            work.grace = pick([180, 600, 365 * 86400])
        return work

    def _budgets(self) -> None:
        for work, keys in self.random.sample(self.made, min(len(self.made), 2)):
            for _ in range(self.random.choice([1, 1, 1, 1, 1, 2])):
                available = max(0, len(keys) - self.random.choice([0, 1, 1, 2]))
                policy = self.random.choice(["", "", "AlwaysAllow"])
                self.builder.budget(work.team, {"app": work.name}, available, policy)
            if self.random.random() < 0.4:
                patch = self.random.choice([UNREADY, UNREADY, PULLING])
                self.builder.case.steps.append(Edit((self.random.choice(keys),), patch))

    def _change(self) -> None:
        steps = self.builder.case.steps
        work, keys = self.random.choice(self.made)
        if self.gated and self.random.random() < 0.5:
            steps.append(Edit(self.gated.pop(), UNGATE))
        elif work.owner in ("DaemonSet", "Node"):
            return
        elif work.owner != "ReplicaSet" and self.random.random() < 0.5:
            steps.append(Edit(keys if work.gang_size else (self.random.choice(keys),), SUCCEED))
        else:
            replaced = work.owner == "Job" or (bool(work.owner) and self.random.random() < 0.3)
            steps.append(Delete(self.random.choice(keys), replaced))
