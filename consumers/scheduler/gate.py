"""Which new pods wait behind our scheduling gate, and what they are told there.

kube-scheduler tries every pod that an extender has refused again after each change of the
cluster. It leaves a gated pod alone, so a backlog behind the gate costs nothing.
"""

import heapq
from collections import Counter, deque
from collections.abc import Iterator
from itertools import count, islice
from typing import NamedTuple

from consumers.placement.evaluation import REFUSALS, Evaluation
from consumers.placement.fit.card import FITS
from consumers.scheduler.actions import Tell
from consumers.scheduler.allocator import Allocator
from consumers.scheduler.lines import Line
from consumers.scheduler.offers import Entry
from consumers.state.pods import IN_QUEUE, GpuPod, summarize
from consumers.state.refusals import BESIDE_CARDS, QUOTA_REFUSALS, Refusal, nearest
from consumers.state.view import View
from pipeline.kube.objects import Pod

GATE_OVER = 8
_SHOWN_WITHIN_S = 2.0
"""The watch is taken to show a pod so soon after its admission."""
_ADMISSIONS_KEPT = 100_000
_MANY_NODES = 100
"""Among more, even a few waiting pods keep kube-scheduler busy."""
_NOMINEES_PAY = 1000
"""From so many nodes on, a nominee saves kube-scheduler more than the gate's two writes cost."""
_FIRST_LOOK_S, _LONGEST_PAUSE_S = 1.0, 300.0
_LOOKS_A_SECOND, _LOOKS_A_SLICE = 10, 16


class _Admission(NamedTuple):
    at: float
    cards_before: int
    """Of all the pods that were admitted before it."""
    free_cards: float


class Gate:
    def __init__(self, view: View, evaluation: Evaluation, over: int) -> None:
        """Once `over` pods wait, new ones are gated. With 0 none is."""
        self._view = view
        self._evaluation = evaluation
        self._over = over
        self._recent: deque[_Admission] = deque(maxlen=_ADMISSIONS_KEPT)
        self._cards = 0

    def closes_on(self, manifest: Pod, now: float) -> bool:
        """Count a new pod, and say whether it gets the gate."""
        view, index = self._view, self._evaluation.index
        if not (self._over and view.ready):
            return False
        pod = summarize(manifest, view.settings.gpushare_unit)
        if pod.request is None:
            return False
        index.catch_up()
        closes = self._in_backlog(pod, pod.request.peak_count, now) or (
            index.node_count > _MANY_NODES
            and not len(self._evaluation.fitting(pod, index.occupied()))
        )
        # Only kube-scheduler can tell whether some pods could ever start.
        if not closes or manifest.spec.resource_claims or view.volumes.lacks(manifest):
            return False
        return all(name in view.advertised for name, _ in pod.host.others if "/" in name)

    def _in_backlog(self, pod: GpuPod, cards: int, now: float) -> bool:
        """A gate cannot be added later, so a burst gets it as soon as the room may run out."""
        unbound, recent, index = self._view.unbound, self._recent, self._evaluation.index
        while recent and recent[0].at <= now - _SHOWN_WITHIN_S:
            recent.popleft()
        crowded = max(len(unbound), len(recent)) >= self._over
        recent.append(_Admission(now, self._cards, free := index.free_cards))
        self._cards += cards
        return crowded and (
            pod.gang is not None
            or index.node_count >= _NOMINEES_PAY
            or self._cards - recent[0].cards_before > recent[0].free_cards
            or (len(unbound) + 1) * cards > free
            or sum(each.waiting for each in unbound.values()) >= self._over
        )


