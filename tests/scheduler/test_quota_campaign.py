"""Random teams, syntaxes, gangs and failovers, under an audit that reads only the manifests."""

import json
import random
from collections import Counter

import pytest

from pipeline.teams import Payer
from tests.placement.test_mig import h100
from tests.support.manifests import container
from tests.support.quotas import GB, PLUGINS, Teams, capped, elastic, member
from tests.support.world import card

GIB = 1024
LARGEST_OBSERVED = 24 * GIB
ASKS = [
    {"mem": 3000},
    {"mem": "6Gi", "cores": 30},
    {"percent": 25},
    {"gpu": 1},
    {"gpu": 1},
    {"gpu": 2},
    {"gpu": 2, "mem": 4000},
    {"gpushare": 5},
    {"nvidia.com/gpu-10gb": 1},
    {"mem": 30000},
    {"nvidia.com/mig-1g.10gb": 2},
    {"nvidia.com/mig-3g.40gb": 1},
    {"mem": 2000, "init": [container("side", sidecar=True, percent=20)]},
    {"mem": 2000, "init": [container("first", mem=9000)]},
    {"nvidia.com/mig-1g.10gb": 1, "init": [container("first", **{"nvidia.com/mig-2g.20gb": 1})]},
]


def cost(manifest):
    """From the annotation alone: each card at the pod's peak, and each instance throughout."""
    given = json.loads(manifest["metadata"]["annotations"]["gpubus.io/assignment"])
    whole, stages = given.get("whole_cards", 0), {"first": Counter(), "": Counter()}
    for name, shares in given["containers"].items():
        for share in shares:
            stage = stages["first" if name == "first" else ""]
            place = share["uuid"], str(share.get("mig"))
            stage[place, "mib"] += share["memory_mib"]
            stage[place, "cores"] += share["cores"]
            stage[place, "large"] += "3g.40gb" in place[1]
    found = Counter(mib=whole * LARGEST_OBSERVED, cores=whole * 100)
    for (_, unit), amount in (stages["first"] | stages[""]).items():
        found[unit] += amount
    return found


