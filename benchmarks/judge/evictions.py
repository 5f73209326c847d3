"""Judges who was evicted in a round, and that the job which evicted starts."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from benchmarks.judge.case import original
from benchmarks.judge.fit import Placed, attracts
from benchmarks.judge.pods import Pod
from benchmarks.judge.queue import Queue
from benchmarks.judge.record import Evicted
from benchmarks.judge.review import Claim, Finding, Review, names
from benchmarks.judge.victims import (
    Victims,
    can_start,
    choices,
    objection,
    over_guarantee,
    rights,
    taken_in_turn,
    used,
)
from benchmarks.judge.waits import always_found
from benchmarks.judge.world import Job

LOOP = 4
"""A pod and its replacements are evicted so often in one step only by a loop."""
CLEARLY_YOUNGER_S = 2


def eviction(review: Review, pod: Pod) -> Iterator[Finding]:
    if refusal := review.world.refusal([pod]):
        yield Finding("budget-broken", refusal)
    line = review.played.step, original(pod.key)
    review.result.evictions[line] += 1
    if review.result.evictions[line] >= LOOP:
        yield Finding("loop", f"{line[1]} and its replacements were evicted {LOOP} times")


def back_and_forth(review: Review) -> Iterator[Finding]:
    """Within one step no user acts, so two teams cannot both have too much of a model."""
    world, seat = review.world, review.world.quotas.seat
    for event, victim in review.evicted:
        if event.job in world.pods and victim.shares:
            step, model = review.played.step, world.site.nodes[victim.node].model
            taker, loser = seat(world.pods[event.job]), seat(victim.pod)
            if taker != loser and event.cause == "Reclaimed":
                review.result.takings |= {(step, model, taker, loser)}
                if (step, model, loser, taker) in review.result.takings:
                    yield Finding("in-turn", f"{taker} and {loser} evicted each other")


def note_claims(review: Review) -> dict[str, list[tuple[Evicted, Placed]]]:
    """Gives this round's victims by job."""
    by_job: dict[str, list[tuple[Evicted, Placed]]] = {}
    for event, victim in review.evicted:
        by_job.setdefault(review.job_name(event.job), []).append((event, victim))
    for name, group in by_job.items():
        earlier = review.claims[name].victims if name in review.claims else frozenset()
        victims = earlier.union(event.key for event, _ in group)
        review.claims[name] = Claim(victims, _foreseen(review, name))
    return by_job


def choice_of_victims(
    review: Review, name: str, group: list[tuple[Evicted, Placed]]
) -> Iterator[Finding]:
    """Judged as things stand at the end of the round, but with these victims still running."""
    world = review.without_starts(k for k, e in review.started.items() if name in (k, e.pod.gang))
    for event, victim in group:
        world.pods[event.key], world.placed[event.key] = victim.pod, victim
    victims = tuple(victim.pod for _, victim in group)
    what = f"{name or 'no job'} evicted {names(pod.key for pod in victims)}"
    queue = Queue(world, review.claims)
    job = next((job for job in queue.jobs if job.name == name), None)
    if job is None:
        yield Finding("forbidden-victim", f"{what}, but is no job that waits")
        return
    _note_eviction(review, job, group, queue)
    # It could not count on the room that a later job's victims leave over.
    earlier = Queue(world.copy(), review.claims)
    for event, victim in review.evicted[review.evicted.index(group[0]) :]:
        earlier.world.pods[event.key], earlier.world.placed[event.key] = victim.pod, victim
    # Nor could it know that a later job would take a team nearer to its guarantee.
    at = max(at for at, event in review.played.events if event == group[-1][0])
    both = _with_replicas(review, queue, job, review.evicted.index(group[0]))
    if (why := objection(world, both, victims, at)) and objection(earlier.world, both, victims, at):
        yield Finding("forbidden-victim", f"{what}, but {why}")
    elif not can_start(world, job, victims, [], Counter()):
        if not _overtaken(review, job):
            yield Finding("evicted-in-vain", f"{what}, and cannot start even so")
    elif _enough(earlier, job, victims) and (fewer := _enough(queue, job, victims)):
        spared = names(p.key for p in victims if p not in fewer[0])
        yield Finding("needless-victim", f"{what}, and could start beside {spared}")
    elif _lower(review, earlier, job, group) and (lower := _lower(review, queue, job, group)):
        yield Finding("victim-too-high", f"{what}, where some of {lower} would do")
    elif _younger(review, earlier, job, victims) and (
        young := _younger(review, queue, job, victims)
    ):
        yield Finding("victim-too-old", f"{what}, where {young} would lose less work")
    else:
        for other in queue.jobs:
            if review.holds(queue, other, job) and not _leaves_room(review, queue, other, job):
                yield Finding("held-room-taken", f"{what}, for room held for {other.name}")


