"""Plays a case until a pod waits, asks why, follows the first remedy, and judges the sequel."""

import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol

from benchmarks.judge.case import Create, Delete, Edit, Json, Wait, key_of, original, successor
from benchmarks.judge.manifests import UNGATE
from benchmarks.judge.player import Driver, Outcome, Player
from benchmarks.judge.pods import Pod
from benchmarks.judge.record import Bound
from benchmarks.judge.remedies.cases import Trial
from benchmarks.judge.remedies.reader import Reader, UnusableError, node_patch
from benchmarks.judge.review import Finding
from benchmarks.judge.world import World

_RETRY = Wait(70)
"""The manual gives a blocked job a minute to try again."""


class Asking(Driver, Protocol):
    async def why(self, key: str) -> Json: ...

    def card_uuid(self, node: str, index: int) -> str: ...

    async def put(self, change: Json) -> None:
        """A merge patch for the object that it names, which is created if need be."""


@dataclass
class Result:
    trial: Trial
    outcome: Outcome
    pod: str = ""
    """Empty if none waited."""
    answer: Json = field(default_factory=dict)
    asked_after: int = 0
    """So many rounds."""
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What else is worth counting."""

    @property
    def remedy(self) -> Json:
        """The first one, or nothing."""
        return next(iter(self.answer.get("remedies", ())), {})


async def check(trial: Trial, driver: Asking) -> Result:
    player = await _until_a_pod_waits(trial, driver)
    result = Result(trial, player.outcome, asked_after=len(player.outcome.record))
    if not player.outcome.verdict.findings and (keys := _waiting(player.world)):
        result.pod = keys[trial.choice % len(keys)]
        try:
            result.answer = await driver.why(result.pod)
        except Exception:  # noqa: BLE001 (whatever it is, it is a finding)
            result.findings.append(Finding("broke", traceback.format_exc(limit=-3).strip()))
    if result.remedy:
        before = player.world
        reader = Reader(before, player.manifests, result.pod)
        try:
            for step in result.remedy["steps"]:
                reader.read(step)
        except UnusableError as error:
            result.findings.append(Finding("unusable", str(error)))
        else:
            player.prompt, player.ends_at_once = True, 1 if trial.one_by_one else None
            await _follow(reader, player, driver)
            while not (sequel := _Sequel(result, reader, before, player)).started:
                if player.outcome.verdict.findings or driver.now() > before.now + driver.patience_s:
                    break
                await _rest(player)
            result.findings += sequel.findings()
            result.notes += sequel.notes()
    result.findings[:0] = player.outcome.verdict.findings
    return result


def _waiting(world: World) -> list[str]:
    """Gated pods too."""
    pods = (pod for key, pod in sorted(world.pods.items()) if key not in world.placed)
    return [pod.key for pod in pods if pod.ask.cards and pod.phase != "Succeeded"]


async def _cordon_card(driver: Asking, node: str, index: int, reason: str | None) -> None:
    annotations = {f"cordon.gpubus.io/{driver.card_uuid(node, index)}": reason}
    await driver.put(node_patch(node, metadata={"annotations": annotations}))


async def _rest(player: Player) -> None:
    """Until a whole retry has passed in which the schedulers did nothing."""
    while not player.outcome.verdict.findings:
        await player.take(player.step, _RETRY)
        if not player.outcome.record[-1].events:
            return


async def _until_a_pod_waits(trial: Trial, driver: Asking) -> Player:
    player = Player(trial.case, driver, oracle=False)
    for name in trial.cordoned_nodes:
        await driver.put(node_patch(name, spec={"unschedulable": True}))
    for name, index in trial.cordoned_cards:
        await _cordon_card(driver, name, index, "to be looked at")
    for number, step in enumerate(trial.case.steps):
        await player.take(number, step)
        if number >= trial.earliest and _waiting(player.world):
            await _rest(player)
            if _waiting(player.world):
                break
    return player


async def _follow(reader: Reader, player: Player, driver: Asking) -> None:
    """The pod is mended first, so that no room is free while it is out of the queue.

    From here on, a pod that is told to stop does so. Those that were stopping already are gone
    last, unless the remedy names them, and the stuck ones stay.
    """
    before = player.world
    for patch in reader.patches:
        await driver.put(patch)
    for node, index in reader.uncordoned:
        await _cordon_card(driver, node, index, None)
    for key in (*reader.awaited, *reader.removed):
        if key in player.leave_in:
            player.leave_in[key] = player.step
    again = [successor(reader.members[key]) for key in sorted(reader.changed)]
    await player.at_once(
        *(Delete(original(key)) for key in sorted(reader.changed)),
        Edit(tuple(original(k) for k in reader.ungated if k not in reader.changed), UNGATE),
        Create((*again, *reader.added)),
        *(
            Delete(original(key), replaced)
            for key, replaced in reader.removed.items()
            if player.latest[original(key)] == key
        ),
    )
    await _rest(player)
    for key, each in before.placed.items():
        if each.stopping and before.now < before.stuck_at(each):
            player.leave_in[key] = player.step
    await player.at_once()
    await _rest(player)


class _Sequel:
    """Compares the cluster as it was at the question with the one that the remedy has left."""

    def __init__(self, result: Result, reader: Reader, before: World, player: Player) -> None:
        self._reader, self._named = reader, set(result.remedy.get("stops", ()))
        self._before, self._after = before, player.world
        self._pod = before.pods[result.pod]
        changed = result.pod in reader.changed
        self._key = key_of(successor(reader.members[result.pod])) if changed else result.pod
        rounds = player.outcome.record[result.asked_after :]
        self._bound = {e.key: e for r in rounds for _, e in r.events if isinstance(e, Bound)}
        self._running = {each.pod.key for each in self._after.running()}
        ran = {each.pod.key for each in before.running()}
        self._stopped = ran - self._running - reader.changed

    def findings(self) -> Iterator[Finding]:
        if not self.started:
            yield self._no_start()
        before, removed = self._before, self._reader.removed
        if siblings := [k for k in {*removed, *self._stopped} if self._sibling(before.pods[k])]:
            yield Finding("own-sibling", f"it costs its own workload {min(siblings)}")
        running = [each.pod for each in before.running() if each.pod.key in removed]
        if refusal := before.refusal(running):
            yield Finding("budget-broken", refusal)
        if permanent := [key for key in removed if before.pods[key].permanent]:
            yield Finding("unusable", f"{permanent[0]} is a static pod or a DaemonSet's")
        shares = self._bound[self._key].shares if self._key in self._bound else ()
        if self._pod.ask.whole and any(share.profile for share in shares):
            yield Finding("became-an-instance", "it asked for whole cards, and got a MIG instance")
        if untold := self._stopped - self._named - set(removed):
            yield Finding("untold-stop", f"it also stopped {', '.join(sorted(untold))}")

    def notes(self) -> Iterator[str]:
        if self._named:
            yield "named other pods that would stop"
        if self._named - self._stopped:
            yield "named one that ran on"

    def _sibling(self, other: Pod) -> bool:
        pod = self._pod
        shared = {pod.owner, pod.gang} & {other.owner, other.gang} - {""}
        return other.namespace == pod.namespace and bool(shared)

    @property
    def started(self) -> bool:
        """A gang that lacked its size may start without one of its spare members."""
        gang, after = self._pod.gang, self._after
        if gang and self._before.strength(gang) < self._pod.gang_size:
            members = after.members(gang)
            whole = bool(members) and after.strength(gang) >= members[-1].gang_size
            return whole and any(pod.key in self._bound and pod.ask.cards for pod in members)
        return self._key in self._running

    def _no_start(self) -> Finding:
        others = sorted(k for k in self._bound if k in self._running and k != self._key)
        removed = set(map(original, self._reader.removed))
        if self._key in self._bound:
            return Finding("evicted-again", "it started, and was evicted")
        if back := [key for key in others if original(key) in removed]:
            return Finding("replacement-came-back", f"it waits, and {back[0]} has started")
        if others:
            return Finding("another-started", f"it waits, and {', '.join(others)} started")
        return Finding("no-start", "it waits, and nothing has started")
