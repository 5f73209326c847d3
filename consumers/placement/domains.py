"""Racks and blocks: members that name a node label share one value of it."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache

from consumers.placement.evaluation import Earmarked, Evaluation
from consumers.placement.index import Ints
from consumers.placement.trial import Reach, place
from consumers.state.pods import GpuPod
from pipeline.request import ALL

_COMBINATIONS = 256
_MEASURED = 5
_NONE: Ints = np.zeros(0, np.int64)


class Miss(NamedTuple):
    domain: str | None
    """`key=value` of the nearest. None if no node that they accept has the label."""
    key: str
    fitting: int
    wanted: int


def domain_key(pod: GpuPod) -> str:
    return pod.gang.domain if pod.gang else ""


def needs_domain(pods: Iterable[GpuPod]) -> bool:
    return any(pod.gang and pod.gang.domain_required for pod in pods)


class Domains:
    def __init__(self, evaluation: Evaluation, homes: Callable[[str], Mapping[str, str]]) -> None:
        """`homes` gives, for a gang and by label key, a node that one such member has already."""
        self._evaluation = evaluation
        self._homes = homes
        self._by_key: LRUCache[tuple[int, str], dict[str, Ints]] = LRUCache(16)

    def bounds(self, pod: GpuPod) -> Ints | None:
        """The rows outside which it may not run, whatever its fellows do. None is no limit."""
        if not needs_domain([pod]):
            return None
        domains = self._open(pod)
        return np.sort(np.concatenate([_NONE, *domains.values()]))

    def narrowed(
        self, pods: Sequence[GpuPod], reach: Reach, *, now: bool = True
    ) -> Iterator[Reach]:
        """The sets of nodes to try in turn: each domain, and then anywhere unless one is required.

        For a start `now` the tightest that has the room comes first, and otherwise the roomiest.
        """
        keys = sorted({key for pod in pods if (key := domain_key(pod))})
        for only_required in (False, True) if keys else (True,):
            binding = [
                pod
                for pod in pods
                if domain_key(pod) and (needs_domain([pod]) or not only_required)
            ]
            groups = [[p for p in binding if domain_key(p) == key] for key in keys]
            groups = [group for group in groups if group]
            options = (self._ranked(group, reach, now) for group in groups)
            for chosen in itertools.islice(itertools.product(*options), _COMBINATIONS):
                within = {
                    p.uid: rows for g, (_, rows) in zip(groups, chosen, strict=True) for p in g
                }
                yield _within(reach, within)
            if all(needs_domain([pod]) for pod in binding):
                return

    def nearest(
        self, pods: Sequence[GpuPod], reach: Reach, held: Callable[[], Earmarked]
    ) -> Miss | None:
        """For the members that require a domain: the one with room for most of them."""
        if not (group := [pod for pod in pods if needs_domain([pod])]):
            return None
        key = domain_key(group[0])
        group = [pod for pod in group if domain_key(pod) == key]
        best = Miss(None, key, 0, len(group))
        for value, rows in self._ranked(group, reach, now=False)[:_MEASURED]:
            inside, fitting, too_many = (
                _within(reach, {p.uid: rows for p in group}),
                0,
                len(group) + 1,
            )
            while too_many - fitting > 1:
                middle = (fitting + too_many) // 2
                if place(self._evaluation, group[:middle], inside, held):
                    fitting = middle
                else:
                    too_many = middle
            if best.domain is None or fitting > best.fitting:
                best = Miss(f"{key}={value}", key, fitting, len(group))
        return best

    def _open(self, pod: GpuPod) -> dict[str, Ints]:
        """The domains by value. Members that have their node leave only its own."""
        assert pod.gang is not None
        key, evaluation = pod.gang.domain, self._evaluation
        if (domains := self._by_key.get((evaluation.epoch, key))) is None:
            names: dict[str, list[str]] = {}
            for name in evaluation.names(evaluation.index.occupied()):
                if (value := self._label(name, key)) is not None:
                    names.setdefault(value, []).append(name)
            domains = {value: evaluation.index.rows_of(each) for value, each in names.items()}
            self._by_key[evaluation.epoch, key] = domains
        fixed = self._label(self._homes(pod.gang.gang).get(key, ""), key)
        return domains if fixed is None else {fixed: domains.get(fixed, _NONE)}

    def _label(self, node: str, key: str) -> str | None:
        return self._evaluation.cluster.residents.labels_of(node).get(key)

    def _ranked(self, group: Sequence[GpuPod], reach: Reach, now: bool) -> list[tuple[str, Ints]]:
        evaluation, index = self._evaluation, self._evaluation.index
        usable = evaluation.curable(group[0], reach(group[0]))
        cards = index.take(usable).cards
        free, count = np.zeros((2, len(index.names)))
        free[usable], count[usable] = cards.gap.sum(axis=0), (cards.kind > 0).sum(axis=0)
        requests = [pod.request for pod in group if pod.request]
        whole = sum(r.peak_count for r in requests if all(ask.whole for ask in r.asks))
        # The arrays show no room on a MIG card, or behind a plugin that divides its cards.
        free[usable[cards.layout.any(axis=0)]] += ALL * whole
        found = [
            (free[rows].sum(), value, rows)
            for value, rows in self._open(group[0]).items()
            if count[rows].any() and (not now or free[rows].sum() >= ALL * whole)
        ]
        found.sort(key=lambda each: (each[0] if now else -each[0], each[1]))
        # One that is too small even when it is empty comes last.
        found.sort(key=lambda each: not now and count[each[2]].sum() < whole)
        return [(value, rows) for _, value, rows in found]


def _within(reach: Reach, rows: Mapping[str, Ints]) -> Reach:
    if not rows:
        return reach
    return lambda pod: np.intersect1d(reach(pod), rows[pod.uid]) if pod.uid in rows else reach(pod)