def _with_replicas(review: Review, queue: Queue, job: Job, turn: int) -> Job:
    """Those that evicted before it in this round count for its team, on the same model."""
    if len(queue.world.variants(job)) > 1:
        return job
    before = {event.job for event, _ in review.evicted[:turn]} - {job.name}
    like = (other for other in queue.jobs if other.name in before and other.shape == job.shape)
    return replace(job, pods=job.pods + tuple(pod for other in like for pod in other.pods))


def _note_eviction(
    review: Review, job: Job, group: list[tuple[Evicted, Placed]], queue: Queue
) -> None:
    pods, world = [victim.pod for _, victim in group], queue.world
    quotas, seat = world.quotas, world.quotas.seat(job.pods[0])
    others = {quotas.seat(pod) for pod in pods if pod.ask.cards} - {seat}
    in_tree = bool(world.case.tree and others and seat in quotas.teams)
    model, after = world.model_of(pods[0]), used(world, job, tuple(pods))
    situations = {
        "an eviction": True,
        "a preemption": any(event.cause == "Preempted" for event, _ in group),
        "a reclaim": any(event.cause == "Reclaimed" for event, _ in group),
        "a reclaim for a team's guarantee": in_tree and quotas.within(job.pods[0], after),
        "a reclaim for a team's share": in_tree
        and not quotas.covers(quotas.teams[seat], model, after),
        "a reclaim from a relative": in_tree
        and any(quotas.branch(seat, other) != quotas.path(seat) for other in others),
        "a reclaim from a namespace in no team": in_tree and bool(others - quotas.teams.keys()),
        "a reclaim among several models": in_tree and len(quotas.models) > 1,
        "a reclaim that takes a team below its guarantee": not taken_in_turn(
            world, job, tuple(pods), over_guarantee(world), straddles=False
        ),
        "an eviction beside a pod that may not go": any(
            world.shields(each.pod, job, world.now) for each in world.running() if each.shares
        ),
        "a gang evicts": bool(job.gang),
        "a gang is evicted": any(pod.gang for pod in pods),
        "several victims": len(pods) > 1,
        "victims on several nodes": len({victim.node for _, victim in group}) > 1,
        "a victim without GPUs": any(not pod.ask.cards for pod in pods),
        "a victim under a budget": any(
            budget.covers.matches(pod) for budget in review.world.budgets for pod in pods
        ),
        "an eviction for an instance": any(pod.ask.profile for pod in job.pods),
        "an eviction for a share": any(pod.ask.mib for pod in job.pods),
        "an eviction beside held room": bool(queue.holders(job)),
        "an eviction beside a stuck pod": any(each.stopping for each in review.world.staying()),
    }
    review.seen.update(name for name, reached in situations.items() if reached)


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


def _lower(review: Review, queue: Queue, job: Job, group: list[tuple[Evicted, Placed]]) -> str:
    """Victims of a lower priority that would have done for a single pod."""
    # A pod that started in this round may have changed the choice after it was made.
    if job.gang or review.started or any(event.cause != "Preempted" for event, _ in group):
        return ""
    highest, kept = max(victim.pod.priority for _, victim in group), queue.spoken_for(job)
    for right in rights(queue.world, job, kept):
        if right.name == "preemption":
            return always_found(queue, job, right, below=highest)
    return ""


