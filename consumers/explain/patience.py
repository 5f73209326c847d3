"""The pods that a job's share entitles it to, but only once it has waited for long."""

from math import ceil

from consumers.placement.trial import Work
from consumers.scheduler.eviction.lending import CHEAP_FOR_S, PATIENCE, Lent
from consumers.scheduler.lines import Job
from consumers.scheduler.scheduler import Scheduler

_HOUR_S = 3600


def old_pods(scheduler: Scheduler, job: Job) -> Work[list[str]]:
    """A sentence, if only their age keeps some from it."""
    view, shares, cost = scheduler.view, scheduler.queue.shares, scheduler.evaluation.quota_cost
    if not (job.pods[0].may_preempt and shares.standing(job).reclaims):
        return []
    overdue_s, scope, count = scheduler.ranking.reserve_after_s, cost.scope(job.pods), 0
    now, later = (Lent(view, shares, cost, job, overdue_s=each) for each in (overdue_s, 0))
    for uid in [uid for own in view.quotas.costs.values() for uid in own]:
        yield None
        charge = view.ledger.get(uid)
        count += bool(
            charge
            and not (uid in view.stopping or now.exempt(charge))
            and not (
                view.quotas.protected(charge.payer) or scope.isdisjoint(view.quotas.cost(charge))
            )
            and now.too_dear(charge)
            and later.may_take([charge], to_guarantee=False)
            and not now.may_take([charge], to_guarantee=True)
        )
    if not count:
        return []
    patience_s = PATIENCE * overdue_s
    left_s = patience_s - (view.wall_s(view.now) - job.queued_s)
    return [
        f"{count} pod(s) beyond their teams' shares have run for over {CHEAP_FOR_S / _HOUR_S:g} "
        f"hours. A share takes those only for a job that has waited {patience_s / _HOUR_S:g} "
        f"hours, which is in {ceil(left_s / _HOUR_S)} hour(s) for this one."
    ]
