"""Who goes next. docs/queue.md gives the rules, and docs/benchmarks.md what they achieve."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import IntEnum
from functools import partial
from itertools import chain, filterfalse, islice, takewhile, tee
from math import inf

from consumers.scheduler.lines import Band, Job, Line, Lines, Party
from consumers.scheduler.shares import Shares, Tier
from consumers.state.quotas import Quotas
from consumers.state.teams import Account
from pipeline.teams import Payer

RESERVE_AFTER_S = 12 * 3600.0
PROMOTE_AFTER_S = 600.0
RESUME_WITHIN_S = 1800.0
"""A running gang's replacement keeps its standing for so long."""
PROMOTED = 8
BIG = 8
"""In cards."""
PASSED_OVER = 0.75
"""An overdue job, or a promoted big one, counts only this part of its team's recent use."""


class Standing(IntEnum):
    """Among one person's jobs of one priority."""

    RESUMING = 0
    OVERDUE = 1
    PROMOTED = 2
    PLAIN = 3


Turn = tuple[float, ...]
"""The recent use of a job's teams, from the root down, and last that of its person."""
_RESUMING: Turn = (-2.0,)
STARVED: Turn = (-1.0,)
Key = tuple[Tier, int, Turn, Standing, tuple[bool, int], tuple[float, str, str]]
Run = tuple[Band, Iterable[Line]]
"""Some of a band's lines, in its order."""
Oldest = dict[Party, tuple[str, float]]
"""The name of each party's oldest job, if that is overdue, and since when it is the oldest."""


def last_of(priority: int) -> Key:
    """Behind every job of this priority that holds room."""
    return Tier.OTHER, -priority, (inf,), Standing.PLAIN, (True, 0), (-inf, "", "")


def within_party(key: Key) -> Key:
    """Without the recent use, so that keys from different moments compare."""
    tier, priority, turn, standing, size, age = key
    return tier, priority, min(turn, (0.0,)), standing, size, age


