"""The node pools that an autoscaler can grow, in the node file's format."""

from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from consumers.explain.scale_up import Pool
from consumers.state.facts import empty_node
from gpubus.inputs.nodes import NodeSpec, load_nodes
from gpubus.replay.nodes import PlayedNode
from pipeline.errors import UsageError

_POOL_LABEL = "gpubus.io/pool"
_MOST_POOLS = 32
_LONGEST_NAME = 50


def load_pools(path: Path) -> list[NodeSpec]:
    """One node for each pool. One without labels is known by `gpubus.io/pool=<name>`."""
    specs = [replace(s, labels=s.labels or {_POOL_LABEL: s.name}) for s in load_nodes(path)]
    if len(specs) > _MOST_POOLS:
        raise UsageError(
            f"{path} has {len(specs)} pools; list one node for each, and {_MOST_POOLS} at most"
        )
    for spec in specs:
        if not spec.gpus:
            raise UsageError(
                f"{path}: the pool {spec.name} has no GPUs; give it some, or leave it out"
            )
        if len(spec.name) > _LONGEST_NAME:
            raise UsageError(
                f"{path}: the name {spec.name} is too long; use up to {_LONGEST_NAME} characters"
            )
        for other in specs:
            if other is not spec and spec.labels.items() <= other.labels.items():
                raise UsageError(
                    f"{path}: the labels of the pool {spec.name} also match {other.name}; "
                    "give each the label by which your autoscaler names it"
                )
    return specs


def pools_of(specs: Sequence[NodeSpec]) -> list[Pool]:
    played = zip(specs, map(PlayedNode, specs), strict=True)
    return [Pool(s.name, s.labels, empty_node(n.manifest(), n.inventory())) for s, n in played]
