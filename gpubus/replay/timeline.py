"""Plays a job trace through time: jobs come, wait, run, are perhaps evicted, and end."""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from math import ceil, inf
from typing import NamedTuple

from consumers.scheduler.eviction.lending import PATIENCE
from consumers.scheduler.order import PROMOTE_AFTER_S
from consumers.state.pods import GpuPod
from gpubus.inputs.jobs import TraceJob
from gpubus.replay.cluster import Cluster, Placement

_RETRY_S = 60
"""A job that has found no victims may let so long pass before it looks again."""


class Checkpoints(NamedTuple):
    """A job saves its work after every `every_s` of it, and takes `restart_s` to load it again."""

    every_s: int
    restart_s: int = 0


@dataclass(slots=True)
class JobRun:
    """One stay of a job's pods on their nodes."""

    placements: Sequence[Placement]
    start_s: float
    working_from_s: float
    end_s: float
    kept_s: float
    """The work that counts. Of an evicted run, that is what it had saved."""


@dataclass(slots=True, eq=False)
class History:
    job: TraceJob
    runs: list[JobRun] = field(default_factory=list)
    uids: Sequence[str] = ()
    """Of its latest pods."""
    guaranteed: bool = False
    """When it came it was within its team's guarantee, with all else that the team had asked."""
    ended: bool = False
    reason: str = ""
    """Why it still waited when nothing else was left to happen."""


Controller = Callable[["Timeline"], bool]
"""Acts once all that fits has started, as by `Timeline.evict`. Says whether it did anything."""


@dataclass(eq=False)
class Timeline:
    cluster: Cluster
    jobs: Sequence[TraceJob]
    """In the order of their times."""
    checkpoints: Checkpoints | None = None
    controllers: Sequence[Controller] = ()

    def __post_init__(self) -> None:
        self.histories = [History(job) for job in self.jobs]
        self.by_uid: dict[str, History] = {}
        """Of the pods that wait or run."""
        self._numbers = count()
        self._ends: list[tuple[float, int, History, JobRun]] = []
        self._alarms: list[tuple[float, str]] = []
        self._openings: list[float] = []
        """When time alone changes who may be evicted, or what a team may have."""
        self._window_s = inf
        self._gathered: dict[History, list[Placement]] = {}

    @property
    def now(self) -> float:
        return self.cluster.view.now

    def play(self, advance: Callable[[], None] = lambda: None) -> list[History]:
        """Until nothing is left to happen. `advance` is called for each job that ends."""
        coming = self.histories[::-1]
        while (now := min(coming[-1].job.submit_s if coming else inf, self._next_s())) < inf:
            self.cluster.advance(now)
            while self._ends and self._ends[0][0] <= now:
                _, _, history, run = heapq.heappop(self._ends)
                if run.placements[0].uid in self.by_uid:  # Unless it was evicted.
                    self._clear(run)
                    history.ended = True
                    advance()
            while coming and coming[-1].job.submit_s <= now:
                self._submit(coming.pop())
            self._settle()
            while any(controller(self) for controller in self.controllers):
                self._settle()
        for uid, history in self.by_uid.items():
            history.reason = self.cluster.reason(uid)
        return self.histories

    def evict(self, uid: str) -> None:
        """Stop the job of a running pod, as a whole. New pods wait to do what it had not saved."""
        history = self.by_uid.get(uid)
        if history is None:  # It has gone with a sibling.
            return
        run, saving = history.runs[-1], self.checkpoints
        worked_s = max(0, self.now - run.working_from_s)
        run.end_s, run.kept_s = self.now, worked_s - worked_s % saving.every_s if saving else 0
        victims = [self.cluster.view.pods[each.uid] for each in run.placements]
        self._clear(run)
        self._submit(history, victims)

    def wake(self, at_s: float, uid: str) -> None:
        """Look at the cluster again at that time, if this pod still waits."""
        heapq.heappush(self._alarms, (at_s, uid))

    def _next_s(self) -> float:
        alarms, waiting = self._alarms, self.cluster.view.unbound
        while alarms and (alarms[0][0] <= self.now or alarms[0][1] not in waiting):
            heapq.heappop(alarms)
        if self._window_s != (window_s := self.cluster.view.quotas.next_window_s):
            self._window_s = window_s
            self._open_at(window_s)
        while self._openings and self._openings[0] <= self.now:
            heapq.heappop(self._openings)
        return min(
            alarms[0][0] if alarms else inf,
            self._ends[0][0] if self._ends else inf,
            self._openings[0] if self._openings and waiting else inf,
        )

    def _open_at(self, at_s: float) -> None:
        for each in (at_s, at_s + _RETRY_S) if at_s < inf else ():
            heapq.heappush(self._openings, ceil(each))

    def _submit(self, history: History, replaces: Sequence[GpuPod] = ()) -> None:
        job = history.job
        name = f"{next(self._numbers):08}"
        uids = self.cluster.submit(name, job.team, job.template, job.pods, job.user, replaces)
        history.uids = uids
        self.by_uid |= dict.fromkeys(uids, history)
        # Its place in the order changes then, which may let it into room that is held for others.
        for since in {self.now, *(pod.waits_since for pod in replaces)}:
            self.wake(since + ceil(self.cluster.settings.reserve_after_s), uids[0])
            if job.gpus > 1 or job.pods > 1:
                self.wake(since + PROMOTE_AFTER_S, uids[0])
        if self.cluster.view.quotas.objects:  # It may then evict older pods for its share.
            self.wake(self.now + PATIENCE * ceil(self.cluster.settings.reserve_after_s), uids[0])

    def _settle(self) -> None:
        """Victims stop at once."""
        while True:
            for placement in self.cluster.settle():
                history = self.by_uid[placement.uid]
                self._gathered.setdefault(history, []).append(placement)
                if len(self._gathered[history]) == history.job.pods:
                    self._begin(history, sorted(self._gathered.pop(history)))
            evicted, self.cluster.evicted = self.cluster.evicted, []
            if not evicted:
                return
            for each in evicted:
                self.evict(each.uid)

    def _begin(self, history: History, placements: list[Placement]) -> None:
        left_s = history.job.duration_s - sum(run.kept_s for run in history.runs)
        restart_s = self.checkpoints.restart_s if self.checkpoints and history.runs else 0
        from_s = self.now + restart_s
        history.runs.append(run := JobRun(placements, self.now, from_s, from_s + left_s, left_s))
        heapq.heappush(self._ends, (run.end_s, next(self._numbers), history, run))
        view = self.cluster.view
        if view.quotas.objects and (pod := view.pods.get(placements[0].uid)):
            path = [each.quota for each in view.quotas.team(pod.payer).path]
            for least_s in {s for q in path for s in (q.reclaim_after_s, q.preempt_after_s)}:
                if least_s and self.now + least_s < run.end_s:
                    self._open_at(self.now + least_s)

    def _clear(self, run: JobRun) -> None:
        for placement in run.placements:
            self.cluster.remove(placement)
            del self.by_uid[placement.uid]
