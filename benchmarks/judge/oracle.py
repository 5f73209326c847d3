"""Judges a record round by round, from the manual's rules alone."""

from collections.abc import Iterable, Iterator

from benchmarks.judge.case import Case
from benchmarks.judge.evictions import (
    back_and_forth,
    choice_of_victims,
    eviction,
    note_claims,
    starts_after_evicting,
)
from benchmarks.judge.fit import Placed, TooHardError
from benchmarks.judge.floods import splits
from benchmarks.judge.queue import Queue
from benchmarks.judge.record import Aborted, Bound, Broke, Evicted, Round
from benchmarks.judge.review import Finding, Review, Verdict
from benchmarks.judge.starts import affinity_and_spread, booking, turns, whole_gangs, within_quotas
from benchmarks.judge.waits import awaits, waiting
from benchmarks.judge.world import World

OMISSIONS = {"no-start", "no-preemption", "no-reclaim", "held-in-vain"}
OMISSIONS |= {"evicted-in-vain", "partial-gang", "wrong-split"}
"""The kinds of finding that the scheduler can still mend by doing more."""


def opening(case: Case) -> Verdict:
    return Verdict(World(case))


def review(last: Verdict, played: Round) -> Verdict:
    """Leaves `last` as it is, so a driver can ask whether a round may end yet."""
    this = Review(last, played)
    _fold(this)
    if any(isinstance(event, Broke) for _, event in played.events):
        return this.result
    for check in whole_gangs, affinity_and_spread, within_quotas, back_and_forth:
        _ask(this, check(this))
    if this.world.case.flood:
        _ask(this, splits(this))
        return this.result
    for name, group in note_claims(this).items():
        _ask(this, choice_of_victims(this, name, group))
    _ask(this, turns(this))
    _ask(this, starts_after_evicting(this))
    queue = Queue(this.world, this.claims)
    for job in queue.jobs:
        _ask(this, waiting(this, queue, job))
    world, before, there = this.world, this.world.awaiting, frozenset(this.world.pods)
    world.awaiting = {j.name: before.get(j.name, there) for j in queue.jobs if awaits(world, j)}
    return this.result


def judge(case: Case, record: Iterable[Round]) -> Verdict:
    """Stops at the first round with a finding."""
    verdict = opening(case)
    for played in record:
        if (verdict := review(verdict, played)).findings:
            break
    return verdict


def _ask(this: Review, findings: Iterator[Finding]) -> None:
    this.world.site.new_question()
    try:
        this.result.findings.extend(findings)
    except TooHardError:
        this.seen.add("a question too hard to answer")


def _fold(this: Review) -> None:
    world = this.world
    for at, event in this.played.events:
        match event:
            case Bound(key, node, shares):
                this.started[key] = Placed(world.pods[key], node, shares)
                this.result.findings.extend(booking(this, this.started[key]))
            case Evicted(key) if key in world.placed and not world.placed[key].stopping:
                this.evicted.append((event, world.placed[key]))
                this.result.findings.extend(eviction(this, world.pods[key]))
            case Broke(text):
                this.result.findings.append(Finding("broke", text))
            case Aborted(key, text):
                this.result.findings.append(Finding("gang-aborted", f"{key}: {text}"))
        count = len(world.placed)
        world.fold(at, event)
        this.ends += len(world.placed) < count
    world.advance(this.played.ended)
