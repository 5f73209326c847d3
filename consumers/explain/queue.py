"""What waits, in order, and for whom room is held. A public format: see docs/queue.md."""

import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence

from consumers.explain.answers import GangState, HeldRoom, QueueItem, Turn
from consumers.explain.sight import EVERYTHING, Sight
from consumers.explain.turns import forecast, turn_sentences
from consumers.placement.domains import domains_of
from consumers.scheduler.lines import Job
from consumers.scheduler.readiness import GangReadiness
from consumers.scheduler.scheduler import Scheduler
from consumers.state.gang_reasons import GangReasons
from consumers.state.gangs import Gang, is_expected
from consumers.state.ledger import Charge, Stage
from consumers.state.pods import GpuPod, reached_us, scheduler_says
from consumers.state.refusals import Refusal, nearest
from consumers.state.view import View

_NAMED = 3
_UNTRIED = "it waits for its turn, and has not been tried yet"
_BUDGET = "a disruption budget keeps the pods that have borrowed its quota"


class QueueReport:
    """It reads the live queue, and puts up with changes between the items."""

    def __init__(self, view: View, scheduler: Scheduler, now: float) -> None:
        self._view = view
        self._now = now
        self._gang_reasons = GangReasons(view)
        self._allocator, self._queue = scheduler.allocator, scheduler.queue
        self._quota_cost = scheduler.evaluation.quota_cost
        self._allocator.sync(now)
        self._earmarks = {
            earmark.job.name: earmark for earmark in self._allocator.ranking.binding(now)
        }
        self._order = self._allocator.ranking.order(now)
        self._sorted = False
        self._placing: dict[str, list[GpuPod]] = {}
        for uid, reservation in view.ledger.reservations.items():
            if view.ledger.tentative[uid].stage is Stage.HELD and uid in view.unbound:
                self._placing.setdefault(reservation.owner, []).append(view.unbound[uid])
        self._jobs = list(self._queue.jobs.values())

    def sort(self) -> Iterator[None]:
        """It yields wherever it may be paused. `items` does the same at one go, if need be."""
        able, stopped = list[Job](), list[Job]()
        for job in self._jobs:
            self._order.key(job)
            (able if self._has_place(job) else stopped).append(job)
            yield None
        able = yield from forecast(sorted(able, key=self._order.key), self._order, self._queue)
        self._jobs, self._sorted = able + sorted(stopped, key=self._order.key), True

    def items(self) -> Iterator[tuple[Job, QueueItem]]:
        if not self._sorted:
            deque(self.sort(), maxlen=0)
        for job, position, state, reason in self._walk():
            yield job, self._item(job, position, state, reason or self._reason(job))

    def states(self) -> Iterator[tuple[str, str]]:
        """The kind and state of each item, at a small part of the cost."""
        for job, _, state, _ in self._walk():
            yield _kind(job), state

    def _walk(self) -> Iterator[tuple[Job, int | None, str, str | None]]:
        """Each job with its position and state, and its reason unless that is its last refusal."""
        view, queue, placing = self._view, self._queue, self._placing
        jobs = [
            Job(by, tuple(own), None if by == own[0].uid else by) for by, own in placing.items()
        ]
        stopped, position, listed = [], 0, set[str]()
        for job in jobs + self._jobs:
            listed.update(pod.uid for pod in job.pods)
            if job.name in placing or self._has_place(job):
                position += 1
                yield job, position, *self._standing(job, job.name in placing)
            else:
                stopped.append(job)
        for job in stopped:
            yield job, None, "stopped", None
        gangs: dict[str, list[GpuPod]] = {}
        for pod in [entry.pod for uid, entry in queue.entries.items() if uid not in listed]:
            readiness = queue.readiness_of(pod)
            if readiness and readiness.refusal and pod.gang:
                gangs.setdefault(pod.gang.gang, []).append(pod)
            elif not readiness and pod.waiting and view.ledger.get(pod.uid) is None:
                yield Job(pod.uid, (pod,)), None, "stopped", None
        for name, pods in sorted(gangs.items()):
            if readiness := queue.readiness.get(name):
                reason = gang_reason(view.gangs.get(name), readiness)
                yield Job(name, tuple(pods), name), None, "incomplete", reason

    def turn(
        self, pod: GpuPod, items: Sequence[tuple[Job, QueueItem]], sight: Sight = EVERYTHING
    ) -> Turn | None:
        names = {pod.uid, pod.gang.gang if pod.gang else ""}
        job, item = next(((job, item) for job, item in items if job.name in names), (None, None))
        if job is None or item is None:
            return None
        ahead = [each.key for _, each in items[: (item.position or 1) - 1]]
        held: dict[str, list[str]] = {}
        for earmark in self._allocator.ranking.binding(self._now, job):
            whom = sight.job(self._name(earmark.job))
            held[whom] = sorted({*held.get(whom, ()), *(each.node for each in earmark.charges)})
        waiting = [j for j, each in items if each.position and each.state != "placing"]
        return Turn(
            item=item,
            ahead=len(ahead),
            first_ahead=list(dict.fromkeys(map(sight.job, ahead[:_NAMED]))),
            held_for=held,
            gang=self._gang_state(pod),
            domain=self._nearest_domain(job) if job.name in self._queue.jobs else None,
            order=turn_sentences(job, waiting, self._order, self._queue, self._view, sight),
        )

    def idle_gpus(self) -> int:
        held = (self._rooms(earmark.charges) for earmark in self._earmarks.values())
        return sum(room.idle_gpus for rooms in held for room in rooms)

    def _has_place(self, job: Job) -> bool:
        return self._could_run(job) and not self._over_quota(job)

    def _over_quota(self, job: Job) -> Refusal | None:
        """A job with a claim is having its quota opened."""
        claims = job.pods[0].uid in self._view.ledger.claims
        return None if claims else self._quota_cost.stops(job.pods)

    def _could_run(self, job: Job) -> bool:
        line = self._queue.lines.get(job.shape)
        if line is None or job.pods[0].uid in self._view.ledger.claims:
            return True
        return self._allocator.ranking.finder.possible(line, self._view.wall_s(self._now))

    def _standing(self, job: Job, placing: bool) -> tuple[str, str | None]:
        if placing and all(is_expected(pod.uid) for pod in job.pods):
            return "placing", "its room is held until its operator creates the pods"
        if placing:
            return "placing", "it has its room, and is on its way there"
        if job.pods[0].uid in self._view.ledger.claims:
            return "preempting", Refusal.PREEMPTING
        if self._allocator.plans.paused(job, self._now):
            return (
                "paused",
                f"its last try failed: {self._allocator.plans.setbacks[job.name].cause}",
            )
        return "waiting", None

    def _reason(self, job: Job) -> str:
        """A gang's first member may be one that its operator has yet to make."""
        tried = (each for each in job.pods if each.problem or each.waiting)
        pod = self._gang_reasons.current(next(tried, job.pods[0]))
        if len(job.pods) > 1 and not self._could_run(job):
            return "its members need more than the end of other GPU pods would free"
        if self._queue.budget_blocks(job):
            return _BUDGET
        if not pod.problem and (refusal := self._over_quota(job)):
            return refusal
        refusals = pod.refusals or {}
        entry = self._queue.entries.get(pod.uid)
        theirs = entry and not reached_us(pod.message or "") and scheduler_says(pod)
        commonest = max(refusals, key=refusals.__getitem__, default="")
        known = pod.problem or nearest(refusals) or theirs or commonest or scheduler_says(pod)
        return known or (Refusal.GANG_ROOM if job.name == job.gang else _UNTRIED)

    def _name(self, job: Job) -> str:
        return job.name if job.name == job.gang else job.pods[0].key

    def _item(self, job: Job, position: int | None, state: str, reason: str) -> QueueItem:
        namespace, _, name = self._name(job).partition("/")
        waited = self._view.wall_s(self._now) - job.queued_s
        own = [charge for pod in job.pods if (charge := self._view.ledger.tentative.get(pod.uid))]
        earmark = self._earmarks.get(job.name)
        return QueueItem(
            position=position,
            namespace=namespace,
            name=name,
            kind=_kind(job),
            priority=job.priority,
            pods=len(job.pods),
            gpus=job.cards,
            waited_seconds=max(0, int(waited)) if waited > -math.inf else None,
            state=state,
            reason=str(reason),
            held=self._rooms(earmark.charges if earmark else own),
            team=self._view.quotas.team(job.party.payer).quota.key,
            user=job.party.person,
        )

    def _rooms(self, charges: Sequence[Charge]) -> list[HeldRoom]:
        rooms = []
        for name in sorted({charge.node for charge in charges}):
            here, node = [c for c in charges if c.node == name], self._view.node(name)
            cards = [card for card in node.cards if any(card.card.uuid in c.loads for c in here)]
            empty = sum(card.pickable and not card.pods for card in node.cards)
            idle = sum(not card.pods for card in cards) + min(
                empty, sum(c.whole_cards for c in here)
            )
            rooms.append(HeldRoom(node=name, gpus=[c.card.index for c in cards], idle_gpus=idle))
        return rooms

    def _nearest_domain(self, job: Job) -> str | None:
        job = self._queue.jobs[job.name]
        held = self._allocator.ranking.against(job, self._now)
        if (miss := self._queue.domains.nearest(job.pods, self._queue.reach, held)) is None:
            return None
        if miss.domain is None:
            return f"no GPU node that it could use has the label {miss.key}"
        sets = {d for pod in job.pods for d in domains_of(pod) if d.required and d.key == miss.key}
        if miss.fitting == miss.wanted and len(sets) > 1:
            alone = " to themselves" * all(each.exclusive for each in sets)
            return (
                f"{len(sets)} sets of its members each need one {miss.key}{alone}, and too few "
                "have room for all of them at once; free or add another"
            )
        return (
            f"{miss.wanted} member(s) have to share one {miss.key}, and the nearest, "
            f"{miss.domain}, has room for {miss.fitting}"
        )

    def _gang_state(self, pod: GpuPod) -> GangState | None:
        if pod.gang is None or (readiness := self._queue.readiness_of(pod)) is None:
            return None
        gang, entries = self._view.gangs.get(pod.gang.gang), self._queue.entries
        others = [uid for uid, m in gang.members.items() if not m.bound and uid not in entries]
        return GangState(
            name=gang.name,
            size=gang.size,
            bound=len(gang.bound),
            waiting=sum(uid in entries for uid in gang.members),
            lacking=readiness.lacking,
            not_ready=sorted(filter(None, map(self._view.pod_key, others)))[:10],
        )


def gang_reason(gang: Gang, readiness: GangReadiness) -> str:
    if gang.problem:
        return f"{gang.problem}: {gang.cure}"
    return (
        f"the gang lacks {_members(readiness.lacking)}, of the {gang.size} that must start together"
    )


def _kind(job: Job) -> str:
    return "gang" if job.name == job.gang else "pod"


def _members(lacking: Mapping[str, int]) -> str:
    parts = (f"{n} of the task {task}" if task else f"{n} member(s)" for task, n in lacking.items())
    return " and ".join(parts)
