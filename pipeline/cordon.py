"""The annotations of a Node by which an operator cordons, drains or clears one card.

Each card has keys of its own, so that one merge patch changes it and cannot race with another's.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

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
DRAIN_AT_PREFIX = "drain-at.gpubus.io/"
"""With a card's UUID: a `PlannedDrain`. At its time the leader puts an ordinary drain in its place.

It has a prefix of its own, so that a server which does not know it drains nothing early.
"""
EVACUATED_ANNOTATION = "gpubus.io/evacuated-at"
"""The second since 1970 in which a leader last began to evict from the node's failed cards."""
JOB_DEADLINE_ANNOTATION = "gpubus.io/job-deadline"
"""The webhook writes on a pod its Job's `activeDeadlineSeconds`, to be held against such drains."""
NO_RETRY_ANNOTATION = "gpubus.io/job-no-retry"
"""The webhook writes this on a pod whose Job an eviction may end, by the Job's own policy."""
DRAIN, FORCED = "drain", ",force"
BEING_EMPTIED = "being emptied"
"""The reason that is shown for that cordon."""
DRAINED = "drained"
"""The reason of a drain for which the operator gave none."""
_SECONDS = "[0-9]{10}"


class PlannedDrain(NamedTuple):
    at_s: int
    """Seconds since 1970."""
    force: bool = False
    reason: str = ""

    @property
    def text(self) -> str:
        """As in `1804147200,force new firmware`."""
        return f"{self.at_s}{FORCED * self.force} {self.reason}".rstrip()


def read_planned_drain(text: str) -> PlannedDrain | None:
    found = re.fullmatch(f"({_SECONDS})({FORCED})?(?: (.*))?", text, re.DOTALL)
    return PlannedDrain(int(found[1]), bool(found[2]), found[3] or "") if found else None


def planned_drains(node: Node) -> dict[str, PlannedDrain]:
    """Those that can be read, by UUID."""
    texts = by_card(node, DRAIN_AT_PREFIX).items()
    return {uuid: plan for uuid, text in texts if (plan := read_planned_drain(text))}


def drain_marks(cordons: Mapping[str, str | None], reason: str, *, force: bool) -> dict[str, str]:
    """The annotations that drain these cards now, given any cordon of each by its UUID."""
    marks = {}
    for uuid, cordon in cordons.items():
        earlier = cordon if cordon != BEING_EMPTIED else None
        marks[CORDON_PREFIX + uuid] = reason or earlier or DRAINED
        marks[EMPTY_PREFIX + uuid] = DRAIN + FORCED * force
    return marks


def evacuated_at(node: Node) -> int:
    """0 if it never was."""
    text = (node.metadata.annotations or {}).get(EVACUATED_ANNOTATION, "")
    return int(text) if re.fullmatch(_SECONDS, text) else 0


def by_card(node: Node, prefix: str) -> dict[str, str]:
    """The node's annotations of one kind, by UUID."""
    annotations = (node.metadata.annotations or {}).items()
    return {key.removeprefix(prefix): text for key, text in annotations if key.startswith(prefix)}
