"""What the leader expects of an autoscaler, for the guard of new nodes and for `why`."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field

from consumers.state.facts import KubeNode
from pipeline.kube.stamps import seconds

STARTS_WITHIN_S = 900.0
"""A node that takes no GPU pod counts as starting for so long, and then as broken."""


def created_at(node: KubeNode) -> float:
    """In seconds since 1970."""
    stamp = node.traits and node.traits.metadata.creation_timestamp
    return seconds(stamp) if stamp else 0


def is_new(node: KubeNode | None, wall_s: float) -> bool:
    return node is not None and wall_s - created_at(node) < STARTS_WITHIN_S


@dataclass
class Growth:
    awaited: Set[str] | None = frozenset()
    """New nodes on which waiting pods count. None until a new leader has worked them out."""
    asking: Mapping[str, str] = field(default_factory=dict)
    """By a pod's UID, the pool of which a node is asked for it."""
    given_up: Sequence[str] = ()
    """A sentence for each such pool."""

    def sentences(self, uid: str) -> list[str]:
        if uid not in self.asking:
            return list(self.given_up)
        return [
            f"An autoscaler has been asked for a node of the pool {self.asking[uid]}. If none "
            "comes, see its log, and limit the pool by CPU or by nodes: a limit on nvidia.com/gpu "
            "counts every share slot."
        ]
