"""A what-if on top of the cluster, and the search for a place for all of a job's pods.

Long work is a generator that yields wherever it may be paused. `finish` runs one to its end.
"""

from collections import Counter
from collections.abc import Callable, Collection, Generator, Hashable, Iterable, Iterator, Sequence
from itertools import chain, tee
from typing import TypeVar

from msgspec.structs import replace

from consumers.placement.evaluation import Earmarked, Evaluation, Placed, charged, no_earmarks
from consumers.placement.index import Ints
from consumers.placement.maintenance import without
from consumers.placement.neighbours import Census
from consumers.placement.quota import cost_on
from consumers.state.facts import NodeFacts
from consumers.state.ledger import Charge, Stage
from consumers.state.nodes import CardState, NodeState, join
from consumers.state.pods import GpuPod, charge_for
from consumers.state.quotas import Room
from consumers.state.refusals import Refusal
from pipeline.assignment import Assignment

MOST_FITS = 4000
"""After its first dead end, a search for an arrangement tries a pod on a node so many times."""

T = TypeVar("T")
Work = Generator[None, None, T]
Reach = Callable[[GpuPod], Ints]
Options = Iterator[bool | None]
"""Yields True with one more pod placed, and takes that back when it is resumed. None is a pause."""


def finish(work: Work[T]) -> T:
    try:
        while True:
            next(work)
    except StopIteration as end:
        result: T = end.value
        return result


