"""Whom a job may evict, and a search of all sets of victims, by docs/preemption.md and teams.md."""

from collections.abc import Callable, Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

from benchmarks.judge.fit import Placed, attracts
from benchmarks.judge.pods import Pod
from benchmarks.judge.quotas import Use
from benchmarks.judge.trees import Team
from benchmarks.judge.world import OVERDUE_S, Job, World

Victims = tuple[Pod, ...]
Over = Callable[[Team, str, Use], bool]
"""Whether, with this use, the team has more of a model than it may keep."""


class Right(NamedTuple):
    """One reason for which a job has to evict, if that lets it start."""

    name: str
    job: Job
    """On the model for which it has the right."""
    covers: Callable[[Pod], bool]
    over: Over
    straddles: bool
    """Its last victim may take a team below what it keeps."""


def choices(world: World, pods: Sequence[Pod]) -> list[list[Victims]]:
    """For each lone pod and each gang among these, what of it may go, from the most to nothing."""
    found: list[list[Victims]] = [[(pod,), ()] for pod in pods if not pod.gang]
    for gang in dict.fromkeys(pod.gang for pod in pods if pod.gang):
        members, among = world.members(gang), [pod for pod in pods if pod.gang == gang]
        spare = min(max(0, world.strength(gang) - members[0].gang_size), len(members) - 1)
        whole = [tuple(among)] if len(among) == len(members) else []
        found.append(whole + [c for n in range(spare, -1, -1) for c in combinations(among, n)])
    return found


def used(world: World, job: Job | None, without: Victims = ()) -> Use:
    """What the teams use once the job runs, and these victims and the stopping pods are gone."""
    return world.use(world.staying({pod.key for pod in without}), job)


def can_start(world: World, job: Job, victims: Victims, held: list[Placed], kept: Use) -> bool:
    """Once they are gone, beside the room that is `held` and the quota that is `kept`."""
    return world.admits(job, world.staying({pod.key for pod in victims}), held, kept)


def over_guarantee(world: World) -> Over:
    return lambda team, model, use: not world.quotas.covers(team, model, use)


def _over_share(world: World, shares: dict[str, int]) -> Over:
    return lambda team, model, use: (
        world.quotas.held(team, use)[model] > shares[team.name]
        and not world.quotas.covers(team, model, use)
    )


def rights(world: World, job: Job, kept: Use) -> Iterator[Right]:
    """Only those that the manual promises beyond doubt."""
    if all(pod.preempts for pod in job.pods):
        for variant in world.variants(job):
            yield from _rights(world, variant, kept)


def _rights(world: World, job: Job, kept: Use) -> Iterator[Right]:
    quotas, first = world.quotas, job.pods[0]
    seat, model, _ = quotas.charge(first)
    most, over = world.use(world.present(), job) + kept, over_guarantee(world)
    borrows = seat in quotas.teams and not quotas.within(first, most)

    def lower(pod: Pod) -> bool:
        other = quotas.seat(pod)
        apart = borrows if quotas.elastic else quotas.teams.keys() & {seat, other}
        return pod.priority < job.priority and (other == seat or not apart)

    def lent(pod: Pod) -> bool:
        foreign = quotas.seat(pod) != seat and quotas.seat(pod) in quotas.teams
        return foreign and bool(pod.ask.cards or pod.gang) and world.model_of(pod) in (model, "")

    def young(pod: Pod) -> bool:
        """No share is sure to take an older pod at once."""
        return lent(pod) and world.now - world.began[pod.key] < 4 * 3600

    def out_of_turn(pod: Pod) -> bool:
        """A job that started once it was overdue may yield only to a guarantee."""
        return young(pod) and world.began[pod.key] - world.queued[pod.key] < OVERDUE_S

    def owed(pod: Pod) -> bool:
        if (other := quotas.seat(pod)) in quotas.teams:
            return lent(pod) and not any(over(t, model, most) for t in quotas.branch(seat, other))
        return bool(pod.ask.cards) and (pod.priority <= job.priority or not quotas.elastic)

    if quotas.allows(first, most):
        yield Right("preemption", job, lower, over, straddles=False)
    if quotas.within(first, most):
        yield Right("reclaim", job, owed, over, straddles=True)
    elif world.queued_at(job) <= world.last_end:
        return  # A right to a share that arises only from ends evicts nobody.
    elif borrows and not kept and quotas.elastic:
        team, before = quotas.teams[seat], used(world, None)
        now, then = (quotas.held(team, each).total() for each in (before, most))

        def over_fair(other: Team, _: str, use: Use) -> bool:
            return quotas.held(other, use).total() > quotas.fair_limit(other, before)

        if team.guarantee.total() <= now < then <= quotas.fair_limit(team, before):
            yield Right("reclaim", job, young, over_fair, straddles=False)
    elif borrows and not quotas.elastic and (readings := world.shares(model)):
        largest = {name: max(each[name] for each in readings) for name in quotas.teams}
        path = quotas.path(seat)
        if all(quotas.held(t, most)[model] <= each[t.name] for each in readings for t in path):
            yield Right("reclaim", job, out_of_turn, _over_share(world, largest), straddles=True)


