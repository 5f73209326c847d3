"""What a waiting member's gang lacks now.

A pod keeps the words of its last try, and is not tried again just because a fellow came or went.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from consumers.state.gangs import Member
from consumers.state.pods import GpuPod
from consumers.state.refusals import Refusal
from consumers.state.view import View

_OF_GANGS = (Refusal.NO_POD_GROUP, Refusal.GANG_SIZE, Refusal.GANG_INCOMPLETE, Refusal.GANG_ROOM)
_PHRASES = re.compile("|".join(map(re.escape, _OF_GANGS)))


class GangReasons:
    """It counts each gang once, and needs only the view, so a standby agrees with the leader."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._counted: dict[str, Refusal] = {}

    def current(self, pod: GpuPod) -> GpuPod:
        """The pod, or a copy whose refusals and message say of its gang what is so now."""
        if pod.node or not (pod.gang and pod.gang.gang in self._view.gangs.members):
            return pod
        if (name := pod.gang.gang) not in self._counted:
            self._counted[name] = self._count(name)
        now = self._counted[name]
        return replace(
            pod,
            message=pod.message and _PHRASES.sub(now, pod.message),
            refusals=pod.refusals
            and {now if text in _OF_GANGS else text: n for text, n in pod.refusals.items()},
        )

    def recount(self, gangs: Iterable[str]) -> Iterator[str]:
        """Gives the UIDs of the members for which `current` has changed."""
        for name in self._counted.keys() & gangs:
            before, members = self._counted.pop(name), self._view.gangs.members.get(name)
            if members and self._counted.setdefault(name, self._count(name)) != before:
                yield from members

    def _count(self, name: str) -> Refusal:
        gang = self._view.gangs.get(name)
        there = Counter(m.marker.task for uid, m in gang.members.items() if self._there(uid, m))
        return gang.problem or (Refusal.GANG_INCOMPLETE if gang.lacks(there) else Refusal.GANG_ROOM)

    def _there(self, uid: str, member: Member) -> bool:
        if member.bound or self._view.ledger.get(uid):
            return True
        pod = self._view.unbound.get(uid)
        queued = pod and pod.request and (pod.waiting or (pod.ours and not pod.gated))
        return bool(queued and not member.marker.singly)
