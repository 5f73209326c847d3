"""The annotations of a Node by which an operator cordons, drains or clears one card.

Each card has keys of its own, so that one merge patch changes it and cannot race with another's.
"""

from pipeline.kube.objects import Node

CORDON_PREFIX = "cordon.gpubus.io/"
"""With a card's UUID: the server places nothing on it. The value is the operator's reason."""
CLEAR_PREFIX = "clear.gpubus.io/"
"""With a card's UUID: its agent drops the fault whose id is the value, and no later one."""
EMPTY_PREFIX = "empty.gpubus.io/"
"""With a card's UUID: the leader empties it, and then removes this. Meanwhile it is cordoned.

The value is `drain`, or the goal of `gpubus defrag`, and may end in `FORCED`.
"""
SINCE_PREFIX = "since.gpubus.io/"
"""With a card's UUID: the second since 1970 in which a leader began to defragment it."""
DRAIN, FORCED = "drain", ",force"
BEING_EMPTIED = "being emptied"
"""The reason that is shown for that cordon."""


def by_card(node: Node, prefix: str) -> dict[str, str]:
    """The node's annotations of one kind, by UUID."""
    annotations = (node.metadata.annotations or {}).items()
    return {key.removeprefix(prefix): text for key, text in annotations if key.startswith(prefix)}
