"""The waiting jobs, indexed so that no event has to look at all of them.

A job is what is placed in one step: a pod, or the members that a gang needs. Jobs that are alike
stand in one line, oldest first, so that one evaluation answers for all of them. Lines that only
their age can rank stand in one band, again oldest first.
"""

from bisect import bisect_left, insort
from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf
from operator import attrgetter
from typing import NamedTuple

from consumers.state.pods import GpuPod, queue_order
from pipeline.request import ALL
from pipeline.teams import Payer

Age = tuple[float, str, str]
_AGE = attrgetter("age")


class Party(NamedTuple):
    """Jobs that fairness cannot tell apart."""

    priority: int
    payer: Payer
    person: str


class Band(NamedTuple):
    party: Party
    cards: int
    only: str | None
    """The name of a job that has a standing of its own."""

    @property
    def priority(self) -> int:
        return self.party.priority


@dataclass(slots=True, eq=False)
class Job:
    name: str
    """A pod's UID, or a gang's `namespace/name`."""
    pods: tuple[GpuPod, ...]
    gang: str | None = None
    resumes: bool = False
    """It replaces members of a gang, whose others hold GPUs and are of no use without it."""
    planned: str | None = None
    """Its node in the plan of a gang that was left partial."""
    priority: int = field(init=False)
    party: Party = field(init=False)
    age: Age = field(init=False)
    since_s: float = field(init=False)
    """What its place counts from, in seconds since 1970. An eviction does not change that."""
    queued_s: float = field(init=False)
    """When this wait began. Only that earns it a right to evict, so that none is had at once."""
    cards: int = field(init=False)
    whole: int = field(init=False)
    """Each of its pods needs at least so many empty cards on its node."""
    shape: object = None

    def __post_init__(self) -> None:
        self.priority = min(pod.priority for pod in self.pods)
        self.party = Party(self.priority, self.pods[0].payer, self.pods[0].person)
        self.since_s, namespace, name = min(queue_order(pod)[1:] for pod in self.pods)
        self.queued_s = min(pod.queued_at for pod in self.pods)
        self.age = (self.since_s, f"{namespace}/{name}", self.name)
        self.cards = sum(pod.request.peak_count for pod in self.pods if pod.request)
        self.whole = min(map(_whole_cards, self.pods))

    @property
    def title(self) -> str:
        """How an event names it."""
        return f"the gang {self.gang}" if len(self.pods) > 1 else self.pods[0].key


def _whole_cards(pod: GpuPod) -> int:
    asks = pod.request.asks if pod.request else ()
    return max((ask.count for ask in asks if ask.whole), default=0)


class Least(NamedTuple):
    """What a node must have free to be of any use to a line."""

    empty_cards: float = 0
    card_mib: float = 0
    cpu_milli: float = 0
    memory_mib: float = 0


def _least(job: Job) -> Least:
    pod = job.pods[0]
    if len(job.pods) > 1 or pod.request is None:
        return Least()
    empty = max((ask.count for ask in pod.request.asks if ask.cores == ALL), default=0)
    mib = max((ask.memory_mib or 1 for ask in pod.request.asks if ask.cores != ALL), default=0)
    return Least(empty, mib, pod.host.cpu_milli, pod.host.memory_mib)


class Possible(NamedTuple):
    """An answer of `EarmarkFinder.possible`, and for how long it holds."""

    answer: bool
    epoch: int
    until_s: float
    upsets: int | None
    """It lasts beyond its time while the view has this count."""


@dataclass(slots=True, eq=False)
class Line:
    jobs: list[Job]
    band: Band
    least: Least
    kept_from: frozenset[object] | None = None
    """The held room, if nothing else blocks it."""
    rechecked_at: float = -inf
    possible: Possible | None = None


def _age_of(line: Line) -> Age:
    return line.jobs[0].age


class Lines(dict[object, Line]):
    """By the shape of their jobs."""

    def __init__(self) -> None:
        super().__init__()
        self.bands: dict[Band, list[Line]] = {}
        self.parties: dict[Party, dict[Band, list[Line]]] = {}
        """The same bands."""
        self.share_sizes: list[float] = []
        """The `card_mib` of each line that needs no empty card, from the smallest up."""
        self.unsettled: set[Line] = set()
        """Every node has to be looked at for these, and not only those that have gained room."""
        self.minding: set[Line] = set()
        """Any pod that comes or goes may open a node to these."""
        self.blocked: set[Line] = set()
        """Some node has room for one of their pods, but that is held, or too little for a gang."""
        self.over_quota: set[Line] = set()
        self.headed_anew: set[Line] = set()
        """Their first jobs have changed since the preemptor last looked."""

    def add(self, job: Job, band: Band, minds_neighbours: Callable[[], bool]) -> None:
        if (line := self.get(job.shape)) is None:
            line = self[job.shape] = Line([], band, _least(job))
            self.unsettled.add(line)
            if minds_neighbours():
                self.minding.add(line)
            if not line.least.empty_cards:
                insort(self.share_sizes, line.least.card_mib)
        elif job.age > _age_of(line):
            insort(line.jobs, job, key=_AGE)
            return
        else:
            self._leave_band(line)
        line.jobs.insert(0, job)
        self._join_band(line)

    def remove(self, job: Job) -> None:
        line = self[job.shape]
        if at := bisect_left(line.jobs, job.age, key=_AGE):
            del line.jobs[at]
            return
        self._leave_band(line)
        del line.jobs[0]
        if line.jobs:
            self._join_band(line)
            return
        del self[job.shape]
        for lines in (self.unsettled, self.minding, self.blocked, self.over_quota):
            lines.discard(line)
        if not line.least.empty_cards:
            del self.share_sizes[bisect_left(self.share_sizes, line.least.card_mib)]

    def renew(self, job: Job) -> None:
        """Put it in place of the job of the same shape and age."""
        line = self[job.shape]
        line.jobs[at := bisect_left(line.jobs, job.age, key=_AGE)] = job
        if not at:
            self.headed_anew.add(line)

    def _join_band(self, line: Line) -> None:
        if (band := self.bands.get(line.band)) is None:
            band = self.bands[line.band] = []
            self.parties.setdefault(line.band.party, {})[line.band] = band
        insort(band, line, key=_age_of)
        self.headed_anew.add(line)

    def _leave_band(self, line: Line) -> None:
        band = self.bands[line.band]
        del band[bisect_left(band, _age_of(line), key=_age_of)]
        if not band:
            del self.bands[line.band], self.parties[line.band.party][line.band]
            if not self.parties[line.band.party]:
                del self.parties[line.band.party]
        self.headed_anew.discard(line)
