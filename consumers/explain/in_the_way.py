"""The pods that a waiting job may not evict for now, and those that should long have stopped."""

from collections.abc import Generator
from math import ceil

from msgspec.structs import replace

from consumers.explain.answers import Diagnosis, Step
from consumers.explain.patience import old_pods
from consumers.explain.sight import ANOTHERS_POD, EVERYTHING, Sight
from consumers.scheduler.eviction.lending import Lent
from consumers.scheduler.lines import Job
from consumers.scheduler.scheduler import Scheduler
from consumers.state.pods import GpuPod
from consumers.state.view import View

_NAMED = 3


def stuck_pods(view: View, pod: GpuPod, found: Diagnosis, sight: Sight = EVERYTHING) -> list[str]:
    """Those of its team, and those on the nodes that `found` names, whose remedies it corrects."""
    team, steps = view.quotas.team(pod.payer), {}
    nodes = {each.name for each in found.nodes} | {each.node for each in found.remedies}
    awaited = {step.pod for each in found.remedies for step in each.steps if step.kind == "wait"}
    sentences = []
    for charge in filter(None, map(view.ledger.get, view.stopping.stuck)):
        own = view.quotas.team(charge.payer) is team
        if own or charge.node in nodes or charge.pod in awaited:
            name = charge.pod if sight.sees(charge.pod) else ANOTHERS_POD.capitalize()
            text = f"{name} is stuck in Terminating, and keeps its cards on {charge.node}."
            if own and view.quotas.objects:
                counts = "no longer" if charge.uid in view.stopping.lost else "still"
                text += f" It {counts} counts for the team."
            sentences.append(text)
            cure = f"delete the stuck pod {charge.pod} by force once it has surely stopped"
            steps[charge.pod] = Step("wait", cure, pod=charge.pod)
    found.remedies = [
        replace(
            each, steps=[steps.get(s.pod or "", s) if s.kind == "wait" else s for s in each.steps]
        )
        for each in found.remedies
    ]
    return sorted(sentences)[:_NAMED]


def spared_pods(
    scheduler: Scheduler, job: Job, sight: Sight = EVERYTHING
) -> Generator[None, None, list[str]]:
    """Those that only their age or a mark keeps from it. It yields where it may be paused."""
    view, shares, cost = scheduler.view, scheduler.queue.shares, scheduler.evaluation.quota_cost
    quotas, lent, scope = view.quotas, Lent(view, shares, cost, job), cost.scope(job.pods)
    reclaims, young, marked = shares.standing(job).reclaims, [], []
    teams = quotas.forest.has_tree or quotas.forest.elastic
    for uid in [uid for own in quotas.costs.values() for uid in own if job.pods[0].may_preempt]:
        yield None
        charge = view.ledger.get(uid)
        if charge is None or charge.stage.tentative or uid in view.stopping or lent.exempt(charge):
            continue
        reclaim = lent.team_of(charge) is not lent.team and bool(teams)
        left_s, mark = lent.young_for_s(charge, reclaim=reclaim), quotas.protected(charge.payer)
        if not (left_s > 0 or mark) or scope.isdisjoint(quotas.cost(charge)):
            continue
        if reclaim:
            due = reclaims and any(lent.may_take([charge], to_guarantee=g) for g in (False, True))
        else:
            due = charge.priority < job.priority
        if due and mark:
            marked.append(charge.pod)
        elif due:
            young.append((left_s, charge.pod))
    found = yield from old_pods(scheduler, job)
    if young:
        left_s, first = min(young)
        found.append(
            f"{len(young)} pod(s) that it could evict are younger than their team's minRuntime. "
            f"The first, {sight.pod(first)}, is old enough in {ceil(left_s / 60)} minute(s)."
        )
    if marked:
        names = dict.fromkeys(map(sight.pod, sorted(marked)[:_NAMED]))
        found.append(
            f"{len(marked)} pod(s) that it could evict are marked not to be evicted, such as "
            f"{', '.join(names)}."
        )
    return found
