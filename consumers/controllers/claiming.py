"""Where a job may claim room, whether it still needs to, and the claim itself."""

import re
from collections.abc import Callable, Container, Sequence

import numpy as np

from consumers.controllers.evictor import Evictor, Grounds
from consumers.metrics import Metrics
from consumers.placement.domains import Reach
from consumers.placement.evaluation import Held, nothing_held
from consumers.placement.order import Tier
from consumers.placement.placer import Placer
from consumers.placement.preemption.nomination import (
    nominate_all,
    nomination_of,
    takes_held_room,
)
from consumers.placement.preemption.reclaim import Reclaimer, settle
from consumers.placement.preemption.scene import Choice, Scene
from consumers.placement.preemption.victims import Budget, VictimRule
from consumers.placement.queue import Job
from consumers.placement.reclaim import WhenIdle
from consumers.state.ledger import Charge, Stage
from consumers.state.pods import GpuPod, scheduler_says
from consumers.state.view import View
from pipeline.slices import sliced

_CLEARING_CHECKED = 32
_NO_MATTER_OF_ROOM = re.compile(r"node\(s\)|Insufficient (?!cpu|memory)")
"""In the scheduler's message: volumes, host ports, other pods, other resources."""


def takes_heads(rule: VictimRule | None) -> bool:
    """Of a pod without GPUs no load is known, so it never counts as idle."""
    return not isinstance(rule, WhenIdle)


class Claimer:
    """The scheduler's preemption and gpubus's own both claim through one of these."""

    def __init__(self, view: View, placer: Placer, evictor: Evictor, metrics: Metrics) -> None:
        self._view = view
        self._placer = placer
        self._evictor = evictor
        self._metrics = metrics
        self.reclaimer = Reclaimer(view, placer.evaluation.pricing)
        self.vetted: dict[str, list[str]] = {}
        """Nodes that the scheduler would take once their lower pods are gone, by the pod's UID."""

    def candidates(
        self, job: Job, pod: GpuPod, now: float, reach: Reach | None = None
    ) -> list[str]:
        """For one pod only nodes that the scheduler has accepted, so that nobody goes in vain."""
        queue, evaluation = self._placer.queue, self._placer.evaluation
        evaluation.index.catch_up()
        rows = (reach or (queue.reach if len(job.pods) > 1 else queue.last_offer))(pod)
        if (reach or len(job.pods) > 1) and self._refused_elsewhere(pod):
            cpu, memory = pod.host.short_of(*evaluation.index.spare(rows))
            rows = rows[cpu | memory | np.isin(rows, queue.last_offer(pod))]
        names = [*evaluation.names(evaluation.curable(pod, rows)), *self.vetted.get(pod.uid, ())]
        held = self.held(job, now)
        return [name for name in names if name not in held]

    def _refused_elsewhere(self, pod: GpuPod) -> bool:
        """A node that was not offered, though it has the CPU and memory, would not take the pod."""
        unknown = pod.gang and (pod.offered is None or pod.needs_neighbours)
        return not unknown and bool(_NO_MATTER_OF_ROOM.search(scheduler_says(pod)))

    def held(self, job: Job, now: float) -> set[str]:
        """The nodes on which room is held for a higher priority, or for a guarantee."""
        holds = self._placer.dispatcher.holds(now, job)
        if not holds:
            return set()
        rank = self._placer.dispatcher.order(now).key(job)[:2]
        ahead = (h for h in holds if h.job.priority > job.priority or h.key[0] is Tier.GUARANTEED)
        return {c.node for h in ahead if h.key[:2] < rank for c in h.charges}

    async def scene(
        self,
        job: Job,
        nodes: Sequence[str],
        budgets: Sequence[Budget],
        rule: VictimRule | None,
        now: float,
    ) -> Scene:
        immovable, room = self.immovable(job, now), self.reclaimer.bound(job.pods, rule)
        heads = takes_heads(rule)
        scene = Scene(self._view, job.pods, (), budgets, immovable, rule, room, with_heads=heads)
        async for name in sliced(nodes):
            scene.add(name)
        return scene

    def immovable(self, job: Job, now: float) -> frozenset[str]:
        owed = self.reclaimer.protected_claims(job.pods[0].namespace)
        fellows = self._view.gangs.get(gang.gang).bound if (gang := job.pods[0].gang) else ()
        return self._evictor.immovable(now).union(owed, fellows)

    def running(self, uids: Sequence[str]) -> list[Charge]:
        view = self._view
        return [c for uid in uids if uid not in view.stopping and (c := view.ledger.get(uid))]

    def has_room(self, job: Job, now: float) -> bool:
        """It has been given free room, or has left."""
        self._placer.dispatch(now=now)
        view = self._view
        return any(
            pod.uid not in view.unbound
            or view.unbound[pod.uid].terminating
            or ((charge := view.ledger.get(pod.uid)) and charge.stage is not Stage.CLAIMED)
            for pod in job.pods
        )

    def about_to_fit(
        self, job: Job, proposed: Container[str] = (), held: Callable[[], Held] = nothing_held
    ) -> bool:
        """Pods that are stopping anyway make its room on some node, which it then claims.

        On a node that the scheduler has `proposed`, free room alone is known not to be enough.
        """
        view, pod = self._view, job.pods[0]
        clearing = view.clearing_nodes()
        if len(job.pods) > 1 or not clearing or pod.uid not in self._placer.queue.entries:
            return False
        offered = self.candidates(job, pod, view.now)
        names = [name for name in offered if name in clearing][:_CLEARING_CHECKED]
        kept = held()
        names = [name for name in names if not takes_held_room(view, pod, name, kept)]
        immovable = self.immovable(job, view.now)
        search = Scene(view, job.pods, names, immovable=immovable).search(pod)
        for found in filter(None, (search.for_free([name]) for name in names)):
            new = found.leaving or found.node not in proposed
            if new and (choice := settle(view, [(pod, found)], immovable)):
                nominate_all(view, job.name, choice)
                return True
        return False

    def nominate(
        self,
        job: Job,
        choice: Choice,
        home: str | None,
        doomed: Sequence[str] = (),
        rule: VictimRule | None = None,
    ) -> Choice | None:
        """The view has moved on during the search, so its result is checked once more."""
        view = self._view
        if self.has_room(job, view.now):
            return None
        # The scheduler's preemption and ours may both have been searching. The first one stands.
        own = nomination_of(view, job.name)
        if own and own.node != home:
            return None
        nodes, room = {found.node for _, found in choice}, self.reclaimer.bound(job.pods, rule)
        confirmed = Scene(view, job.pods, nodes, room=room).confirm(choice)
        if confirmed := confirmed and settle(view, confirmed, self._evictor.immovable(view.now)):
            nominate_all(view, job.name, confirmed, doomed)
        return confirmed

    def preempted(self, job: Job, node: str) -> Grounds:
        text = f"Evicted to make room on a GPU of {node} for {job.title}"
        return Grounds("Preempted", text, self._metrics.preemptions, "preempted")
