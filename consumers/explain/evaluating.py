"""What plan and why both read out of the one evaluation, and out of a node's taints."""

from collections.abc import Iterator, Sequence

from consumers.placement.evaluation import REFUSALS
from consumers.placement.fit.card import FITS
from consumers.placement.index import NO_ROW, Ints
from consumers.state.nodes import NodeState
from consumers.state.refusals import Refusal
from pipeline.kube.objects import Node, NodeSpec
from pipeline.kube.selectors import NodeRules

_REMOVAL_TAINTS = (
    "ToBeDeletedByClusterAutoscaler",
    "karpenter.sh/disrupted",
    "karpenter.sh/disruption",
    "cloud.google.com/impending-node-termination",
    "aws-node-termination-handler/",
)


def reasons_of(nodes: Sequence[NodeState], rows: Ints, ranks: Ints) -> list[Refusal | None]:
    """The index lacks a node that has nothing to offer, and such a node gives its own reason."""
    return [
        node.refusal if row == NO_ROW else None if rank == FITS else REFUSALS[rank]
        for node, row, rank in zip(nodes, rows.tolist(), ranks.tolist(), strict=True)
    ]


def untolerated(rules: NodeRules, node: Node) -> Iterator[str]:
    """As kubectl writes them, less the one that only follows a cordon."""
    tolerant = NodeRules(tolerations=rules.tolerations)
    for taint in node.spec.taints:
        follows_cordon = node.spec.unschedulable and taint.key == "node.kubernetes.io/unschedulable"
        if not follows_cordon and tolerant.obstacle(Node(node.metadata, NodeSpec(taints=(taint,)))):
            yield f"{taint.key}={taint.value}".removesuffix("=") + f":{taint.effect}"


def being_removed(rules: NodeRules, node: Node) -> bool:
    """By an autoscaler or its cloud. A pod that got past the taint would go with the node."""
    return any(taint.startswith(_REMOVAL_TAINTS) for taint in untolerated(rules, node))
