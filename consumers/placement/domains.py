"""Racks and blocks: the members that have one `Domain` share one value of its node label."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache

from consumers.placement.evaluation import Earmarked, Evaluation
from consumers.placement.index import Floats, Ints
from consumers.placement.trial import MOST_FITS, Reach, place
from consumers.state.pods import GpuPod
from pipeline.gangs import Domain
from pipeline.request import ALL

_COMBINATIONS, _STEPS = 256, 20_000
_FITS_A_MEMBER = 16
_MEASURED = 5
_SEARCHED = 8
_NONE: Ints = np.zeros(0, np.int64)

_Used = Mapping[tuple[str, str], Floats]
"""By a label and its value, the parts of its room that earlier roles take."""
_Choice = tuple[Mapping[str, Ints], _Used]


class Miss(NamedTuple):
    domain: str | None
    """`key=value` of the nearest. None if no node that they accept has the label."""
    key: str
    fitting: int
    wanted: int


class _Option(NamedTuple):
    """A value of the label, for the members of one role."""

    value: str
    rows: Ints
    room: Floats
    """For how many times these members it has room, by percents of a card and by memory."""


class _Role(NamedTuple):
    domain: Domain
    pods: list[GpuPod]
    options: list[_Option]


def domains_of(pod: GpuPod) -> tuple[Domain, ...]:
    return pod.gang.domains if pod.gang else ()


def needs_domain(pods: Iterable[GpuPod]) -> bool:
    return any(domain.required for pod in pods for domain in domains_of(pod))


class Domains:
    def __init__(
        self, evaluation: Evaluation, homes: Callable[[str], Mapping[Domain, str]]
    ) -> None:
        """`homes` gives, for each domain of a gang, a node that one of its sharers has already."""
        self._evaluation = evaluation
        self._homes = homes
        self._by_key: LRUCache[tuple[int, str], dict[str, Ints]] = LRUCache(16)

    def bounds(self, pod: GpuPod) -> Ints | None:
        """The rows outside which it may not run, whatever its fellows do. None is no limit."""
        found = None
        for domain in (each for each in domains_of(pod) if each.required):
            rows = np.sort(np.concatenate([_NONE, *self._open(pod, domain).values()]))
            found = rows if found is None else np.intersect1d(found, rows)
        return found

    def narrowed(
        self, pods: Sequence[GpuPod], reach: Reach, *, now: bool = True
    ) -> Iterator[Reach]:
        """The sets of nodes to try in turn: with every domain, and then only the required ones.

        For a start `now` the tightest that has the room comes first, and otherwise the roomiest.
        """
        sharers = _sharers(pods)
        roles = [_Role(d, own, self._ranked(d, own, reach, now)) for d, own in sharers.items()]
        required = [role for role in roles if role.domain.required]
        for binding in (roles, required) if len(required) < len(roles) else (roles,):
            # One budget is for all of the ways, or a gang that can never fit would stall everyone.
            most = self._evaluation.fits + MOST_FITS // 2 + _FITS_A_MEMBER * len(pods)
            for chosen in itertools.islice(_combinations(binding), _COMBINATIONS):
                if self._evaluation.fits > most:
                    break
                yield _within(reach, chosen)

    def for_victims(self, pods: Sequence[GpuPod], reach: Reach) -> Iterable[Reach]:
        """The sets of nodes to search for victims in: the roomiest few, if a domain is required."""
        if not needs_domain(pods):
            return [reach]
        return itertools.islice(self.narrowed(pods, reach, now=False), _SEARCHED)

    def nearest(
        self, pods: Sequence[GpuPod], reach: Reach, held: Callable[[], Earmarked]
    ) -> Miss | None:
        """Of the roles that require a domain, the one that misses it by most."""
        required = (each for each in _sharers(pods).items() if each[0].required)
        misses = [
            self._nearest(*each, reach, held) for each in itertools.islice(required, _MEASURED)
        ]
        return max(misses, key=lambda miss: miss.wanted - miss.fitting, default=None)

    def _nearest(
        self, domain: Domain, group: list[GpuPod], reach: Reach, held: Callable[[], Earmarked]
    ) -> Miss:
        best = Miss(None, domain.key, 0, len(group))
        for value, rows, _ in self._ranked(domain, group, reach, now=False)[:_MEASURED]:
            inside = _within(reach, {pod.uid: rows for pod in group})
            fitting, too_many = 0, len(group) + 1
            while too_many - fitting > 1:
                middle = (fitting + too_many) // 2
                if place(self._evaluation, group[:middle], inside, held):
                    fitting = middle
                else:
                    too_many = middle
            if best.domain is None or fitting > best.fitting:
                best = Miss(f"{domain.key}={value}", domain.key, fitting, len(group))
        return best

    def _open(self, pod: GpuPod, domain: Domain) -> dict[str, Ints]:
        """The rows of each value. Sharers that have their node leave only its own."""
        assert pod.gang is not None
        key, evaluation = domain.key, self._evaluation
        if (domains := self._by_key.get((evaluation.epoch, key))) is None:
            names: dict[str, list[str]] = {}
            for name in evaluation.names(evaluation.index.occupied()):
                if (value := self._label(name, key)) is not None:
                    names.setdefault(value, []).append(name)
            domains = {value: evaluation.index.rows_of(each) for value, each in names.items()}
            self._by_key[evaluation.epoch, key] = domains
        fixed = self._label(self._homes(pod.gang.gang).get(domain, ""), key)
        return domains if fixed is None else {fixed: domains.get(fixed, _NONE)}

    def _label(self, node: str, key: str) -> str | None:
        return self._evaluation.cluster.residents.labels_of(node).get(key)

    def _ranked(
        self, domain: Domain, group: Sequence[GpuPod], reach: Reach, now: bool
    ) -> list[_Option]:
        evaluation, index, first = self._evaluation, self._evaluation.index, group[0]
        unlike = {evaluation.shape(pod): pod for pod in group}.values()
        usable = np.unique(np.concatenate([evaluation.curable(p, reach(p)) for p in unlike]))
        cards = index.take(usable).cards
        free, mib, count = np.zeros((3, len(index.names)))
        free[usable], count[usable] = cards.gap.sum(axis=0), (cards.kind > 0).sum(axis=0)
        mib[usable] = np.maximum(0, cards.free_mib).sum(axis=0)
        requests = [pod.request for pod in group if pod.request]
        whole = sum(r.peak_count for r in requests if all(ask.whole for ask in r.asks))
        asked_mib = sum(max(a.count * (a.memory_mib or 0) for a in r.asks) for r in requests)
        # The arrays show no room on a MIG card, or behind a plugin that divides its cards.
        unseen = usable[cards.layout.any(axis=0)]
        free[unseen] += ALL * whole
        mib[unseen] = np.inf
        needs, found = np.maximum([ALL * whole, asked_mib], 1e-9), []
        for value, rows in self._open(first, domain).items():
            has = np.array([free[rows].sum(), mib[rows].sum()])
            room = np.where(needs < 1, np.inf, has / needs)
            full = now and (room.min() < 1 or (domain.exclusive and self._taken(first, rows)))
            if count[rows].any() and not full:
                found.append((has[0], _Option(value, rows, room)))
        # A lone pod that is the first of its domain leaves room for those that will follow it.
        tightest = now and (len(group) > 1 or bool(first.gang and first.gang.terms.size > 1))
        found.sort(key=lambda each: (each[0] if tightest else -each[0], each[1].value))
        # One that is too small even when it is empty comes last.
        found.sort(key=lambda each: not now and count[each[1].rows].sum() < whole)
        return [option for _, option in found]

    def _taken(self, pod: GpuPod, rows: Ints) -> bool:
        """Whether another group has this exclusive domain, by its first pod's anti-affinity."""
        names, residents = self._evaluation.names(rows), self._evaluation.cluster.residents
        there = (residents.all[uid] for name in names for uid in residents.on(name))
        if not any(each.constraints.anti_affinity for each in there):
            return False
        census = self._evaluation.census(pod)
        return all(census.refusal(pod, name) for name in names)


