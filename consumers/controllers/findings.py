"""What an operator or a pod's owner should be told of a node's cards."""

from collections.abc import Iterator
from typing import NamedTuple

from consumers.state.measured import Drift, DriftKind
from consumers.state.nodes import CardState, NodeState
from consumers.state.view import View

OVER_SHARE = "GPUOverShare"
_REASONS = {
    DriftKind.OVER_SHARE: OVER_SHARE,
    DriftKind.WRONG_CARD: "GPUWrongCard",
    DriftKind.UNBOOKED: "GPUUnbookedUse",
}


class Subject(NamedTuple):
    """What makes two findings the same one, whatever their figures."""

    reason: str
    node: str
    uuid: str
    pod_uid: str | None


class Finding(NamedTuple):
    subject: Subject
    pod: str | None
    """`namespace/name`; without it the finding is about the node."""
    message: str


def findings(view: View) -> Iterator[Finding]:
    for node in view.nodes():
        if node.alive:  # Otherwise its samples are stale.
            for card in node.cards:
                for drift in card.drift:
                    if not _awaits_kubelet(view, node, drift):
                        yield _of_drift(view, node, card, drift)
                if card.card.fault:
                    yield from _of_fault(view, node, card)


def _awaits_kubelet(view: View, node: NodeState, drift: Drift) -> bool:
    """The pod has booked whole cards, and the kubelet's list does not say which.

    That list and the sample are read and sent apart, so they differ as a pod starts or ends.
    """
    charge = view.ledger.get(drift.pod_uid or "")
    unplaced = node.mode == "observe" and drift.kind is DriftKind.UNBOOKED
    return unplaced and charge is not None and charge.node == node.name and charge.whole_cards > 0


def card_name(node: str, card: CardState) -> str:
    return f"GPU {card.card.index} of {node} ({card.card.uuid})"


def _of_drift(view: View, node: NodeState, card: CardState, drift: Drift) -> Finding:
    pod = view.pod_key(drift.pod_uid)
    use = f"{drift.measured_mib} MiB of {card_name(node.name, card)}"
    if drift.kind is DriftKind.OVER_SHARE:
        text = f"Uses {use} but booked {drift.booked_mib} MiB; raise the request or use less"
    elif drift.kind is DriftKind.WRONG_CARD:
        text = f"Uses {use}, which is not its card; look for NVIDIA_VISIBLE_DEVICES in its envFrom"
    elif pod:
        text = f"Uses {use} with no booking; ask for the GPU in resources.limits"
    else:
        owner = f"pod {drift.pod_uid}, which has ended" if drift.pod_uid else "no pod"
        text = f"{use} belongs to {owner}, and is not for sale; find the process with nvidia-smi"
    return Finding(
        Subject(_REASONS[drift.kind], node.name, card.card.uuid, drift.pod_uid), pod, text
    )


def _of_fault(view: View, node: NodeState, card: CardState) -> Iterator[Finding]:
    subject = Subject("GPUUnhealthy", node.name, card.card.uuid, None)
    text = f"{card_name(node.name, card)} is out of service: {card.card.fault}"
    yield Finding(subject, None, text)
    for charge in view.ledger.on(node.name):
        if charge.pod in card.pods:
            advice = f"{text}; if this pod fails, delete it so that it moves"
            yield Finding(subject._replace(pod_uid=charge.uid), charge.pod, advice)
