"""The room that a preemptor is owed, from the choice of its victims until its bind."""

from collections.abc import Collection, Iterable, Sequence

from msgspec.structs import replace

from consumers.placement.evaluation import Held, charged, fit_pod
from consumers.placement.preemption.reclaim import settle
from consumers.placement.preemption.scene import Choice, Scene
from consumers.placement.preemption.victims import Budget, VictimSearch
from consumers.state.hosts import HostCharge
from consumers.state.ledger import Charge, Reason, Stage
from consumers.state.nodes import join
from consumers.state.pods import GpuPod, charge_for, queue_order
from consumers.state.view import View
from pipeline.assignment import Assignment


def outranks_someone(view: View, pod: GpuPod) -> bool:
    """Cheap enough to ask at every refusal."""
    able = pod.may_preempt and pod.request is not None and not pod.terminating
    return able and pod.priority > min(view.ledger.priorities, default=pod.priority)


def takes_held_room(view: View, pod: GpuPod, node: str, held: Held) -> bool:
    """It would need no victim there, but only because of room that is held for others."""
    if node not in held or (facts := view.facts(node)) is None:
        return False
    state = join(facts.settled().without([c for c in facts.charges if c.uid in view.stopping]))
    return isinstance(fit_pod(state, pod), Assignment) and not isinstance(
        fit_pod(charged(state, held[node]), pod), Assignment
    )


def search(
    view: View,
    pod: GpuPod,
    nodes: Iterable[str],
    budgets: Sequence[Budget] = (),
    immovable: Collection[str] = (),
) -> VictimSearch:
    """A search of these nodes as they are now. It holds copies, so it may run in a thread."""
    return Scene(view, [pod], nodes, budgets, immovable).search(pod)


def nominate_all(view: View, owner: str, choice: Choice, doomed: Sequence[str] = ()) -> None:
    """Charge the room to the preemptors, on top of their victims. Lesser promises give way.

    `doomed` are further victims, which the scheduler evicts.
    """
    victims = list(doomed)
    for charge in (c for _, found in choice for c in (*found.evicted, *found.leaving)):
        if charge.stage.tentative:
            view.release(charge.uid, charge.stage)
            victims += charge.victims
        else:
            victims.append(charge.uid)
    everyone = tuple(dict.fromkeys(victims))
    charges = [
        charge_for(pod, found.node, found.assignment, Stage.CLAIMED) for pod, found in choice
    ]
    view.reserve(owner, [replace(c, victims=everyone) for c in charges], Reason.PREEMPTION)


def restore_nominations(view: View, uids: Iterable[str]) -> list[str]:
    """After a restart, claim again the nodes that are written on these waiting pods.

    The victims are chosen afresh. Those that were evicted are stopping or gone, so cost nothing.
    Returns the pods whose node has yet to come alive.
    """
    pods = (view.unbound[uid] for uid in uids if uid in view.unbound)
    later = []
    for pod in sorted(pods, key=queue_order):
        if pod.claim and pod.may_preempt and view.ledger.get(pod.uid) is None:
            if view.node(pod.claim).refusal:
                later.append(pod.uid)
            elif (found := search(view, pod, [pod.claim]).on(pod.claim)) and (
                choice := settle(view, [(pod, found)])
            ):
                nominate_all(view, pod.uid, choice)
    return later


def nomination_of(view: View, uid: str) -> Charge | None:
    charge = view.ledger.get(uid)
    return charge if charge and charge.stage is Stage.CLAIMED else None


def remaining_victims(view: View, claim: Charge) -> dict[str, HostCharge]:
    return {uid: tenant for uid in claim.victims if (tenant := view.tenant(uid))}