def _sharers(pods: Sequence[GpuPod]) -> dict[Domain, list[GpuPod]]:
    """Those of most pods come first, so that a zone is chosen before the racks in it."""
    found: dict[Domain, list[GpuPod]] = {}
    for pod in pods:
        for domain in domains_of(pod):
            found.setdefault(domain, []).append(pod)
    order = sorted(found, key=lambda domain: (-len(found[domain]), not domain.required, domain))
    return {domain: found[domain] for domain in order}


def _combinations(roles: Sequence[_Role]) -> Iterator[Mapping[str, Ints]]:
    """The rows of each pod, by UID. Roles share a value only while it seems to have the room."""
    steps = itertools.count()

    def choices(role: _Role, within: Mapping[str, Ints], used: _Used) -> Iterator[_Choice]:
        outer, crowded = within.get(role.pods[0].uid), []
        for value, rows, room in role.options:
            if next(steps) > _STEPS:
                return
            where, part = (role.domain.key, value), 1 / np.maximum(room, 1e-9)
            if (outer is not None and not np.isin(rows, outer).any()) or (
                role.domain.exclusive and where in used
            ):
                continue
            narrower = {
                p.uid: np.intersect1d(rows, within[p.uid]) if p.uid in within else rows
                for p in role.pods
            }
            total = part + used.get(where, 0)
            choice = {**within, **narrower}, {**used, where: total}
            if where in used and total.max() > 1 + 1e-6:
                crowded.append(choice)  # Victims may yet make the room.
            else:
                yield choice
        yield from crowded[:1]

    stack: list[Iterator[_Choice]] = [iter([({}, {})])]
    while stack:
        if (chosen := next(stack[-1], None)) is None:
            stack.pop()
        elif len(stack) > len(roles):
            yield chosen[0]
        else:
            stack.append(choices(roles[len(stack) - 1], *chosen))


def _within(reach: Reach, rows: Mapping[str, Ints]) -> Reach:
    if not rows:
        return reach
    return lambda pod: np.intersect1d(reach(pod), rows[pod.uid]) if pod.uid in rows else reach(pod)
