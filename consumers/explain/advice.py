"""Finds the smallest changes that start a waiting pod. A public format: see docs/pending.md.

Each is rehearsed. One after which the pod still waits is extended by what it then lacks.
"""

import heapq
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import count, islice, permutations
from math import inf

from consumers.explain.answers import Diagnosis, Remedy, Step
from consumers.explain.diagnosis import Diagnoser
from consumers.explain.misses import without
from consumers.explain.outside import outside
from consumers.explain.quotas import mark_stops
from consumers.explain.raises import raises
from consumers.explain.rehearsal import OutOfTimeError, Rehearsal
from consumers.explain.rollouts import add_rollout
from consumers.scheduler.eviction.rules import Cost, VictimRule
from consumers.scheduler.eviction.search import Search
from consumers.scheduler.lines import Job
from consumers.state.ledger import Charge
from consumers.state.pods import GpuPod, scheduler_says
from consumers.state.residents import Resident
from consumers.state.view import View
from pipeline.events import encode
from pipeline.kube.objects import Pod
from pipeline.kube.selectors import Requirement, rules_of
from pipeline.request import SCHEDULER_NAME
from pipeline.teams import PREEMPTIBILITY_LABEL

MAX_REMEDIES = 5
_MOST_TRIES, _TRIES_A_SORT, _ORDERS = 48, 8, 6
_EFFORT = {
    "wait": 0.0,
    "model": 0.2,
    "add-members": 0.5,
    "uncordon": 1.0,
    "uncordon-node": 1.0,
    "ask-less": 1.1,
    "remove": 1.6,
    "repair": 2.0,
    "raise-quota": 2.0,
    "raise-guarantee": 2.0,
    "volume": 2.5,
}
_USUAL_EFFORT, _AN_EVICTION, _A_STOPPED_CARD = 1.5, 1.7, 0.1
_HIGHEST_PRIORITY = 1_000_000_000
"""Of a PriorityClass that an administrator can create."""
_UNMARK = Step(
    "unmark",
    "create it again without its do-not-evict mark, or with the label "
    f"{PREEMPTIBILITY_LABEL}=preemptible",
)

_Sort = frozenset[tuple[str, str | None]]


class _Removable(VictimRule):
    """Whatever ran before the rehearsal, but no pod of the job's own workload."""

    takes_plain_pods = True

    def __init__(self, view: View, pod: GpuPod, started: Container[str]) -> None:
        self._view, self._pod, self._started = view, pod, started

    def allows(self, victims: Sequence[Charge]) -> bool:
        return not any(c.uid in self._started or self._is_sibling(c.uid) for c in victims)

    def cost(self, victims: Sequence[Charge]) -> Cost:
        top = max((charge.priority for charge in victims), default=-inf)
        return self._view.quotas.cards_in(victims), len(victims), top

    def _is_sibling(self, uid: str) -> bool:
        other, own = self._view.resident(uid), self._pod.resident
        same = other and other.namespace == own.namespace and own.owner_name
        return bool(same and other and _workload(other.owner_name) == _workload(own.owner_name))


def _workload(owner: str) -> str:
    """A Deployment's ReplicaSets differ only in the last part of their names."""
    return owner.rpartition("-")[0] or owner if owner.startswith("ReplicaSet/") else owner


def diagnose(
    stage: Rehearsal,
    manifest: Pod,
    nearest: int,
    cures: Sequence[Step],
    webhooks_own: Sequence[Requirement] = (),
) -> Diagnosis:
    """Why the pod waits, and what would start it. Any of the `cures` has to come first.

    `webhooks_own` has what the webhook adds to a left-out pod's affinity, and not once it opts in.
    """
    view = stage.view
    if manifest.metadata.uid not in view.pods:  # The watch is behind.
        view.pod_seen(manifest, now=view.now)
    if manifest.metadata.uid not in view.unbound:  # Or it is ahead.
        return Diagnosis()
    if charge := view.ledger.tentative.get(manifest.metadata.uid):
        view.release(charge.uid, charge.stage)
    if any(cure.kind == "opt-in" for cure in cures):
        stage.pod.rules = encode(without(rules_of(stage.pod.rules), webhooks_own))
    stage.begin()
    pod, seen = stage.pod, outside(scheduler_says(stage.pod))
    diagnoser = Diagnoser(stage.scheduler, pod)
    found, first = diagnoser.diagnose(nearest), list[Step]()
    if not (pod.ours or cures):
        first.append(Step("scheduler", f"create it again with schedulerName: {SCHEDULER_NAME}"))
    # What kube-scheduler alone sees comes first where it is the reason, or part of it.
    if seen and (found.fitting_nodes or seen.everywhere):
        found.cause = "; and ".join(filter(None, (seen.cause, found.cause)))
        first.append(seen.step)
    advisor = _Advisor(stage, diagnoser.meant)
    beginnings = [[cure, *first] for cure in cures] or [first]
    if not (first or cures):
        add_rollout(found, stage)
    found.remedies += advisor.remedies(beginnings, diagnoser.ideas(stage.check_time))
    found.cut_short = advisor.cut_short
    return found


