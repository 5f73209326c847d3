"""When gpubus's own choice of a node may stand in for kube-scheduler's scoring."""

from typing import NamedTuple

from consumers.state.pods import GpuPod
from consumers.state.view import View


class Shortlist(NamedTuple):
    over: int
    """If more nodes than this fit, filter may pass only the best. 0 is never."""
    size: int

    def decides(self, nodes: int) -> bool:
        """Among so many nodes, kube-scheduler is left no choice."""
        return self.size == 1 and 0 < self.over < nodes


def needs_no_scores(view: View, pod: GpuPod, node: str) -> bool:
    """Neither a preference of the pod's nor a PreferNoSchedule taint speaks against the node."""
    return not pod.has_preferences and node not in view.shunned
