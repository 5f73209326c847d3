"""The queue's order and its earmarks as they stand, which are kept until something changes."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import NamedTuple

from consumers.placement.evaluation import Earmarked, no_earmarks
from consumers.scheduler.earmark_finder import EarmarkFinder
from consumers.scheduler.earmarks import Earmark, Earmarks
from consumers.scheduler.gang_plans import GangPlans
from consumers.scheduler.lines import Job, Line
from consumers.scheduler.order import Oldest, Order, last_of
from consumers.scheduler.queue import Queue
from consumers.scheduler.shares import Tier
from consumers.state.cards import model_of, total
from consumers.state.ledger import Charge
from consumers.state.teams import Account
from consumers.state.view import View
from pipeline.quotas import CARDS, Amounts

FRESH_FOR_S = 1.0


class _Current(NamedTuple):
    version: object
    since: float
    order: Order
    earmarks: Earmarks


class Ranking:
    def __init__(self, view: View, queue: Queue, plans: GangPlans, reserve_after_s: float) -> None:
        self._view = view
        self._queue = queue
        self._plans = plans
        self.reserve_after_s = reserve_after_s
        self._quota_cost = queue.evaluation.quota_cost
        self.finder = EarmarkFinder(view, queue)
        queue.demand.possible = self._possible
        self.owners: list[Job] = []
        """The jobs for which quota is spoken for."""
        self._current: _Current | None = None
        self.oldest: Oldest = {}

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
            held: dict[str, list[Charge]] = {}
            for charge in self._held_from(job, now):
                if charge.node not in mine:
                    held.setdefault(charge.node, []).append(charge)
            return held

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

    def _possible(self, job: Job) -> bool:
        self._queue.evaluation.index.catch_up()
        return self.finder.possible(self._queue.lines[job.shape], self._view.wall_s(self._view.now))

    def _held_from(self, job: Job, now: float) -> Iterator[Charge]:
        """A guarantee of T4s puts a job first for T4s. For other cards it has its lesser place."""
        earmarks, key, shares = self.earmarks(now), self.order(now).key(job), self._queue.shares
        ahead = earmarks.binding(key)
        yield from (c for each in ahead if each.job.name != job.name for c in each.charges)
        if key[0] is not Tier.GUARANTEED or len(scope := self._quota_cost.scope(job.pods)) < 2:
            return
        left = shares.standing(job).left
        if lent := {unit for unit in scope if left.get(unit) == 0}:
            for each in earmarks.binding((shares.beyond_guarantee(job).tier, *key[1:])):
                if each.job.name != job.name and not each.binds(key):
                    yield from (c for c in each.charges if lent & self._view.quotas.cost(c).keys())

    def _at(self, now: float) -> _Current:
        queue, current, quotas = self._queue, self._current, self._view.quotas
        version = queue.version, queue.shares.moment
        if current and current.version == version and now - current.since < FRESH_FOR_S:
            return current
        wall_s = self._view.wall_s(now)
        possible = partial(self.finder.possible, wall_s=wall_s)
        if quotas.objects:
            self._speak_for_owners(possible)

        def able(line: Line) -> bool:
            return not self._quota_cost.stops(line.jobs[0].pods) and possible(line)

        for party in self.oldest.keys() - queue.lines.parties.keys() if self.oldest else ():
            del self.oldest[party]
        order = Order(
            queue.lines, quotas, queue.shares, wall_s, self.reserve_after_s, able, self.oldest
        )
        may_earmark = partial(self._may_earmark, now)
        earmarks = Earmarks(self.finder, queue.lines, order, wall_s, may_earmark)
        self._current = _Current(version, now, order, earmarks)
        return self._current

    def _speak_for_owners(self, possible: Callable[[Line], bool]) -> None:
        """What a team's first job within its guarantee waits for is no longer lent."""
        quotas, firsts = self._view.quotas, dict[Account, list[Job]]()
        quotas.spoken_for = {}
        for band, lines in self._queue.lines.bands.items():
            team = quotas.team(band.party.payer)
            if not (team.guarantee and _shared_bounds(team)):
                continue
            may_be_owed = band.only or any(left > 0 for left in team.unused().values())
            if may_be_owed and (job := self._first_owed(lines, team, possible)):
                firsts.setdefault(team, []).append(job)
        owners = {
            team: min(jobs, key=lambda j: (-j.priority, j.age)) for team, jobs in firsts.items()
        }
        spoken_for: dict[Account | None, Amounts] = {}
        for team, job in owners.items():
            for bound in _shared_bounds(team):
                spoken_for[bound] = total([spoken_for.get(bound, {}), self._owed_to(job, team)])
        self.owners, quotas.spoken_for = list(owners.values()), spoken_for

    def _owed_to(self, job: Job, team: Account) -> Amounts:
        """A guarantee of memory gives no right to the compute that other teams lend."""
        least = self._quota_cost.least(job.pods).items()
        if team.quota.in_tree:
            return {unit: n for unit, n in least if unit == CARDS or model_of(unit)}
        return {unit: n for unit, n in least if unit in team.min}

    def _first_owed(
        self, lines: Iterable[Line], team: Account, possible: Callable[[Line], bool]
    ) -> Job | None:
        for line in lines:
            pods = line.jobs[0].pods
            if self._quota_cost.guaranteed(pods) and pods[0].uid not in self._view.ledger.claims:
                # Also while its relatives leave enough, or one would get a turn and be refused.
                limits = (
                    each.max if each in team.path[:-1] else each.allowance(each.used)
                    for each in self._view.quotas.seat(pods[0].payer).limited
                )
                if all(self._quota_cost.affords(pods, left) for left in limits) and possible(line):
                    return line.jobs[0]
        return None

    def _may_earmark(self, now: float, job: Job) -> bool:
        return not (job.pods[0].uid in self._view.ledger.claims or self._plans.paused(job, now))


def _shared_bounds(team: Account) -> list[Account | None]:
    """Those that other teams can use up: its parents' limits, or under None the pool."""
    return [None] if team.quota.elastic else [parent for parent in team.path[:-1] if parent.max]
