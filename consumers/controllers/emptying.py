"""Empties the cards that `gpubus drain` and `gpubus defrag --apply` have marked on their Nodes."""

import asyncio
import logging
from collections.abc import Collection, Mapping
from http import HTTPStatus
from typing import get_args

from consumers.controllers.evictor import Evictor
from consumers.controllers.rounds import rounds
from consumers.placement.defrag.emptying import Emptied, Emptying, Goal
from consumers.placement.defrag.moves import (
    fills_its_quota,
    forget_spared,
    hold_for_replacements,
    rehouse,
)
from consumers.scheduler.actions import Evict
from consumers.scheduler.eviction.drain import leaving, tenants_of
from consumers.scheduler.scheduler import Scheduler
from consumers.state.pods import GpuPod
from consumers.state.snapshot import ClusterSnapshot
from consumers.state.view import View
from pipeline.cordon import (
    BEING_EMPTIED,
    DRAIN,
    DRAIN_AT_PREFIX,
    DRAINED,
    EMPTY_PREFIX,
    FORCED,
    SINCE_PREFIX,
    drain_marks,
)
from pipeline.evictions import Cause
from pipeline.kube.client import ApiError, KubeClient
from pipeline.kube.failures import attempt
from pipeline.kube.nodes import annotate_node
from pipeline.slices import sliced
from pipeline.tasks import Outage

log = logging.getLogger(__name__)

_PERIOD_S = 1.0
_LONGEST_MOVE_S = 900.0
"""A pod that will not stop does not keep its card out of service for longer."""
_GOALS: dict[str, Goal] = {goal: goal for goal in get_args(Goal)}

_Cards = dict[str, list[str]]
"""UUIDs, by node."""