class Notices:
    """Works out why each gated pod waits: after a second, and then more and more seldom."""

    def __init__(self, view: View, allocator: Allocator) -> None:
        self._view = view
        self._allocator = allocator
        self._queue = allocator.queue
        self._looks: list[tuple[float, int, float, Entry]] = []
        """A heap of the time, the look's number, the pause before it, and the pod."""
        self._numbers = count()
        self._by_shape: dict[object, dict[str, int]] = {}
        self._second = 0
        self._over_quota: dict[Line, None] = {}
        """The lines that have been told that their quota stops them."""

    def due(self, now: float) -> Iterator[Tell]:
        """The notices that have changed. It looks only as far as it is asked."""
        queue, looks = self._queue, self._looks
        if self._second != int(now):
            self._second, self._by_shape = int(now), {}
            self._recheck_quotas()
        while queue.untold:
            self._look_after(_FIRST_LOOK_S, now, queue.untold.popitem()[1])
        for _ in range(_LOOKS_A_SLICE):
            if not looks or looks[0][0] > now:
                return
            _, number, pause_s, entry = heapq.heappop(looks)
            current = queue.entries.get(entry.pod.uid) is entry and entry.look == number
            if current and entry.pod.behind_gate:
                longest_s = max(_LONGEST_PAUSE_S, len(looks) / _LOOKS_A_SECOND)
                self._look_after(min(8 * pause_s, longest_s), now, entry)
                if entry.pod.uid not in queue.due and (notice := self._notice(entry, now)):
                    entry.told = True
                    yield notice

    def _recheck_quotas(self) -> None:
        """An autoscaler should see a team's demand as soon as its quota has room."""
        for line in list(islice(self._over_quota, _LOOKS_A_SLICE)):
            del self._over_quota[line]
            if line.jobs and self._queue.evaluation.quota_cost.stops(line.jobs[0].pods):
                self._over_quota[line] = None
            else:
                self._queue.retell(p.uid for job in line.jobs[:_LOOKS_A_SLICE] for p in job.pods)

    def _look_after(self, pause_s: float, now: float, entry: Entry) -> None:
        entry.look = next(self._numbers)
        heapq.heappush(self._looks, (now + pause_s, entry.look, pause_s, entry))

    def _notice(self, entry: Entry, now: float) -> Tell | None:
        pod, queue = entry.pod, self._queue
        readiness, job = queue.readiness_of(pod), queue.job_of(pod)
        claims = pod.uid in self._view.ledger.claims
        if not claims and self._view.ledger.get(pod.uid):
            return None
        if self._may_be_uncounted(pod, now):
            queue.due[pod.uid] = now
            return None
        stop = Refusal.PREEMPTING if claims else readiness and readiness.refusal
        stop = stop or queue.evaluation.quota_cost.stops(job.pods)
        if stop in QUOTA_REFUSALS and (line := queue.lines.get(job.shape)):
            self._over_quota[line] = None
        if reason := stop or (readiness and Refusal.GANG_ROOM):
            counts = {reason.value: max(1, len(queue.reach(pod)))}
        else:
            counts = self._refusals(pod, now)
        queue.told(pod, counts)
        curable = nearest(counts) or next((r for r in reversed(BESIDE_CARDS) if r in counts), None)
        message = IN_QUEUE + (curable or max(counts, key=counts.__getitem__))
        # An autoscaler adds a node only for a pod that is marked Unschedulable.
        mark = "SchedulingGated" if stop else "Unschedulable"
        notice = Tell(pod.uid, pod.key, pod.resource_version, mark, message)
        return notice if message != pod.message else None

    def _may_be_uncounted(self, pod: GpuPod, now: float) -> bool:
        """No node will ever do by our count, but kube-scheduler may ignore one of its resources."""
        line = self._queue.lines.get(self._queue.job_of(pod).shape)
        if not (line and any("/" in name for name, _ in pod.host.others)):
            return False
        self._queue.evaluation.index.catch_up()
        return not self._allocator.ranking.finder.possible(line, self._view.wall_s(now))

    def _refusals(self, pod: GpuPod, now: float) -> dict[str, int]:
        """How many nodes give each reason."""
        evaluation, job = self._queue.evaluation, self._queue.job_of(pod)
        if (counts := self._by_shape.get(job.shape or pod.uid)) is None:
            evaluation.index.catch_up()
            held = self._allocator.ranking.against(job, now)
            ranks = Counter(evaluation.judge(pod, self._queue.reach(pod), held).tolist())
            counts = {
                (Refusal.QUEUED if rank == FITS else REFUSALS[rank]).value: nodes
                for rank, nodes in ranks.items()
            }
            self._by_shape[job.shape or pod.uid] = counts
        return counts or {Refusal.NO_AGENT.value: 1}