class _Advisor:
    def __init__(self, stage: Rehearsal, meant: Container[str]) -> None:
        """`stage` is only copied, and `meant` has the nodes that the pod's selector allows."""
        self._stage, self._meant = stage, meant
        self._uids = {pod.key: uid for uid, pod in stage.view.residents.all.items()}
        self.cut_short = False

    def remedies(self, first: Sequence[Sequence[Step]], ideas: Iterable[Remedy]) -> list[Remedy]:
        """Each begins with one of the `first`, which lift what is no question of room."""
        found: list[Remedy] = []
        try:
            for remedy in self._search([Remedy("", []), *ideas], first):
                found.append(remedy)  # Those found so far survive the time limit.
        except OutOfTimeError:
            self.cut_short = True
        return sorted(filter(lambda each: each.steps, found), key=self._effort)[:MAX_REMEDIES]

    def _search(self, ideas: Sequence[Remedy], first: Sequence[Sequence[Step]]) -> Iterator[Remedy]:
        """The easiest of each sort, less those that only add to an easier one."""
        heap: list[tuple[tuple[bool, float], int, Remedy]] = []
        numbers, seen = count(), set[frozenset[Step]]()
        solved, tries = list[_Sort](), Counter[_Sort]()

        def add(node: str, steps: Sequence[Step]) -> None:
            if frozenset(steps) not in seen:
                seen.add(frozenset(steps))
                idea = Remedy(node, list(steps))
                heapq.heappush(heap, (self._effort(idea), next(numbers), idea))

        for idea in ideas:
            for steps in first:
                add(idea.node, [*steps, *idea.steps])
        while heap and len(solved) < MAX_REMEDIES and tries.total() < _MOST_TRIES:
            idea = heapq.heappop(heap)[-1]
            sort = frozenset((step.kind, step.resource) for step in idea.steps)
            if tries[sort] >= _TRIES_A_SORT or any(easier <= sort for easier in solved):
                continue
            tries[sort] += 1
            played, evicted = self._rehearse(idea.steps)
            if played.outcome is None:
                continue
            if not played.pod.node:
                for steps in self._extended(idea.steps, played):
                    add(idea.node, steps)
            elif not self._spoils(played, evicted):
                solved.append(sort)
                yield self._remedy(played.pod.node, idea.steps, evicted)

    def _rehearse(self, steps: Sequence[Step]) -> tuple[Rehearsal, set[str]]:
        """Where others wait, the order in which pods end decides who gets their room."""
        first, evicted = self._stage.again(), set[str]()
        first.play(steps)
        view, ends = self._stage.view, [s for s in steps if s.kind in ("remove", "wait")]
        contested = len(view.unbound) > 1 and bool(
            ends or first.evicted or view.stopping.nodes or self._stage.pod.gang
        )
        rest = [step for step in steps if step not in ends]
        others = [(steps, True), *(([*rest, *order], False) for order in _orders(ends))]
        for reordered, abruptly in others if contested and _runs(first) else ():
            played = self._stage.again()
            played.play(reordered, abruptly=abruptly, claims=False)
            if not _runs(played):
                return played, evicted
            evicted.update(played.evicted)
        return first, evicted.union(first.evicted)

    def _spoils(self, played: Rehearsal, evicted: set[str]) -> bool:
        """The pod has a MIG instance in place of a whole card, or has evicted its own workload."""
        pod, charge = self._stage.pod, played.view.ledger.get(played.pod.uid)
        assert pod.request is not None
        given = charge.assignment.containers if charge and charge.assignment else {}
        whole = (ask for ask in pod.request.asks if ask.whole and not ask.instances)
        if any(share.mig for ask in whole for share in given.get(ask.container, ())):
            return True
        rule, ledger = _Removable(self._stage.view, pod, ()), self._stage.view.ledger
        return not rule.allows(list(filter(None, map(ledger.get, evicted))))

    def _remedy(self, node: str, steps: list[Step], evicted: set[str]) -> Remedy:
        view = self._stage.view
        removed = {self._uids[step.pod] for step in steps if step.kind == "remove" and step.pod}
        running = {uid for uid in evicted if (pod := view.resident(uid)) and pod.bound}
        stops = sorted(view.residents.all[uid].key for uid in running - removed)
        cards = view.quotas.cards_in(filter(None, map(view.ledger.get, running | removed)))
        return Remedy(node, steps, stops, round(cards, 2))

    def _effort(self, remedy: Remedy) -> tuple[bool, float]:
        """Moving the pod to a node that it was not meant for comes last."""
        steps = sum(_EFFORT.get(step.kind, _USUAL_EFFORT) for step in remedy.steps)
        harm = _AN_EVICTION * len(remedy.stops) + _A_STOPPED_CARD * remedy.stopped_cards
        return bool(remedy.node) and remedy.node not in self._meant, steps + harm

    def _extended(self, steps: Sequence[Step], played: Rehearsal) -> Iterator[list[Step]]:
        """Each of the things that the pod lacks after these steps."""
        scheduler = played.scheduler
        job, quota_cost = scheduler.queue.job_of(played.pod), scheduler.evaluation.quota_cost
        if job.name not in scheduler.queue.jobs:
            return
        if raised := raises(quota_cost, job.pods):
            anew = {(step.kind, step.old, step.resource) for step in raised}
            yield [*(s for s in steps if (s.kind, s.old, s.resource) not in anew), *raised]
        if mark_stops(quota_cost, job.pods):
            yield [*steps, _UNMARK]
        if outrank := _outrank(played, job):
            yield [outrank, *(step for step in steps if step.kind != "outrank")]
        if not _is_far_back(played, job) and (removals := _removals(played, job)):
            yield [*steps, *removals]
        elif len(job.pods) > 1 and steps:  # A gang may need several nodes put right.
            ideas = (
                each.steps for each in Diagnoser(scheduler, played.pod).ideas(played.check_time)
            )
            for more in islice((s for s in ideas if all(step.node for step in s)), 1):
                yield [*steps, *more]


