"""Judges cases whose pods are all alike, where the manual says exactly how many each team runs."""

from collections.abc import Iterator

from benchmarks.judge.case import Create
from benchmarks.judge.quotas import Use
from benchmarks.judge.review import Finding, Review, names
from benchmarks.judge.trees import CARD


def splits(review: Review) -> Iterator[Finding]:
    """At rest no card is idle in vain, and after a team has come each has its share."""
    world, quotas, step = review.world, review.world.quotas, review.played.step
    came = step < len(world.case.steps) and isinstance(world.case.steps[step], Create)
    if review.evicted:
        review.seen.add("an eviction in a flood")
        if not came:
            victims = names(event.key for event, _ in review.evicted)
            yield Finding("evicted-for-an-end", f"a pod ended, and {victims} went")
    if len(world.running()) < len(world.placed):
        return
    (model,), used = quotas.models, world.use(world.present())
    for job in {quotas.seat(job.pods[0]): job for job in world.jobs()}.values():
        if world.admits(job, world.present(), [], Use()):
            yield Finding("no-start", f"{job.name} fits, and waits")
    shares = quotas.shares(used + quotas.use(world.waiting()), model) if came else None
    for seat, share in (shares or {}).items():
        leaf = not any(team.parent == seat for team in quotas.teams.values())
        runs, owed = quotas.held(quotas.teams[seat], used)[model] // CARD, share // CARD
        if leaf and runs < owed:
            yield Finding("wrong-split", f"{seat} runs {runs} pods, of a share of {owed}")