class Order:
    """The order at one moment. Within a line it is always by age."""

    def __init__(
        self,
        lines: Lines,
        quotas: Quotas,
        shares: Shares,
        wall_s: float,
        reserve_after_s: float,
        able: Callable[[Line], bool],
        oldest: Oldest,
    ) -> None:
        """A line is `able` if its quota allows it, and it would fit once all GPU pods were gone.

        It keeps `oldest` up to date, for the orders that follow.
        """
        self.able, self._lines, self._quotas, self._shares = able, lines, quotas, shares
        self._wall_s, self._oldest = wall_s, oldest
        self._overdue_before = wall_s - reserve_after_s
        self._resumes_after = wall_s - RESUME_WITHIN_S
        self._parties: dict[Party, tuple[Job | None, set[str]]] = {}
        self._keys: dict[Job, Key] = {}
        self._tiers: dict[Payer, list[Tier]] = {}
        self._turns: dict[Party, Turn] = {}
        self._ranks: dict[Account, Turn] = {}

    def promoted(self, job: Job) -> bool:
        return job.cards > 1 and job.name in self._of(job.party)[1]

    def standing(self, job: Job) -> Standing:
        if job.resumes and job.queued_s > self._resumes_after:
            return Standing.RESUMING
        if job.since_s <= self._overdue_before:
            return Standing.OVERDUE
        return Standing.PROMOTED if self.promoted(job) else Standing.PLAIN

    def key(self, job: Job) -> Key:
        """The lowest goes first. A gang that was left partial is finished before all else."""
        if (key := self._keys.get(job)) is None:
            standing, turn = self.standing(job), self._turn(job.party)
            starved, _ = self._of(job.party)
            small = standing is Standing.PROMOTED and job.cards < BIG
            cards = job.cards if standing >= Standing.PROMOTED else 0
            if standing is Standing.RESUMING or (starved and starved.name == job.name):
                turn = _RESUMING if standing is Standing.RESUMING else STARVED
            elif standing is not Standing.PLAIN and not small:
                turn = tuple(use * PASSED_OVER for use in turn)
            tier = Tier.FINISHING if job.planned else self._shares.standing(job).tier
            if turn is STARVED and Tier.OWED in self._shares.tiers(job.party.payer):
                tier = min(tier, Tier.OWED)  # Or a job that is larger than its share never starts.
            key = tier, -job.priority, turn, standing, (small, cards), job.age
            self._keys[job] = key
        return key

    def tiers(self, band: Band) -> list[Tier]:
        """Those that its jobs may be in."""
        if band.only:
            return list(Tier)
        if (found := self._tiers.get(band.party.payer)) is None:
            found = self._tiers[band.party.payer] = self._shares.tiers(band.party.payer)
        return found

    def holders(self, band: Band, lines: Sequence[Line]) -> Iterable[Line]:
        """Those of a band's lines whose first jobs may hold room from their equals."""
        if band.only:
            return [line for line in lines if self.standing(line.jobs[0]) is not Standing.PLAIN]
        overdue = takewhile(lambda line: line.jobs[0].since_s <= self._overdue_before, lines)
        if band.cards <= 1 or not self._of(band.party)[1]:
            return overdue
        aged = (line for line in self._aged(lines) if line.jobs[0].since_s > self._overdue_before)
        return chain(overdue, (line for line in aged if self.promoted(line.jobs[0])))

    def in_order(self, bands: Iterable[Run], tier: Tier | None = None) -> Iterator[Line]:
        """Some lines of each band, by their first jobs. It looks only as far as it is asked."""
        bands = list(bands)
        tiers = {each for band, _ in bands for each in self.tiers(band)} if tier is None else {tier}
        if len(tiers) > 1:
            copies = [(band, iter(tee(lines, len(tiers)))) for band, lines in bands]
        else:
            copies = [(band, iter([iter(lines)])) for band, lines in bands]
        for own in sorted(tiers):
            among = [(band, next(each)) for band, each in copies if own in self.tiers(band)]
            runs = [run for band, lines in among for run in self._runs(band, lines, own)]
            yield from runs[0] if len(runs) == 1 else heapq.merge(*runs, key=self._key_of)

    def _key_of(self, line: Line) -> Key:
        return self.key(line.jobs[0])

    def _is_in(self, tier: Tier, line: Line) -> bool:
        return self.key(line.jobs[0])[0] is tier

    def _runs(self, band: Band, lines: Iterable[Line], tier: Tier) -> list[Iterable[Line]]:
        """A band's lines of one tier in parts, within each of which age alone gives the order."""
        starved, promoted = self._of(band.party)
        if len(self.tiers(band)) > 1:
            lines = filter(partial(self._is_in, tier), lines)
        runs = [lines]
        if len(self._lines.bands.get(band, ())) > 1:
            if starved and starved.cards == band.cards:
                runs = [*_parted(lines, lambda job: job.name == starved.name)]
            if promoted and band.cards > 1:
                runs = [part for run in runs for part in _parted(run, self.promoted)]
        return runs

    def _turn(self, party: Party) -> Turn:
        if (found := self._turns.get(party)) is None:
            own = (team := self._quotas.team(party.payer)).people.get(party.person)
            found = self._turns[party] = (*self._rank(team), own.rank(self._wall_s) if own else 0.0)
        return found

    def _rank(self, team: Account) -> Turn:
        if (found := self._ranks.get(team)) is None:
            above = self._rank(team.path[-2]) if len(team.path) > 1 else ()
            found = self._ranks[team] = (*above, team.recent.rank(self._wall_s))
        return found

    def _of(self, party: Party) -> tuple[Job | None, set[str]]:
        """Its job that has been passed over for too long, and the promoted ones."""
        if (found := self._parties.get(party)) is None:
            bands = self._lines.parties.get(party, {})
            aged = [
                job
                for band, lines in bands.items()
                for line in (self._aged(lines) if band.cards > 1 else ())
                for job in takewhile(self._is_aged, line.jobs[:PROMOTED])
            ]
            first = heapq.nsmallest(PROMOTED, aged, key=lambda job: (job.cards < BIG, job.age))
            found = self._starved(party, bands.values()), {job.name for job in first}
            self._parties[party] = found
        return found

    def _is_aged(self, job: Job) -> bool:
        return job.since_s <= self._wall_s - PROMOTE_AFTER_S

    def _aged(self, lines: Iterable[Line]) -> Iterator[Line]:
        aged = takewhile(lambda line: self._is_aged(line.jobs[0]), lines)
        return islice(filter(self.able, aged), PROMOTED)

    def _starved(self, party: Party, bands: Iterable[list[Line]]) -> Job | None:
        """Only one job at a time, so that a flood's tail does not pass everybody at once."""
        heads = []
        for lines in bands:
            overdue = takewhile(lambda line: line.jobs[0].since_s <= self._overdue_before, lines)
            unserved = (line for line in overdue if line.jobs[0].queued_s <= self._overdue_before)
            heads += [line.jobs[0] for line in islice(filter(self.able, unserved), 1)]
        if not heads:
            return None
        job = min(heads, key=lambda job: job.age)
        name, since_s = self._oldest.setdefault(party, (job.name, job.queued_s))
        if name != job.name:
            _, since_s = self._oldest[party] = job.name, self._wall_s
        return job if since_s <= self._overdue_before else None


def _parted(
    lines: Iterable[Line], test: Callable[[Job], bool]
) -> tuple[Iterable[Line], Iterable[Line]]:
    one, other = tee(lines)

    def holds(line: Line) -> bool:
        return test(line.jobs[0])

    return filter(holds, one), filterfalse(holds, other)
