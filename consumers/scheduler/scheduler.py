"""The one scheduler. The server, replay, the benchmarks and the tests all run this step.

It does no I/O and reads no clock. A step takes the view and the time, and returns actions.
kube-scheduler's calls about single pods are answered by `placer`, from the same state.
"""

import copy
import sys
from collections import deque
from dataclasses import dataclass

from consumers.placement.evaluation import Evaluation
from consumers.placement.guarded import Guarded
from consumers.placement.policy import Policy
from consumers.placement.priced.mix import WINDOW, sampled, sizable
from consumers.placement.replicas import Replicas
from consumers.placement.trial import Work
from consumers.scheduler.actions import Action, Evict
from consumers.scheduler.allocator import Allocator
from consumers.scheduler.edits import Edits
from consumers.scheduler.eviction.moves import MOVES_AN_HOUR
from consumers.scheduler.eviction.partial_gangs import PartialGangs
from consumers.scheduler.eviction.preemptor import Preemptor
from consumers.scheduler.gang_plans import GangPlans
from consumers.scheduler.gate import GATE_OVER, Gate, Notices
from consumers.scheduler.order import RESERVE_AFTER_S
from consumers.scheduler.placer import Placer
from consumers.scheduler.plain_pods import PlainPods
from consumers.scheduler.queue import Queue
from consumers.scheduler.ranking import Ranking
from consumers.scheduler.shortlist import Shortlist
from consumers.scheduler.verdicts import SCORED_NODES
from consumers.state.pods import Arrival
from consumers.state.view import View
from consumers.state.what_if import WhatIf

_NODES_A_SLICE = 16


@dataclass(frozen=True, kw_only=True)
class SchedulerSettings:
    shortlist_over: int = 0
    """If more nodes than this fit, filter may pass only the best. 0 is never."""
    shortlist_size: int = SCORED_NODES
    gate_over: int = GATE_OVER
    """Once so many pods wait, new ones wait behind the gate. 0 is never."""
    reserve_after_s: float = RESERVE_AFTER_S
    moves_per_hour: int = MOVES_AN_HOUR


class Scheduler:
    def __init__(self, view: View, policy: Policy, settings: SchedulerSettings) -> None:
        self.view = view
        self._settings, self._given_policy = settings, policy
        self._policy = Guarded(policy)
        reader = view.reader()
        self.evaluation = Evaluation(
            view, reader, self._policy, view.quotas, Replicas.following(view)
        )
        self.queue = Queue(view, reader, self.evaluation)
        self.plans = GangPlans(view, self.queue)
        self.ranking = Ranking(view, self.queue, self.plans, settings.reserve_after_s)
        self.allocator = Allocator(view, reader, self.queue, self.plans, self.ranking)
        self.preemptor = Preemptor(view, self.allocator, settings.moves_per_hour)
        shortlist = Shortlist(settings.shortlist_over, settings.shortlist_size)
        self.placer = Placer(view, self.allocator, shortlist, self.preemptor.restore_claims)
        self.plain_pods = PlainPods(view, self.queue)
        self._partial_gangs = PartialGangs(view, self.queue)
        self.gate = Gate(view, self.evaluation, settings.gate_over)
        self._edits = Edits(view, self.queue, Notices(view, self.allocator), shortlist)
        self.busy = False
        """The last step has left work undone, so the next one should follow at once."""
        self.studied: deque[Arrival] = deque(maxlen=WINDOW)
        """The last pods that the policy has learnt from, so that a plan's can learn the same."""

    def step(self, now: float) -> list[Action]:
        """One short slice of the leader's work."""
        self.busy = False
        if not self.view.ready:
            return []
        actions: list[Action] = []

        # 1. Take up the claims of the last leader, and end those on which nothing moves.
        self.preemptor.restore_claims()
        self.preemptor.follow_claims(now)

        # 2. Let the pods that the watch has shown join the queue, and give free room to the
        #    jobs that are next. A job that does not fit may earmark room from those behind it.
        self.busy = self.allocator.allocate(now)

        # 3. Once all free room is given out, look for victims for the jobs that may evict.
        if not self.busy:
            actions += self.preemptor.make_room(now)
            self.busy = self.preemptor.searching

        # 4. Evict the gangs that were left partial, by a bind or by an eviction.
        actions += self._partial_gangs.evictions(now)

        # 5. Send the pods that have their room back to kube-scheduler, which has the last word.
        #    Those that stay behind the gate are told why.
        actions += self._edits.take(now)
        return actions

    def done(self, action: Action, now: float, *, failed: bool = False) -> None:
        """An action has been carried out, or the API server has refused it or not answered."""
        if isinstance(action, Evict):
            self.preemptor.done(action, now, failed=failed)
        else:
            self._edits.done(action, now, failed=failed)

    def abandon(self, now: float) -> None:
        """Whoever performed the actions has stopped, so those without an answer have failed."""
        actions: list[Action] = [*self.preemptor.unanswered(), *self._edits.unanswered()]
        for action in actions:
            self.done(action, now, failed=True)

    def tend(self) -> bool:
        """One slice of the upkeep that a standby does too. Says whether there is more to do."""
        view, index = self.view, self.evaluation.index
        if not view.ready:
            return False
        if index.catch_up(_NODES_A_SLICE):
            return True
        self.allocator.sync(view.now)
        finder = self.ranking.finder
        if self.queue.lines and finder.catch_up(view.wall_s(view.now), 8 * _NODES_A_SLICE):
            return True
        arrivals = sizable(view.arrivals.take(sys.maxsize))
        self.studied += sampled(arrivals)
        return self._policy.study(arrivals, index)

    def fork(self) -> Work[tuple[WhatIf, "Scheduler"]]:
        """A copy of the view, and a scheduler for it that knows what this one has learnt.

        They share nothing that changes, so a thread may use them. Do not let that one `tend`.
        """
        view = yield from WhatIf.of(self.view)
        with self.view.followed() as since:
            yield
            other = Scheduler(view, copy.copy(self._given_policy), self._settings)
            yield
            other.evaluation.index.start_from(self.evaluation.index, since.nodes)
        yield from other.queue.start_from(self.queue)
        other.ranking.oldest = dict(self.ranking.oldest)
        other.preemptor.start_from(self.preemptor)
        return view, other

    def discard(self) -> None:
        """Break the cycles of a fork, as a server seldom collects garbage."""
        queue, evaluation = self.queue, self.evaluation
        lists = queue.lines, queue.demand, queue.shares, self.ranking.finder, evaluation.index
        for part in (*lists, evaluation, queue, self.ranking, self.allocator, self.preemptor, self):
            vars(part).clear()

    def stand_by(self) -> None:
        """Another server promises room from now on, so holds, claims and refusals go stale."""
        self.preemptor.stand_by()
        for plan in list(self.plans.plans.values()):
            self.plans.abort(plan, "gpubus is changing its leader")
        for charge in list(self.view.ledger.tentative.values()):
            self.view.release(charge.uid, charge.stage)
        self.queue.forget_attempts()

    def take_over(self) -> None:
        """Go on from another server, as after a restart."""
        self.preemptor.take_over()
        self._partial_gangs = PartialGangs(self.view, self.queue)