def _younger(review: Review, queue: Queue, job: Job, victims: Victims) -> str:
    """A pod like a reclaim's one victim that is clearly younger, and would have done."""
    world, (victim, *others), kept = queue.world, victims, queue.spoken_for(job)
    reclaimed = any(e.key == victim.key and e.cause == "Reclaimed" for e, _ in review.evicted)
    if not reclaimed or others or job.gang or victim.gang or review.started or world.budgets:
        return ""
    for pod in (each.pod for each in world.running() if not each.pod.gang):
        if (
            (pod.namespace, pod.priority, pod.ask)
            == (victim.namespace, victim.priority, victim.ask)
            and world.model_of(pod) == world.model_of(victim) != ""
            and world.began[pod.key] >= world.began[victim.key] + CLEARLY_YOUNGER_S
            and not world.shields(pod, job, review.played.began)
            and all(can_start(world, job, (pod,), held, kept) for held in queue.holds(job))
        ):
            return pod.key
    return ""


def _leaves_room(review: Review, queue: Queue, holder: Job, job: Job) -> bool:
    """Some place that the job can have now leaves the holder a place to wait for."""
    site, lasting = review.world.site, queue.lasting(holder)
    free = review.world.staying(review.started)
    homes = site.arrangements(job.pods, free, loosely=True)
    return any(site.fits(holder.pods, [*lasting, *home]) for home in homes)


def _overtaken(review: Review, job: Job) -> bool:
    """This round brought something that may take the room for which the job evicted."""
    claim = review.claims[job.name]
    if any(not each.pod.ask.cards and not each.pod.gang for each in review.started.values()):
        review.result.robbed |= {job.name}
        return True
    # A pod that comes or goes can change what its gang, its affinity or its spread needs.
    now, then = (
        {each.pod.key: each.pod for each in world.running()}
        for world in (review.world, review.before)
    )
    gone = review.before.placed.keys() - review.world.placed.keys()
    for key in ((now.keys() ^ then.keys()) | gone) - claim.victims:
        pod = now.get(key) or review.before.pods[key]
        if (job.gang and pod.gang == job.gang and key not in now) or any(
            attracts(p, pod) or any(t.matches(pod) for t in p.spread) for p in job.pods
        ):
            return True
    queue = Queue(review.unstarted)
    acted = {review.job_name(key) for key in review.started} | review.claims.keys()
    return any(
        queue.may_outrank(other, job) or other.shape == job.shape
        if other.name in acted
        else queue.may_outrank(other, job)
        and queue.may_hold(other, job)
        and other.name not in claim.foreseen
        for other in queue.jobs
        if other.name != job.name and (other.shape != job.shape or other.name in review.started)
    )


def _foreseen(review: Review, name: str) -> frozenset[str]:
    """The jobs that were ahead of this one, and held room, before it chose its victims."""
    queue = Queue(review.unstarted)
    return frozenset(
        other.name
        for job in queue.jobs
        if job.name == name
        for other in queue.holders(job)
        if review.known(other) and queue.must_outrank(other, job)
    )


def starts_after_evicting(review: Review) -> Iterator[Finding]:
    """The job that evicted starts, once its victims are gone."""
    world = review.world
    jobs = {job.name: job for job in world.jobs()}
    for name, claim in list(review.claims.items()):
        if (job := jobs.get(name)) is None:
            del review.claims[name]
            continue
        stuck = any(each.stopping for each in world.staying())
        if stuck or _overtaken(review, job):
            claim = review.claims[name] = claim._replace(overtaken=True)
        stopping = world.placed.keys() - {each.pod.key for each in world.staying()}
        if stopping and (claim.victims & stopping or can_start(world, job, (), [], Counter())):
            continue
        del review.claims[name]
        if not claim.overtaken:
            text = f"{name} evicted {names(claim.victims)}, and still waits"
            yield Finding("evicted-in-vain", text)
