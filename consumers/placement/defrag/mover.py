"""The moves that let a waiting job start."""

import contextlib
import heapq
from collections import deque
from collections.abc import Callable, Collection, Container, Generator, Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from cachetools import FIFOCache

from consumers.placement.defrag.moves import (
    Zones,
    age_s,
    fills_its_quota,
    holding,
    rehouse,
    why_stuck,
)
from consumers.placement.defrag.site import Offer, Site
from consumers.placement.evaluation import Placed
from consumers.placement.placer import Placer
from consumers.placement.preemption.reclaim import settle
from consumers.placement.preemption.scene import Choice, Scene
from consumers.placement.preemption.victims import Budget, over_budget
from consumers.placement.queue import Job
from consumers.state.ledger import Charge, Stage
from consumers.state.nodes import NodeState
from consumers.state.pods import GpuPod, charge_for
from consumers.state.view import View
from pipeline.request import ALL

MOVES_AN_HOUR = 60
_HOUR_S = 3600.0
_LEFT_IN_PEACE_S = 12 * _HOUR_S
"""After a move. The youngest go first, so the same pods would be moved again and again."""
_TRIES = 4
_CASES_KEPT = 8192


class _Among(NamedTuple):
    """A `VictimRule`."""

    uids: Container[str]

    def allows(self, victims: Sequence[Charge]) -> bool:
        return all(charge.uid in self.uids for charge in victims)


class _Option(NamedTuple):
    offer: Offer
    site: Site


class Mover:
    def __init__(self, view: View, placer: Placer, moves_an_hour: int = MOVES_AN_HOUR) -> None:
        self._view = view
        self._placer = placer
        self._evaluation = placer.evaluation
        self._zones = Zones(placer.evaluation)
        self._moves_an_hour = moves_an_hour
        self._moved_at: deque[float] = deque()
        self._free = (-1, 0)
        self._housed: dict[object, bool] = {}
        self._housed_at = (-1, -1)
        self._useless: FIFOCache[object, NodeState] = FIFOCache(_CASES_KEPT)

    def rule_for(self, job: Job) -> _Among | None:
        movable = self._view.consents.movable
        if not (movable and self._allowance() and all(pod.may_preempt for pod in job.pods)):
            return None
        helps = self._enough_is_free(job) and not self._evaluation.pricing.stops(job.pods)
        return _Among(movable) if helps else None

    def search(
        self,
        job: Job,
        nodes: Mapping[str, Sequence[str]],
        budgets: Sequence[Budget] = (),
        immovable: Collection[str] = (),
    ) -> Generator[None, None, Choice | None]:
        """`nodes` has each pod's candidates, by UID. It pauses wherever the view may change."""
        view, own = self._view, {pod.uid for pod in job.pods}
        asked: dict[tuple[str, str], _Option | None] = {}

        def option(name: str, pod: GpuPod) -> _Option | None:
            if (name, pod.uid) not in asked:  # The tries differ in only a few nodes.
                asked[name, pod.uid] = ask(name, pod)
            return asked[name, pod.uid]

        def ask(name: str, pod: GpuPod) -> _Option | None:
            node, ages = view.node(name), self._movable_on(name, job, budgets, immovable)
            # In a full cluster nearly all nodes are of no use, and stay so from search to search.
            case = (name, pod.request, pod.host, *ages)
            if self._useless.get(case) is node:
                return None
            charges = list(view.ledger.on(name))
            found = Site(node, charges, ages)
            gone = [c for c in charges if c.uid in own or view.pods[c.uid].terminating]
            gone = [charge for charge in gone if charge.uid not in view.stuck]
            found.remove(gone)
            offer = found.offer(pod)
            if not (gone or offer):
                self._useless[case] = node
            return offer and _Option(offer, found)

        self._evaluation.index.catch_up()
        if self._housed_at != (moment := (self._evaluation.index.changes, self._evaluation.epoch)):
            self._housed_at, self._housed = moment, {}
        barred = set(self._placer.dispatcher.held_against(job, view.now)())
        for _ in range(_TRIES):
            offers = yield from _cheapest(job, nodes, barred, option)
            uids = {charge.uid for offer in offers.values() for charge in offer.victims}
            if not 0 < len(uids) <= self._allowance():
                return None
            names = {offer.node for offer in offers.values()}
            scene = Scene(view, job.pods, sorted(names), budgets, immovable, _Among(uids))
            choice = scene.best({uid: [offer.node] for uid, offer in offers.items()}, names)
            choice = choice and settle(view, choice)
            if choice and self._places(job, _victims(choice), _claims(choice)) is not None:
                return choice
            for case in [case for case in asked if case[0] in names]:
                del asked[case]  # Taking an offer changes its site.
            barred.add(max(offers.values(), key=lambda offer: offer[:3]).node)
        return None

    @contextlib.contextmanager
    def evicting(self, job: Job, victims: Sequence[str]) -> Iterator[bool]:
        """Once the job's room is claimed: holds the victims' new room, and says if it could."""
        view = self._view
        places = self._places(job, victims) if view.consents.movable >= set(victims) else None
        if places is None:
            yield False
            return
        with holding(view, places):
            try:
                yield True
            finally:
                moved = (uid not in view.pods or view.pods[uid].terminating for uid in victims)
                self._moved_at += [view.now] * sum(moved)

    def _movable_on(
        self, name: str, job: Job, budgets: Sequence[Budget], immovable: Collection[str]
    ) -> dict[str, float]:
        """The ages of the pods that may be moved for this job, and fit somewhere, by UID."""
        view, ages = self._view, {}
        wall_s, zone = view.wall_s(view.now), self._zones.of(name)
        for charge in view.ledger.on(name):
            if charge.uid not in view.consents.movable or charge.uid in immovable:
                continue
            pod = view.pods[charge.uid]
            if not self._has_a_place(pod, zone) or pod.priority > job.priority or why_stuck(pod):
                continue
            age = age_s(charge, wall_s)
            in_peace = pod.replaces == "moved" and age < _LEFT_IN_PEACE_S
            cramped = view.quotas.objects and fills_its_quota(self._evaluation, pod)
            if not (in_peace or cramped or (budgets and over_budget([pod], budgets))):
                ages[charge.uid] = age
        return ages

    def _has_a_place(self, pod: GpuPod, zone: str | None) -> bool:
        """The answer may be as old as the search, which checks its result."""
        shape = (pod.request, pod.host, pod.rules, zone)
        if (found := self._housed.get(shape)) is None:
            self._evaluation.index.catch_up()
            rows = self._zones.rows_beside(pod.node)
            found = self._housed[shape] = bool(
                pod.request and len(self._evaluation.fitting(pod, rows))
            )
        return found

    def _places(
        self, job: Job, victims: Sequence[str], claims: Sequence[Charge] = ()
    ) -> list[Placed] | None:
        """In room that is free already, and that is held for nobody ahead of the job."""
        view = self._view
        if not all(uid in view.pods for uid in victims):
            return None
        self._evaluation.index.catch_up()
        held = dict(self._placer.dispatcher.held_against(job, view.now)())
        for claim in claims:
            held[claim.node] = [*held.get(claim.node, ()), claim]
        pods = [view.pods[uid] for uid in victims]
        return rehouse(self._evaluation, pods, lambda pod: self._zones.rows_beside(pod.node), held)

    def _allowance(self) -> int:
        while self._moved_at and self._moved_at[0] <= self._view.now - _HOUR_S:
            self._moved_at.popleft()
        return max(0, self._moves_an_hour - len(self._moved_at))

    def _enough_is_free(self, job: Job) -> bool:
        """Moves make no room, so they cannot help a job that wants more than all there is."""
        index = self._evaluation.index
        if self._free[0] != index.changes:
            self._free = index.changes, int(index.everything().cards.gap.sum())
        unclaimed = (pod for pod in job.pods if pod.uid not in self._view.ledger.claims)
        return self._free[1] >= max(1, sum(map(_least_percent, unclaimed)))


