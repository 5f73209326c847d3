"""Judges what still waits after a round."""

import math
from collections import Counter
from collections.abc import Iterator

from benchmarks.judge.fit import TooHardError
from benchmarks.judge.queue import Queue
from benchmarks.judge.review import Finding, Review, names
from benchmarks.judge.victims import (
    Right,
    can_start,
    rights,
    search,
)
from benchmarks.judge.world import Job, World


def waiting(review: Review, queue: Queue, job: Job) -> Iterator[Finding]:
    """Whatever could start does, in free room or by evictions."""
    world, kept = review.world, queue.spoken_for(job)
    if queue.hopeless(job):
        review.seen.add("a job that can never run")
        return
    if starts_now(queue, job):
        if hopeless := [other.name for other in queue.jobs if not queue.room_would_help(other)]:
            yield Finding("held-in-vain", f"{job.name} fits, and waits with {names(hopeless)}")
        else:
            yield Finding("no-start", f"{job.name} fits, and waits")
        return
    if not world.allows(job, world.staying()):
        review.seen.add("a job over quota")
    elif world.site.fits(job.pods, world.present()):
        review.seen.add("a job kept out of held room")
    if job.name in review.result.robbed or can_start(world, job, (), [], Counter()):
        if not world.site.fits(job.pods, world.present()):
            review.seen.add("a wait for stopping pods")
        if len(world.staying()) < len(world.placed) or job.name in review.result.robbed:
            return
    for right in rights(world, job, kept):
        if victims := always_found(queue, job, right):
            yield Finding(f"no-{right.name}", f"{job.name} waits, and has a right to {victims}")
            return


def awaits(world: World, job: Job) -> bool:
    """A job that may evict claims the room of stopping pods, and counts in its quota from then."""
    if len(world.staying()) == len(world.placed) or not all(pod.preempts for pod in job.pods):
        return False
    world.site.new_question()
    try:
        return can_start(world, job, (), [], Counter())
    except TooHardError:
        return True


def always_found(queue: Queue, job: Job, right: Right, below: float = math.inf) -> str:
    """Victims that would do, if the job needs some and has some however room is held."""
    world, kept, found = queue.world, queue.spoken_for(job), None
    modest = right._replace(covers=lambda pod: pod.priority < below and right.covers(pod))
    for held in queue.holds(job):
        if can_start(world, job, (), held, kept):
            return ""
        if not (found := search(world, modest, held, kept)):
            return ""
    return names(pod.key for pod in found or ())


def starts_now(queue: Queue, job: Job, ignoring: Job | None = None) -> bool:
    """It fits in what is free at this moment, however room is held for others."""
    world = queue.world
    present = world.present()
    if not world.site.fits(job.pods, present):
        return False
    if ignoring and ignoring.name not in world.awaiting:
        queue = Queue(world, queue.claimants)
        queue.jobs = [other for other in queue.jobs if other.name != ignoring.name]
    kept = queue.spoken_for(job)
    return all(world.admits(job, present, held, kept) for held in queue.holds(job))
