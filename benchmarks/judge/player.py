"""Plays a case's users, controllers and kubelets through a driver, and has each round judged."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from benchmarks.judge.case import (
    STOPS_AFTER,
    Case,
    Create,
    Delete,
    Edit,
    Json,
    Step,
    Wait,
    key_of,
    merged,
    original,
    successor,
)
from benchmarks.judge.oracle import OMISSIONS, opening, review
from benchmarks.judge.record import Applied, Broke, Deleted, Event, Evicted, Gone, Round
from benchmarks.judge.review import Finding, Verdict
from benchmarks.judge.world import World

Action = Applied | Deleted | Gone
PATIENCE_S = 75.0
"""The manual gives a blocked job a minute to try again."""
_MOST_EVICTIONS = 4


class Driver(Protocol):
    patience_s: float
    """How long the scheduler may take to do what the rules demand."""

    def now(self) -> float: ...

    async def act(self, actions: Sequence[Action]) -> None:
        """A pod that is told to stop stays until it is `Gone`."""

    async def wait(self, seconds: float) -> None: ...

    async def settle(self, world: World) -> list[tuple[float, Event]]:
        """What the schedulers have done, once they pause. `world` has all that came before."""


@dataclass
class Outcome:
    case: Case
    record: list[Round]
    verdict: Verdict


async def play(case: Case, driver: Driver) -> Outcome:
    """Stops at the first round with a finding, since what follows could be its consequence."""
    player = Player(case, driver)
    for number, step in enumerate([*case.steps, Wait(70)]):
        await player.take(number, step)
    return player.outcome


def _unjudged(last: Verdict, played: Round) -> Verdict:
    world = last.world.copy()
    for at, event in played.events:
        world.fold(at, event)
    world.advance(played.ended)
    events = [event for _, event in played.events]
    findings = [Finding("broke", event.text) for event in events if isinstance(event, Broke)]
    counts = last.evictions + Counter(
        (played.step, original(event.key)) for event in events if isinstance(event, Evicted)
    )
    findings += [
        Finding("loop", f"{key} and its replacements were evicted {count} times")
        for (_, key), count in counts.items()
        if count > _MOST_EVICTIONS
    ]
    return Verdict(world, findings, evictions=counts)


class Player:
    """Without the oracle it only keeps the record, and then any cluster and any pod will do."""

    def __init__(self, case: Case, driver: Driver, *, oracle: bool = True) -> None:
        self.driver = driver
        self._review = review if oracle else _unjudged
        self.outcome = Outcome(case, [], opening(case))
        self.manifests: dict[str, Json] = {}
        self.latest: dict[str, str] = {}
        """The newest replacement of each pod of the case."""
        self.leave_in: dict[str, int] = {}
        """The step in which each stopping pod is gone."""
        self.to_replace: list[str] = []
        self.step = 0
        self.prompt = False
        """No pod lingers that is told to stop from now on."""
        self.ends_at_once: int | None = None
        """At most so many pods are gone in one round."""

    @property
    def world(self) -> World:
        return self.outcome.verdict.world

    async def take(self, number: int, step: Step) -> None:
        self.step = number
        if self.outcome.verdict.findings:
            return
        if isinstance(step, Wait):
            await self.driver.wait(step.seconds)
            await self._round([])
        elif actions := self._actions(step):
            await self._round(actions)
        await self._aftermath()

    async def at_once(self, *steps: Create | Delete | Edit) -> None:
        """Several steps, between which the schedulers do not come to rest."""
        await self._round([action for step in steps for action in self._actions(step)])
        await self._aftermath()

    async def _aftermath(self) -> None:
        # Replacements come while the victims still stop, so they compete for the freed room.
        while not self.outcome.verdict.findings and (
            actions := self._replacements() or self._departures()
        ):
            await self._round(actions)

    def _actions(self, step: Create | Delete | Edit) -> list[Action]:
        world = self.world
        if isinstance(step, Create):
            return [self._apply(manifest) for manifest in step.pods]
        if isinstance(step, Edit):
            keys = [self.latest[key] for key in step.keys]
            running = {each.pod.key for each in world.running()}
            if not set(keys) <= (running if "status" in step.patch else world.pods.keys()):
                return []
            return [self._apply(merged(self.manifests[key], step.patch)) for key in keys]
        key = self.latest[step.key]
        if key not in world.placed:
            return [Gone(key)] if key in world.pods else []
        if world.placed[key].stopping:
            return []
        self._stops(key, replaced=step.replaced)
        return [Deleted(key)]

    def _apply(self, manifest: Json) -> Applied:
        key = key_of(manifest)
        self.manifests[key], self.latest[original(key)] = manifest, key
        return Applied(manifest)

    def _stops(self, key: str, *, replaced: bool) -> None:
        lingers = int(self.manifests[key]["metadata"]["annotations"].get(STOPS_AFTER, 0))
        self.leave_in[key] = self.step + (0 if self.prompt else lingers)
        if replaced:
            self.to_replace.append(key)

    def _replacements(self) -> list[Action]:
        manifests = [successor(self.manifests[key]) for key in sorted(self.to_replace)]
        self.to_replace.clear()
        return [self._apply(manifest) for manifest in manifests]

    def _departures(self) -> list[Action]:
        due = [k for k, at in self.leave_in.items() if at <= self.step and k in self.world.placed]
        return [Gone(key) for key in sorted(due)[: self.ends_at_once]]

    async def _round(self, actions: list[Action]) -> None:
        driver, last = self.driver, self.outcome.verdict
        began = driver.now()
        events: list[tuple[float, Event]] = [(began, action) for action in actions]
        world = last.world.copy()
        for action in actions:
            world.fold(began, action)
        await driver.act(actions)
        while True:
            events += await driver.settle(world)
            played = Round(self.step, began, driver.now(), tuple(events))
            verdict = self._review(last, played)
            kinds, world = {finding.kind for finding in verdict.findings}, verdict.world
            if not kinds & OMISSIONS or driver.now() - began > driver.patience_s:
                break
            await driver.wait(0.3 + (driver.now() - began) / 2)
        self.outcome.record.append(played)
        self.outcome.verdict = verdict
        for _, event in events:
            if isinstance(event, Evicted) and event.key not in self.leave_in:
                owners = self.manifests[event.key]["metadata"].get("ownerReferences", ())
                self._stops(event.key, replaced=bool(owners))
