"""A gang on its way: from the plan that holds all of its room, to its commit or its abort."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from consumers.placement.evaluation import Earmarked, Placed
from consumers.placement.index import Ints
from consumers.placement.neighbours import Census
from consumers.placement.trial import place
from consumers.scheduler.lines import Job
from consumers.scheduler.own_room import as_promised, in_own_room
from consumers.scheduler.queue import Queue
from consumers.state.gangs import is_expected
from consumers.state.ledger import Reservation, Stage
from consumers.state.outbox import Outbox
from consumers.state.pods import GpuPod, charge_for
from consumers.state.view import View
from pipeline.kube.constraints import UNCONSTRAINED
from pipeline.membership import MAX_MEMBERS

ASSEMBLE_S = 60.0
"""The longest that members wait for each other."""
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 2.0, 60.0


@dataclass(eq=False)
class GangPlan:
    gang: str
    reservation: Reservation
    nodes: dict[str, str]
    """By UID."""
    awaited: frozenset[str]
    """The others come after the commit: they need a neighbour, or do not exist yet."""
    passed: set[str] = field(default_factory=set)
    sent: set[str] = field(default_factory=set)
    committed: bool = False
    failure: str | None = None


class Abort(NamedTuple):
    gang: str
    pod: str
    """One member, as `namespace/name`, for the event."""
    uid: str
    cause: str


class _Setback(NamedTuple):
    times: int
    cause: str
    until: float
    nodes: frozenset[str]


class GangPlans:
    def __init__(self, view: View, queue: Queue) -> None:
        self._view = view
        self._queue = queue
        self.plans: dict[str, GangPlan] = {}
        self.setbacks: dict[str, _Setback] = {}
        self.aborts: Outbox[Abort] = Outbox(1000)

    def of(self, uid: str) -> GangPlan | None:
        plan = self.plans.get(self._view.gangs.name_of(uid) or "")
        return plan if plan and uid in plan.nodes else None

    def paused(self, job: Job, now: float) -> bool:
        setback = self.setbacks.get(job.name)
        return setback is not None and now < setback.until

    def crowded(self, job: Job) -> bool:
        planned = (len(plan.nodes) for plan in self.plans.values())
        return len(job.pods) > 1 and len(job.pods) + sum(planned) > MAX_MEMBERS

    def seconds_for(self, gang: str) -> float:
        return min(ASSEMBLE_S, max(0, self._view.gangs.get(gang).timeout_s) or ASSEMBLE_S)

    def begin(self, gang: str, placed: Sequence[Placed]) -> None:
        """Its room has just been reserved."""
        nodes = {each.pod.uid: each.node for each in placed}
        census = Census(self._view.residents)
        for uid in nodes:
            census.put(uid, None)
        real = (each for each in placed if not is_expected(each.pod.uid))
        awaited = frozenset(pod.uid for pod, node, _ in real if census.attracted(pod, node))
        reservation = self._view.ledger.reservations[placed[0].pod.uid]
        self.plans[gang] = GangPlan(gang, reservation, nodes, awaited)

    def follow(self, now: float) -> None:
        """Abort the plans that can no longer be carried out."""
        for plan in list(self.plans.values()):
            if not plan.committed and (cause := self._trouble(plan, now)):
                # It is not at fault if real members have come in place of stand-ins.
                gone = [uid for uid in plan.nodes if uid not in self._view.unbound]
                relieved = gone and all(map(is_expected, gone))
                self.abort(plan, cause, pause_from=None if relieved else now)
        self._queue.changed_in_plans.clear()
        for name in [name for name in self.setbacks if name not in self._view.gangs.members]:
            del self.setbacks[name]

    def replan(
        self, plan: GangPlan, pod: GpuPod, offered: Ints, held: Callable[[], Earmarked], now: float
    ) -> None:
        """Its planned node was not offered: move it, then all that have not passed, or abort."""
        view, missed = self._view, plan.nodes[pod.uid]
        if not pod.constraints.order_matters:  # Or it may only have come before its fellows.
            self._queue.decline(pod.uid, missed)
        others = [view.unbound[uid] for uid in plan.nodes if uid not in plan.passed | {pod.uid}]

        def reach(member: GpuPod) -> Ints:
            if member.uid != pod.uid:
                return self._queue.reach(member)
            bounds = self._queue.domains.bounds(pod)
            return offered if bounds is None else np.intersect1d(offered, bounds)

        for pods in [[pod, *others]] if pod.constraints.order_matters else [[pod], [pod, *others]]:
            own = [view.ledger.tentative[each.uid] for each in pods]
            if placed := place(
                self._queue.evaluation, pods, reach, held, own, plan.passed - {pod.uid}
            ):
                for each in placed:
                    view.revise(charge_for(*each, Stage.HELD))
                    plan.nodes[each.pod.uid] = each.node
                return
        if not (others and self._so_far(plan).refusal(pod, missed)):  # It can come after them.
            cause = f"the scheduler offers {pod.name} no node that has room"
            self.abort(plan, cause, pause_from=now)

    def passed(self, plan: GangPlan, pod: GpuPod, now: float) -> None:
        """Under hard spread, this member may have opened its node to an unlike one."""
        plan.passed.add(pod.uid)
        rest = map(self._view.unbound.get, plan.nodes if pod.constraints.spread else ())
        waiting = [each for each in rest if each and each.uid not in plan.passed]
        if len({(each.request, each.host) for each in (pod, *waiting)}) > 1:
            census = self._so_far(plan)
            free = (each for each in waiting if not census.refusal(each, plan.nodes[each.uid]))
            self._queue.due |= {each.uid: now for each in islice(free, 1)}

    def _so_far(self, plan: GangPlan) -> Census:
        """As kube-scheduler sees it, with only the members that have passed."""
        residents = self._view.residents
        census = Census(residents)
        for uid in plan.nodes.keys() & residents.all.keys():
            there = replace(residents.all[uid], node=plan.nodes[uid], bound=True)
            census.put(uid, there if uid in plan.passed else None)
        return census

    def confirm(self, plan: GangPlan) -> list[Placed] | None:
        """The members' cards on their planned nodes, if those still have the room."""
        view, index = self._view, self._queue.evaluation.index
        index.catch_up()
        own = [view.ledger.tentative[uid] for uid in plan.nodes]
        # kube-scheduler has just checked their constraints, in an order of its own.
        pods = [replace(view.unbound[uid], constraints=UNCONSTRAINED) for uid in plan.nodes]
        evaluation = self._queue.evaluation
        placed = place(evaluation, pods, lambda p: index.rows_of([plan.nodes[p.uid]]), gone=own)
        if placed:
            return as_promised(view, evaluation, placed, own)
        return in_own_room(view, evaluation, pods, own)

    def abort(self, plan: GangPlan, cause: str, *, pause_from: float | None = None) -> None:
        """Release the gang's room. If the gang is at fault, delay its next try from that time."""
        if self.plans.get(plan.gang) is not plan:
            return
        plan.failure = cause
        self._end(plan)
        for uid in plan.nodes:
            self._view.release(uid, Stage.HELD)
        if pause_from is not None:
            count = self.setbacks[plan.gang].times + 1 if plan.gang in self.setbacks else 1
            pause_s = min(_LONGEST_PAUSE_S, _FIRST_PAUSE_S * 2 ** min(count - 1, 10))
            self.setbacks[plan.gang] = _Setback(
                count, cause, pause_from + pause_s, frozenset(plan.nodes.values())
            )
            if pod := next(filter(None, map(self._view.pods.get, plan.nodes)), None):
                self.aborts.put(Abort(plan.gang, pod.key, pod.uid, cause))

    def finish(self, plan: GangPlan) -> None:
        """Its Bindings have been sent. From here on the plan that they carry is what counts."""
        self.setbacks.pop(plan.gang, None)
        self._end(plan)

    def _end(self, plan: GangPlan) -> None:
        if self.plans.get(plan.gang) is plan:
            del self.plans[plan.gang]
            self._queue.regroup(plan.gang)

    def _trouble(self, plan: GangPlan, now: float) -> str | None:
        view, entries = self._view, self._queue.entries
        if view.ledger.reservations.get(next(iter(plan.nodes))) is not plan.reservation:
            if now < (plan.reservation.until or 0):
                pods = map(view.unbound.get, plan.nodes)
                whole = all(pod and not pod.terminating for pod in pods)
                return (
                    "a pod of higher priority needs its room" if whole else "a member was deleted"
                )
            self._let_down(plan, plan.awaited - plan.passed)
            late = sorted(view.pods[u].name for u in plan.awaited - plan.passed if u in view.pods)
            return f"{late[0]} did not come in time" if late else "its members did not come in time"
        # After an offer of other nodes, the filter call moves the member to one of them instead.
        refused = [
            uid
            for uid in (self._queue.changed_in_plans & plan.awaited) - plan.passed
            if (entry := entries.get(uid))
            and not entry.offered
            and self._queue.offers.refuses(entry, plan.nodes[uid])
        ]
        if not refused:
            return None
        self._let_down(plan, refused)
        entry = min((entries[uid] for uid in refused), key=lambda entry: entry.pod.name)
        return f"the scheduler refused {entry.pod.name}: {entry.message}"

    def _let_down(self, plan: GangPlan, refused: Collection[str]) -> None:
        """Like members could trade places, so none of those that have not passed gets these."""
        nodes = sorted({plan.nodes[uid] for uid in refused})
        for uid in plan.awaited - plan.passed:
            self._queue.let_down(uid, *nodes)
