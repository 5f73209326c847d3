"""Preempts for GPU room, which kube-scheduler cannot see: claim it, evict, then requeue."""

import asyncio
import contextlib
import logging
import math
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import islice
from typing import NamedTuple

from consumers.controllers.claiming import Claimer, takes_heads
from consumers.controllers.evictor import Evictor, Grounds
from consumers.controllers.nominees import Nominees
from consumers.controllers.pdbs import read_budgets
from consumers.controllers.requeue import Requeuer
from consumers.controllers.vetting import Vetter
from consumers.metrics import Metrics
from consumers.placement.domains import needs_domain
from consumers.placement.evaluation import Held
from consumers.placement.preemption.nomination import (
    nomination_of,
    outranks_someone,
    remaining_victims,
    takes_held_room,
)
from consumers.placement.preemption.reclaim import Reclaim, settle
from consumers.placement.preemption.scene import Choice, Scene
from consumers.placement.preemption.victims import Budget, VictimRule
from consumers.placement.queue import Job
from consumers.state.ledger import Stage
from consumers.state.pods import GpuPod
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
_DOMAINS_TRIED = 8


def _at_once(job: Job, victims: Sequence[str]) -> AbstractContextManager[bool]:
    return contextlib.nullcontext(True)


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
        self._claimer = Claimer(view, self._placer, self._evictor, metrics)
        self._vetter = Vetter(view, self._placer, client, self._evictor, self._claimer)
        self._reclaimer = self._claimer.reclaimer
        self.causes = [
            Cause(lambda job: self._reclaimer.rule(job.pods), self._reclaimed),
            Cause(self._by_priority, self._claimer.preempted),
        ]
        """They are tried in turn."""
        self._retries: dict[str, _Retry] = {}
        """By the first job of each line: those behind it would find the same."""
        self._outage = Outage(log, "preempting")

    async def vet(
        self, pod: GpuPod, victims: Mapping[str, Sequence[str]], broken: Sequence[str] = ()
    ) -> dict[str, list[str]]:
        """The scheduler's `preempt` verb: see `Vetter.vet`."""
        return await self._vetter.vet(pod, victims, broken)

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
        vetted = self._claimer.vetted
        self._claimer.vetted = {uid: n for uid, n in vetted.items() if uid in self._view.unbound}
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

    def _reclaimed(self, job: Job, node: str) -> Grounds:
        text = f"Evicted as its team had borrowed GPU quota that is owed to {job.title}"
        return Grounds("Reclaimed", text, self._metrics.reclaims, "preempted")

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
                if allowed and (confirmed := self._claimer.nominate(job, choice, home, rule=rule)):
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
        victims = self._claimer.running([c.uid for _, found in choice for c in found.evicted])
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
                p.uid: [home] if home else self._claimer.candidates(job, p, now, reach)
                for p in job.pods
            }
            return await self._choose_among(job, cause, nodes, rule, now)
        self._placer.evaluation.index.catch_up()
        domains = islice(queue.domains.narrowed(job.pods, queue.reach, now=False), _DOMAINS_TRIED)
        for nodes in [
            {p.uid: self._claimer.candidates(job, p, now, d) for p in job.pods} for d in domains
        ]:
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
            scene = await self._claimer.scene(job, sorted(hopeful), budgets, rule, now)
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
        view, immovable = self._view, self._claimer.immovable(job, now)
        if any(c.uid not in view.pods for _, found in choice for c in found.evicted):
            return choice  # `_nominate` finds out whether it still holds.
        scene = Scene(view, job.pods, (), budgets, immovable, rule, with_heads=takes_heads(rule))
        return settle(view, choice, immovable, scene, rule)

    def _kept(self, job: Job, cause: Cause, rule: VictimRule, now: float) -> Held:
        """The held room that it may not claim. Moves and a quota's reclaim have their own rules."""
        if cause.search or isinstance(rule, Reclaim):
            return {}
        self._placer.evaluation.index.catch_up()
        return self._placer.dispatcher.held_against(job, now)()

    async def _carry_out(
        self, job: Job, choice: Choice, cause: Cause, rule: VictimRule, now: float, *, resumed: bool
    ) -> None:
        view, first = self._view, job.pods[0].uid
        nodes, claim = [found.node for _, found in choice], nomination_of(view, first)
        victims = [charge.uid for _, found in choice for charge in found.evicted]
        if takes_heads(rule):
            victims += view.gangs.left_behind(victims, view.pods)
        victims, later = (victims, []) if cause.search else _largest_gang_first(view, victims)
        gangs = set(filter(None, map(view.gangs.name_of, victims)))
        prepared, begun = False, resumed and any(view.gangs.too_small(name, ()) for name in gangs)

        async def write_claims() -> None:
            nonlocal prepared
            await self._evictor.check(later, now=now)
            for pod, found in choice:
                await annotate(self._client, pod.key, pod.uid, {CLAIM_ANNOTATION: found.node})
            prepared = True

        def still_needed() -> bool:
            nonlocal begun
            if begun and gangs:
                return True  # A gang that has lost one member is of no use to anybody.
            # Every filter call takes the claim back and makes it again, so it is compared by value.
            if self._claimer.has_room(job, view.now) or nomination_of(view, first) != claim:
                return False
            begun = True
            return not self._claimer.about_to_fit(
                job, held=lambda: self._kept(job, cause, rule, view.now)
            )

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
        if later:  # The next search finds which of them are still in the way.
            self._retries.pop(job.name, None)


def _largest_gang_first(view: View, victims: list[str]) -> tuple[list[str], list[str]]:
    """The victims to evict now, and the rest. A gang frees room elsewhere, which may be enough."""
    sizes = Counter(filter(None, map(view.gangs.name_of, victims)))
    for name, _ in sizes.most_common(1):
        members = [uid for uid in victims if view.gangs.name_of(uid) == name]
        return members, [uid for uid in victims if view.gangs.name_of(uid) != name]
    return victims, []
