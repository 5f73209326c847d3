"""What gpushare's clients read from the API server: pods' annotations and nodes' capacity."""

import asyncio
import time
from collections import Counter
from http import HTTPStatus
from urllib.parse import quote

from consumers.state.pods import GpuPod
from consumers.state.view import View
from pipeline.assignment import Assignment
from pipeline.events import encode
from pipeline.gpushare import ALLOCATION_ANNOTATION, COUNT_RESOURCE, PREFIX, card_units, units_for
from pipeline.kube.client import ApiError, KubeClient
from pipeline.manifests import GPUSHARE_MEMORY
from pipeline.tasks import Outage

_PERIOD_S = 0.5
_PAUSE_S = 0.02
_AGAIN_S = 30.0
"""A kubelet that disagrees puts its own figure back, and must not be answered at once."""


def pod_annotations(view: View, pod: GpuPod, node: str, assignment: Assignment) -> dict[str, str]:
    unit, cards = view.settings.gpushare_unit, {card.uuid: card for card in view.cards(node)}
    allocation: dict[int, Counter[int]] = {}
    for position, container in enumerate(pod.containers):
        for share in assignment.containers.get(container, ()):
            units = min(units_for(share.memory_mib, unit), card_units(cards[share.uuid], unit))
            allocation.setdefault(position, Counter())[share.index] += units
    if not (by_card := sum(allocation.values(), Counter[int]())):
        return {}
    # The plain annotations have room for one card.
    ((index, units),) = by_card.most_common(1)
    size = next(card_units(card, unit) for card in cards.values() if card.index == index)
    return {
        f"{PREFIX}IDX": str(index),
        f"{PREFIX}POD": str(units),
        f"{PREFIX}DEV": str(size),
        # While this is false, gpushare's plugin may give the pod's card to another of its size.
        f"{PREFIX}ASSIGNED": "true",
        f"{PREFIX}ASSUME_TIME": str(time.time_ns()),
        ALLOCATION_ANNOTATION: encode(allocation).decode(),
    }


async def advertise_capacity(view: View, client: KubeClient) -> None:
    """Write gpushare's capacity on `share` nodes. On others its own plugin may still do so."""
    outage = Outage(__name__, "writing gpushare's node capacity")
    tried: dict[tuple[str, int, int], float] = {}
    with view.followed() as changes:
        due = set(view.names())
        while True:
            await asyncio.sleep(_PERIOD_S)
            due |= changes.take().nodes
            tried = {key: at for key, at in tried.items() if time.monotonic() - at < _AGAIN_S}
            for name in sorted(due) if view.ready else ():
                if (wanted := _correction(view, name)) is None:
                    due.remove(name)
                elif (name, *wanted) not in tried:
                    tried[name, *wanted] = time.monotonic()
                    await _write(client, name, *wanted, outage)
                    await asyncio.sleep(_PAUSE_S)


def _correction(view: View, name: str) -> tuple[int, int] | None:
    """The units and cards that the Node should have, unless it has them."""
    kube, cards = view.kube_node(name), view.cards(name)
    if kube is None or not cards or view.node(name).mode != "share":
        return None
    wanted = sum(card_units(card, view.settings.gpushare_unit) for card in cards), len(cards)
    return None if wanted == (kube.gpushare_units, kube.gpushare_cards) else wanted


async def _write(client: KubeClient, name: str, units: int, cards: int, outage: Outage) -> None:
    amounts = {GPUSHARE_MEMORY: str(units), COUNT_RESOURCE: str(cards)}
    patch = {"status": {"capacity": amounts, "allocatable": amounts}}
    try:
        await client.call("PATCH", f"/api/v1/nodes/{quote(name)}/status", patch)
        outage.over()
    except ApiError as error:
        if error.status == HTTPStatus.FORBIDDEN:
            outage.failed("it is forbidden; let the server patch nodes/status")
        elif error.status != HTTPStatus.NOT_FOUND:
            outage.failed(str(error))
