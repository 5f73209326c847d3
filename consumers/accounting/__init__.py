"""The `started` and `stopped` decisions, from which GPU time can be accounted.

They come from the ledger's changes and not from our binds, so they cover every pod that holds a
GPU, however its end is learnt. Each is whole by itself: a reader who missed `started` loses
nothing once `stopped` has come.
"""

from collections.abc import Sequence
from functools import partial

from consumers.state.ledger import Charge, Stage
from consumers.state.view import View
from pipeline.events import Card, Decision
from pipeline.kube.objects import Pod
from pipeline.kube.times import timestamp
from pipeline.request import ALL


def record_tenures(view: View) -> None:
    """From now on. Calling it again changes nothing."""
    view.ledger.listeners["tenures"] = partial(_changed, view)


def _changed(view: View, old: Charge | None, new: Charge | None) -> None:
    if old and new is None:
        _note(view, old, old.started_at, timestamp())
    elif new and view.ready and not (old and old.started_at):  # The first list is no news.
        _note(view, new, new.started_at, None)


def note_start(view: View, pod: Pod) -> None:
    """For a program without `record_tenures`. Call it after the view has seen the pod."""
    _note(view, view.ledger.get(pod.metadata.uid), pod.status.start_time, None)


def note_stop(view: View, pod: Pod) -> None:
    """For a program without `record_tenures`. Call it before the view lets the pod go."""
    _note(view, view.ledger.get(pod.metadata.uid), pod.status.start_time, timestamp())


def _note(
    view: View, charge: Charge | None, started_at: str | None, stopped_at: str | None
) -> None:
    if charge is None or charge.stage is not Stage.BOOKED or started_at is None:
        return
    share = _share(charge, view.cards(charge.node))
    view.decisions.put(
        Decision(
            kind="stopped" if stopped_at else "started",
            node=charge.node,
            pod=charge.pod,
            pod_uid=charge.uid,
            gpus=tuple(charge.loads),
            reason="" if share is None else f"{share:.2f} GPU",
            gpu_share=share,
            started_at=started_at,
            stopped_at=stopped_at,
        )
    )


def _share(charge: Charge, cards: Sequence[Card]) -> float | None:
    """Of each card, its memory or its compute, whichever is more. None if a card is unknown."""
    sizes = {card.uuid: card.usable_mib for card in cards}
    share = float(charge.whole_cards)
    for uuid, load in charge.loads.items():
        if load.cores >= ALL:
            share += 1
        elif size := sizes.get(uuid):
            share += max(load.memory_mib / size, load.cores / ALL)
        else:
            return None
    return round(share, 6)
