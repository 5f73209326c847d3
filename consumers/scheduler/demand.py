"""What each team waits for, and how many cards there are to share among them."""

from collections import Counter
from collections.abc import Callable, Mapping
from math import inf
from typing import NamedTuple

import numpy as np

from consumers.placement.evaluation import Evaluation
from consumers.placement.fit.card import FITS, RANK
from consumers.placement.rules import Demands
from consumers.scheduler.lines import Job
from consumers.state.cards import total, unit_of
from consumers.state.pods import GpuPod
from consumers.state.refusals import Refusal
from consumers.state.teams import Account, Forest
from consumers.state.view import View
from pipeline.quotas import CARD, Amounts
from pipeline.teams import Payer

Scope = frozenset[str]
"""The units of some models."""

_DOUBT_EVERY_S = 10.0
_RULES_WEIGHED = 32
_IN_SERVICE = [FITS, RANK[Refusal.MIG], RANK[Refusal.EXCLUSIVE]]


class _Wish(NamedTuple):
    payer: Payer
    scope: Scope
    cost: Amounts
    demands: Demands


class Demand:
    def __init__(self, view: View, evaluation: Evaluation, jobs: Mapping[str, Job]) -> None:
        """Tell `note` of each change to the waiting `jobs`."""
        self._view, self._jobs, self._evaluation = view, jobs, evaluation
        self._index, self._cost = evaluation.index, evaluation.quota_cost
        self.possible: Callable[[Job], bool] = bool
        """Whether a job would fit if every GPU pod were gone. Others are no demand."""
        self.basis: object = None
        """The teams and nodes for which all this holds."""
        self.wanted: dict[Account, dict[Scope, Counter[str]]] = {}
        self.capacity: dict[str, int] = {}
        """By model."""
        self.everything: Scope = frozenset()
        self.content: dict[Account, set[tuple[Scope, int]]] = {}
        """The scopes and sizes of jobs that had no right to evict since their team last asked."""
        self._inherited: list[tuple[Account, set[tuple[Scope, int]]]] = []
        self._noted: set[str] = set()
        self._wishes: dict[str, _Wish] = {}
        self._hopeless: set[str] = set()
        self._askers: dict[Demands, tuple[int, GpuPod]] = {}
        """How many waiting jobs have these rules for nodes, and a pod of one."""
        self._doubted_at = -inf
        self._counted_at: int | None = None

    def note(self, name: str, *, waits: bool) -> None:
        """A standby never catches up, so a job that has come and gone leaves nothing."""
        if waits or name in self._wishes:
            self._noted.add(name)
        else:
            self._noted.discard(name)

    def inherit(self, other: "Demand") -> None:
        """The teams that are content there will be so here, once the queue is counted."""
        self._inherited = other._inherited or [(t, set(jobs)) for t, jobs in other.content.items()]

    def catch_up(self) -> Forest:
        """Each change raises the `changes` of the teams that it concerns."""
        forest, now = self._view.quotas.forest, self._view.now
        if self.basis != (basis := (forest, self._evaluation.epoch, len(self._index.kinds))):
            self.basis, self._noted, self._counted_at = basis, set(self._jobs), None
            for each in (self.wanted, self.content, self._wishes, self._hopeless, self._askers):
                each.clear()
        if now >= self._doubted_at + _DOUBT_EVERY_S:
            self._doubted_at, self._noted = now, self._noted | self._hopeless
        while self._noted:
            self._renew(forest, self._noted.pop())
        if self._counted_at != int(now):
            self._counted_at, capacity = int(now), self._count_cards() if forest.has_tree else {}
            if capacity != self.capacity:
                forest.top.changes, self.content = forest.top.changes + 1, {}
                self.capacity, self.everything = capacity, frozenset(capacity)
        if self._inherited:
            by_name = {(t.quota.kind, t.quota.key): jobs for t, jobs in self._inherited}
            found = {t: by_name.get((t.quota.kind, t.quota.key), ()) for t in self.wanted}
            self.content, self._inherited = {t: set(jobs) for t, jobs in found.items()}, []
        return forest

    def _renew(self, forest: Forest, name: str) -> None:
        self._hopeless.discard(name)
        if wish := self._wishes.pop(name, None):
            self._want(forest, wish, -1)
            count, pod = self._askers.pop(wish.demands)
            if count > 1:
                self._askers[wish.demands] = count - 1, pod
        # A job that has a claim is counted in its team's use.
        if (job := self._jobs.get(name)) is None or job.pods[0].uid in self._view.ledger.claims:
            return
        if not self.possible(job):
            self._hopeless.add(name)
            return
        demands = self._evaluation.demands(pod := job.pods[0])
        if wish is None:
            self.content.pop(forest.seat(pod.payer).team, None)
        wish = _Wish(pod.payer, self._cost.scope(job.pods), self._cost.least(job.pods), demands)
        self._wishes[name] = wish
        self._want(forest, wish, 1)
        if demands not in self._askers:
            self._counted_at = None
        self._askers[demands] = self._askers.get(demands, (0,))[0] + 1, pod

    def _want(self, forest: Forest, wish: _Wish, sign: int) -> None:
        team = forest.seat(wish.payer).team
        wanted = self.wanted.setdefault(team, {}).setdefault(wish.scope, Counter())
        (wanted.update if sign > 0 else wanted.subtract)(wish.cost)
        for each in (forest.top, *team.path):
            each.changes += 1

    def _count_cards(self) -> dict[str, int]:
        """Those in service, by their models' units, but no idle ones that all who wait refuse."""
        self._index.catch_up()
        kinds, cards = self._index.kinds, self._index.everything().cards
        counting = np.isin(cards.closed, _IN_SERVICE)
        if 0 < len(self._askers) <= _RULES_WEIGHED:
            rows, wanted = self._index.occupied(), np.zeros(len(self._index.names), np.bool_)
            for _, pod in self._askers.values():
                wanted[rows] |= self._evaluation.by_rules(pod, rows) == FITS
            counting &= wanted | (cards.shares > 0)
        counts = np.bincount(cards.kind[counting], minlength=len(kinds))
        each = zip(kinds[1:], counts[1:].tolist(), strict=True)
        return total({unit_of(kind.model): count * CARD} for kind, count in each)
