"""Judges a record round by round, from the manual's rules alone."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import permutations
from typing import NamedTuple

from benchmarks.judge.case import Case, original
from benchmarks.judge.fit import Placed, TooHardError, attracts, loads, shares_on
from benchmarks.judge.pods import Pod
from benchmarks.judge.queue import Queue
from benchmarks.judge.record import Aborted, Bound, Broke, Evicted, Round
from benchmarks.judge.victims import (
    Right,
    Victims,
    can_start,
    choices,
    objection,
    rights,
    search,
    used,
)
from benchmarks.judge.world import Job, World

LOOP = 4
"""A pod and its replacements are evicted so often in one step only by a loop."""
OMISSIONS = {"no-start", "no-preemption", "no-reclaim", "held-in-vain"}
OMISSIONS |= {"evicted-in-vain", "partial-gang"}
"""The kinds of finding that the scheduler can still mend by doing more."""


class Finding(NamedTuple):
    kind: str
    text: str


class Claim(NamedTuple):
    """A job has evicted, and has not started yet."""

    victims: frozenset[str]
    foreseen: frozenset[str]
    """The jobs whose held room it had to reckon with."""
    overtaken: bool = False
    """Something has happened since that the scheduler could not foresee or had to allow."""


@dataclass
class Verdict:
    """What the oracle knows after a round."""

    world: World
    findings: list[Finding] = field(default_factory=list)
    seen: set[str] = field(default_factory=set)
    """The situations that the case has reached so far."""
    claims: dict[str, Claim] = field(default_factory=dict)
    robbed: frozenset[str] = frozenset()
    """The jobs that evicted, and whose room a pod of another scheduler may then have taken."""
    evictions: Counter[tuple[int, str]] = field(default_factory=Counter)


def opening(case: Case) -> Verdict:
    return Verdict(World(case))


def review(last: Verdict, played: Round) -> Verdict:
    """Leaves `last` as it is, so a driver can ask whether a round may end yet."""
    return _Review(last, played).verdict()


def judge(case: Case, record: Iterable[Round]) -> Verdict:
    """Stops at the first round with a finding."""
    verdict = opening(case)
    for played in record:
        if (verdict := review(verdict, played)).findings:
            break
    return verdict


class _Review:
    def __init__(self, last: Verdict, played: Round) -> None:
        self.before, self.played = last.world, played
        self.world = last.world.copy()
        self.result = Verdict(
            self.world, [], set(last.seen), dict(last.claims), last.robbed, last.evictions.copy()
        )
        self.seen, self.claims = self.result.seen, self.result.claims
        self.started: dict[str, Placed] = {}
        self.evicted: list[tuple[Evicted, Placed]] = []
        self.ends = 0

    def verdict(self) -> Verdict:
        self._fold()
        if any(isinstance(event, Broke) for _, event in self.played.events):
            return self.result
        self.unstarted = self._without_starts(self.started)
        self._ask(self._gangs)
        self._ask(self._affinity_and_spread)
        self._ask(self._quotas)
        by_job: dict[str, list[tuple[Evicted, Placed]]] = {}
        for event, victim in self.evicted:
            by_job.setdefault(self._job_name(event.job), []).append((event, victim))
        for name, group in by_job.items():
            earlier = self.claims[name].victims if name in self.claims else frozenset()
            victims = earlier.union(event.key for event, _ in group)
            self.claims[name] = Claim(victims, self._foreseen(name))
        for name, group in by_job.items():
            self._ask(partial(self._evictions, name, group))
        self._ask(self._turns)
        self._ask(self._claims)
        queue = Queue(self.world, self.claims)
        for job in queue.jobs:
            self._ask(partial(self._waiting, queue, job))
        return self.result

    def _ask(self, check: Callable[[], Iterable[Finding]]) -> None:
        self.world.site.new_question()
        try:
            self.result.findings.extend(check())
        except TooHardError:
            self.seen.add("a question too hard to answer")

    def _fold(self) -> None:
        world = self.world
        for at, event in self.played.events:
            match event:
                case Bound(key, node, shares):
                    self.started[key] = Placed(world.pods[key], node, shares)
                    self.result.findings.extend(self._booking(self.started[key]))
                case Evicted(key) if key in world.placed and not world.placed[key].stopping:
                    self.evicted.append((event, world.placed[key]))
                    self.result.findings.extend(self._eviction(world.pods[key]))
                case Broke(text):
                    self.result.findings.append(Finding("broke", text))
                case Aborted(key, text):
                    self.result.findings.append(Finding("gang-aborted", f"{key}: {text}"))
            count = len(world.placed)
            world.fold(at, event)
            self.ends += len(world.placed) < count
        world.now = self.played.ended

    def _booking(self, new: Placed) -> Iterator[Finding]:
        site, present = self.world.site, self.world.present()
        pod, node = new.pod, site.nodes[new.node]
        # Two schedulers can both count on the same room, as docs/architecture.md says.
        racing = {k for k, e in self.started.items() if bool(e.shares) != bool(new.shares)}
        if obstacle := site.obstacle(pod, node, [e for e in present if e.pod.key not in racing]):
            yield Finding("over-booked", f"{pod.key} is on {node.name} despite {obstacle}")
        cards = loads(node, present)
        right = len({share.card for share in new.shares}) == len(new.shares) == pod.ask.cards
        for share in new.shares:
            possible = shares_on(pod.ask, node, share.card, cards[share.card])
            right &= (share._replace(cores=0) if share.profile else share) in possible
        if not right:
            yield Finding("over-booked", f"{pod.key} cannot have {new.shares} on {node.name}")
        if pod.gated:
            yield Finding("over-booked", f"{pod.key} is bound though it is gated")

    def _eviction(self, pod: Pod) -> Iterator[Finding]:
        if refusal := self.world.refusal([pod]):
            yield Finding("budget-broken", refusal)
        line = self.played.step, original(pod.key)
        self.result.evictions[line] += 1
        if self.result.evictions[line] >= LOOP:
            yield Finding("loop", f"{line[1]} and its replacements were evicted {LOOP} times")

    def _gangs(self) -> Iterator[Finding]:
        """A gang starts whole, and goes whole if it would fall below its size."""
        started = [each.pod for each in self.started.values() if each.pod.ask.cards]
        touched = [*started, *(victim.pod for _, victim in self.evicted)]
        for gang, size in {pod.gang: pod.gang_size for pod in touched if pod.gang}.items():
            members = self.world.members(gang)
            if members and self.world.strength(gang) < size:
                yield Finding("partial-gang", f"{len(members)} of {gang}'s {size} members run")

    def _affinity_and_spread(self) -> Iterator[Finding]:
        """Binds may land in another order than the one in which they were decided."""
        site = self.world.site
        fussy = [each for each in self.started.values() if each.pod.near or each.pod.spread]
        keys = {each.pod.key for each in fussy}

        def possible(placed: list[Placed]) -> bool:
            left = list(fussy)
            while ready := [e for e in left if site.in_order(e.pod, site.nodes[e.node], placed)]:
                placed.append(ready[0])
                left.remove(ready[0])
            return not left

        now = [each for each in self.world.present() if each.pod.key not in keys]
        if not possible(now) and not possible(self.before.present()):
            yield Finding("over-booked", f"affinity or spread forbids {_names(keys)} there")

    def _quotas(self) -> Iterator[Finding]:
        """A team may start beside one that was at its limit, so any order does."""
        quotas = self.world.quotas
        new = quotas.use(each.pod for each in self.started.values())
        old = quotas.use(e.pod for e in self.world.present() if e.pod.key not in self.started)
        if not any(
            all(
                quotas.allows(team, old + Counter({each: new[each] for each in order[: at + 1]}))
                for at, team in enumerate(order)
            )
            for order in permutations(+new)
        ):
            yield Finding("over-quota", f"{_names(self.started)} brought use to {dict(old + new)}")

    def _without_starts(self, keys: Iterable[str]) -> World:
        world = self.world.copy()
        for key in keys:
            if key in world.placed and world.pods[key].ask.cards:
                del world.placed[key]
        return world

    def _job_name(self, key: str) -> str:
        job = self.world.job_of(key) or self.unstarted.job_of(key)
        return job.name if job else key

    def _evictions(self, name: str, group: list[tuple[Evicted, Placed]]) -> Iterator[Finding]:
        """Judged as things stand at the end of the round, but with these victims still running."""
        world = self._without_starts(k for k, e in self.started.items() if name in (k, e.pod.gang))
        for event, victim in group:
            world.pods[event.key], world.placed[event.key] = victim.pod, victim
        victims = tuple(victim.pod for _, victim in group)
        what = f"{name or 'no job'} evicted {_names(pod.key for pod in victims)}"
        queue = Queue(world, self.claims)
        job = next((job for job in queue.jobs if job.name == name), None)
        if job is None:
            yield Finding("forbidden-victim", f"{what}, but is no job that waits")
            return
        self._note_eviction(job, group, queue)
        # It could not count on the room that a later job's victims leave over.
        earlier = Queue(world.copy(), self.claims)
        for event, victim in self.evicted[self.evicted.index(group[0]) :]:
            earlier.world.pods[event.key], earlier.world.placed[event.key] = victim.pod, victim
        if why := objection(world, job, victims):
            yield Finding("forbidden-victim", f"{what}, but {why}")
        elif not can_start(world, job, victims, [], Counter()):
            if not self._overtaken(job):
                yield Finding("evicted-in-vain", f"{what}, and cannot start even so")
        elif self._enough(earlier, job, victims) and (fewer := self._enough(queue, job, victims)):
            spared = _names(p.key for p in victims if p not in fewer[0])
            yield Finding("needless-victim", f"{what}, and could start beside {spared}")
        elif self._lower(earlier, job, group) and (lower := self._lower(queue, job, group)):
            yield Finding("victim-too-high", f"{what}, where some of {lower} would do")
        else:
            for other in queue.jobs:
                if self._holds(queue, other, job) and not self._leaves_room(queue, other, job):
                    yield Finding("held-room-taken", f"{what}, for room held for {other.name}")

    def _note_eviction(self, job: Job, group: list[tuple[Evicted, Placed]], queue: Queue) -> None:
        pods = [victim.pod for _, victim in group]
        situations = {
            "an eviction": True,
            "a preemption": any(event.cause == "Preempted" for event, _ in group),
            "a reclaim": any(event.cause == "Reclaimed" for event, _ in group),
            "a gang evicts": bool(job.gang),
            "a gang is evicted": any(pod.gang for pod in pods),
            "several victims": len(pods) > 1,
            "victims on several nodes": len({victim.node for _, victim in group}) > 1,
            "a victim without GPUs": any(not pod.ask.cards for pod in pods),
            "a victim under a budget": any(
                budget.covers.matches(pod) for budget in self.world.budgets for pod in pods
            ),
            "an eviction for an instance": any(pod.ask.profile for pod in job.pods),
            "an eviction for a share": any(pod.ask.mib for pod in job.pods),
            "an eviction beside held room": bool(queue.holders(job)),
            "an eviction beside a stuck pod": any(each.stopping for each in self.world.staying()),
        }
        self.seen.update(name for name, reached in situations.items() if reached)

    @staticmethod
    def _enough(queue: Queue, job: Job, victims: Victims) -> list[Victims]:
        """The sets that spare some of one lone pod or gang, and would do however room is held."""
        world, kept, found = queue.world, queue.spoken_for(job), []
        for options in choices(world, victims):
            taken = {pod for option in options for pod in option}
            for option in options:
                fewer = tuple(pod for pod in victims if pod not in taken or pod in option)
                if len(fewer) < len(victims) and all(
                    can_start(world, job, fewer, held, kept) for held in queue.holds(job)
                ):
                    found.append(fewer)
        return found

    def _lower(self, queue: Queue, job: Job, group: list[tuple[Evicted, Placed]]) -> str:
        """Victims of a lower priority that would have done for a single pod."""
        # A pod that started in this round may have changed the choice after it was made.
        if job.gang or self.started or any(event.cause != "Preempted" for event, _ in group):
            return ""
        highest, kept = max(victim.pod.priority for _, victim in group), queue.spoken_for(job)
        for right in rights(queue.world, job, kept):
            if right.name == "preemption":
                return _always_found(queue, job, right, below=highest)
        return ""

    def _holds(self, queue: Queue, job: Job, against: Job) -> bool:
        """It has to hold room from the other, and the scheduler knew of it before this round."""
        return job.name != against.name and self._known(job) and queue.must_hold(job, against)

    def _leaves_room(self, queue: Queue, holder: Job, job: Job) -> bool:
        """Some place that the job can have now leaves the holder a place to wait for."""
        site, lasting = self.world.site, queue.lasting(holder)
        free = self.world.staying(self.started)
        homes = site.arrangements(job.pods, free, loosely=True)
        return any(site.fits(holder.pods, [*lasting, *home]) for home in homes)

    def _turns(self) -> Iterator[Finding]:
        """No job that started took room that was held, or that a job ahead could have had."""
        site = self.world.site
        for name in dict.fromkeys(map(self._job_name, self.started)):
            taken = [e for k, e in self.started.items() if name in (k, e.pod.gang) and e.shares]
            world = self._without_starts(each.pod.key for each in taken)
            for event, victim in self.evicted:  # They may have run when it started.
                if event.key in world.placed:
                    world.placed[event.key] = victim
            queue = Queue(world, self.claims)
            job = next((job for job in queue.jobs if job.name == name), None)
            if job is None or name in self.claims:
                continue
            taken = taken if len(taken) == len(job.pods) else []  # Spare members follow singly.
            if any(job.pods[0].key == pod.key for pod in self.before.waiting()):
                self.seen.add("a start after a wait")
            if job.gang and taken:
                self.seen.add("a gang starts")
            for other in queue.jobs if taken else ():
                if self._holds(queue, other, job):
                    self.seen.add("a start beside held room")
                    if not site.fits(other.pods, queue.lasting(other) + taken):
                        yield Finding("held-room-taken", f"{name} took room held for {other.name}")
                elif self._passed(queue, other, job):
                    yield Finding("out-of-turn", f"{name} took room that {other.name} was next for")

    def _passed(self, queue: Queue, job: Job, by: Job) -> bool:
        # If several pods ended, the room that the later job took may have come free first.
        return (
            self.ends <= 1
            and self._known(job)
            and job.name != by.name
            and queue.must_precede(job, by)
            and _starts_now(queue, job, ignoring=by)
            and not self.world.site.fits(job.pods, self.world.present())
        )

    def _overtaken(self, job: Job) -> bool:
        """This round brought something that may take the room for which the job evicted."""
        claim = self.claims[job.name]
        if any(not each.pod.ask.cards and not each.pod.gang for each in self.started.values()):
            self.result.robbed |= {job.name}
            return True
        # A pod that comes or goes can change what its gang, its affinity or its spread needs.
        now, then = (
            {each.pod.key: each.pod for each in world.running()}
            for world in (self.world, self.before)
        )
        gone = self.before.placed.keys() - self.world.placed.keys()
        for key in ((now.keys() ^ then.keys()) | gone) - claim.victims:
            pod = now.get(key) or self.before.pods[key]
            if (job.gang and pod.gang == job.gang and key not in now) or any(
                attracts(p, pod) or any(t.matches(pod) for t in p.spread) for p in job.pods
            ):
                return True
        queue = Queue(self.unstarted)
        acted = {self._job_name(key) for key in self.started} | self.claims.keys()
        return any(
            queue.may_outrank(other, job) or other.shape == job.shape
            if other.name in acted
            else queue.may_outrank(other, job)
            and queue.may_hold(other, job)
            and other.name not in claim.foreseen
            for other in queue.jobs
            if other.name != job.name and (other.shape != job.shape or other.name in self.started)
        )

    def _foreseen(self, name: str) -> frozenset[str]:
        """The jobs that were ahead of this one, and held room, before it chose its victims."""
        queue = Queue(self.unstarted)
        return frozenset(
            other.name
            for job in queue.jobs
            if job.name == name
            for other in queue.holders(job)
            if self._known(other) and queue.must_outrank(other, job)
        )

    def _known(self, job: Job) -> bool:
        """It waited before this round, so the scheduler cannot have been unaware of it."""
        return job in self.before.jobs()

    def _claims(self) -> Iterator[Finding]:
        """The job that evicted starts, once its victims are gone."""
        world = self.world
        jobs = {job.name: job for job in world.jobs()}
        for name, claim in list(self.claims.items()):
            if (job := jobs.get(name)) is None:
                del self.claims[name]
                continue
            stuck = any(each.stopping for each in world.staying())
            if stuck or self._overtaken(job):
                claim = self.claims[name] = claim._replace(overtaken=True)
            stopping = world.placed.keys() - {each.pod.key for each in world.staying()}
            if stopping and (claim.victims & stopping or can_start(world, job, (), [], Counter())):
                continue
            del self.claims[name]
            if not claim.overtaken:
                text = f"{name} evicted {_names(claim.victims)}, and still waits"
                yield Finding("evicted-in-vain", text)

    def _waiting(self, queue: Queue, job: Job) -> Iterator[Finding]:
        """Whatever could start does, in free room or by evictions."""
        world, kept = self.world, queue.spoken_for(job)
        if queue.hopeless(job):
            self.seen.add("a job that can never run")
            return
        if _starts_now(queue, job):
            if hopeless := [other.name for other in queue.jobs if not queue.room_would_help(other)]:
                yield Finding("held-in-vain", f"{job.name} fits, and waits with {_names(hopeless)}")
            else:
                yield Finding("no-start", f"{job.name} fits, and waits")
            return
        if not world.quotas.allows(job.namespace, used(world, job)):
            self.seen.add("a job over quota")
        elif world.site.fits(job.pods, world.present()):
            self.seen.add("a job kept out of held room")
        if job.name in self.result.robbed or can_start(world, job, (), [], Counter()):
            if not world.site.fits(job.pods, world.present()):
                self.seen.add("a wait for stopping pods")
            if len(world.staying()) < len(world.placed) or job.name in self.result.robbed:
                return
        for right in rights(world, job, kept):
            if victims := _always_found(queue, job, right):
                yield Finding(f"no-{right.name}", f"{job.name} waits, and has a right to {victims}")
                return


def _always_found(queue: Queue, job: Job, right: Right, below: float = math.inf) -> str:
    """Victims that would do, if the job needs some and has some however room is held."""
    world, kept, found = queue.world, queue.spoken_for(job), None
    modest = right._replace(covers=lambda pod: pod.priority < below and right.covers(pod))
    for held in queue.holds(job):
        if can_start(world, job, (), held, kept):
            return ""
        if not (found := search(world, job, modest, held, kept)):
            return ""
    return _names(pod.key for pod in found or ())


def _starts_now(queue: Queue, job: Job, ignoring: Job | None = None) -> bool:
    """It fits in what is free at this moment, however room is held for others."""
    world = queue.world
    present = world.present()
    if not world.site.fits(job.pods, present):
        return False
    if ignoring:
        queue = Queue(world, queue.claimants)
        queue.jobs = [other for other in queue.jobs if other.name != ignoring.name]
    use = world.quotas.use([*job.pods, *(each.pod for each in present)]) + queue.spoken_for(job)
    return world.quotas.allows(job.namespace, use) and all(
        world.site.fits(job.pods, present + held) for held in queue.holds(job)
    )


def _names(keys: Iterable[str]) -> str:
    return ", ".join(sorted(keys))
