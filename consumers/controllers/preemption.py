"""Preempts for GPU room, which kube-scheduler cannot see: claim it, evict, then requeue."""

import asyncio
import contextlib
import logging
import math
import re
import time
from collections.abc import Awaitable, Callable, Container, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import islice
from typing import NamedTuple

import numpy as np

from consumers.controllers._nominees import Nominees
from consumers.controllers.evictor import Evictor, Grounds
from consumers.controllers.pdbs import read_budgets
from consumers.controllers.requeue import Requeuer
from consumers.metrics import Metrics
from consumers.placement.domains import Reach, needs_domain
from consumers.placement.evaluation import Held, nothing_held
from consumers.placement.order import Tier
from consumers.placement.preemption.nomination import (
    nominate_all,
    nomination_of,
    outranks_someone,
    remaining_victims,
    takes_held_room,
)
from consumers.placement.preemption.reclaim import Reclaim, Reclaimer, settle
from consumers.placement.preemption.scene import Choice, Scene
from consumers.placement.preemption.victims import Budget, VictimRule, over_budget
from consumers.placement.queue import Job
from consumers.placement.reclaim import WhenIdle
from consumers.state.ledger import Charge, Stage
from consumers.state.pods import GpuPod, scheduler_says
from consumers.state.view import View
from pipeline.assignment import CLAIM_ANNOTATION
from pipeline.kube.client import ApiError, KubeClient
from pipeline.kube.pods import annotate
from pipeline.slices import sliced
from pipeline.tasks import Outage

log = logging.getLogger(__name__)

_PERIOD_S = 0.1
_RETRY_S, _LONGEST_RETRY_S = 2.0, 60.0
"""A budget can open, or a victim start, with no event that makes the scheduler ask again."""
_CLEARING_CHECKED, _DOMAINS_TRIED = 32, 8
_NO_MATTER_OF_ROOM = re.compile(r"node\(s\)|Insufficient (?!cpu|memory)")
"""In the scheduler's message: volumes, host ports, other pods, other resources."""


def _at_once(job: Job, victims: Sequence[str]) -> AbstractContextManager[bool]:
    return contextlib.nullcontext(True)


def _takes_heads(rule: VictimRule | None) -> bool:
    """Of a pod without GPUs no load is known, so it never counts as idle."""
    return not isinstance(rule, WhenIdle)


class Cause(NamedTuple):
    """A reason to make room for a waiting job."""

    rule_for: Callable[[Job], VictimRule | None]
    """Whom this job may evict, if anyone. It is asked for every line, so it has to be cheap."""
    grounds: Callable[[Job, str], Grounds]
    """Given the job and its node."""
    widely: bool = False
    """It also looks at nodes that the scheduler left out for their CPU or memory."""
    search: Callable[[Job, Mapping[str, Sequence[str]], float], Awaitable[Choice | None]] | None = (
        None
    )
    """In place of the search for the cheapest victims. It is given each pod's nodes, by UID."""
    evicting: Callable[[Job, Sequence[str]], AbstractContextManager[bool]] = _at_once
    """Around the evictions, once the room is claimed. It says whether they may begin."""


class _Retry(NamedTuple):
    due_at: float = -math.inf
    pause_s: float = _RETRY_S