class Campaign:
    def __init__(self, seed):
        self.random = pick = random.Random(seed)
        self.lend = seed % 3 == 0
        self.least = {team: pick.choice([0, 16, 30, 48]) for team in ("a", "b", "cd")}
        self.most = {team: least + pick.choice([8, 40, 200]) for team, least in self.least.items()}
        self.caps = {"a": {"cores": 250}, "e": {"mib": pick.randrange(8000, 50000), "large": 0}}
        self.live, self.count, self.stopping = {}, 0, []
        self.rig = self.lead()

    def lead(self):
        """A new server, which knows only what the API server has, and learns it in any order."""
        rig, least, most = Teams(lend_unguaranteed=self.lend), self.least, self.most
        quotas = [
            elastic("a", least["a"], most["a"]),
            capped("a", cores=250),
            elastic("b", least["b"] * GIB, f"{most['b']}Gi", "nvidia.com/gpumem", PLUGINS),
            elastic("x", least["cd"], most["cd"], GB, over=["c", "d"]),
            capped("e", mem=self.caps["e"]["mib"], **{"nvidia.com/mig-3g.40gb": 0}),
        ]
        steps = [
            lambda: rig.apply(*quotas),
            lambda: [rig.world.offer(manifest) for manifest in self.live.values()],
            lambda: rig.node("small", [16 * GIB] * 4),
            lambda: rig.node("mixed", [16 * GIB, 40 * GIB]),
            lambda: rig.node("mig", [h100()]),
            lambda: rig.node("observed", [card(16 * GIB), card(LARGEST_OBSERVED)], mode="observe"),
        ]
        for step in self.random.sample(steps, len(steps)):
            step()
        for name in self.live:
            rig.attempt(name)
        return rig

    async def step(self):
        pick, rig, roll = self.random, self.rig, self.random.random()
        if roll < 0.55:
            team, ask, size = pick.choice("aabbcdef"), pick.choice(ASKS), pick.choice([1, 1, 1, 3])
            gang = {"gang": f"g{self.count}", "size": size} if size > 1 else {}
            names = [f"{team}{self.count + n}" for n in range(size)]
            self.count, priority = self.count + size, pick.choice([0, 0, 5])
            rig.submit(*(member(name, priority=priority, **gang, **ask) for name in names))
            self.live |= {name: rig.world.manifests[name] for name in names}
        elif roll < 0.97 and self.live:
            self.end(self.stopping.pop() if self.stopping else pick.choice(list(self.live)))
        else:
            rig = self.rig = self.lead()
            self.live = {name: rig.world.manifests[name] for name in self.live}
        use, before = self.use(less=self.stopping), len(rig.evicted)
        await rig.run(1)
        for name in rig.evicted[before:]:
            rig.world.update(name, metadata={"deletionTimestamp": "2027-01-01T00:00:00Z"})
            self.stopping.append(name)
        self.audit_victims(rig.evicted[before:], use)
        rig.drain()

    def end(self, name):
        self.stopping = [other for other in self.stopping if other != name]
        del self.live[name]
        self.rig.end(name)

    def use(self, less=()):
        found = {namespace: Counter() for namespace in "abcdef"}
        for name, manifest in self.live.items():
            if manifest["spec"].get("nodeName") and name not in less:
                found[name[0]] += cost(manifest)
        return found | {"cd": found["c"] + found["d"]}

    def audit(self):
        use = self.use()
        for team, most in self.most.items():
            assert use[team]["mib"] <= most * GIB
        for namespace, caps in self.caps.items():
            assert all(use[namespace][unit] <= most for unit, most in caps.items())
        assert self.lend or sum(use[t]["mib"] for t in self.least) <= sum(self.least.values()) * GIB
        # And nothing is charged that is not there.
        quotas = self.rig.world.view.quotas
        for namespace in "abcde":
            uids = [f"uid-{n}" for n, m in self.live.items() if m["spec"].get("nodeName")]
            own = quotas.own((Payer(namespace), uid) for uid in uids).values()
            assert sum(cost["memory_mib"] for _, cost in own) == use[namespace]["mib"]

    def audit_victims(self, victims, before):
        """A team loses pods to another only while it is over its guarantee."""
        view = self.rig.world.view
        for claim in map(view.ledger.get, view.ledger.claims):
            for name in (name for name in victims if f"uid-{name}" in claim.victims):
                team = "cd" if name[0] in "cd" else name[0]
                if team in self.least and claim.pod[0] not in team:
                    assert before[team]["mib"] > self.least[team] * GIB


@pytest.mark.parametrize("seed", range(4))
async def test_no_quota_is_ever_exceeded_and_evictions_come_to_rest(seed):
    campaign, bound = Campaign(seed), set()
    for _ in range(120):
        await campaign.step()
        campaign.audit()
        bound.update(campaign.rig.bound())
    assert len(bound) > 10  # Or the audit had little to check.

    # Each victim now comes back at once, as a controller's pod would.
    rig, last = campaign.rig, 0
    for second in range(150):
        for name in list(campaign.stopping):
            again = json.loads(json.dumps(campaign.live[name]))
            campaign.end(name)
            del again["spec"]["nodeName"], again["metadata"]["deletionTimestamp"]
            again["metadata"]["name"] = name = f"{name}r"
            rig.submit(again)
            campaign.live[name], last = rig.world.manifests[name], second
        before = len(rig.evicted)
        await rig.run(1)
        for name in rig.evicted[before:]:
            rig.world.update(name, metadata={"deletionTimestamp": "2027-01-01T00:00:00Z"})
            campaign.stopping.append(name)
        rig.drain()
        campaign.audit()
    assert last < 130