class EmptyingController:
    def __init__(
        self, view: View, scheduler: Scheduler, client: KubeClient, evictor: Evictor
    ) -> None:
        self._view = view
        self._scheduler = scheduler
        self._client = client
        self._evictor = evictor
        self._outage = Outage(log, "emptying cards")
        self._timing = Outage(log, "timing a defragmentation")
        self._planning = Outage(log, "beginning a planned drain")
        self._asked: dict[str, Mapping[str, str]] = {}
        self._since: dict[str, float] = {}
        """When each card's defragmentation began, by its UUID."""
        self._moved: dict[str, set[str]] = {}
        """The controllers of the pods that were moved, by the UUID of each card with a plan."""
        self.refusals: dict[str, str] = {}
        """By UID, the API server's reason for not evicting a pod of a drain."""

    async def run(self) -> None:
        self._since, self._moved = {}, {}
        async for now in rounds(self._view, _PERIOD_S):
            with attempt(self._outage):
                await self.step(now)

    async def step(self, now: float) -> None:
        await self._begin_planned_drains()
        view, by_text = self._view, dict[str, _Cards]()
        # A command marks one node after another, and its moves have to be planned together.
        settled, self._asked = self._asked == view.emptying, dict(view.emptying)
        overdue = await self._keep_time(now)
        for node, asked in self._asked.items():
            for uuid, text in asked.items():
                if uuid not in overdue.get(node, ()):
                    by_text.setdefault(text, {}).setdefault(node, []).append(uuid)
        self._moved = {uuid: each for uuid, each in self._moved.items() if uuid in self._since}
        self.refusals = {uid: text for uid, text in self.refusals.items() if uid in view.pods}
        for text, cards in by_text.items():
            what, force = text.removesuffix(FORCED), text.endswith(FORCED)
            if what == DRAIN:
                await self._drain(cards, force=force)
            elif what in _GOALS and settled:
                await self._defragment(cards, _GOALS[what], force=force)

    async def _begin_planned_drains(self) -> None:
        """The edit names the Node's version, so a drain that was just cancelled does not begin."""
        view = self._view
        for node, (version, plans) in list(view.planned_drains.items()):
            kube, edit = view.kube_node(node), dict[str, str | None]()
            for uuid, plan in plans.items():
                if kube and plan.at_s <= view.wall_s(view.now):
                    edit[DRAIN_AT_PREFIX + uuid] = None
                    cordon = {uuid: kube.cordons.get(uuid)}
                    edit |= drain_marks(cordon, plan.reason, force=plan.force)
            if edit:
                with attempt(self._planning, f"{node}: ", benign=(HTTPStatus.CONFLICT,)):
                    await annotate_node(self._client, node, edit, version=version)

    async def _keep_time(self, now: float) -> _Cards:
        """Opens and returns the overdue cards. The others' start is written for the next leader."""
        view, overdue, since = self._view, dict[str, list[str]](), dict[str, float]()
        for node in sorted(self._asked.keys() | view.emptying_since.keys()):
            asked, written = self._asked.get(node, {}), view.emptying_since.get(node, {})
            uuids = [uuid for uuid, text in asked.items() if text.removesuffix(FORCED) in _GOALS]
            for uuid in uuids:
                since[uuid] = self._since.get(uuid, now - _age_s(written.get(uuid, ""), view))
                if now - since[uuid] > _LONGEST_MOVE_S:
                    overdue.setdefault(node, []).append(uuid)
            edit: dict[str, str | None] = dict.fromkeys(written.keys() - uuids)
            edit |= {u: f"{view.wall_s(since[u]):.0f}" for u in uuids if u not in written}
            with attempt(self._timing, f"{node}: "):  # If it fails, the other nodes' drains go on.
                if node in overdue:
                    await self._unmark(node, overdue[node])
                elif edit:
                    await annotate_node(
                        self._client, node, {SINCE_PREFIX + u: text for u, text in edit.items()}
                    )
        self._since = since
        return overdue

    async def plan(
        self, goal: Goal, *, force: bool, only: Collection[str] | None = None
    ) -> tuple[list[Emptied], dict[str, int]]:
        """What could be emptied, and how many cards or nodes could not, by the reason."""
        view, snapshot, pods = self._view, ClusterSnapshot(view=self._view), dict[str, GpuPod]()
        async for name in sliced(view.names()):
            if facts := view.facts(name):
                snapshot.set_node(facts)
                pods |= {charge.uid: view.pods[charge.uid] for charge in facts.charges}
        limited = [pod for pod in pods.values() if view.quotas.limits(pod.payer)]
        evaluation = self._scheduler.evaluation
        cramped = {pod.uid async for pod in sliced(limited) if fills_its_quota(evaluation, pod)}
        earmarks = self._scheduler.ranking.binding(view.now)
        emptying = Emptying(
            snapshot,
            pods,
            goal,
            movable=None if force else frozenset(view.consents.movable),
            cramped=cramped,
            budgets=view.budgets.copy(),
            held={charge.node for earmark in earmarks for charge in earmark.charges},
        )
        return await asyncio.to_thread(emptying.plan, view.wall_s(view.now), only), emptying.left

    async def _drain(self, cards: _Cards, *, force: bool) -> None:
        view = self._view
        for node, uuids in cards.items():
            if not view.cards(node):  # Without the agent's report, who is on which is unknown.
                continue
            if not tenants_of(view, node, uuids):
                await self._unmark(node, uuids)
                continue
            text = _drain_text(view, node, uuids)
            for each in list(leaving(view, tenants_of(view, node, uuids), force=force)):
                if view.emptying.get(node) != self._asked[node]:
                    break
                if each.due(view):
                    try:
                        await self._evictor.evict(Evict(each.victims, Cause.DRAIN, text))
                    except ApiError as error:
                        self.refusals |= dict.fromkeys(each.victims, str(error))

    async def _defragment(self, cards: _Cards, goal: Goal, *, force: bool) -> None:
        view = self._view
        if new := {uuid for uuids in cards.values() for uuid in uuids} - self._moved.keys():
            found, _ = await self.plan(goal, force=force, only=new)
            self._moved |= {uuid: set() for uuid in new}
            for emptied in found:
                own = self._moved[emptied.source.cards[0].card.uuid]
                own.update(each.pod.controller for each in emptied.places)
                await self._move(emptied, goal)
        # A card opens again only once the replacements have their places, or they might come back.
        reserved = (view.pods[uid] for uid in view.ledger.tentative)
        coming = {pod.controller for pod in reserved}
        for node, uuids in cards.items():
            stopping = any(view.pods[c.uid].terminating for c in tenants_of(view, node, uuids))
            if not (stopping or any(self._moved[uuid] & coming for uuid in uuids)):
                await self._unmark(node, uuids)

    async def _move(self, emptied: Emptied, goal: Goal) -> None:
        """The view has moved on since the plan, so the places are found once more."""
        view, evaluation, source = self._view, self._scheduler.evaluation, emptied.source
        homes = {each.pod.uid: each.node for each in emptied.places}
        pods = [pod for pod in map(view.pods.get, homes) if pod and not pod.terminating]
        places = rehouse(evaluation, pods, lambda p: evaluation.index.rows_of([homes[p.uid]]), {})
        if not places or source.cards[0].card.uuid not in view.emptying.get(source.node, ()):
            return
        what = (
            source.node if goal == "nodes" else f"GPU {source.cards[0].card.index} of {source.node}"
        )
        text = f"Moved as an operator asked to empty {what}"
        victims = [pod.uid for pod in pods]
        hold_for_replacements(view, places)
        try:
            await self._evictor.evict(Evict(victims, Cause.MOVE, text))
        except ApiError as error:
            log.warning("%s was not emptied: %s", what, error)
        finally:
            forget_spared(view, victims)

    async def _unmark(self, node: str, uuids: Collection[str]) -> None:
        if self._view.emptying.get(node) != self._asked[node]:
            return  # An operator has asked for something else since this step began.
        keys = (prefix + uuid for uuid in uuids for prefix in (EMPTY_PREFIX, SINCE_PREFIX))
        await annotate_node(self._client, node, dict.fromkeys(keys))


def _drain_text(view: View, node: str, uuids: Collection[str]) -> str:
    """With the operator's reasons, which are those of the cards' cordons."""
    cordons = kube.cordons if (kube := view.kube_node(node)) else {}
    reasons = sorted({cordons.get(uuid, "") for uuid in uuids} - {"", DRAINED, BEING_EMPTIED})
    text = f"Evicted as an operator drains GPUs of {node}"
    return f"{text}: {'; '.join(reasons)}"[:1000] if reasons else text


def _age_s(stamp: str, view: View) -> float:
    """One that cannot be read, or lies ahead, counts as new."""
    try:
        return max(0.0, view.wall_s(view.now) - int(stamp))
    except (ValueError, OverflowError):
        return 0.0
