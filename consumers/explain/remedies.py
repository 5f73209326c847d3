"""Changes to a node, or to what a pod accepts, that would place the pod. Each is tried with `fit`.

A public format: see docs/pending.md.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import NamedTuple

from msgspec.structs import replace

from consumers.explain.answers import Remedy, Step
from consumers.explain.evaluating import untolerated
from consumers.placement.evaluation import Evaluation, charged, fit_pod, no_earmarks
from consumers.placement.neighbours import Census
from consumers.placement.policy import Binpack
from consumers.placement.trial import Trial, finish
from consumers.scheduler.eviction.on_node import NodeSearch
from consumers.scheduler.eviction.rules import Cost, VictimRule
from consumers.state.facts import NodeFacts
from consumers.state.ledger import Charge, Stage
from consumers.state.nodes import join
from consumers.state.pods import GpuPod, plain_charge
from consumers.state.residents import Residents
from consumers.state.snapshot import ClusterSnapshot
from pipeline.assignment import Assignment
from pipeline.events import Card
from pipeline.host import PLENTY, as_quantity
from pipeline.kube.objects import Node, NodeSpec
from pipeline.kube.selectors import NodeRules
from pipeline.request import CardFilter

_REMOVABLE = (Stage.BOOKED, Stage.CLAIMED)
_TROUBLE = re.compile(
    r"node\.kubernetes\.io/(not-ready|unreachable|network-unavailable|\w+-pressure):"
)


_RELAXED = {
    "ports": Step("port", "drop its hostPort, or choose a free one"),
    "spread": Step("spread", "set whenUnsatisfiable: ScheduleAnyway in its topology spread"),
    "affinity": Step("pod-affinity", "make its required pod affinity a preferred one"),
    "anti_affinity": Step("pod-affinity", "make its required pod anti-affinity a preferred one"),
}
"""By the field of `Constraints` that each empties."""


def rule_steps(rules: NodeRules, node: Node) -> list[Step]:
    """What it takes for kube-scheduler to consider the node at all."""
    name, steps = node.metadata.name, []
    tolerant = NodeRules(tolerations=rules.tolerations)
    if tolerant.obstacle(Node(node.metadata, NodeSpec(node.spec.unschedulable))):
        steps.append(Step("uncordon-node", f"run `kubectl uncordon {name}`"))
    steps += dict.fromkeys(_past_taint(taint, name) for taint in untolerated(rules, node))
    if rules.obstacle(Node(node.metadata)):
        steps.append(Step("select", f"let its node selector and affinity accept {name}"))
    return steps


def _past_taint(taint: str, node: str) -> Step:
    """A taint for a node's trouble goes with the trouble, and no pod would run there before."""
    if not (trouble := _TROUBLE.match(taint)):
        return Step("tolerate", f"tolerate the taint {taint}", new=taint)
    if trouble[1].endswith("-pressure"):
        return Step("ready-node", f"end the {trouble[1]} of node {node}")
    return _make_ready(node)


def _make_ready(node: str) -> Step:
    return Step("ready-node", f"make node {node} ready")


def _outrank(held: Sequence[Charge]) -> Step:
    top = max(held, key=lambda charge: charge.priority)
    text = f"give it a priority above {top.priority} (priorityClassName), to pass {top.pod}"
    return Step("outrank", text, pod=top.pod, value=top.priority)


class _Case(NamedTuple):
    facts: NodeFacts
    pod: GpuPod
    census: Census
    held: Sequence[Charge]
    gone: Sequence[Charge] = ()
    """From any node."""

    @property
    def solved(self) -> bool:
        pod, census, name = self.pod, self.census, self.facts.name
        facts = self.facts.without([charge for charge in self.gone if charge.node == name])
        for charge in self.gone:
            census.put(charge.uid, None)
        unwelcome = census.refusal(pod, name) or census.clashes(pod, name, {name: self.held})
        for charge in self.gone:
            census.restore(charge.uid)
        node = charged(join(facts), self.held)
        return not unwelcome and isinstance(fit_pod(node, pod), Assignment)


class _Fix(NamedTuple):
    step: Step
    apply: Callable[[_Case], _Case]


