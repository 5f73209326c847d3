"""Which pods are about to leave their nodes, and which cannot be made to."""

from math import inf

from consumers.state.residents import Resident

LONGEST_GRACE_S = 300
"""Nobody counts on a pod's end for longer, or a tenant could keep borrowed room at will."""
_STUCK_AFTER_S = 30.0
"""Beyond a pod's grace period."""


class Stopping:
    def __init__(self) -> None:
        self.nodes: dict[str, str] = {}
        """Of the pods that are bound and terminating, by UID."""
        self.stuck: set[str] = set()
        """Those of them that should long have stopped. They count as running."""
        self._due: dict[str, float] = {}
        self._graces: dict[str, float] = {}
        self.lost: set[str] = set()
        """Those that are past all of their grace period, as on a node that is down."""
        self._passed_over: dict[str, float] = {}

    def __contains__(self, uid: object) -> bool:
        return uid in self.nodes

    def leaving(self) -> list[str]:
        """The UIDs of those whose end can be counted on."""
        return list(self._due)

    def immovable(self, uid: str) -> bool:
        """Whether it is no use to evict this pod for now."""
        return uid in self.nodes or uid in self._passed_over

    def began(self, uid: str, pod: Resident, now: float) -> None:
        self.nodes[uid] = pod.node
        if uid not in self.stuck:
            end = now + min(pod.grace_s, LONGEST_GRACE_S) + _STUCK_AFTER_S
            self._due[uid] = min(end, self._due.get(uid, end))
        if uid not in self.lost:
            end = now + pod.grace_s + _STUCK_AFTER_S
            self._graces[uid] = min(end, self._graces.get(uid, end))

    def count_on_stuck(self) -> None:
        """As if somebody were about to delete them by force."""
        self._due |= dict.fromkeys(self.stuck, inf)

    def pass_over(self, uid: str, until: float) -> None:
        """The API server has refused to evict it."""
        self._passed_over[uid] = until

    def expire(self, now: float) -> bool:
        """Says whether any pod has become stuck."""
        overdue = [uid for uid, end in self._due.items() if end < now]
        for uid in overdue:
            del self._due[uid]
        self.stuck.update(overdue)
        for uid in [uid for uid, end in self._passed_over.items() if end <= now]:
            del self._passed_over[uid]
        return bool(overdue)

    def newly_lost(self, now: float) -> list[str]:
        found = [uid for uid, end in self._graces.items() if end < now]
        for uid in found:
            del self._graces[uid]
        self.lost.update(found)
        return found

    def forget(self, uid: str) -> None:
        self.lost.discard(uid)
        self._graces.pop(uid, None)
        self.stuck.discard(uid)
        self.nodes.pop(uid, None)
        self._due.pop(uid, None)
