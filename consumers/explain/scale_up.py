"""How many more nodes of each pool the waiting pods need, by the planner."""

from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from consumers.explain.planner import Candidate, Planner
from consumers.placement.index import Floats
from consumers.placement.index.verdicts import among
from consumers.placement.policy import Binpack, Move, Policy
from consumers.state.facts import KubeNode, NodeFacts
from consumers.state.pods import GpuPod
from consumers.state.snapshot import ClusterSnapshot
from pipeline.host import PLENTY, STORAGE
from pipeline.kube.objects import Node, Taint

MOST_NODES = 100
"""Of one pool, at one time."""
_BEGINNING_A_NODE = 1000.0


class Pool(NamedTuple):
    name: str
    labels: Mapping[str, str]
    """Its nodes, and only they, have all of these."""
    template: NodeFacts

    @property
    def taints(self) -> Sequence[Taint]:
        traits = self.template.kube.traits
        return traits.spec.taints if traits else ()

    def has(self, node: Node) -> bool:
        return self.labels.items() <= (node.metadata.labels or {}).items()

    def equipped(self, nodes: Iterable[KubeNode], wanted: Iterable[str]) -> "Pool":
        """Its file names no devices, so it has what its nodes have, and with no node all."""
        own = [
            n.host for n in nodes if n.ready and n.has_plugin and n.traits and self.has(n.traits)
        ]
        others = dict(sorted(each for host in own for each in host.others))
        others |= dict.fromkeys([STORAGE] if own else wanted, PLENTY)
        kube = self.template.kube
        host = replace(kube.host, others=tuple(sorted(others.items())))
        return self._replace(template=replace(self.template, kube=replace(kube, host=host)))

    def node(self, name: str) -> NodeFacts:
        """An empty one."""
        facts, traits = self.template, self.template.kube.traits
        assert traits is not None
        labels = (traits.metadata.labels or {}) | {"kubernetes.io/hostname": name}
        traits = replace(traits, metadata=replace(traits.metadata, name=name, labels=labels))
        return replace(
            facts, gpus=replace(facts.gpus, node=name), kube=replace(facts.kube, traits=traits)
        )


class _FewestNodes(Binpack):
    """A node that is begun is filled first. Then comes the smallest empty one that will do.

    One that has started goes before a pool's template, even if its cards are larger.
    """

    def __init__(self, pools: Sequence[Pool]) -> None:
        self._imagined = [pool.template.gpus.cards[0].uuid for pool in pools]

    def node_cost(self, move: Move) -> Floats:
        cards = move.nodes.cards
        imagined = among(cards, self._imagined).any(axis=0)
        beginning = _BEGINNING_A_NODE * (1 + imagined) * ~cards.shares.any(axis=0)
        costs: Floats = super().node_cost(move) + beginning
        return costs


class Needs(NamedTuple):
    fresh: dict[str, list[GpuPod]]
    """By pool, the pods that get one of its fresh nodes, in queue order."""
    counts: Counter[str]
    """Of fresh nodes, by pool."""
    nodes: set[str]
    """Those that exist and get a pod."""


def nodes_needed(
    pools: Sequence[Pool],
    snapshot: ClusterSnapshot,
    starting: Mapping[str, str],
    waiting: Sequence[GpuPod],
    closed: Container[str],
    planner: Callable[[ClusterSnapshot, Mapping[str, Node], Policy], Planner] = Planner,
) -> Needs:
    """The snapshot has the nodes with room. `starting` has those that soon will, with their pools.

    `waiting` is in queue order, and the pools that are `closed` get no fresh node.
    """
    wanted = {name for pod in waiting for name, _ in pod.host.others}
    equipped = {p.name: p.equipped(snapshot.residents.nodes.values(), wanted) for p in pools}
    # The tilde sorts last, so that between equals a node that exists is used first.
    fresh = {
        f"~{position}-{number:03}": pool.name
        for position, pool in enumerate(pools)
        if pool.name not in closed
        for number in range(min(MOST_NODES, len(waiting)))
    }
    for name, pool_name in {**starting, **fresh}.items():
        snapshot.set_node(equipped[pool_name].node(name))
    traits = {name: kube.traits for name, kube in snapshot.residents.nodes.items() if kube.traits}
    candidates = [Candidate(pod, known=True) for pod in waiting]
    plan = planner(snapshot, traits, _FewestNodes(pools)).plan(candidates, ())
    askers: dict[str, list[GpuPod]] = {}
    for pod, planned in zip(waiting, plan.pods, strict=True):
        if planned.node in fresh:
            askers.setdefault(fresh[planned.node], []).append(pod)
    used = {pod.node for pod in plan.pods if pod.node}
    return Needs(askers, Counter(fresh[name] for name in used & fresh.keys()), used - fresh.keys())
