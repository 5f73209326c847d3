"""Hands an evicted pod's age in the queue to one pod that replaces it.

Every server sees the victim's note and its end, so a standby comes to the same result.
"""

from collections.abc import Iterable, Iterator
from math import inf
from typing import NamedTuple

from cachetools import FIFOCache

from consumers.state.pods import GpuPod
from pipeline.evictions import Evicting, KeptAge

_KEPT = 20_000
_OPEN_S = 3600.0
"""After the victim's grace period. Some controllers make a pod only when others run again."""


class _Place(NamedTuple):
    since: int
    until: float


class Ages:
    def __init__(self) -> None:
        self.evicting: dict[str, Evicting] = {}
        """By UID, the notes of the pods that are yet to go, with or without GPUs."""
        self._open: FIFOCache[object, dict[str, _Place]] = FIFOCache(_KEPT)
        """By what a replacement has to be like, and then by the evicted pod's UID."""
        self._taken: FIFOCache[str, None] = FIFOCache(_KEPT)

    def note(self, uid: str, note: Evicting | None) -> None:
        if note:
            self.evicting[uid] = note
        else:
            self.evicting.pop(uid, None)

    def left(self, uid: str, pod: GpuPod | None, now: float) -> None:
        """The pod is stopping or gone. If it has the note, its place is open."""
        note = self.evicting.pop(uid, None)
        if not (note and note.keeps_age and pod and pod.waits_since < inf) or uid in self._taken:
            return
        place = _Place(int(pod.waits_since), now + pod.grace_s + _OPEN_S)
        self._open[_likeness(pod)] = {uid: place} | self._places_for(pod, now)

    def taken(self, pod: GpuPod, kept: KeptAge) -> None:
        self._taken[kept.evicted] = None
        if places := self._open.get(key := _likeness(pod)):
            places.pop(kept.evicted, None)
            if not places:
                del self._open[key]

    def hand_on(self, pods: Iterable[GpuPod], now: float) -> Iterator[tuple[GpuPod, KeptAge]]:
        """The places that these pods take, the oldest first."""
        for pod in pods if self._open else ():
            if pod.kept_age or pod.node or pod.terminating or not pod.controller:
                continue
            if places := self._places_for(pod, now):
                since, evicted = min((each.since, uid) for uid, each in places.items())
                self.taken(pod, kept := KeptAge(uid=pod.uid, since=since, evicted=evicted))
                yield pod, kept

    def _places_for(self, pod: GpuPod, now: float) -> dict[str, _Place]:
        places = self._open.get(_likeness(pod), {})
        return {uid: each for uid, each in places.items() if now < each.until}


def _likeness(pod: GpuPod) -> object:
    """The owner counts by its name, since a LeaderWorkerSet makes its StatefulSets anew."""
    return pod.namespace, pod.owner_name, pod.person, pod.request