class Trial:
    """Some pods are gone, and others are placed. The cluster itself does not change."""

    def __init__(
        self,
        evaluation: Evaluation,
        pods: Sequence[GpuPod],
        reach: Reach,
        held: Callable[[], Earmarked],
        room: Room | None,
        lingering: Collection[str] = (),
    ) -> None:
        """`room` is what the pods' cards may cost together.

        The `lingering` nodes are taken without the pods that have ended, but are still reported.
        """
        self.evaluation = evaluation
        self.census = Census(evaluation.cluster.residents)
        self.pods = sorted(pods, key=self._difficulty, reverse=True) if len(pods) > 1 else [*pods]
        self.placed: list[Placed] = []
        self.fits = 0
        """How many times a pod has been tried on a node."""
        self._reach, self._held, self._lingering = reach, held, lingering
        # Each pod's least cost is set aside, so that the first leave enough for the last.
        least = evaluation.quota_cost.least(pods) if room else {}
        self._affordable = not (room and room.refusal(least))
        self._rooms = [room and room.less(least)]
        self._gone: dict[str, dict[str, Charge]] = {}
        self._added: dict[str, list[Charge]] = {}
        self._facts: dict[str, NodeFacts | None] = {}
        self._states: dict[str, NodeState] = {}
        self._kinds: dict[str, tuple[int, Ints]] = {}
        self._numbers: dict[Hashable, int] = {}
        self._ranked: dict[int, Iterator[str]] = {}
        self._allowed: dict[int, set[str]] = {}
        self._stuck: GpuPod | None = None
        for pod in pods:
            self.census.put(pod.uid, None)

    # Changing it.

    def remove(self, charges: Iterable[Charge]) -> None:
        for charge in charges:
            self._gone.setdefault(charge.node, {})[charge.uid] = charge
            self._states.pop(charge.node, None)
            self.census.put(charge.uid, None)

    def restore(self, charges: Iterable[Charge]) -> None:
        for charge in charges:
            del self._gone[charge.node][charge.uid]
            if not self._gone[charge.node]:
                del self._gone[charge.node]
            self._states.pop(charge.node, None)
            self.census.restore(charge.uid)

    def add(self, placed: Placed) -> None:
        pod, name, assignment = placed
        if (room := self._room_for(pod)) and pod.request:
            quotas = self.evaluation.quota_cost.quotas
            room = room.less(cost_on(quotas, self.node(name), pod.request, assignment))
        self._rooms.append(room)
        self.placed.append(placed)
        if len(self.pods) > 1:
            self._added.setdefault(name, []).append(charge_for(*placed, Stage.HELD))
            self._states.pop(name, None)
            self.census.put(pod.uid, replace(pod.resident, node=name, bound=True))

    def pop(self) -> None:
        pod, name, _ = self.placed.pop()
        self._rooms.pop()
        if len(self.pods) > 1:
            self._added[name].pop()
            if not self._added[name]:
                del self._added[name]
            self._states.pop(name, None)
            self.census.put(pod.uid, None)

    # Asking it.

    def touched(self) -> list[str]:
        """The nodes that differ from the cluster's."""
        return list(dict.fromkeys((*self._gone, *self._added, *sorted(self._lingering))))

    def version(self, name: str) -> Hashable:
        """Equal for as long as the node is the same."""
        return frozenset(self._gone.get(name, ())), tuple(map(id, self._added.get(name, ())))

    def is_gone(self, charge: Charge) -> bool:
        return charge.uid in self._gone.get(charge.node, ())

    def facts(self, name: str) -> NodeFacts | None:
        """As they were at the first look, since the cluster may change during a pause."""
        if name not in self._facts:
            facts = self.evaluation.cluster.facts(name)
            self._facts[name] = facts.settled() if facts and name in self._lingering else facts
        return self._facts[name]

    def node(self, name: str) -> NodeState:
        """With the room that is held for others taken."""
        if (state := self._states.get(name)) is None:
            on_top = [*self._held().get(name, ()), *self._added.get(name, ())]
            state = self._states[name] = charged(self._without_gone(name), on_top)
        return state

    def kind(self, pod: GpuPod) -> tuple[int, Ints]:
        """A number that pods share if they can stand in for each other, and their reach."""
        if (known := self._kinds.get(pod.uid)) is None:
            rows = self._reach(pod)
            key = len(self.pods) > 1 and (self.evaluation.shape(pod, self.census), rows.tobytes())
            known = self._kinds[pod.uid] = self._numbers.setdefault(key, len(self._numbers)), rows
        return known

    def unwelcome(self, pod: GpuPod, name: str) -> Refusal | None:
        """Why its neighbours rule the node out, or those for whom room is held there would."""
        if refusal := self.census.refusal(pod, name):
            return refusal
        return Refusal.RESERVED if self.census.clashes(pod, name, self._held()) else None

    def ways(self, pod: GpuPod, name: str) -> Iterator[Assignment]:
        """The cards that the pod would get on this node, and then unlike ones. Rules aside."""
        self.fits += 1
        self.evaluation.fits += 1
        if self.unwelcome(pod, name):
            return
        states, room, seen = [self.node(name)], self._room_for(pod), []
        for state in states:
            if isinstance(found := self._fit(pod, state, room), Refusal):
                continue
            uuids = {share.uuid for share in found.shares()}
            used = Counter(_likeness(card) for card in state.cards if card.card.uuid in uuids)
            if used not in seen:
                yield found
                seen.append(used)
                states += (_with_at_most(count - 1, like, state) for like, count in used.items())
                self.fits += len(used)

    # Arranging.

    def place(self) -> Work[list[Placed] | None]:
        """A place for all of its pods, or for none. A node is filled before the next is begun."""
        if (yield from self._fill(self.pods, patient=False)):
            return self.placed
        if not self.worth_rearranging():
            return None
        kinds: dict[int, list[GpuPod]] = {}
        for pod in self.pods:
            kinds.setdefault(self.kind(pod)[0], []).append(pod)
        stuck = self._stuck and self.kind(self._stuck)[0]
        # Like pods are placed best one after another, so one try shows whether they can be.
        for alike in (each for each in kinds.values() if not _choice_matters(each[0])):
            if not (yield from self._fill(alike, patient=False)):
                return None
        pods = sorted(self.pods, key=lambda p: (self._follows(p), self.kind(p)[0] != stuck))
        return self.placed if (yield from self._fill(pods, patient=True)) else None

    def worth_rearranging(self) -> bool:
        """After a dead end: whether other choices for the earlier pods could have avoided it."""
        if self._stuck is None or self._stuck is self.pods[0]:
            return False
        unlike = len({self.kind(pod)[0] for pod in self.pods}) > 1
        return unlike or _choice_matters(self._stuck)

    def arrange(
        self,
        pods: Sequence[GpuPod],
        options: Callable[[GpuPod], Options],
        patient: Callable[[], bool],
        accept: Callable[[], Work[bool]] | None = None,
    ) -> Work[bool]:
        """Place the pods in turn. At a dead end it goes back, for as long as it is `patient`."""
        any_order = any(pod.constraints.order_matters for pod in pods)

        def next_pod() -> Options:
            """Under affinity or spread, a pod may have to wait for an unlike one."""
            if not any_order:
                return options(pods[len(self.placed)])
            done = {each.pod.uid for each in self.placed}
            left = {self.kind(pod)[0]: pod for pod in reversed(pods) if pod.uid not in done}
            return chain.from_iterable(map(options, sorted(left.values(), key=pods.index)))

        stack, limit = [next_pod()] if self._affordable else [], None
        while stack:
            placed = next(stack[-1], False)
            if placed and len(stack) < len(pods):
                stack.append(next_pod())
            elif placed and (accept is None or (yield from accept())):
                return True
            elif placed is not None:
                if not placed:
                    self._stuck = self._stuck or pods[len(stack) - 1]
                    stack.pop()
                self.fits += 1
                limit = limit or self.fits + MOST_FITS
                if self.fits > limit or not patient():
                    break
            yield
        return False

    def _fill(self, pods: Sequence[GpuPod], *, patient: bool) -> Work[bool]:
        while self.placed:
            self.pop()
        spent: dict[int, set[str]] = {}

        def options(pod: GpuPod) -> Options:
            # A node that was no use to one pod is none to the like pods that follow it.
            useless = spent.setdefault(self.kind(pod)[0], set())
            useless, tried = set() if pod.constraints.order_matters else useless, []
            for name in self._nodes_for(pod, useless):
                for assignment in self.ways(pod, name):
                    self.add(Placed(pod, name, assignment))
                    yield True
                    self.pop()
                useless.add(name)
                tried.append(name)
                yield None
            useless.difference_update(tried)

        return (yield from self.arrange(pods, options, lambda: patient))

    def _nodes_for(self, pod: GpuPod, useless: Collection[str]) -> Iterator[str]:
        """In the order in which to try them. All satisfy the rules."""
        kind, _ = self.kind(pod)
        if touched := self.touched():
            if kind not in self._allowed:
                self._allowed[kind] = set(self.evaluation.names(self.open_rows(pod)))
            yield from (n for n in touched if n in self._allowed[kind] and n not in useless)
        self._ranked[kind], names = tee(self._ranked.get(kind) or self._best_first(pod))
        yield from (name for name in names if name not in useless and name not in touched)

    def open_rows(self, pod: GpuPod) -> Ints:
        """Those within its reach that would take it, if they had the room."""
        evaluation = self.evaluation
        rows = evaluation.curable(pod, self.kind(pod)[1])
        return evaluation.affordable(pod, rows, self._room_for(pod))

    def _best_first(self, pod: GpuPod) -> Iterator[str]:
        evaluation, room = self.evaluation, self._rooms[0]
        room = room and room.plus(evaluation.quota_cost.least([pod]))
        rows = evaluation.fitting(pod, evaluation.affordable(pod, self.kind(pod)[1], room))
        yield from (best := evaluation.ranked(pod, rows, len(self.pods)))
        if len(best) < len(rows):
            evaluation.index.catch_up()  # The search may have been paused since.
            rows = evaluation.fitting(pod, rows)
            yield from (n for n in evaluation.ranked(pod, rows, len(rows)) if n not in best)

    def _without_gone(self, name: str) -> NodeState:
        gone = self._gone.get(name, {})
        if (gone or name in self._lingering) and (facts := self.facts(name)):
            return join(facts.without(gone.values()))
        return self.evaluation.cluster.node(name)

    def _fit(self, pod: GpuPod, node: NodeState, room: Room | None) -> Assignment | Refusal:
        return self.evaluation.fit_within(pod, node, room)

    def _room_for(self, pod: GpuPod) -> Room | None:
        room = self._rooms[-1]
        return room and room.plus(self.evaluation.quota_cost.least([pod]))

    def _follows(self, pod: GpuPod) -> bool:
        """It needs a neighbour that is unlike itself, which may be another of these pods."""
        return bool(pod.constraints.affinity) and not self.census.attracts(pod, pod.resident)

    def _difficulty(self, pod: GpuPod) -> tuple[int, ...]:
        assert pod.request is not None
        asks = pod.request.asks
        largest = max((a.whole, _slices(a.profile), a.memory_mib or a.memory_percent) for a in asks)
        return not self._follows(pod), pod.request.peak_count, *largest


