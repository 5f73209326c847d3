"""Judges what started in a round: its room, its gang, its quota and its turn."""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks.judge.case import MODELS
from benchmarks.judge.fit import Placed, loads, shares_on
from benchmarks.judge.queue import Queue
from benchmarks.judge.review import Finding, Review, names
from benchmarks.judge.waits import starts_now
from benchmarks.judge.world import Job, World


def booking(review: Review, new: Placed) -> Iterator[Finding]:
    site, present = review.world.site, review.world.present()
    pod, node = new.pod, site.nodes[new.node]
    # Two schedulers can both count on the same room, as docs/architecture.md says.
    racing = {k for k, e in review.started.items() if bool(e.shares) != bool(new.shares)}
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


def whole_gangs(review: Review) -> Iterator[Finding]:
    """A gang starts whole, and goes whole if it would fall below its size."""
    started = [each.pod for each in review.started.values() if each.pod.ask.cards]
    touched = [*started, *(victim.pod for _, victim in review.evicted)]
    for gang, size in {pod.gang: pod.gang_size for pod in touched if pod.gang}.items():
        members = review.world.members(gang)
        if members and review.world.strength(gang) < size:
            yield Finding("partial-gang", f"{len(members)} of {gang}'s {size} members run")


def affinity_and_spread(review: Review) -> Iterator[Finding]:
    """Binds may land in another order than the one in which they were decided."""
    site = review.world.site
    fussy = [each for each in review.started.values() if each.pod.near or each.pod.spread]
    keys = {each.pod.key for each in fussy}

    def possible(placed: list[Placed]) -> bool:
        left = list(fussy)
        while ready := [e for e in left if site.in_order(e.pod, site.nodes[e.node], placed)]:
            placed.append(ready[0])
            left.remove(ready[0])
        return not left

    now = [each for each in review.world.present() if each.pod.key not in keys]
    if not possible(now) and not possible(review.before.present()):
        yield Finding("over-booked", f"affinity or spread forbids {names(keys)} there")


def within_quotas(review: Review) -> Iterator[Finding]:
    """A team may start beside one that was at its limit, so any order does."""
    world = review.world
    left = [each for each in review.started.values() if each.shares]
    use = world.use(world.present())

    def may_be_last(each: Placed) -> bool:
        model = MODELS[world.site.nodes[each.node].model]
        return world.quotas.allows(replace(each.pod, ask=each.pod.ask._replace(model=model)), use)

    while last := next(filter(may_be_last, left), None):
        left.remove(last)
        use -= world.use([last])
    if left:
        yield Finding("over-quota", f"{names(e.pod.key for e in left)} brought use to {dict(use)}")


def turns(review: Review) -> Iterator[Finding]:
    """No job that started took room that was held, or that a job ahead could have had."""
    site = review.world.site
    for name in dict.fromkeys(map(review.job_name, review.started)):
        taken = [e for k, e in review.started.items() if name in (k, e.pod.gang) and e.shares]
        world = review.without_starts(each.pod.key for each in taken)
        for event, victim in review.evicted:  # They may have run when it started.
            if event.key in world.placed:
                world.placed[event.key] = victim
        queue = Queue(world, review.claims)
        job = next((job for job in queue.jobs if job.name == name), None)
        if job is None or name in review.claims:
            continue
        taken = taken if len(taken) == len(job.pods) else []  # Spare members follow singly.
        if any(job.pods[0].key == pod.key for pod in review.before.waiting()):
            review.seen.add("a start after a wait")
        if job.gang and taken:
            review.seen.add("a gang starts")
        for other in queue.jobs if taken else ():
            if (
                other.pods[0].person != job.pods[0].person
                and other.since < job.since
                and not queue.may_outrank(job, other)
                and queue.must_precede(job, other)
            ):
                review.seen.add("a start before an older job, by recent use")
            if review.holds(queue, other, job):
                review.seen.add("a start beside held room")
                left = site.fits(other.pods, queue.lasting(other) + taken)
                if not (left or _claimed_before(review, world, name, other)):
                    yield Finding("held-room-taken", f"{name} took room held for {other.name}")
            elif _passed(review, queue, other, job):
                yield Finding("out-of-turn", f"{name} took room that {other.name} was next for")


def _claimed_before(review: Review, world: World, name: str, other: Job) -> bool:
    """A claim on stopping pods' room gives way to a job that came later only if that can start."""
    came_later = other.pods[0].key not in review.before.awaiting.get(name, world.pods)
    return came_later and not world.site.fits(other.pods, world.present())


def _passed(review: Review, queue: Queue, job: Job, by: Job) -> bool:
    quotas = review.world.quotas
    # It claimed a stopping pod's room, whose end may then have brought the other within its share.
    if (
        by.name in review.before.awaiting
        and by.priority >= job.priority
        and quotas.branch(quotas.seat(job.pods[0]), quotas.seat(by.pods[0]))
    ):
        return False
    # If several pods ended, the room that the later job took may have come free first.
    return (
        review.ends <= 1
        and review.known(job)
        and job.name != by.name
        and queue.must_precede(job, by)
        and starts_now(queue, job, ignoring=by)
        and not review.world.site.fits(job.pods, review.world.present())
    )
