"""The `started` and `stopped` decisions, from which GPU time can be accounted.

They follow the pod watch and not our binds, so they cover every pod that holds a GPU. Each is
whole by itself: a reader who missed `started` loses nothing once `stopped` has come.
"""

from consumers.state.ledger import Charge, Stage
from consumers.state.nodes import NodeState
from consumers.state.view import View
from pipeline.events import Decision
from pipeline.kube.objects import Pod
from pipeline.kube.times import timestamp
from pipeline.request import ALL


def note_start(view: View, pod: Pod) -> None:
    """Call it after the view has seen the pod."""
    _note(view, pod, "started", None)


def note_stop(view: View, pod: Pod) -> None:
    """Call it before the view lets the pod go."""
    _note(view, pod, "stopped", timestamp())


def _note(view: View, pod: Pod, kind: str, stopped_at: str | None) -> None:
    charge = view.ledger.get(pod.metadata.uid)
    if charge is None or charge.stage is not Stage.BOOKED or pod.status.start_time is None:
        return
    share = _share(charge, view.node(charge.node))
    view.decisions.put(
        Decision(
            kind=kind,
            node=charge.node,
            pod=charge.pod,
            pod_uid=charge.uid,
            gpus=tuple(charge.loads),
            reason="" if share is None else f"{share:.2f} GPU",
            gpu_share=share,
            started_at=pod.status.start_time,
            stopped_at=stopped_at,
        )
    )


def _share(charge: Charge, node: NodeState) -> float | None:
    """Of each card, its memory or its compute, whichever is more. None if a card is unknown."""
    sizes = {state.card.uuid: state.usable_mib for state in node.cards}
    share = float(charge.whole_cards)
    for uuid, load in charge.loads.items():
        if load.cores >= ALL:
            share += 1
        elif size := sizes.get(uuid):
            share += max(load.memory_mib / size, load.cores / ALL)
        else:
            return None
    return round(share, 6)
