"""Who is ahead and who may hold room, by docs/queue.md.

Where the manual leaves a choice, `may` is true for every reading and `must` for none. So the
oracle demands only what all readings demand.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from itertools import chain, product

from benchmarks.judge.fit import (
    Placed,
    attracts,
    distinct_choices,
    loads,
    selects,
    shares_on,
    whole_card,
)
from benchmarks.judge.quotas import Use
from benchmarks.judge.world import AGED_S, OVERDUE_S, REPLACEMENT_S, Job, World, cards_of

_REPLACING, _OVERDUE, _AGED_LARGE, _AGED, _OTHER = range(5)
_BEYOND, _SHARE, _FAIR, _GUARANTEED = range(4)
_TIMESTAMP_S = 1.0
Rank = tuple[int, int]
"""A tier and a priority. The higher goes first."""


class Queue:
    def __init__(self, world: World, claimants: Collection[str] = ()) -> None:
        """`claimants` names the jobs that have evicted, and have not started since."""
        self.world = world
        self.jobs = world.jobs()
        self.claimants = claimants
        self._usable: dict[str, bool] = {}
        self._known_ranks: dict[str, set[Rank]] = {}
        self._shares: dict[str, list[Counter[str]]] = {}
        self._layouts: dict[str, list[tuple[Placed, ...]]] = {}

    def lasting(self, job: Job) -> list[Placed]:
        """The pods whose end the job does not wait for: its own gang, and those without GPUs."""
        return [e for e in self.world.running() if not e.shares or e.pod.gang == (job.gang or None)]

    def hopeless(self, job: Job) -> bool:
        """It could not even run if it evicted all that can ever be evicted."""
        fixed = [e for e in self.lasting(job) if e.pod.permanent or e.shares]
        return not self.world.site.fits(job.pods, fixed, loosely=True)

    def homes(self, job: Job) -> Iterator[tuple[Placed, ...]]:
        """Where the job could run if other pods ended."""
        site, present = self.world.site, self.world.present()
        for home in site.arrangements(job.pods, self.lasting(job), loosely=True):
            if all(
                attracts(e.pod, e.pod) or site.has_company(e.pod, site.nodes[e.node], present)
                for e in home
            ):
                yield home

    def room_would_help(self, job: Job) -> bool:
        if job.name not in self._usable:
            self._usable[job.name] = next(self.homes(job), None) is not None
        return self._usable[job.name]

    def _tiers(self, job: Job) -> set[int]:
        """Its possible places by its team's guarantee and share."""
        world, quotas = self.world, self.world.quotas
        if not quotas.teams:
            return {_BEYOND}
        if quotas.seat(job.pods[0]) not in quotas.teams:
            return set(range(_BEYOND, _GUARANTEED + quotas.elastic))
        rivals = quotas.use(p for other in self.jobs if other.name != job.name for p in other.pods)
        found: set[int] = set()
        for each in world.variants(job):
            uses = world.use(world.present(), each) + rivals, world.use(world.staying(), each)
            found.update(*(self._tiers_at(each, use) for use in uses))
            # An overdue job may be next while its team is below its share, however large it is.
            overdue = world.now - world.queued_at(job) >= OVERDUE_S
            if overdue and max(self._tiers_at(each, world.use(world.staying()))) > _BEYOND:
                found.add(_FAIR if quotas.elastic else _SHARE)
        return set(range(min(found), max(found) + 1))

    def _tiers_at(self, job: Job, use: Use) -> set[int]:
        world, quotas = self.world, self.world.quotas
        if quotas.within(job.pods[0], use):
            return {_GUARANTEED}
        seat, model, _ = quotas.charge(job.pods[0])
        team, tiers = quotas.teams[seat], set[int]()
        held = quotas.held(team, use)
        if quotas.elastic:
            limits = [
                quotas.fair_limit(team, world.use(e)) for e in (world.present(), world.running())
            ]
            if held.total() <= min(limits):
                return {_FAIR}
            tiers = {_FAIR} if held.total() <= max(limits) else set()
        if model not in self._shares:
            self._shares[model] = world.shares(model)
        by_share = {_SHARE if held[model] <= s[seat] else _BEYOND for s in self._shares[model]}
        return tiers | (by_share or {_SHARE, _BEYOND})

    def _ranks(self, job: Job) -> set[Rank]:
        if job.name not in self._known_ranks:
            self._known_ranks[job.name] = {(tier, job.priority) for tier in self._tiers(job)}
        return self._known_ranks[job.name]

    def _rank_pairs(self, job: Job, other: Job) -> list[tuple[Rank, Rank]]:
        quotas, pairs = self.world.quotas, list(product(self._ranks(job), self._ranks(other)))
        if not any(quotas.seat(each.pods[0]) in quotas.teams for each in (job, other)):
            return [(a, b) for a, b in pairs if a[0] == b[0]]
        if quotas.charge(job.pods[0])[:2] != quotas.charge(other.pods[0])[:2]:
            return pairs
        # Within one team, the dearer job is in a tier only if the cheaper is too.
        cost, others = (quotas.use(each.pods).total() for each in (job, other))
        return [
            (a, b)
            for a, b in pairs
            if a[0] == b[0] or (cost < others if a[0] > b[0] else others < cost)
        ] or pairs

    def may_outrank(self, job: Job, other: Job) -> bool:
        return any(a > b for a, b in self._rank_pairs(job, other))

    def must_outrank(self, job: Job, other: Job) -> bool:
        return all(a > b for a, b in self._rank_pairs(job, other))

    def _classes(self, job: Job) -> set[int]:
        """Its possible places among the four classes of one priority."""
        world, waited = self.world, self.world.now - job.since
        if waited >= OVERDUE_S:
            classes = {_OVERDUE}
        elif waited >= AGED_S and job.cards > 1:
            classes = {_AGED_LARGE if job.cards >= 8 else _AGED} | (
                set() if job.whole else {_OTHER}
            )
        else:
            classes = {_OTHER}
        lost = Counter(
            pod.ask
            for pod, at in world.ended.values()
            if job.gang and pod.gang == job.gang and world.now - at < REPLACEMENT_S
        )
        members = world.members(job.gang) if job.gang else []
        if members and Counter(pod.ask for pod in job.pods) <= lost:
            return {_REPLACING} | (set() if any(pod.ask.cards for pod in members) else classes)
        return classes

    def must_precede(self, job: Job, other: Job) -> bool:
        if self.may_outrank(other, job):
            return False
        if self.must_outrank(job, other):
            return True
        if job.pods[0].person != other.pods[0].person:
            mine, theirs = self._classes(job), self._classes(other)
            if min(theirs) == _REPLACING or mine == {_REPLACING}:
                return min(theirs) != _REPLACING
            return min(theirs) > _AGED_LARGE and self._has_used_less(job, other)
        older = job.since + _TIMESTAMP_S <= other.since
        alike = sorted(p.ask for p in job.pods) == sorted(p.ask for p in other.pods)
        by_size = (job.cards < other.cards and other.whole) or (alike and older)
        return all(
            a < b or (a == b and (by_size if a == _OTHER else a != _REPLACING and older))
            for a, b in product(self._classes(job), self._classes(other))
        )

    def _has_used_less(self, job: Job, other: Job) -> bool:
        """Clearly: it holds fewer cards and has used no more. Objects would add their weights."""
        world, one, two = self.world, job.pods[0], other.pods[0]
        teammates = one.namespace == two.namespace
        mine, theirs = (pod.person if teammates else pod.namespace for pod in (one, two))
        return (
            (teammates or not world.quotas.teams)
            and all(pod.ask.whole for pod in world.pods.values())
            and cards_of(world.present())[mine] < cards_of(world.running())[theirs]
            and world.recent.get(mine, 0) <= world.recent.get(theirs, 0)
        )

    def may_hold(self, job: Job, against: Job) -> bool:
        world = self.world
        if job.name in self.claimants:
            return True
        if self.must_outrank(against, job) or not self.room_would_help(job):
            return False
        if not world.allows(job, world.staying()):
            return False
        if self.may_outrank(job, against) or world.site.fits(job.pods, world.staying()):
            return True
        first = min(self._classes(job))
        if self.must_precede(against, job) or first == _OTHER:
            return False
        return first in (_REPLACING, _OVERDUE) or not job.whole or self._scattered(job)

    def _scattered(self, job: Job) -> bool:
        """Twice its cards are free, on nodes that its selector and model allow."""
        free = sum(
            not load
            for node in self.world.site.nodes.values()
            if any(selects(pod, node) and pod.ask.model in node.model for pod in job.pods)
            for load in loads(node, self.world.staying())
        )
        return free >= 2 * job.cards

    def must_hold(self, job: Job, against: Job) -> bool:
        """Only the first of all jobs is sure to find room that nobody else holds."""
        world = self.world
        entitled = self._classes(job) <= {_REPLACING, _OVERDUE} or (
            self.must_outrank(job, against) and (job.whole or job.cards > 1)
        )
        rivals = [other for other in self.jobs if other.name not in (job.name, against.name)]
        return (
            entitled
            and not any(pod.near or pod.spread for pod in job.pods)
            and self.must_precede(job, against)
            and not any(self.may_hold(other, job) for other in rivals)
            and all(self.must_precede(job, o) for o in rivals if self.room_would_help(o))
            and self.room_would_help(job)
            and world.quotas.allows(
                job.pods[0], world.use(world.present(), job) + self.spoken_for(job)
            )
        )

    def holders(self, against: Job) -> list[Job]:
        return [j for j in self.jobs if j.name != against.name and self.may_hold(j, against)]

    def spoken_for(self, job: Job) -> Use:
        """The most quota that may be kept from this job for others that wait.

        Its replicas count only if they may have claimed room, or each would excuse the other.
        """
        world, quotas = self.world, self.world.quotas
        if (seat := quotas.seat(job.pods[0])) not in quotas.teams:
            return Use()

        stopping = len(world.running()) < len(world.placed)

        def counts(other: Job) -> bool:
            if quotas.seat(other.pods[0]) == seat or not quotas.elastic:
                return world.allows(other, []) and not self.must_precede(job, other)
            return quotas.within(other.pods[0], world.use(world.staying(), other))

        return quotas.use(
            pod
            for other in self.jobs
            if other.name != job.name
            and quotas.seat(other.pods[0]) in quotas.teams
            and (
                other.name in self.world.awaiting
                or other.name in self.claimants
                or (
                    (stopping or other.shape != job.shape or other.since < job.since)
                    and (self.may_hold(other, job) or (counts(other) and not self.hopeless(other)))
                )
            )
            for pod in other.pods
        )

    def holds(self, against: Job) -> Iterator[list[Placed]]:
        """Every way in which room may be held from this job, as pods that are not there yet."""
        holders = self.holders(against)

        def extend(at: int, held: list[Placed]) -> Iterator[list[Placed]]:
            if at == len(holders):
                yield held
                return
            for hold in chain(self._holds_of(holders[at], held), [[]]):
                yield from extend(at + 1, held + hold)

        yield []
        yield from extend(0, []) if holders else ()

    def _holds_of(self, job: Job, held: list[Placed]) -> Iterator[list[Placed]]:
        if job.name not in self._layouts:
            by_nodes = {tuple(sorted((e.node, e.pod.shape) for e in h)): h for h in self.homes(job)}
            self._layouts[job.name] = list(by_nodes.values())
        for home in self._layouts[job.name]:
            nodes = sorted({each.node for each in home})
            parts = [self._on_cards([e for e in home if e.node == name], held) for name in nodes]
            for chosen in product(*parts):
                yield [each for part in chosen for each in part]

    def _on_cards(self, members: list[Placed], held: list[Placed]) -> list[list[Placed]]:
        """A hold on one node, for each choice of cards. A share may keep others off its card."""
        node = self.world.site.nodes[members[0].node]
        here = [each for each in self.world.present() + held if each.node == node.name]
        kinds: dict[int, tuple[object, ...]] = {
            card: (
                card < node.mig_cards,
                *sorted(
                    (each.pod.shape, each.stopping, share[1:])
                    for each in here
                    for share in each.shares
                    if share.card == card
                ),
            )
            for card in range(node.cards)
            if any(shares_on(each.pod.ask, node, card, ()) for each in members)
        }
        count = min(len(kinds), sum(each.pod.ask.cards for each in members))
        rest = [each._replace(shares=()) for each in members[1:]]
        return [
            [members[0]._replace(shares=tuple(whole_card(node, card) for card in cards)), *rest]
            for cards in distinct_choices(kinds, count)
        ]
