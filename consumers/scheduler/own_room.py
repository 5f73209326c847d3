"""Lets pods take the very room that they were promised, whoever has claimed room beside it.

A claim lies on top of its victims, so its node seems fuller than it will ever be. It was made
around the earlier promises, and their pods need not wait for its victims.
"""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from consumers.placement.evaluation import Evaluation, Placed
from consumers.placement.trial import place
from consumers.state.ledger import Charge
from consumers.state.pods import GpuPod, charge_for
from consumers.state.view import View


def in_own_room(
    view: View, evaluation: Evaluation, pods: Sequence[GpuPod], promised: Sequence[Charge]
) -> list[Placed] | None:
    """`promised` has each pod's hold or claim, which may just have been taken back."""
    claims = view.ledger.claims - {charge.uid for charge in promised}
    if not claims or any(map(view.resident, promised[0].victims)):
        return None
    return _on_own_cards(view, evaluation, pods, promised, claims)


def as_promised(
    view: View, evaluation: Evaluation, placed: list[Placed], promised: Sequence[Charge]
) -> list[Placed]:
    """The promised cards if they still do, since better ones may be earmarked for another job."""
    own = {charge.uid: charge.assignment for charge in promised}
    if all(each.assignment == own[each.pod.uid] for each in placed):
        return placed
    return _on_own_cards(view, evaluation, [each.pod for each in placed], promised) or placed


def _on_own_cards(
    view: View,
    evaluation: Evaluation,
    pods: Sequence[GpuPod],
    promised: Sequence[Charge],
    without: Iterable[str] = (),
) -> list[Placed] | None:
    own = {charge.uid: charge for charge in promised}
    evaluation.index.catch_up()
    gone = filter(None, map(view.ledger.tentative.get, {*without, *own}))
    confined = [_on_its_cards(pod, own[pod.uid]) for pod in pods]
    rows_of = evaluation.index.rows_of
    placed = place(evaluation, confined, lambda pod: rows_of([own[pod.uid].node]), gone=gone) or []
    same = (
        charge_for(*each, promised[0].stage).takes_same_room(own[each.pod.uid]) for each in placed
    )
    by_uid = {pod.uid: pod for pod in pods}
    return (
        [each._replace(pod=by_uid[each.pod.uid]) for each in placed]
        if placed and all(same)
        else None
    )


def _on_its_cards(pod: GpuPod, own: Charge) -> GpuPod:
    assert pod.request is not None
    cards = replace(pod.request.cards, uuids=tuple(own.loads) or pod.request.cards.uuids)
    return replace(pod, request=replace(pod.request, cards=cards))