def _orders(ends: list[Step]) -> list[tuple[Step, ...]]:
    """All orders of up to three, and of more the likeliest and some with another one last."""
    by_name = sorted(ends, key=lambda step: step.pod or "")
    turned = (by_name[at:] + by_name[:at] for at in range(len(ends)))
    orders = permutations(ends) if len(ends) <= 3 else map(tuple, (ends, by_name[::-1], *turned))
    return list(dict.fromkeys(orders))[:_ORDERS] if len(ends) > 1 else []


def _runs(played: Rehearsal) -> bool:
    return bool(played.outcome and played.outcome.node)


def _is_far_back(played: Rehearsal, job: Job) -> bool:
    """Others have taken the room, and more are ahead than a remedy would make room for."""
    key, jobs = played.scheduler.ranking.order(played.view.now).key, played.scheduler.queue.jobs
    ahead = (other for other in jobs.values() if key(other) < key(job))
    return bool(played.started) and any(islice(ahead, _TRIES_A_SORT, None))


def _outrank(played: Rehearsal, job: Job) -> Step | None:
    """To pass those that have just taken room, and those for which it is held."""
    holders = played.scheduler.ranking.binding(played.view.now, job)
    ahead = [*(each.job.pods[0] for each in holders), *played.started]
    top = max(ahead, key=lambda pod: pod.priority, default=None)
    if top is None or not job.priority <= top.priority < _HIGHEST_PRIORITY:
        return None
    text = f"give it a priority above {top.priority} (priorityClassName), to pass {top.key}"
    return Step("outrank", text, pod=top.key, value=top.priority)


def _removals(played: Rehearsal, job: Job) -> list[Step]:
    """By the scheduler's own search for victims, so gangs go whole and budgets are kept."""
    view, scheduler, queue = played.view, played.scheduler, played.scheduler.queue
    view.stopping.count_on_stuck()
    scheduler.evaluation.index.catch_up()
    rule = _Removable(view, played.pod, {pod.uid for pod in played.started})
    held = scheduler.ranking.against(job, view.now)()
    for reach in queue.domains.for_victims(job.pods, queue.reach):
        search = Search(view, scheduler.evaluation, job.pods, rule, held=held)
        if choice := played.result_of(search.run(reach)):
            waits = (Step("wait", f"wait for {c.pod} to stop", pod=c.pod) for c in choice.leaving)
            ends = (_removal(view.residents.all[charge.uid]) for charge in choice.victims)
            return sorted([*waits, *ends], key=lambda step: step.text)
    return []


def _removal(pod: Resident) -> Step:
    how = ", and keep its workload from replacing it" if pod.owner_name else ""
    return Step("remove", f"remove {pod.key}{how}", pod=pod.key, replaced=bool(pod.owner_name))
