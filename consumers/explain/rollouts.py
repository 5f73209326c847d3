"""A Deployment's rolling update whose new pod needs the room of its old ones."""

import contextlib
from collections.abc import Sequence

from consumers.explain.answers import Diagnosis, Remedy, Step
from consumers.explain.quotas import OR_WAIT
from consumers.explain.rehearsal import OutOfTimeError, Rehearsal
from consumers.state.pods import GpuPod
from consumers.state.view import View
from pipeline.lineage import deployment_of

_KIND = "max-unavailable"
_COUNTS = (0, 1, 2, 3, 4, 6, 8, 16, 32)
"""Of old pods to stop. With none, the update is under way."""


def add_rollout(found: Diagnosis, stage: Rehearsal) -> None:
    """If stopping old pods would start the pod, that is the cause and the first remedy."""
    pod, view = stage.pod, stage.view
    name = deployment_of(pod.owner_name, pod.labels or {})
    old = _old_pods(view, pod, name) if name else []
    with contextlib.suppress(OutOfTimeError):
        for count in sorted({min(each, len(old)) for each in _COUNTS}) if old else ():
            played, going = stage.again(), old[:count]
            played.play([Step("remove", "", pod=each.key) for each in going], abruptly=True)
            if (started := played.outcome) and started.node:
                if going:
                    found.cause = (
                        f"it is part of a rolling update, and the Deployment {name} keeps its "
                        f"{len(old)} old pod(s) until new ones are ready, so they will not end"
                    )
                    found.remedies.insert(0, _remedy(view, started.node, going))
                return


def without_waiting(sentences: Sequence[str], found: Diagnosis) -> list[str]:
    """The quota's sentences, less the advice to wait for pods that never end."""
    stuck = any(step.kind == _KIND for remedy in found.remedies for step in remedy.steps)
    return [text.replace(OR_WAIT, "") if stuck else text for text in sentences]


def _old_pods(view: View, pod: GpuPod, deployment: str) -> list[GpuPod]:
    """The youngest first, as its controller would stop them."""
    found = [
        each
        for each in view.pods.values()
        if each.namespace == pod.namespace
        and each.node
        and not each.terminating
        and each.owner_name != pod.owner_name
        and each.created <= pod.created
        and deployment_of(each.owner_name, each.labels or {}) == deployment
    ]
    return sorted(found, key=lambda each: each.created, reverse=True)


def _remedy(view: View, node: str, going: Sequence[GpuPod]) -> Remedy:
    text = (
        f"raise the Deployment's spec.strategy.rollingUpdate.maxUnavailable by {len(going)}, so "
        f"that {len(going)} old pod(s) stop first (the default of 25% is 0 below four replicas)"
    )
    cards = view.quotas.cards_in(filter(None, (view.ledger.get(each.uid) for each in going)))
    return Remedy(node, [Step(_KIND, text, value=len(going))], stopped_cards=round(cards, 2))
