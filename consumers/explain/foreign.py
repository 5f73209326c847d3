"""What a pod asks of others than gpubus, and who has to serve it."""

import re
from collections.abc import Container, Iterator

from consumers.explain.answers import Answer
from pipeline.kube.objects import Pod
from pipeline.kube.stamps import seconds
from pipeline.request import SCHEDULER_NAME, container_spans
from pipeline.routing.markers import IGNORED_ANNOTATION, system_of

_ACCELERATOR = re.compile(r"gpu|cuda|gaudi|ascend|neuron|[./-](tpu|npu|mlu|dcu|gcu)", re.IGNORECASE)
_NAMED = 8
_UNSEEN_S = 10
"""A scheduler that runs has written on a pod long before this."""


def not_ours(pod: Pod, advertised: Container[str], notes: list[str]) -> Answer:
    """For a pod without a request that gpubus reads."""
    amounts = {
        name: amount
        for container, _ in container_spans(pod)
        for name, amount in (container.resources.limits or {}).items()
        if "/" in name and _ACCELERATOR.search(name)
    }
    asked = [f"{name}: {amount}" for name, amount in amounts.items()] + [
        f"the ResourceClaim {claim.resource_claim_name}"
        if claim.resource_claim_name
        else f"a claim from the ResourceClaimTemplate {claim.resource_claim_template_name}"
        for claim in pod.spec.resource_claims
    ]
    if not asked:
        text = f"{pod.key} asks for no GPU, so gpubus does not hold it up."
        return Answer(pod=pod.key, state="no-gpu", summary=text, notes=notes)
    text = f"{pod.key} asks for {', '.join(asked[:_NAMED])}, which gpubus does not hand out."
    answer = Answer(pod=pod.key, state="other-device", summary=text, notes=notes)
    if node := pod.spec.node_name:
        answer.node, answer.summary = node, f"{text} It is bound to {node}."
    else:
        servers = dict.fromkeys(_servers(pod, list(amounts)[:_NAMED], advertised))
        ignored = pod.annotations.get(IGNORED_ANNOTATION, "").splitlines()[:_NAMED]
        answer.notes = [*servers, *(f"{line}." for line in ignored), *notes]
        unscheduled = (c.message for c in pod.status.conditions if c.type == "PodScheduled")
        answer.scheduler_says = next(unscheduled, "") or None
    return answer


def _servers(pod: Pod, resources: list[str], advertised: Container[str]) -> Iterator[str]:
    scheduler = pod.spec.scheduler_name
    for name in resources:
        if system := system_of(name):
            yield f"Only {system} serves that, and the pod names the scheduler {scheduler}."
        else:
            yield f"The scheduler {scheduler} and a device plugin have to serve {name}."
    if resources and not any(name in advertised for name in resources):
        yield "No node offers that. For a share of an NVIDIA card, ask for nvidia.com/gpumem."
    if pod.spec.resource_claims:
        yield (
            f"The scheduler {scheduler} allocates claims, from the devices of a DRA driver. "
            f"`kubectl get resourceclaims -n {pod.metadata.namespace}` shows which have theirs."
        )


def unserved_scheduler(pod: Pod, wall_s: float) -> list[str]:
    """A note, if no scheduler has ever had a word to say on the pod."""
    name, created = pod.spec.scheduler_name, pod.metadata.creation_timestamp
    if (
        name in (SCHEDULER_NAME, "default-scheduler")
        or pod.spec.node_name
        or pod.spec.scheduling_gates
        or any(each.type == "PodScheduled" for each in pod.status.conditions)
    ):
        return []
    text = f"It names the scheduler {name}, which has not looked at it"
    if created and wall_s - seconds(created) < _UNSEEN_S:
        return [f"{text} yet."]
    return [
        f"{text}, so nothing seems to serve that name. Start that scheduler, or create the pod "
        "again without its schedulerName."
    ]
