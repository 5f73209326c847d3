"""Whom a job may evict, and a search of all sets of victims, by docs/preemption.md and quota.md."""

from collections.abc import Callable, Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

from benchmarks.judge.fit import Placed, attracts
from benchmarks.judge.pods import Pod
from benchmarks.judge.quotas import Use
from benchmarks.judge.world import Job, World

Victims = tuple[Pod, ...]


class Right(NamedTuple):
    """One reason for which a job has to evict, if that lets it start."""

    name: str
    covers: Callable[[Pod], bool]
    floor: Callable[[str], float]
    """The least that another team must keep."""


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
    staying = world.staying({pod.key for pod in without})
    return world.quotas.use([*(job.pods if job else ()), *(each.pod for each in staying)])


def can_start(world: World, job: Job, victims: Victims, held: list[Placed], kept: Use) -> bool:
    """Once they are gone, beside the room that is `held` and the quota that is `kept`."""
    return world.quotas.allows(job.namespace, used(world, job, victims) + kept) and world.site.fits(
        job.pods, world.staying({pod.key for pod in victims}) + held
    )


def rights(world: World, job: Job, kept: Use) -> Iterator[Right]:
    """Only those that the manual promises beyond doubt."""
    quotas, team = world.quotas, job.namespace
    if not all(pod.preempts for pod in job.pods):
        return
    before = used(world, None)
    most = quotas.use([*job.pods, *(each.pod for each in world.present())]) + kept
    borrows = team in quotas.least and not quotas.within(team, most)

    def foreign(pod: Pod) -> bool:
        return pod.namespace != team and pod.namespace in quotas.least

    def lower(pod: Pod) -> bool:
        return pod.priority < job.priority and not (borrows and pod.namespace != team)

    def lent(pod: Pod) -> bool:
        return foreign(pod) and bool(pod.ask.cards or pod.gang)

    if quotas.allows(team, most):
        yield Right("preemption", lower, quotas.least.__getitem__)
    if quotas.within(team, most):
        yield Right("reclaim", lent, quotas.least.__getitem__)
    elif (
        borrows
        and not kept
        and quotas.least[team] <= before[team] < most[team] <= quotas.fair_limit(team, before)
    ):
        yield Right("reclaim", lent, lambda other: float(quotas.fair_limit(other, before)))


def search(world: World, job: Job, right: Right, held: list[Placed], kept: Use) -> Victims | None:
    """Some set of victims that the right allows and that lets the job start."""
    quotas, own = world.quotas, job.pods[0].gang
    pods = [
        each.pod
        for each in world.running()
        if right.covers(each.pod) and not each.pod.permanent and not (own and each.pod.gang == own)
    ]
    groups = choices(world, pods)

    def allowed(victims: Victims) -> bool:
        left = used(world, None, victims)
        teams = {pod.namespace for pod in victims if pod.ask.cards} & quotas.least.keys()
        kept_enough = all(left[team] >= right.floor(team) for team in teams - {job.namespace})
        return kept_enough and not world.refusal(victims)

    def harmless(pod: Pod) -> bool:
        """Taking it can neither bar another victim nor hurt the job, so it is always taken."""
        return not (
            pod.namespace in quotas.least.keys() - {job.namespace}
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


def objection(world: World, job: Job, victims: Victims) -> str:
    """Why no reading of the manual lets the job evict these pods. Budgets are checked apart."""
    quotas, team = world.quotas, job.namespace
    if not any(pod.preempts for pod in job.pods):
        return "its preemptionPolicy is Never"
    before, after = used(world, None), used(world, job, victims)
    borrows = team in quotas.least and not quotas.within(team, after)
    fair = team in quotas.least and after[team] <= quotas.fair_limit(team, before)
    for pod in victims:
        foreign = pod.namespace != team and pod.namespace in quotas.least
        with_gpus = pod.ask.cards or any(
            pod.gang and v.gang == pod.gang and v.ask.cards for v in victims
        )
        if pod.permanent:
            return f"{pod.key} is a static pod or a DaemonSet's"
        if pod.priority < job.priority and not (borrows and foreign and pod.ask.cards):
            continue
        if not (foreign and fair and with_gpus):
            return f"neither priority nor quota gives it a right to {pod.key}"
        if after[pod.namespace] < quotas.least[pod.namespace]:
            return f"{pod.namespace} is taken below its guarantee"
    return ""
