"""How many more nodes of each pool the waiting pods need, by the planner."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from consumers.explain.planner import Candidate, Planner
from consumers.placement.index import Floats
from consumers.placement.policy import Binpack, Move, Policy
from consumers.state.facts import NodeFacts
from consumers.state.pods import GpuPod
from consumers.state.snapshot import ClusterSnapshot
from pipeline.kube.objects import Node, Taint
from pipeline.kube.selectors import rules_of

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
    """A node that is begun is filled first. Then comes the smallest empty one that will do."""

    def node_cost(self, move: Move) -> Floats:
        cards = move.nodes.cards
        costs: Floats = super().node_cost(move) + _BEGINNING_A_NODE * ~cards.shares.any(axis=0)
        return costs


def nodes_needed(
    pools: Sequence[Pool],
    existing: Sequence[NodeFacts],
    waiting: Sequence[GpuPod],
    planner: Callable[[ClusterSnapshot, Mapping[str, Node], Policy], Planner] = Planner,
) -> Counter[str]:
    """`existing` has the nodes that have room or are starting. `waiting` is in queue order."""
    # The tilde sorts last, so that between equals a node that exists is used first.
    fresh = {
        f"~{position}-{number:03}": pool
        for position, pool in enumerate(pools)
        for number in range(min(MOST_NODES, len(waiting)))
    }
    nodes = [*existing, *(pool.node(name) for name, pool in fresh.items())]
    traits = {node.name: node.kube.traits for node in nodes if node.kube.traits}
    candidates = [Candidate(pod, rules_of(pod.rules), known=True) for pod in waiting]
    plan = planner(ClusterSnapshot(nodes), traits, _FewestNodes()).plan(candidates, ())
    return Counter(fresh[name].name for name in {pod.node for pod in plan.pods} if name in fresh)