def taken_in_turn(world: World, job: Job, victims: Victims, over: Over, *, straddles: bool) -> bool:
    """In some order, each of these lone pods and gangs goes while all of its branch is over."""
    quotas, seat = world.quotas, world.quotas.seat(job.pods[0])
    units: dict[str, list[Placed]] = {}
    for pod in victims:
        if pod.ask.cards:
            units.setdefault(pod.gang or pod.key, []).append(world.placed[pod.key])
    left, costs = used(world, None, victims), [world.use(unit) for unit in units.values()]

    def may_be_last(cost: Use) -> bool:
        before = left + (cost if straddles else Use(dict.fromkeys(cost, 1)))
        return any(
            all(over(team, charge.model, before) for team in quotas.branch(charge.seat, seat))
            for charge in cost
        )

    while last := next(filter(may_be_last, costs), None):
        costs.remove(last)
        left += last
    return not costs


def search(world: World, right: Right, held: list[Placed], kept: Use) -> Victims | None:
    """Some set of victims that the right allows and that lets the job start."""
    quotas, job, own = world.quotas, right.job, right.job.pods[0].gang
    pods = [
        each.pod
        for each in world.running()
        if right.covers(each.pod)
        and not world.shields(each.pod, job, world.now)
        and not (own and each.pod.gang == own)
    ]
    groups = choices(world, pods)

    def allowed(victims: Victims) -> bool:
        return not world.refusal(victims) and taken_in_turn(
            world, job, victims, right.over, straddles=right.straddles
        )

    def harmless(pod: Pod) -> bool:
        """Taking it can neither bar another victim nor hurt the job, so it is always taken."""
        return not (
            quotas.branch(quotas.seat(pod), quotas.seat(job.pods[0]))
            or any(budget.covers.matches(pod) for budget in world.budgets)
            or any(attracts(p, pod) or any(t.matches(pod) for t in p.spread) for p in job.pods)
        )

    def choose(at: int, victims: Victims) -> Victims | None:
        if at == len(groups):
            return victims if can_start(world, job, victims, held, kept) else None
        at_most = {pod.key for options in groups[at:] for option in options for pod in option}
        rest = world.staying(at_most.union(pod.key for pod in victims))
        if not world.site.fits(job.pods, rest + held, loosely=True):
            return None
        options = groups[at]
        if all(harmless(pod) and pod in options[0] for option in options for pod in option):
            options = options[:1]
        for option in options:
            if allowed(victims + option) and (found := choose(at + 1, victims + option)):
                return found
        return None

    return choose(0, ())


def objection(world: World, job: Job, victims: Victims, at: float) -> str:
    """Why no reading of the manual lets the job evict these pods. Budgets are checked apart."""
    if not any(pod.preempts for pod in job.pods):
        return "its preemptionPolicy is Never"
    for pod in victims:
        fellows = world.members(pod.gang) if pod.gang else [pod]
        if all(world.shields(each, job, at) for each in fellows):
            return f"{pod.key} {world.shields(pod, job, at)}"
    if any(_takes_its_model(world, variant, victims) for variant in world.variants(job)):
        return ""
    if not taken_in_turn(world, job, victims, over_guarantee(world), straddles=True):
        return "not all of them were beyond their teams' guarantees"
    return min(_lacks_right(world, variant, victims) for variant in world.variants(job))


def _takes_its_model(world: World, job: Job, victims: Victims) -> bool:
    """A guarantee of any model gives up the cards that are another team's by name."""
    quotas = world.quotas
    seat, model, _ = quotas.charge(job.pods[0])

    def over(team: Team, model: str, use: Use) -> bool:
        return quotas.held(team, use)[model] > team.guarantee[model]

    return (
        seat in quotas.teams
        and all(quotas.seat(pod) != seat for pod in victims)
        and not over(quotas.teams[seat], model, used(world, job, victims))
        and taken_in_turn(world, job, victims, over, straddles=True)
    )


def _lacks_right(world: World, job: Job, victims: Victims) -> str:
    quotas, first = world.quotas, job.pods[0]
    seat, model, _ = quotas.charge(first)
    after, path = used(world, job, victims), quotas.path(seat)
    guaranteed = any(quotas.covers(team, model, after) for team in path)
    for pod in victims:
        other, lower = quotas.seat(pod), pod.priority < job.priority
        if (
            not any(v.ask.cards for v in victims if v is pod or (pod.gang and v.gang == pod.gang))
            or other == seat
            or not quotas.teams.keys() & {seat, other}
        ):
            right = lower
        elif other not in quotas.teams:
            right = guaranteed and (pod.priority <= job.priority or not quotas.elastic)
        elif not path:
            right = lower and (quotas.elastic or _were_over_shares(world, job, victims))
        else:
            right = guaranteed or _within_share(world, job, victims)
        if not right:
            return f"neither priority nor quota gives it a right to {pod.key}"
    return ""


def _within_share(world: World, job: Job, victims: Victims) -> bool:
    """In some reading it stays within its share, and the victims' teams are over theirs."""
    quotas = world.quotas
    seat, model, _ = quotas.charge(job.pods[0])
    held = quotas.held(quotas.teams[seat], used(world, job, victims))[model]
    if quotas.elastic:
        return held <= quotas.fair_limit(quotas.teams[seat], used(world, None))
    return _were_over_shares(world, job, victims, held)


def _were_over_shares(world: World, job: Job, victims: Victims, held: int = 0) -> bool:
    """In a reading in which the job's own team may have so much."""
    seat, model, _ = world.quotas.charge(job.pods[0])
    readings = world.shares(model)
    return not readings or any(
        held <= shares[seat]
        and taken_in_turn(world, job, victims, _over_share(world, shares), straddles=True)
        for shares in readings
    )