def remedies_on(
    facts: NodeFacts,
    pod: GpuPod,
    needed: Sequence[Step],
    census: Census,
    check: Callable[[], None],
    held: Sequence[Charge] = (),
) -> Iterator[Remedy]:
    """One that removes no pod, and one that does. `needed` has the node's `rule_steps`.

    `check` is called between tries, and may end the search by raising. `held` is the node's room
    that goes to pods that are ahead in the queue.
    """

    def remedy(steps: Sequence[Step]) -> Remedy:
        return Remedy(facts.name, list(dict.fromkeys([*needed, *steps])))

    if held:
        yield from remedies_on(facts, pod, [*needed, _outrank(held)], census, check)
    if any(step.kind != "outrank" for step in needed):
        # Those steps may change which domains its spread counts, so this takes the worst case.
        worst = {"honours_affinity": False, "honours_taints": False, "min_domains": PLENTY}
        spread = tuple(replace(each, **worst) for each in pod.constraints.spread)
        pod = replace(pod, constraints=replace(pod.constraints, spread=spread))
    case = _Case(facts, pod, census, held)
    fixes = list(_fixes(case))
    if _fixed(case, fixes).solved:
        yield remedy(_fewest(case, fixes))
        if case.solved:
            return
    for tried in ([], fixes) if fixes else ([],):
        if gone := _in_the_way(_fixed(case, tried), check):
            emptier = case._replace(gone=gone)
            if _fixed(emptier, tried).solved:
                removals = [removal(charge, census.residents) for charge in gone]
                yield remedy([*_fewest(emptier, tried), *removals])
                return


def _fixed(case: _Case, fixes: Sequence[_Fix]) -> _Case:
    return reduce(lambda so_far, fix: fix.apply(so_far), fixes, case)


def _fewest(case: _Case, fixes: Sequence[_Fix]) -> list[Step]:
    """Of fixes that together solve the case, leave out each one that is not needed."""
    for fix in fixes:
        rest = [other for other in fixes if other is not fix]
        if _fixed(case, rest).solved:
            return _fewest(case, rest)
    return [fix.step for fix in fixes]


def _in_the_way(case: _Case, check: Callable[[], None]) -> list[Charge]:
    """The pods that the most important pod there could be would preempt."""
    name, residents = case.facts.name, case.census.residents
    pods = residents.all
    short = case.pod.host.exceeds(charged(join(case.facts), case.held).spare)
    others = (*(residents.on(name) if short else ()), *case.census.in_the_way(case.pod, name))
    pool = {uid: plain_charge(uid, pods[uid]) for uid in others if pods[uid].bound}
    pool |= {charge.uid: charge for charge in case.facts.charges if charge.uid in pods}

    def running(charges: Sequence[Charge]) -> list[Charge]:
        return [c for c in charges if c.stage is Stage.BOOKED and not pods[c.uid].terminating]

    def may_go(charges: Sequence[Charge]) -> bool:
        return all(c.stage in _REMOVABLE and not pods[c.uid].pinned for c in charges)

    def cost(charges: Sequence[Charge]) -> Cost:
        check()
        return *VictimRule().cost(running(charges)), len(charges)

    snapshot = ClusterSnapshot([case.facts])
    evaluation = Evaluation(snapshot, snapshot, Binpack())
    trial = Trial(evaluation, [case.pod], lambda _: evaluation.index.occupied(), no_earmarks, None)
    trial.census = case.census
    search = NodeSearch(trial, case.pod, name, may_go, cost)
    found = finish(search.run(list(pool.values()), lambda _: False))
    return sorted(found[0], key=lambda charge: charge.pod) if found else []


def removal(charge: Charge, residents: Residents) -> Step:
    if (pod := residents.all.get(charge.uid)) and pod.terminating:
        return Step("wait", f"wait for {charge.pod} to stop", pod=charge.pod)
    return Step("remove", f"remove {charge.pod}", pod=charge.pod)