def place(
    evaluation: Evaluation,
    pods: Sequence[GpuPod],
    reach: Reach,
    held: Callable[[], Earmarked] = no_earmarks,
    gone: Iterable[Charge] = (),
    assumed: Iterable[str] = (),
) -> list[Placed] | None:
    """A place for all of these pods of one namespace, if the charges in `gone` had ended.

    `assumed` has the UIDs of pods that kube-scheduler already counts as bound.
    """
    if not pods:
        return []
    trial = Trial(evaluation, pods, reach, held, evaluation.quota_cost.room(pods))
    trial.remove(gone)
    for uid in assumed:
        trial.census.put(uid, replace(evaluation.cluster.residents.all[uid], bound=True))
    return finish(trial.place())


def _slices(profile: str | None) -> int:
    count = (profile or "").partition("g.")[0]
    return int(count) if count.isdecimal() else 0


def _choice_matters(pod: GpuPod) -> bool:
    """Where it goes can decide how many more of its like will fit."""
    asks = pod.request.asks if pod.request else ()
    return pod.constraints.order_matters or any(ask.count > 1 and not ask.whole for ask in asks)


def _with_at_most(count: int, like: Hashable, node: NodeState) -> NodeState:
    shut = {card.card.uuid for card in [c for c in node.cards if _likeness(c) == like][count:]}
    return without(node, shut)


def _likeness(card: CardState) -> Hashable:
    return card.card.model, card.usable_mib, card.load, card.extra_mib, card.card.mig
