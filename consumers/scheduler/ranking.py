"""The queue's order and its earmarks as they stand, which are kept until something changes."""

from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import NamedTuple

from consumers.placement.evaluation import Earmarked, no_earmarks
from consumers.scheduler.earmark_finder import EarmarkFinder
from consumers.scheduler.earmarks import Earmark, Earmarks
from consumers.scheduler.gang_plans import GangPlans
from consumers.scheduler.lines import Band, Job, Line
from consumers.scheduler.order import Order, last_of
from consumers.scheduler.queue import Queue
from consumers.state.quotas import Account, total
from consumers.state.refusals import Refusal
from consumers.state.view import View
from pipeline.quotas import Amounts

FRESH_FOR_S = 1.0


class _Current(NamedTuple):
    version: int
    since: float
    order: Order
    earmarks: Earmarks


class Ranking:
    def __init__(self, view: View, queue: Queue, plans: GangPlans, reserve_after_s: float) -> None:
        self._view = view
        self._queue = queue
        self._plans = plans
        self._reserve_after_s = reserve_after_s
        self._quota_cost = queue.evaluation.quota_cost
        self.finder = EarmarkFinder(view, queue)
        self.owners: list[Job] = []
        """The jobs for which quota is spoken for."""
        self._current: _Current | None = None

    def outdate(self) -> None:
        self._current = None

    def order(self, now: float) -> Order:
        return self._at(now).order

    def earmarks(self, now: float) -> Earmarks:
        return self._at(now).earmarks

    def against(self, job: Job, now: float) -> Callable[[], Earmarked]:
        """A lazy map of the room that is earmarked for jobs ahead of this one."""
        if not self._queue.lines:
            return no_earmarks

        def work_out() -> Earmarked:
            # What it was given, or has evicted others for, is not taken away again.
            own = filter(None, (self._view.ledger.get(pod.uid) for pod in job.pods))
            mine = {charge.node for charge in own}
            return {n: c for n, c in self.earmarks(now).against(job).items() if n not in mine}

        return cache(work_out)

    def binding(self, now: float, job: Job | None = None) -> list[Earmark]:
        """Those that bind this job; or else those that bind the least important pod there is."""
        self._queue.evaluation.index.catch_up()
        if job:
            found = self.earmarks(now).binding(self.order(now).key(job))
            return [earmark for earmark in found if earmark.job.name != job.name]
        waiting = (band.priority for band in self._queue.lines.bands)
        lowest = min((*waiting, *self._view.ledger.priorities), default=0)
        return self.earmarks(now).binding(last_of(lowest))

    def all_earmarks(self, now: float) -> list[Earmark]:
        """With those that bind only priorities which no pod has yet."""
        self._queue.evaluation.index.catch_up()
        return self.earmarks(now).binding(last_of(-(2**31)))

    def guaranteed(self, job: Job) -> bool:
        return self._quota_cost.guaranteed(job.pods)

    def _at(self, now: float) -> _Current:
        queue, current = self._queue, self._current
        if current and current.version == queue.version and now - current.since < FRESH_FOR_S:
            return current
        wall_s = self._view.wall_s(now)
        possible = partial(self.finder.possible, wall_s=wall_s)
        if self._view.quotas.objects:
            self._speak_for_owners(possible)

        def able(line: Line) -> bool:
            stopped = line.band.payer and self._quota_cost.stops(line.jobs[0].pods)
            return not stopped and possible(line)

        order = Order(
            queue.lines, wall_s, self._reserve_after_s, able, self.guaranteed, self._may_be_owed
        )
        may_earmark = partial(self._may_earmark, now)
        earmarks = Earmarks(self.finder, queue.lines, order, wall_s, may_earmark)
        self._current = _Current(queue.version, now, order, earmarks)
        return self._current

    def _may_be_owed(self, band: Band) -> bool:
        """Whether any of its jobs could be within a guarantee."""
        team = self._view.quotas.teams.get(band.payer or "")
        return bool(team and (band.only or max(team.unused().values(), default=0) > 0))

    def _speak_for_owners(self, possible: Callable[[Line], bool]) -> None:
        """What a team's first job within its guarantee waits for is no longer lent."""
        quotas, firsts = self._view.quotas, dict[Account, list[Job]]()
        quotas.spoken_for = {}
        for band, lines in self._queue.lines.bands.items():
            if self._may_be_owed(band) and (job := self._first_owed(lines, possible)):
                firsts.setdefault(quotas.teams[job.pods[0].namespace], []).append(job)
        self.owners = [min(jobs, key=lambda j: (-j.priority, j.age)) for jobs in firsts.values()]
        quotas.spoken_for = total(map(self._owed_to, self.owners))

    def _owed_to(self, job: Job) -> Amounts:
        """A guarantee of memory gives no right to the compute that other teams lend."""
        units = self._view.quotas.teams[job.pods[0].namespace].min
        return {u: n for u, n in self._quota_cost.least(job.pods).items() if u in units}

    def _first_owed(self, lines: Iterable[Line], possible: Callable[[Line], bool]) -> Job | None:
        for line in lines:
            job = line.jobs[0]
            if (
                self.guaranteed(job)
                # Also while the pool has enough, or a borrower would get a turn and be refused.
                and self._quota_cost.stops(job.pods) in (None, Refusal.NOTHING_TO_BORROW)
                and job.pods[0].uid not in self._view.ledger.claims
                and possible(line)
            ):
                return job
        return None

    def _may_earmark(self, now: float, job: Job) -> bool:
        return not (job.pods[0].uid in self._view.ledger.claims or self._plans.paused(job, now))
