"""The one search for victims: the cheapest pods to evict so that a whole job can start.

It works on a `Trial`, so it knows all that placement knows. It evicts nothing.
"""

import heapq
from collections.abc import Callable, Collection, Generator, Hashable, Iterator, Sequence
from itertools import chain, count, islice
from typing import NamedTuple

from consumers.placement.evaluation import Earmarked, Evaluation, Placed
from consumers.placement.fit.card import FITS
from consumers.placement.index import Ints
from consumers.placement.trial import MOST_FITS, Options, Reach, Trial, Work, finish
from consumers.scheduler.eviction.on_node import NodeSearch, Picks
from consumers.scheduler.eviction.rules import Cost, VictimRule, size
from consumers.scheduler.eviction.victims import Victims
from consumers.state.cards import counted, total
from consumers.state.ledger import Charge, Stage
from consumers.state.pods import GpuPod, charge_for
from consumers.state.quotas import Room
from consumers.state.view import View

_CANDIDATES = 256
"""So many of the pods that had best go are weighed for a quota's sake."""
_NODES_CLEARED = 8
_CHOICES = 16
"""A search ends after so many arrangements that its quota or its rule would not accept."""


class Choice(NamedTuple):
    placed: list[Placed]
    victims: list[Charge]
    """Running pods that have to be evicted, with their gangs."""
    leaving: list[Charge]
    """Those in the way that cost nothing: pods that are stopping anyway, and lesser promises."""


class _Hopeful(NamedTuple):
    least: Cost
    """No victims on this node cost less."""
    name: str


_Priced = list[tuple[Cost, Picks]]


