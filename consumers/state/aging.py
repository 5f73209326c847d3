"""The view's layer that gives an evicted pod's age to its replacement."""

from collections.abc import Iterable

from consumers.state.ages import Ages
from consumers.state.claiming import Claiming
from consumers.state.joined import ViewSettings
from consumers.state.pods import GpuPod
from pipeline.evictions import KEPT_AGE_ANNOTATION, read_evicting
from pipeline.kube.objects import Pod


class Aging(Claiming):
    def __init__(self, settings: ViewSettings) -> None:
        super().__init__(settings)
        self.ages = Ages()
        self.unwritten: dict[str, dict[str, str | None]] = {}
        """By UID, the annotations that are due on a pod, for the next leader. None removes one."""

    def _follow_age(
        self, pod: Pod, known: GpuPod | None, fresh: GpuPod, now: float, *, listed: bool
    ) -> None:
        """The leader's word on a pod's age counts, and until it is written our own."""
        uid = fresh.uid
        if fresh.kept_age:
            self.ages.taken(fresh, fresh.kept_age)
            self.unwritten.get(uid, {}).pop(KEPT_AGE_ANNOTATION, None)
        elif known:
            fresh.kept_age = known.kept_age
        elif listed:
            self._hand_on_ages([fresh], now)
        self.ages.note(uid, read_evicting(pod))
        if fresh.terminating:
            self.ages.left(uid, fresh, now)

    def _hand_on_ages(self, pods: Iterable[GpuPod], now: float) -> None:
        for pod, kept in self.ages.hand_on(pods, now):
            pod.kept_age = kept
            self.unwritten.setdefault(pod.uid, {})[KEPT_AGE_ANNOTATION] = kept.text()
            if pod.uid in self.pods:
                self._pod_changed(pod.uid)
