"""The room that a preemptor is owed, from the choice of its victims until its bind."""

from collections.abc import Collection, Iterable, Sequence

from msgspec.structs import replace

from consumers.placement.preemption.victims import Budget, Preemption, VictimSearch
from consumers.state.hosts import HostCharge
from consumers.state.ledger import Charge, Stage
from consumers.state.pods import GpuPod, charge_for
from consumers.state.snapshot import ClusterSnapshot
from consumers.state.view import View


def outranks_someone(view: View, pod: GpuPod) -> bool:
    """Cheap enough to ask at every refusal."""
    able = pod.may_preempt and pod.request is not None and not pod.terminating
    return able and pod.priority > min(view.ledger.priorities, default=pod.priority)


def search(
    view: View,
    pod: GpuPod,
    nodes: Iterable[str],
    budgets: Sequence[Budget] = (),
    immovable: Collection[str] = (),
) -> VictimSearch:
    """A search of these nodes as they are now. It holds copies, so it may run in a thread."""
    names = list(nodes)
    snapshot = ClusterSnapshot.of(view, names)
    if (own := view.ledger.get(pod.uid)) and snapshot.get_node(own.node):
        snapshot.remove_pod(pod.uid)
    uids = (charge.uid for name in names for charge in view.ledger.on(name))
    pods = {uid: view.pods[uid] for uid in uids}
    return VictimSearch(snapshot, pod, pods, budgets, frozenset(immovable))


def nominate(view: View, pod: GpuPod, preemption: Preemption, doomed: Sequence[str] = ()) -> None:
    """Charge the room to the preemptor, on top of its victims. Lesser claims give way.

    `doomed` are further victims, which the scheduler evicts.
    """
    victims = list(doomed)
    for charge in (*preemption.evicted, *preemption.leaving):
        if charge.stage is Stage.CLAIMED:
            view.release(charge.uid, Stage.CLAIMED)
            victims += charge.victims
        else:
            victims.append(charge.uid)
    charge = charge_for(pod, preemption.node, preemption.assignment, Stage.CLAIMED)
    view.nominate(replace(charge, victims=tuple(victims)))


def restore_nominations(view: View, uids: Iterable[str]) -> list[str]:
    """After a restart, claim again the nodes that are written on these waiting pods.

    The victims are chosen afresh. Those that were evicted are stopping or gone, so cost nothing.
    Returns the pods whose node has yet to come alive.
    """
    pods = (view.unbound[uid] for uid in uids if uid in view.unbound)
    later = []
    for pod in sorted(pods, key=lambda pod: (-pod.priority, pod.created)):
        if pod.claim and pod.may_preempt and view.ledger.get(pod.uid) is None:
            if view.node(pod.claim).refusal:
                later.append(pod.uid)
            elif found := search(view, pod, [pod.claim]).on(pod.claim):
                nominate(view, pod, found)
    return later


def nomination_of(view: View, uid: str) -> Charge | None:
    charge = view.ledger.get(uid)
    return charge if charge and charge.stage is Stage.CLAIMED else None


def remaining_victims(view: View, claim: Charge) -> dict[str, HostCharge]:
    return {uid: tenant for uid in claim.victims if (tenant := view.tenant(uid))}


# The released names.
claim = nominate
claim_of = nomination_of
restore_claims = restore_nominations
