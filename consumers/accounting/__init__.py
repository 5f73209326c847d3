"""The `started` and `stopped` decisions, from which GPU time can be accounted.

They come from the ledger's changes and not from our binds, so they cover every pod that holds a
GPU, however its end is learnt. Each is whole by itself: a reader who missed `started` loses
nothing once `stopped` has come.
"""

from functools import partial

from consumers.state.holdings import held_gpus
from consumers.state.ledger import Charge, Stage
from consumers.state.subjects import signed
from consumers.state.view import View
from pipeline.events import Decision
from pipeline.kube.times import timestamp


def record_tenures(view: View) -> None:
    """Start recording these decisions. Calling it again changes nothing."""
    view.ledger.listeners["tenures"] = partial(_changed, view)


def _changed(view: View, old: Charge | None, new: Charge | None) -> None:
    if old and new is None:
        _note(view, old, timestamp())
    elif new and view.ready and not (old and old.started_at):  # Pods of the first list are not new.
        _note(view, new, None)


def _note(view: View, charge: Charge, stopped_at: str | None) -> None:
    if charge.stage is not Stage.BOOKED or charge.started_at is None:
        return
    share, pod = _share(view, charge), view.pods.get(charge.uid)
    decision = Decision(
        kind="stopped" if stopped_at else "started",
        node=charge.node,
        pod=charge.pod,
        pod_uid=charge.uid,
        gpus=tuple(charge.loads),
        reason="" if share is None else f"{share:.2f} GPU",
        gpu_share=share,
        started_at=charge.started_at,
        stopped_at=stopped_at,
        cause=pod.ending if pod else None,
    )
    view.decisions.put(signed(view, decision))


def _share(view: View, charge: Charge) -> float | None:
    """The pod's GPUs, counted as the accounts count them, or None if that is unknown."""
    if charge.loads and all(load.exclusive for load in charge.loads.values()):
        return float(len(charge.loads))
    held = held_gpus(view, charge)
    return round(sum(gpu.share for gpu in held), 6) if held else None