def _fixes(case: _Case) -> Iterator[_Fix]:
    """All that could be put right, the hardest first."""
    facts, name, request = case.facts, case.facts.name, case.pod.request
    state = join(facts)
    for field, step in _RELAXED.items():
        if getattr(case.pod.constraints, field):
            yield _Fix(step, partial(_relaxed, field))
    lacking = case.pod.host.shortfall(charged(state, case.held).spare)
    for resource, asked in (each for each in case.pod.host.others if each[0] in lacking):
        most = asked - lacking[resource]
        text = f"ask for {f'only {as_quantity(resource, most)} of' if most else 'no'} {resource}"
        step = Step("resource", text, resource=resource, value=most)
        yield _Fix(step, partial(_asking, resource, most))
    if short := lacking.get("pods"):
        host = replace(facts.kube.host, pods=facts.kube.host.pods + short)
        text = f"raise the kubelet's maxPods on {name} to {host.pods}"
        yield _Fix(Step("pod-limit", text, value=host.pods), partial(_kube, host=host))
    if request and request.cards != CardFilter():
        yield _Fix(Step("any-card", "drop its model and UUID annotations"), _any_card)
    if facts.lost:
        yield _Fix(Step("restore-bus", "bring Kafka back"), partial(_facts, lost=False))
    if not facts.alive:
        yield _Fix(
            Step("start-agent", f"bring the agent of {name} back"), partial(_facts, alive=True)
        )
    if not facts.kube.ready:
        yield _Fix(_make_ready(name), partial(_kube, ready=True))
    if not facts.kube.has_plugin:
        step = Step("start-plugin", f"start the device plugin of {name}")
        yield _Fix(step, partial(_kube, has_plugin=True))
    for card in (each.card for each in state.cards if each.card.fault):
        text = f"repair GPU {card.index} of {name} ({card.fault})"
        yield _Fix(Step("repair", text, card.index), partial(_repaired, card.uuid))
    for each in state.cards:
        card = each.card
        if each.extra_mib or each.instances != each.load.instances:
            size = f"{each.extra_mib} MiB of " if each.extra_mib else ""
            text = f"end the {size}unbooked use of GPU {card.index} of {name}"
            yield _Fix(Step("end-use", text, card.index), partial(_as_booked, card.uuid))
    for card in (each.card for each in state.cards if each.cordon is not None):
        text = f"run `gpubus uncordon {name} --gpu {card.index}`"
        yield _Fix(Step("uncordon", text, card.index), partial(_uncordoned, card.uuid))


def _relaxed(field: str, case: _Case) -> _Case:
    constraints = replace(case.pod.constraints, **{field: ()})
    return case._replace(pod=replace(case.pod, constraints=constraints))


def _asking(resource: str, amount: int, case: _Case) -> _Case:
    others = tuple((dict(case.pod.host.others) | {resource: amount}).items())
    return case._replace(pod=replace(case.pod, host=replace(case.pod.host, others=others)))


def _any_card(case: _Case) -> _Case:
    assert case.pod.request is not None
    request = replace(case.pod.request, cards=CardFilter())
    return case._replace(pod=replace(case.pod, request=request))


def _facts(case: _Case, **changes: object) -> _Case:
    return case._replace(facts=replace(case.facts, **changes))


def _kube(case: _Case, **changes: object) -> _Case:
    return _facts(case, kube=replace(case.facts.kube, **changes))


def _uncordoned(uuid: str, case: _Case) -> _Case:
    return _kube(case, cordons={k: v for k, v in case.facts.kube.cordons.items() if k != uuid})


def _with_card(facts: NodeFacts, uuid: str, edit: Callable[[Card], Card]) -> NodeFacts:
    cards = tuple(edit(card) if card.uuid == uuid else card for card in facts.gpus.cards)
    return replace(facts, gpus=replace(facts.gpus, cards=cards))


def _repaired(uuid: str, case: _Case) -> _Case:
    return case._replace(facts=_with_card(case.facts, uuid, lambda card: replace(card, fault=None)))


def _as_booked(uuid: str, case: _Case) -> _Case:
    facts = _with_card(case.facts, uuid, lambda card: replace(card, mig_instances=()))
    if usage := facts.usage:
        others = tuple(card for card in usage.cards if card.uuid != uuid)
        facts = replace(facts, usage=replace(usage, cards=others))
    return case._replace(facts=facts)
