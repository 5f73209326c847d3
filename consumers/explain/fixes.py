"""What could be put right on one node, or in what a pod accepts, so that it would fit there."""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

from consumers.explain.answers import Remedy, Step
from consumers.explain.changes import TROUBLE, changed_node, changed_pod
from consumers.explain.evaluating import untolerated
from consumers.explain.misses import corrections_for
from consumers.placement.evaluation import fit_pod
from consumers.placement.neighbours import Census
from consumers.state.facts import NodeFacts
from consumers.state.ledger import Charge
from consumers.state.nodes import join
from consumers.state.pods import GpuPod, plain_charge
from pipeline.assignment import Assignment
from pipeline.host import as_quantity
from pipeline.kube.objects import Node, NodeSpec
from pipeline.kube.selectors import NodeRules
from pipeline.request import CardFilter

_RELAXED = {
    "ports": ("port", "drop its hostPort, or choose a free one"),
    "spread": ("spread", "set whenUnsatisfiable: ScheduleAnyway in its topology spread"),
    "affinity": ("pod-affinity", "make its required pod affinity a preferred one"),
    "anti_affinity": ("pod-affinity", "make its required pod anti-affinity a preferred one"),
}
"""By the field of `Constraints` that each empties."""


def rule_steps(rules: NodeRules, node: Node) -> list[Step]:
    """What it takes for kube-scheduler to consider the node at all."""
    name, steps = node.metadata.name, []
    tolerant = NodeRules(tolerations=rules.tolerations)
    if tolerant.obstacle(Node(node.metadata, NodeSpec(node.spec.unschedulable))):
        steps.append(Step("uncordon-node", f"run `kubectl uncordon {name}`", node=name))
    steps += dict.fromkeys(_past_taint(taint, name) for taint in untolerated(rules, node))
    steps += corrections_for(rules, node)
    return steps


def _past_taint(taint: str, node: str) -> Step:
    """A taint for a node's trouble goes with the trouble, and no pod would run there before."""
    if not (trouble := TROUBLE.match(taint.partition(":")[0])):
        return Step("tolerate", f"tolerate the taint {taint}", new=taint)
    if trouble[1].endswith("-pressure"):
        return Step("ready-node", f"end the {trouble[1]} of node {node}", node=node)
    return _make_ready(node)


def _make_ready(node: str) -> Step:
    return Step("ready-node", f"make node {node} ready", node=node)


class _Case(NamedTuple):
    facts: NodeFacts
    pod: GpuPod
    census: Census
    gone: Sequence[Charge] = ()
    """From any node."""

    def solved_by(self, steps: Sequence[Step]) -> bool:
        pod, census, name = reduce(changed_pod, steps, self.pod), self.census, self.facts.name
        facts = self.facts.without([charge for charge in self.gone if charge.node == name])
        for charge in self.gone:
            census.put(charge.uid, None)
        unwelcome = census.refusal(pod, name)
        for charge in self.gone:
            census.restore(charge.uid)
        node = join(reduce(changed_node, steps, facts))
        return not unwelcome and isinstance(fit_pod(node, pod), Assignment)

    def fewest(self, fixes: Sequence[Step]) -> list[Step]:
        """Of fixes that together solve the case, leave out each one that is not needed."""
        for fix in fixes:
            if self.solved_by(rest := [other for other in fixes if other is not fix]):
                return self.fewest(rest)
        return list(fixes)


def fixes_on(
    facts: NodeFacts, pod: GpuPod, needed: Sequence[Step], census: Census
) -> Iterator[Remedy]:
    """What it takes beside the node's pods, and what once they have gone.

    `needed` has the node's `rule_steps`.
    """
    case = _Case(facts, reduce(changed_pod, needed, pod), census)
    fixes, pods = list(_fixes(case)), census.residents.all
    near = {*census.residents.on(facts.name), *census.in_the_way(case.pod, facts.name)}
    gone = {uid: plain_charge(uid, pods[uid]) for uid in near if not pods[uid].pinned}
    gone |= {charge.uid: charge for charge in facts.charges if charge.uid in gone}
    for each in (case, case._replace(gone=list(gone.values()))) if needed or fixes else ():
        if each.solved_by(fixes) and (steps := [*needed, *each.fewest(fixes)]):
            yield Remedy(facts.name, list(dict.fromkeys(steps)))


def _fixes(case: _Case) -> Iterator[Step]:
    """All that could be put right, the hardest first."""
    facts, name, request = case.facts, case.facts.name, case.pod.request
    state = join(facts)
    for field, (kind, text) in _RELAXED.items():
        if getattr(case.pod.constraints, field):
            yield Step(kind, text, old=field)
    lacking = case.pod.host.shortfall(state.spare)
    for resource, asked in (each for each in case.pod.host.others if each[0] in lacking):
        most = asked - lacking[resource]
        text = f"ask for {f'only {as_quantity(resource, most)} of' if most else 'no'} {resource}"
        yield Step("resource", text, resource=resource, value=most)
    if short := lacking.get("pods"):
        pods = facts.kube.host.pods + short
        text = f"raise the kubelet's maxPods on {name} to {pods}"
        yield Step("pod-limit", text, value=pods, node=name)
    if request and request.cards != CardFilter():
        yield Step("any-card", "drop its model and UUID annotations")
    if facts.lost:
        yield Step("restore-bus", "bring Kafka back", node=name)
    if not facts.alive:
        yield Step("start-agent", f"bring the agent of {name} back", node=name)
    if not facts.kube.ready:
        yield _make_ready(name)
    if not facts.kube.has_plugin:
        yield Step("start-plugin", f"start the device plugin of {name}", node=name)
    for card in (each.card for each in state.cards if each.card.fault):
        text = f"repair GPU {card.index} of {name} ({card.fault})"
        yield Step("repair", text, card.index, node=name)
    for each in state.cards:
        if each.extra_mib or each.instances != each.load.instances:
            size = f"{each.extra_mib} MiB of " if each.extra_mib else ""
            text = f"end the {size}unbooked use of GPU {each.card.index} of {name}"
            yield Step("end-use", text, each.card.index, node=name)
    for card in (each.card for each in state.cards if each.cordon is not None):
        text = f"run `gpubus uncordon {name} --gpu {card.index}`"
        yield Step("uncordon", text, card.index, node=name)
