"""Plays each round of a live case again in process, from the state that the live one began in.

A whole case cannot be compared: the policy learns from all pods of the cluster, so it may choose
other cards, and everything after that differs.
"""

import asyncio
from collections import Counter
from typing import NamedTuple

from benchmarks.judge.case import Json, key_of
from benchmarks.judge.in_process import InProcessDriver
from benchmarks.judge.oracle import opening, review
from benchmarks.judge.player import Outcome
from benchmarks.judge.queue import Queue
from benchmarks.judge.record import Applied, Bound, Deleted, Event, Evicted, Gone, Round
from benchmarks.judge.review import Finding
from benchmarks.judge.world import World


class Deed(NamedTuple):
    """What one job did in a round. Replicas are alike, so it is named by its workload."""

    workload: str
    verb: str
    victims: int | None
    """Counted for a lone pod. Which of a gang's minimal sets goes is the scheduler's choice."""


def compare(live: Outcome) -> tuple[int, list[Finding]]:
    """How many rounds were compared, and the differences."""
    verdict, manifests = opening(live.case), dict[str, Json]()
    compared, differences = 0, []
    for played in live.record:
        before, verdict = verdict, review(verdict, played)
        world = before.world
        # The manifests do not show a claim, or that a gang has lost a member.
        lost = any(pod.gang and world.members(pod.gang) for pod, _ in world.ended.values())
        if not (before.claims or before.robbed or lost or verdict.findings or _contested(world)):
            there = _deeds(world, played.began, [event for _, event in played.events])
            here = _deeds(world, played.began, asyncio.run(_again(live, world, manifests, played)))
            # When several jobs act, the first one's choice of cards decides what the next can do.
            if len(there) <= 1 and len(here) <= 1:
                compared += 1
                if there != here:
                    text = f"in step {played.step}: live {there}, and in process {here}"
                    differences.append(Finding("live-differs", text))
        manifests |= {
            key_of(e.manifest): e.manifest for _, e in played.events if isinstance(e, Applied)
        }
    return compared, differences


def _contested(world: World) -> bool:
    """A job may have claimed a stopping pod's room, which one ahead would hold if it were free."""
    queue = Queue(world)
    return any(each.stopping for each in world.present()) and any(map(queue.holders, queue.jobs))


async def _again(
    live: Outcome, world: World, manifests: dict[str, Json], played: Round
) -> list[Event]:
    driver, world = InProcessDriver(live.case), world.copy()
    driver.restore(world, manifests)
    actions = [event for _, event in played.events if isinstance(event, Applied | Deleted | Gone)]
    await driver.wait(played.began - world.now)
    await driver.act(actions)
    for action in actions:
        world.fold(played.began, action)
    return [*actions, *(event for _, event in await driver.settle(world))]


def _deeds(world: World, at: float, events: list[Event]) -> list[Deed]:
    world, counts = world.copy(), Counter[tuple[str, str, str]]()
    for event in events:
        world.fold(at, event)
        if isinstance(event, Bound | Evicted):
            pod = world.pods[event.key if isinstance(event, Bound) else event.job]
            verb = "starts" if isinstance(event, Bound) else "evicts"
            counts[pod.gang or pod.key, pod.labels["app"], verb] += bool(
                not pod.gang and verb == "evicts"
            )
    return [Deed(app, verb, count or None) for (_, app, verb), count in counts.items()]
