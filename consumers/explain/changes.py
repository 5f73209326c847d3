"""What a remedy's step does to a pod or to a node, read from the step's own fields.

So what is rehearsed is what the reader is told.
"""

import re

from msgspec.structs import replace

from consumers.explain.answers import Step
from consumers.explain.misses import corrected, with_model
from consumers.state.facts import KubeNode, NodeFacts
from consumers.state.pods import GpuPod
from pipeline.events import encode
from pipeline.host import Host
from pipeline.kube.selectors import NodeRules, Toleration, rules_of
from pipeline.manifests import HAMI_CORES, HAMI_MEMORY, HAMI_PERCENTAGE, mig_profile
from pipeline.request import Ask, CardFilter
from pipeline.teams import PREEMPTIBILITY_LABEL, Keep, keep_by_priority, read_keep

TROUBLE = re.compile(
    r"node\.kubernetes\.io/(not-ready|unreachable|network-unavailable|\w+-pressure)$"
)
_CORDON_TAINT = "node.kubernetes.io/unschedulable"
_HOST_FIELDS = {"cpu": "cpu_milli", "memory": "memory_mib"}
_ASK_FIELDS = {HAMI_MEMORY: "memory_mib", HAMI_PERCENTAGE: "memory_percent", HAMI_CORES: "cores"}


def changed_pod(pod: GpuPod, step: Step) -> GpuPod:
    """The same object if the step is not about the pod's spec."""
    request, value = pod.request, step.value or 0
    match step.kind:
        case "ask-less" | "resource" if step.container is None:
            return replace(pod, host=_asking(pod.host, step.resource or "", value))
        case "ask-less" if request:
            asks = (_less(a, step) if a.container == step.container else a for a in request.asks)
            return replace(pod, request=replace(request, asks=tuple(asks)))
        case "model" | "any-card" if request:
            cards = with_model(request.cards, step.new) if step.new else CardFilter()
            return replace(pod, request=replace(request, cards=cards))
        case "select" | "tolerate":
            return replace(pod, rules=encode(_accepting(rules_of(pod.rules), step)))
        case "port" | "spread" | "pod-affinity" if step.old:
            return replace(pod, constraints=replace(pod.constraints, **{step.old: ()}))
        case "volume" if step.old:
            return replace(pod, volume_claims=tuple(c for c in pod.volume_claims if c != step.old))
        case "outrank":
            said = read_keep((pod.labels or {}).get(PREEMPTIBILITY_LABEL, "")) is not None
            keep = max(pod.payer.keep, Keep.NO if said else keep_by_priority(value + 1))
            return replace(pod, priority=value + 1, payer=pod.payer._replace(keep=keep))
        case "unmark":
            labels = {**(pod.labels or {}), PREEMPTIBILITY_LABEL: "preemptible"}
            return replace(pod, labels=labels, payer=pod.payer._replace(keep=Keep.NO))
        case "opt-in" | "scheduler":
            return replace(pod, ours=True)
        case "ungate" | "add-members":
            return replace(pod, gated=False)
    return pod


def _asking(host: Host, resource: str, amount: int) -> Host:
    if field := _HOST_FIELDS.get(resource):
        return replace(host, **{field: amount})
    return replace(host, others=tuple((dict(host.others) | {resource: amount}).items()))


def _less(ask: Ask, step: Step) -> Ask:
    if profile := mig_profile(step.resource or ""):
        return replace(ask, profile=profile, count=step.value)
    if step.resource == HAMI_PERCENTAGE and ask.whole:
        ask = replace(ask, cores=0)
    return replace(ask, **{_ASK_FIELDS.get(step.resource or "", "count"): step.value})


def _accepting(rules: NodeRules, step: Step) -> NodeRules:
    if step.kind == "select":
        return corrected(rules, step.old or "", step.new)
    pair, _, effect = (step.new or "").rpartition(":")
    key, _, value = pair.partition("=")
    return replace(rules, tolerations=(*rules.tolerations, Toleration(key, value, effect)))


def changed_node(facts: NodeFacts, step: Step) -> NodeFacts:
    """The same object if the step is not about this node. Doing it twice changes nothing."""
    if step.kind == "restore-bus":
        return replace(facts, lost=False)
    if step.node != facts.name:
        return facts
    uuid = next((card.uuid for card in facts.gpus.cards if card.index == step.gpu), "")
    match step.kind:
        case "start-agent":
            return replace(facts, alive=True)
        case "repair":
            return _with_card(facts, uuid, fault=None)
        case "end-use":
            if usage := facts.usage:
                usage = replace(usage, cards=tuple(c for c in usage.cards if c.uuid != uuid))
            return _with_card(replace(facts, usage=usage), uuid, mig_instances=())
    kube = _changed_kube(facts.kube, step, uuid)
    return facts if kube is facts.kube else replace(facts, kube=kube)


def _with_card(facts: NodeFacts, uuid: str, **changes: object) -> NodeFacts:
    cards = (replace(card, **changes) if card.uuid == uuid else card for card in facts.gpus.cards)
    return replace(facts, gpus=replace(facts.gpus, cards=tuple(cards)))


def _changed_kube(kube: KubeNode, step: Step, uuid: str) -> KubeNode:
    match step.kind:
        case "uncordon":
            return replace(kube, cordons={k: v for k, v in kube.cordons.items() if k != uuid})
        case "start-plugin":
            return replace(kube, has_plugin=True)
        case "pod-limit":
            return replace(kube, host=replace(kube.host, pods=step.value))
        case "ready-node" if node := kube.traits:
            taints = tuple(each for each in node.spec.taints if not TROUBLE.match(each.key))
            spec = replace(node.spec, taints=taints)
            return replace(kube, ready=True, traits=replace(node, spec=spec))
        case "uncordon-node" if node := kube.traits:
            taints = tuple(each for each in node.spec.taints if each.key != _CORDON_TAINT)
            spec = replace(node.spec, unschedulable=False, taints=taints)
            return replace(kube, traits=replace(node, spec=spec))
    return kube