class Search:
    def __init__(
        self,
        view: View,
        evaluation: Evaluation,
        pods: Sequence[GpuPod],
        rule: VictimRule,
        *,
        held: Earmarked,
        yielding: Sequence[Charge] = (),
        required: Sequence[str] = (),
        keep_budgets: bool = True,
    ) -> None:
        """`yielding` has promises that give way to the job, and `required` pods that have to go."""
        self._view, self._evaluation, self._pods, self._rule = view, evaluation, pods, rule
        self._held, self._keep_budgets = held, keep_budgets
        self._victims = Victims(view, heads_stay=rule.heads_stay)
        uids = [pod.uid for pod in pods]
        self._own = list(filter(None, map(view.ledger.tentative.get, uids)))
        others = (charge for charge in yielding if charge.uid not in uids)
        self._free = [*self._victims.charges(view.stopping.leaving()), *others]
        self._required = tuple(self._victims.charges(u for u in required if u not in view.stopping))
        self._gang = pods[0].gang and pods[0].gang.gang
        self._picks: list[Charge] = []
        self._known: dict[Hashable, _Priced] = {}
        self._nodes: dict[int, list[_Hopeful]] = {}
        self._allowed: dict[int, set[str]] = {}
        self._choice: Choice | None = None
        self._refused = 0
        """How many whole arrangements have been turned down."""
        self._crossed = False
        """Some victims could not go together, so other choices might have fared better."""
        self.met_budget = False
        """A disruption budget has ruled out some victims."""

    def for_free(self, reach: Reach) -> Work[Choice | None]:
        """A place for which nobody has to be evicted."""
        placed = None if self._required else (yield from self._place(reach, self._free))
        return (yield from self._with_fewest_leaving(placed, [])) if placed else None

    def run(self, reach: Reach) -> Work[Choice | None]:
        if choice := (yield from self.for_free(reach)):
            return choice
        for room in self._rooms() if self._may_go(self._required) else ():
            trial = self._trial(reach, room, [*self._free, *self._required])
            self._picks, self._known, self._nodes = [*self._required], {}, {}
            if (yield from self._arrange(trial, reach)):
                return self._choice
            if trial.worth_rearranging() and (
                choice := (yield from self._clear_first(reach, self._cost))
            ):
                return choice
            # A small victim may have used up what its team can lose, where one large one would do.
            if self._crossed and (choice := (yield from self._clear_first(reach, self._bulk))):
                return choice
        return None

    def confirm(self, choice: Choice) -> Choice | None:
        """An earlier search's choice, if it still holds in the cluster as it is now."""
        wanted = {charge.uid for charge in (*choice.victims, *choice.leaving)}
        leaving = [charge for charge in self._free if charge.uid in wanted]
        running = (c.uid for c in choice.victims if c.uid not in self._view.stopping)
        victims = self._whole(self._victims.charges(running))
        if any(charge.uid not in wanted for charge in victims) or not self._may_go(victims):
            return None
        placed = finish(self._place(self._fixed(choice.placed), [*victims, *leaving]))
        accepted = placed and (not victims or self._rule.accepts(placed, victims))
        return Choice(placed, victims, leaving) if placed and accepted else None

    # Finding victims that make the room.

    def _arrange(self, trial: Trial, reach: Reach) -> Work[bool]:
        def patient() -> bool:
            hope = self._refused or self._crossed or trial.worth_rearranging()
            return bool(hope) and self._refused < _CHOICES

        def accept() -> Work[bool]:
            self._choice = yield from self._complete(trial.placed, reach)
            self._refused += self._choice is None
            return self._choice is not None

        return trial.arrange(trial.pods, lambda pod: self._options(trial, pod), patient, accept)

    def _clear_first(self, reach: Reach, order: Callable[[Picks], Cost]) -> Work[Choice | None]:
        """After a dead end: take away all who may go, in this order, and then arrange."""
        trial, pool = self._trial(reach, None, self._free), dict[str, Charge]()
        self._nodes = {}
        for pod in {trial.kind(pod)[0]: pod for pod in self._pods}.values():
            nodes = yield from self._hopeful_nodes(trial, pod)
            for _, name in islice(nodes, _NODES_CLEARED + len(self._pods)):
                pool |= {charge.uid: charge for charge in self._pool(trial, pod, name)}
                yield
        picks: list[Charge] = []
        # Each of them is then weighed again, and that has to be affordable.
        for charge in sorted(pool.values(), key=lambda charge: order((charge,))):
            if len(picks) * len(self._pods) < MOST_FITS and self._may_go([*picks, charge]):
                picks.append(charge)
            yield
        self._picks = picks
        placed = yield from self._place(reach, [*self._free, *self._whole(picks)])
        return (yield from self._complete(placed, reach)) if placed else None

    def _options(self, trial: Trial, pod: GpuPod) -> Options:
        """The ways to place one more pod, with the cheapest victims first."""
        nodes, numbers = (yield from self._hopeful_nodes(trial, pod)), count()
        heap: list[tuple[Cost, int, str, Picks, bool]] = []
        upcoming, enough = next(nodes, None), self._rule.enough_nodes
        while upcoming or heap:
            if not heap:
                enough = self._rule.enough_nodes
            if upcoming and enough > 0 and not (heap and heap[0][0] <= upcoming.least):
                name, upcoming = upcoming.name, next(nodes, None)
                for cost, picks in (found := (yield from self._on(trial, pod, name, ()))):
                    heapq.heappush(heap, (cost, next(numbers), name, picks, False))
                enough -= bool(found)
                continue
            _, _, name, picks, fresh = heapq.heappop(heap)
            if not ((yield from self._take(trial, pod, name, picks)) or fresh):
                # These were chosen without regard to the victims of the job's other pods.
                self._crossed = True
                for cost, picks in (yield from self._on(trial, pod, name, tuple(self._picks))):
                    heapq.heappush(heap, (cost, next(numbers), name, picks, True))

    def _take(
        self, trial: Trial, pod: GpuPod, name: str, picks: Picks
    ) -> Generator[bool, None, bool]:
        """Yields with the pod in place of these victims. Returns whether it could be."""
        before, could = len(self._picks), False
        picks = tuple(charge for charge in picks if not trial.is_gone(charge))
        if picks and not self._may_go([*self._picks, *picks]):
            return False
        self._picks += picks
        gone = [charge for charge in self._whole(self._picks) if not trial.is_gone(charge)]
        trial.remove(gone)
        for assignment in trial.ways(pod, name):
            trial.add(Placed(pod, name, assignment))
            yield (could := True)
            trial.pop()
            self._known.clear()
        trial.restore(gone)
        del self._picks[before:]
        return could

    def _on(self, trial: Trial, pod: GpuPod, name: str, beside: Picks) -> Work[_Priced]:
        """Some least sets of victims for the pod on this node, the cheapest first."""
        # What its neighbours say changes with each pod that is placed, on any node.
        lasting = not (beside or trial.census.refusal(pod, name))
        key = trial.kind(pod)[0], name, trial.version(name)
        if lasting and key in self._known:
            return self._known[key]
        search = NodeSearch(trial, pod, name, lambda p: self._may_go([*beside, *p]), self._cost)
        sets = yield from search.run(self._pool(trial, pod, name), self._is_guarded)
        found = [(self._cost(picks), picks) for picks in sets]
        if lasting:
            self._known[key] = found
        return found

    def _hopeful_nodes(self, trial: Trial, pod: GpuPod) -> Work[Iterator[_Hopeful]]:
        """First those that may need no victim, and then those with the cheapest one."""
        evaluation, kind = self._evaluation, trial.kind(pod)[0]
        nothing = self._rule.cost(())
        if kind not in self._nodes:
            assert pod.request is not None
            evaluation.index.catch_up()
            rows = trial.open_rows(pod)
            with_cards = evaluation.cards.verdicts(pod.request, rows) == FITS
            ranked = []
            whole = max((ask.count for ask in pod.request.asks if ask.whole), default=0)
            lacking = (whole - evaluation.index.whole[rows]).tolist()
            names = evaluation.names(rows)
            for name, has_cards, cards in zip(names, with_cards.tolist(), lacking, strict=True):
                allowed = [c for c in self._view.ledger.on(name) if self._rule.allows([c])]
                cheapest = self._rule.least_cost(allowed, cards)
                ranked.append((not has_cards, cheapest is None, cheapest or (), name))
                if not len(ranked) % 16:
                    yield
            self._allowed[kind] = {name for *_, name in ranked}
            self._nodes[kind] = [
                _Hopeful(cheapest if full else nothing, name)
                for full, hopeless, cheapest, name in sorted(ranked)
                if not (full and hopeless)
            ]
        touched = dict.fromkeys(name for name in trial.touched() if name in self._allowed[kind])
        others = (each for each in self._nodes[kind] if each.name not in touched)
        return chain((_Hopeful(nothing, name) for name in touched), others)

    def _pool(self, trial: Trial, pod: GpuPod, name: str) -> list[Charge]:
        """The running pods that could be in its way there."""
        view, facts = self._view, trial.facts(name)
        uids = [
            *(c.uid for c in (facts.charges if facts else ())),
            *trial.census.in_the_way(pod, name),
        ]
        if pod.host.shortfall(trial.node(name).spare):
            uids += view.residents.on(name)
        return [
            charge
            for charge in self._victims.charges(dict.fromkeys(uids))
            if self._is_candidate(charge) and not trial.is_gone(charge)
        ]

    def _is_candidate(self, charge: Charge) -> bool:
        wanted = self._rule.takes_plain_pods or any(map(size, self._whole([charge])))
        return wanted and self._view.residents.all[charge.uid].bound

    # Completing a choice, and sparing whoever can be.

    def _complete(self, placed: Sequence[Placed], reach: Reach) -> Work[Choice | None]:
        picks = yield from self._with_quota_victims(placed)
        if picks is None:
            return None
        best, fits = list(placed), 0
        for unit in self._units(picks):
            rest = _without(picks, unit)
            if fits < MOST_FITS and len(self._whole(rest)) < len(self._whole(picks)):
                fits += len(self._pods)
                if found := (yield from self._place(reach, [*self._free, *self._whole(rest)])):
                    picks, best = rest, found
        victims = self._whole(picks)
        if victims and not self._rule.accepts(best, victims):
            return None
        return (yield from self._with_fewest_leaving(best, victims))

    def _units(self, picks: Sequence[Charge]) -> list[list[Charge]]:
        """What might be spared, the dearest first: each gang's members together, and each pod."""
        optional = _without(picks, self._required)
        gangs: dict[str | None, list[Charge]] = {}
        for charge in optional:
            gangs.setdefault(self._view.gangs.name_of(charge.uid), []).append(charge)
        units = [members for name, members in gangs.items() if name and len(members) > 1]
        return sorted([*units, *([each] for each in optional)], key=self._cost, reverse=True)

    def _with_fewest_leaving(self, placed: list[Placed], victims: list[Charge]) -> Work[Choice]:
        """The job waits only for the pods that are really in its way."""
        fixed, nodes = self._fixed(placed), {each.node for each in placed}
        leaving, fits = self._free, 0
        elsewhere = [charge for charge in leaving if charge.node not in nodes]
        for unit in filter(None, [elsewhere, *([charge] for charge in leaving)]):
            rest = _without(leaving, unit)
            if fits < MOST_FITS and len(rest) < len(leaving):
                fits += len(self._pods)
                if found := (yield from self._place(fixed, [*victims, *rest])):
                    leaving, placed = rest, found
        return Choice(placed, victims, leaving)

    def _with_quota_victims(self, placed: Sequence[Placed]) -> Work[list[Charge] | None]:
        """A quota can be used up while cards are free, so these may be on any node.

        Each time it takes the victim that does most for each pod that it costs.
        """
        quotas, picks = self._view.quotas, list(self._picks)
        cost = total(quotas.cost(charge_for(*each, Stage.CLAIMED)) for each in placed)

        def lacking(victims: Sequence[Charge]) -> int:
            """By how much the job is over, in millionths of its own cost."""
            room = self._room([*self._free, *victims]) or ()
            both = ((counted(cost, unit), n) for left in room for unit, n in left.items())
            return sum(
                -(-(10**6) * (whole - n) // whole) for whole, n in both if whole and whole > n
            )

        candidates = None
        while short := lacking(taken := self._whole(picks)):
            candidates = candidates or self._quota_candidates()
            best, weighed, seen = (0.0, taken[:0]), 0, {charge.uid for charge in taken}
            for charge in candidates:
                if charge.uid not in seen and self._may_go([*picks, charge]):
                    found = self._whole([*picks, charge])
                    seen.update(each.uid for each in found)
                    gain = (short - lacking(found)) / max(1, len(found) - len(taken))
                    best, weighed = (gain, [charge]) if gain > best[0] else best, weighed + 1
                    if gain == short or (best[1] and weighed >= _CANDIDATES // (len(picks) + 1)):
                        break
                yield
            if not best[1]:
                return None
            picks += best[1]
        return picks

    def _quota_candidates(self) -> list[Charge]:
        """Running pods whose end may open the job's quota, the cheapest first."""
        view, quotas = self._view, self._view.quotas
        seat = quotas.seat(self._pods[0].payer)
        bounds = {*seat.limited, *(quotas.forest.elastic if seat.team.quota.elastic else ())}
        payers = (p for p in sorted(quotas.costs) if not bounds.isdisjoint(quotas.seat(p).accounts))
        uids = (uid for payer in payers for uid in quotas.costs[payer])
        charges = (c for c in map(view.ledger.get, uids) if c and c.stage is Stage.BOOKED)
        allowed = (charge for charge in charges if self._rule.allows([charge]))
        return sorted(allowed, key=lambda charge: self._rule.cost([charge]))

    # What may go, and what it costs.

    def _whole(self, picks: Sequence[Charge]) -> list[Charge]:
        name_of = self._view.gangs.name_of
        if not any(name_of(charge.uid) for charge in picks):
            return list(picks)
        return self._victims.charges(self._victims.whole(charge.uid for charge in picks))

    def _may_go(self, picks: Sequence[Charge]) -> bool:
        view, victims = self._view, self._whole(picks)
        uids = [charge.uid for charge in victims]
        if not self._rule.allows(victims) or self._victims.static(uids):
            return False
        if any(map(view.stopping.immovable, uids)) or self._victims.marked(uids):
            return False
        if any(pod.pinned for c in picks if not size(c) and (pod := view.resident(c.uid))):
            return False
        if self._gang and self._gang in map(view.gangs.name_of, uids):
            return False
        blocked = self._keep_budgets and bool(self._victims.budgets_against(uids))
        self.met_budget |= blocked
        return not blocked

    def _is_guarded(self, charge: Charge) -> bool:
        pod = self._view.resident(charge.uid)
        return bool(pod and self._view.budgets.guarding(pod))

    def _cost(self, picks: Sequence[Charge]) -> Cost:
        return self._rule.cost(self._whole(picks))

    def _bulk(self, picks: Sequence[Charge]) -> Cost:
        """It is the lowest for those that free the most."""
        return -sum(map(size, self._whole(picks))), *self._cost(picks)

    # Trials.

    def _room(self, gone: Collection[Charge]) -> Room | None:
        return self._rule.limit(self._evaluation.quota_cost.room(self._pods, gone))

    def _rooms(self) -> Iterator[Room | None]:
        """What the job's cards may cost: first what its quota has left, then any amount.

        A limit that only victims can open is left to `_with_quota_victims`.
        """
        if (room := self._room(self._free)) is None:
            yield None
            return
        least = self._evaluation.quota_cost.least(self._pods)
        own, pool = ({u: n for u, n in left.items() if counted(least, u) <= n} for left in room)
        tight, loose = self._rule.limit(Room(own, pool)), self._rule.limit(Room({}, {}))
        yield tight
        if loose != tight:
            yield loose

    def _trial(self, reach: Reach, room: Room | None, gone: Sequence[Charge]) -> Trial:
        self._evaluation.index.catch_up()
        lingering = self._view.lingering_nodes()
        trial = Trial(self._evaluation, self._pods, reach, lambda: self._held, room, lingering)
        trial.remove([*self._own, *gone])
        return trial

    def _place(self, reach: Reach, gone: Sequence[Charge]) -> Work[list[Placed] | None]:
        return self._trial(reach, self._room(gone), gone).place()

    def _fixed(self, placed: Sequence[Placed]) -> Callable[[GpuPod], Ints]:
        """Each pod may have only the node that it has now."""
        nodes = {each.pod.uid: each.node for each in placed}
        return lambda pod: self._evaluation.index.rows_of([nodes[pod.uid]])


def _without(charges: Sequence[Charge], unwanted: Sequence[Charge]) -> list[Charge]:
    uids = {charge.uid for charge in unwanted}
    return [charge for charge in charges if charge.uid not in uids]
