"""Takes other teams' work out of a diagnosis or a decision, by the fields that name it."""

from msgspec.structs import replace

from consumers.explain.answers import Diagnosis, Obstacle, Remedy, Step
from consumers.explain.budgets import sees_use, title
from consumers.explain.raises import object_name
from consumers.explain.sight import ANOTHERS_JOB, Sight
from consumers.state.quotas import Quotas
from pipeline.events import Decision

_EVICTIONS = ("preempted", "evicted")
_UNTOLD = "Evicted under an older release, whose reason only an administrator may read"


def narrow_decision(decision: Decision, sight: Sight) -> Decision | None:
    """None if it is about another team's pod. What befell a node or a card is for everybody."""
    if sight.everything or not (decision.pod or decision.pod_uid):
        return decision
    if not sight.sees(decision.pod or ""):
        return None
    if (job := decision.for_job) is None:
        return replace(decision, reason=_UNTOLD) if decision.kind in _EVICTIONS else decision
    reason = sight.text(decision.reason, [job], ANOTHERS_JOB)
    return replace(decision, reason=reason, for_job=job if sight.sees(job) else "")


def narrow_diagnosis(found: Diagnosis, sight: Sight, quotas: Quotas) -> None:
    if sight.everything:
        return
    named = {pod for node in found.nodes for each in node.obstacles for pod in each.pods}
    found.cause = found.cause and sight.text(found.cause, named)
    for node in found.nodes:
        node.obstacles = [_obstacle(each, sight) for each in node.obstacles]
    found.remedies = [_remedy(each, sight, quotas) for each in found.remedies]


def _obstacle(obstacle: Obstacle, sight: Sight) -> Obstacle:
    text = sight.text(obstacle.text, obstacle.pods)
    return replace(obstacle, text=text, pods=tuple(filter(sight.sees, obstacle.pods)))


def _remedy(remedy: Remedy, sight: Sight, quotas: Quotas) -> Remedy:
    steps = [_step(each, sight, quotas) for each in remedy.steps]
    return replace(remedy, steps=steps, stops=sorted(map(sight.pod, remedy.stops)))


def _step(step: Step, sight: Sight, quotas: Quotas) -> Step:
    """The limit that a team would need tells how much it uses."""
    if step.kind == "raise-quota":
        team = next((a for a in quotas.accounts if object_name(a.quota) == step.old), None)
        if team is None or not sees_use(sight, team, quotas):
            text = f"raise the limit of {title(team) if team else step.old} by as much as it lacks"
            return replace(step, text=text, value=None, new=None)
    if step.pod is None:
        return step
    return replace(step, text=sight.text(step.text, [step.pod]), pod=sight.pod(step.pod))