class Preemptor:
    def __init__(
        self,
        view: View,
        client: KubeClient,
        nudger: Requeuer,
        metrics: Metrics,
        evictor: Evictor | None = None,
    ) -> None:
        self._view = view
        self._client = client
        self._placer = nudger.placer
        self._metrics = metrics
        self._evictor = evictor or Evictor(view, client)
        self._nominees = Nominees(view, client, nudger, self._evictor)
        self._reclaimer = Reclaimer(view, self._placer.evaluation.pricing)
        self.causes = [
            Cause(lambda job: self._reclaimer.rule(job.pods), self._reclaimed),
            Cause(self._by_priority, self._preempted),
        ]
        """They are tried in turn."""
        self._retries: dict[str, _Retry] = {}
        """By the first job of each line: those behind it would find the same."""
        self._vetted: dict[str, list[str]] = {}
        """Nodes that the scheduler would take once their lower pods are gone, by the pod's UID."""
        self._outage = Outage(log, "preempting")

    def refused(self, pod: GpuPod, refused: Mapping[str, str], *, now: float) -> None:
        """Nothing needs to be noted: the queue has each pod's last refusal."""

    async def vet(
        self, pod: GpuPod, victims: Mapping[str, Sequence[str]], broken: Sequence[str] = ()
    ) -> dict[str, list[str]]:
        """The scheduler is about to evict for CPU or memory, on one of these nodes, best first.

        Keep the node where that leaves a GPU too, or does with the fewest further victims. It
        deletes them without asking their budgets, and says that it would on the `broken` nodes.
        """
        view = self._view
        try:
            budgets = await read_budgets(self._client, timeout_s=2)
        except ApiError as error:
            self._outage.failed(str(error))
            return {}
        if not view.ready or self._has_room(job := Job(pod.uid, (pod,)), now := time.monotonic()):
            return {}
        if pod.replaces == "idle":  # The scheduler does not know that it may evict nobody.
            return {}
        if self._placer.queue.muster_of(pod):  # A gang preempts as a whole, or not at all.
            return {}
        own, held = nomination_of(view, pod.uid), self._held(self._placer.queue.job_of(pod), now)
        if own and remaining_victims(view, own):
            return {}
        victims = {
            node: uids
            for node, uids in victims.items()
            if node not in held and (own is None or node == own.node)
        }
        self._vetted[pod.uid] = list(victims)
        rule = self._reclaimer.by_priority([pod], pod.priority) if view.quotas.teams else None
        allowed = {
            node: uids
            async for node, uids in sliced(victims.items())
            if not self._protected(uids, budgets, broken=node in broken)
            and (rule is None or rule.allows(self._running(uids)))
        }
        scene = await self._scene(job, list(allowed), budgets, rule, now)
        found = await asyncio.to_thread(scene.search(pod).beside, allowed)
        if found is None or self._about_to_fit(job, victims):
            return {}
        doomed = [*allowed[found.node], *(charge.uid for charge in found.evicted)]
        if rule and not rule.allows(self._running(doomed)):
            return {}
        try:
            await self._evictor.check(doomed, now=now)
        except ApiError:
            return {}
        if not self._nominate(job, [(pod, found)], own.node if own else None, allowed[found.node]):
            return {}
        with contextlib.suppress(ApiError):  # Without it, only a restart would lose the claim.
            await annotate(self._client, pod.key, pod.uid, {CLAIM_ANNOTATION: found.node})
        # A budget hears of the scheduler's deletions late, so two preemptors could both spend it.
        guarded = [uid for uid in doomed if self._guarded(uid, budgets)]
        grounds = self._preempted(job, found.node)
        try:
            await self._evictor.evict(guarded, grounds, now=now)
        except ApiError:
            if own is None:
                view.release(pod.uid, Stage.CLAIMED)
            return {}
        self._evictor.leave_to_scheduler(doomed, grounds)
        return {found.node: doomed}

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_PERIOD_S)
            if self._view.ready:
                await self.step(time.monotonic())

    async def step(self, now: float) -> None:
        self._evictor.record_deletions()
        await self._nominees.follow(now)
        if self._placer.dispatch(now=now):
            return
        queue = self._placer.queue
        heads = {line.jobs[0].name: line.jobs[0] for line in queue.lines.values()}
        self._retries = {name: retry for name, retry in self._retries.items() if name in heads}
        self._vetted = {uid: n for uid, n in self._vetted.items() if uid in self._view.unbound}
        due = [
            job
            async for job in sliced(heads.values())
            if self._retries.get(job.name, _Retry()).due_at <= now
            and any(cause.rule_for(job) for cause in self.causes)
        ]
        async for job in sliced(
            sorted(due, key=self._placer.dispatcher.order(now).key) if due else ()
        ):
            pause_s = self._retries.get(job.name, _Retry()).pause_s
            self._retries[job.name] = _Retry(now + pause_s, min(2 * pause_s, _LONGEST_RETRY_S))
            try:
                if await self._preempt(job, now):
                    self._outage.over()
                    return  # The next in its line may be ahead of the rest.
            except ApiError as error:
                self._outage.failed(f"for {job.pods[0].key}: {error}")

    def _by_priority(self, job: Job) -> VictimRule | None:
        able = all(outranks_someone(self._view, pod) for pod in job.pods)
        return self._reclaimer.by_priority(job.pods, job.priority) if able else None

    def _running(self, uids: Sequence[str]) -> list[Charge]:
        view = self._view
        return [c for uid in uids if uid not in view.stopping and (c := view.ledger.get(uid))]

    def _reclaimed(self, job: Job, node: str) -> Grounds:
        text = f"Evicted as its team had borrowed GPU quota that is owed to {job.title}"
        return Grounds("Reclaimed", text, self._metrics.reclaims, "preempted")

    def _preempted(self, job: Job, node: str) -> Grounds:
        text = f"Evicted to make room on a GPU of {node} for {job.title}"
        return Grounds("Preempted", text, self._metrics.preemptions, "preempted")

    async def _preempt(self, job: Job, now: float) -> bool:
        """Says whether it has claimed room."""
        view = self._view
        owns = [own for pod in job.pods if (own := nomination_of(view, pod.uid))]
        if len(owns) == len(job.pods) and all(
            victim.terminating for own in owns for victim in remaining_victims(view, own).values()
        ):
            return False  # Nothing more is evicted while its victims stop.
        if any(pod.uid in view.unwatched for pod in job.pods):
            self._retries.pop(job.name)  # The watch has yet to show what ended before it came.
            return False
        if self._placer.dispatcher.gangs.paused(job, now):
            return False
        home = owns[0].node if owns and len(job.pods) == 1 else None
        for cause in self.causes:
            rule = cause.rule_for(job)
            if rule and (choice := await self._choose(job, cause, rule, home, now)):
                allowed = self._still_allowed(job, cause, choice)
                if allowed and (confirmed := self._nominate(job, choice, home, rule=rule)):
                    victims = [charge.uid for _, found in confirmed for charge in found.evicted]
                    with cause.evicting(job, victims) as ready:
                        if ready:
                            await self._carry_out(
                                job, confirmed, cause, rule, now, resumed=bool(owns)
                            )
                        elif not owns:
                            view.release(job.pods[0].uid, Stage.CLAIMED)
                    return ready
                self._retries.pop(job.name, None)  # The nodes changed meanwhile.
                return False
        return False

    def _still_allowed(self, job: Job, cause: Cause, choice: Choice) -> bool:
        """A team may have come back within its guarantee during the search."""
        victims = self._running([c.uid for _, found in choice for c in found.evicted])
        if not (victims and self._view.quotas.objects):
            return True
        rule = cause.rule_for(job)
        return rule is not None and rule.allows(victims)

    async def _choose(
        self, job: Job, cause: Cause, rule: VictimRule, home: str | None, now: float
    ) -> Choice | None:
        queue = self._placer.queue
        if any(pod.uid not in queue.entries for pod in job.pods):
            return None
        if len(job.pods) == 1 or not needs_domain(job.pods):
            reach = queue.reach if cause.widely else None
            nodes = {
                p.uid: [home] if home else self._candidates(job, p, now, reach) for p in job.pods
            }
            return await self._choose_among(job, cause, nodes, rule, now)
        self._placer.evaluation.index.catch_up()
        domains = islice(queue.domains.narrowed(job.pods, queue.reach, now=False), _DOMAINS_TRIED)
        for nodes in [{p.uid: self._candidates(job, p, now, d) for p in job.pods} for d in domains]:
            if choice := await self._choose_among(job, cause, nodes, rule, now):
                return choice
        return None

    async def _choose_among(
        self, job: Job, cause: Cause, nodes: dict[str, list[str]], rule: VictimRule, now: float
    ) -> Choice | None:
        if cause.search:
            return await cause.search(job, nodes, now)
        view, evaluation = self._view, self._placer.evaluation
        everywhere = sorted({name for names in nodes.values() for name in names})
        roomy = view.clearing_nodes()
        for pod in job.pods if len(job.pods) > 1 or view.quotas.of(job.pods[0].namespace) else ():
            roomy.update(evaluation.names(evaluation.fitting(pod, evaluation.rows(everywhere))))
        held = self._kept(job, cause, rule, now)
        hopeful = {
            name
            async for name in sliced(everywhere)
            if (name in roomy or any(rule.allows([charge]) for charge in view.ledger.on(name)))
            and not takes_held_room(view, job.pods[0], name, held)
        }
        if not hopeful:
            return None
        nodes = {uid: [name for name in names if name in hopeful] for uid, names in nodes.items()}

        async def search(budgets: Sequence[Budget]) -> Choice | None:
            scene = await self._scene(job, sorted(hopeful), budgets, rule, now)
            choice = await asyncio.to_thread(scene.best, nodes, roomy)
            return choice and self._settle(job, choice, budgets, rule, now)

        choice = await search(budgets := await read_budgets(self._client))
        if isinstance(rule, Reclaim) and (entry := self._placer.queue.entries.get(job.pods[0].uid)):
            entry.budget_blocks = bool(budgets and not choice and await search(()))
        return choice

    def _settle(
        self, job: Job, choice: Choice, budgets: Sequence[Budget], rule: VictimRule, now: float
    ) -> Choice | None:
        """With the further victims that its quota needs."""
        view, immovable = self._view, self._immovable(job, now)
        if any(c.uid not in view.pods for _, found in choice for c in found.evicted):
            return choice  # `_nominate` finds out whether it still holds.
        scene = Scene(view, job.pods, (), budgets, immovable, rule, with_heads=_takes_heads(rule))
        return settle(view, choice, immovable, scene, rule)

    def _candidates(
        self, job: Job, pod: GpuPod, now: float, reach: Reach | None = None
    ) -> list[str]:
        """For one pod only nodes that the scheduler has accepted, so that nobody goes in vain."""
        queue, evaluation = self._placer.queue, self._placer.evaluation
        evaluation.index.catch_up()
        rows = (reach or (queue.reach if len(job.pods) > 1 else queue.last_offer))(pod)
        if (reach or len(job.pods) > 1) and self._refused_elsewhere(pod):
            cpu, memory = pod.host.short_of(*evaluation.index.spare(rows))
            rows = rows[cpu | memory | np.isin(rows, queue.last_offer(pod))]
        names = [*evaluation.names(evaluation.curable(pod, rows)), *self._vetted.get(pod.uid, ())]
        held = self._held(job, now)
        return [name for name in names if name not in held]

    def _refused_elsewhere(self, pod: GpuPod) -> bool:
        """A node that was not offered, though it has the CPU and memory, would not take the pod."""
        unknown = pod.gang and (pod.offered is None or pod.needs_neighbours)
        return not unknown and bool(_NO_MATTER_OF_ROOM.search(scheduler_says(pod)))

    def _held(self, job: Job, now: float) -> set[str]:
        """The nodes on which room is held for a higher priority, or for a guarantee."""
        holds = self._placer.dispatcher.holds(now, job)
        if not holds:
            return set()
        rank = self._placer.dispatcher.order(now).key(job)[:2]
        ahead = (h for h in holds if h.job.priority > job.priority or h.key[0] is Tier.GUARANTEED)
        return {c.node for h in ahead if h.key[:2] < rank for c in h.charges}

    def _kept(self, job: Job, cause: Cause, rule: VictimRule, now: float) -> Held:
        """The held room that it may not claim. Moves and a quota's reclaim have their own rules."""
        if cause.search or isinstance(rule, Reclaim):
            return {}
        self._placer.evaluation.index.catch_up()
        return self._placer.dispatcher.held_against(job, now)()

    async def _scene(
        self,
        job: Job,
        nodes: Sequence[str],
        budgets: Sequence[Budget],
        rule: VictimRule | None,
        now: float,
    ) -> Scene:
        immovable, room = self._immovable(job, now), self._reclaimer.bound(job.pods, rule)
        heads = _takes_heads(rule)
        scene = Scene(self._view, job.pods, (), budgets, immovable, rule, room, with_heads=heads)
        async for name in sliced(nodes):
            scene.add(name)
        return scene

    def _immovable(self, job: Job, now: float) -> frozenset[str]:
        owed = self._reclaimer.protected_claims(job.pods[0].namespace)
        fellows = self._view.gangs.get(gang.gang).bound if (gang := job.pods[0].gang) else ()
        return self._evictor.immovable(now).union(owed, fellows)

    def _protected(self, uids: Sequence[str], budgets: Sequence[Budget], *, broken: bool) -> bool:
        """The scheduler must not delete these: a budget forbids it, or a gang would be split."""
        view = self._view
        namespaces = {key.partition("/")[0] for key in filter(None, map(view.pod_key, uids))}
        if broken and any(budget.namespace in namespaces for budget in budgets):
            return True
        pods = [view.pods[uid] for uid in uids if uid in view.pods]
        ganged = any(view.gangs.name_of(uid) for uid in uids)
        return ganged or over_budget([pod for pod in pods if not pod.terminating], budgets)

    def _guarded(self, uid: str, budgets: Sequence[Budget]) -> bool:
        """Whether a budget may cover it. The view has the labels of GPU pods only."""
        if pod := self._view.pods.get(uid):
            return any(budget.covers(pod) for budget in budgets)
        namespace = (self._view.pod_key(uid) or "").partition("/")[0]
        return any(budget.namespace == namespace for budget in budgets)

    def _has_room(self, job: Job, now: float) -> bool:
        """It has been given free room, or has left."""
        self._placer.dispatch(now=now)
        view = self._view
        return any(
            pod.uid not in view.unbound
            or view.unbound[pod.uid].terminating
            or ((charge := view.ledger.get(pod.uid)) and charge.stage is not Stage.CLAIMED)
            for pod in job.pods
        )

    def _about_to_fit(
        self, job: Job, proposed: Container[str] = (), held: Callable[[], Held] = nothing_held
    ) -> bool:
        """Pods that are stopping anyway make its room on some node, which it then claims.

        On a node that the scheduler has `proposed`, free room alone is known not to be enough.
        """
        view, pod = self._view, job.pods[0]
        clearing = view.clearing_nodes()
        if len(job.pods) > 1 or not clearing or pod.uid not in self._placer.queue.entries:
            return False
        offered = self._candidates(job, pod, view.now)
        names = [name for name in offered if name in clearing][:_CLEARING_CHECKED]
        kept = held()
        names = [name for name in names if not takes_held_room(view, pod, name, kept)]
        immovable = self._immovable(job, view.now)
        search = Scene(view, job.pods, names, immovable=immovable).search(pod)
        for found in filter(None, (search.for_free([name]) for name in names)):
            new = found.leaving or found.node not in proposed
            if new and (choice := settle(view, [(pod, found)], immovable)):
                nominate_all(view, job.name, choice)
                return True
        return False

    def _nominate(
        self,
        job: Job,
        choice: Choice,
        home: str | None,
        doomed: Sequence[str] = (),
        rule: VictimRule | None = None,
    ) -> Choice | None:
        """The view has moved on during the search, so its result is checked once more."""
        view = self._view
        if self._has_room(job, view.now):
            return None
        # The scheduler's preemption and ours may both have been searching. The first one stands.
        own = nomination_of(view, job.name)
        if own and own.node != home:
            return None
        nodes, room = {found.node for _, found in choice}, self._reclaimer.bound(job.pods, rule)
        confirmed = Scene(view, job.pods, nodes, room=room).confirm(choice)
        if confirmed := confirmed and settle(view, confirmed, self._evictor.immovable(view.now)):
            nominate_all(view, job.name, confirmed, doomed)
        return confirmed

    async def _carry_out(
        self, job: Job, choice: Choice, cause: Cause, rule: VictimRule, now: float, *, resumed: bool
    ) -> None:
        view, first = self._view, job.pods[0].uid
        nodes, reservation = [found.node for _, found in choice], view.ledger.reservations[first]
        victims = [charge.uid for _, found in choice for charge in found.evicted]
        if _takes_heads(rule):
            victims += view.gangs.left_behind(victims, view.pods)
        prepared, begun = False, resumed

        async def write_claims() -> None:
            nonlocal prepared
            for pod, found in choice:
                await annotate(self._client, pod.key, pod.uid, {CLAIM_ANNOTATION: found.node})
            prepared = True

        def still_needed() -> bool:
            nonlocal begun
            if begun and any(map(view.gangs.name_of, victims)):
                return True  # A gang that has lost one member is of no use to anybody.
            if (
                self._has_room(job, view.now)
                or view.ledger.reservations.get(first) is not reservation
            ):
                return False
            begun = True
            return not self._about_to_fit(job, held=lambda: self._kept(job, cause, rule, view.now))

        try:
            grounds = cause.grounds(job, nodes[0])
            await self._evictor.evict(
                victims, grounds, now=now, still_needed=still_needed, prepare=write_claims
            )
        except ApiError:
            # Before the claim stalls, and while the victim that was refused is still passed over.
            self._retries[job.name] = _Retry(now + _RETRY_S, 2 * _RETRY_S)
            if not (prepared or resumed):  # Once anyone is evicted the claim stays.
                view.release(first, Stage.CLAIMED)
            raise