def _cheapest(
    job: Job,
    nodes: Mapping[str, Sequence[str]],
    barred: Container[str],
    option: Callable[[str, GpuPod], _Option | None],
) -> Generator[None, None, dict[str, Offer]]:
    """An offer for each of the job's pods, by UID, or for none."""
    taken: dict[str, Site] = {}
    offers = {}
    largest_first = sorted(job.pods, key=_least_percent, reverse=True)
    for _, alike in groupby(largest_first, lambda pod: (pod.request, pod.host, nodes[pod.uid])):
        pods, heap = list(alike), []
        for name in nodes[pods[0].uid]:
            if name not in barred:
                if each := taken.get(name):
                    offer = each.offer(pods[0])
                else:
                    offer, each = option(name, pods[0]) or (None, None)
                if offer and each:
                    heap.append((offer[:3], offer, each))
                yield
        heap = heapq.nsmallest(len(pods), heap, key=lambda item: item[0])
        for pod in pods:
            if not heap:
                return {}
            _, offers[pod.uid], each = heapq.heappop(heap)
            each.take(pod, offers[pod.uid])
            taken[offers[pod.uid].node] = each
            if offer := each.offer(pod):
                heapq.heappush(heap, (offer[:3], offer, each))
    return offers


def _least_percent(pod: GpuPod) -> int:
    assert pod.request is not None
    return max(ask.count * (ALL if ask.whole else ask.cores) for ask in pod.request.asks)


def _victims(choice: Choice) -> list[str]:
    return [charge.uid for _, found in choice for charge in found.evicted]


def _claims(choice: Choice) -> list[Charge]:
    return [charge_for(pod, found.node, found.assignment, Stage.CLAIMED) for pod, found in choice]
