"""Reads where gpushare or HAMi put a pod, so that a live cluster can change hands.

A pod's owner could edit these annotations until the chart's policy came. So they never make a pod
smaller than its request, and one that does not agree with the request or the node is not believed.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Annotated, NamedTuple

from msgspec import Meta

from pipeline import gpushare
from pipeline.assignment import ASSIGNMENT_ANNOTATION, Assignment, Share
from pipeline.events import Card, MalformedError, decode
from pipeline.kube.objects import Pod
from pipeline.manifests import GpushareUnit, read_request
from pipeline.request import ALL, Ask, RequestError

HAMI_ANNOTATION = "hami.io/vgpu-devices-allocated"
_GPUSHARE_INDEX = f"{gpushare.PREFIX}IDX"
MARKS = (HAMI_ANNOTATION, gpushare.ALLOCATION_ANNOTATION, _GPUSHARE_INDEX)

_HAMI_DEVICE = re.compile(r"([^,]+),[^,]*,([0-9]{1,9}),([0-9]{1,3})")
_HAMI_NO_DEVICE = ("", ",,0,0")
_Allocation = dict[int, dict[int, Annotated[int, Meta(ge=0, le=2**31)]]]


class _Part(NamedTuple):
    ask: Ask
    card: str | int
    """HAMi gives a UUID, and gpushare an index."""
    memory_mib: int = 0
    cores: int = 0


class Inherited(NamedTuple):
    """Another system's placement. It needs the node's cards to become an assignment."""

    parts: tuple[_Part, ...]
    card_mib: int | None = None
    """The size that gpushare took a card to have, in the unit that we were told it used."""

    def on(self, cards: Iterable[Card]) -> Assignment | None:
        """The assignment on these cards, or None if the marks do not agree with them."""
        known = {key: card for card in cards for key in (card.uuid, card.index)}
        containers: dict[str, tuple[Share, ...]] = {}
        for ask, key, memory_mib, cores in self.parts:
            card = known.get(key)
            # Neither says where a MIG instance lies, and the wrong unit is out by 1024 times.
            if card is None or card.mig or not card.usable_mib:
                return None
            if self.card_mib is not None and 100 * self.card_mib < card.usable_mib:
                return None
            # Both sell the memory that the driver reserves, and HAMi can sell more still.
            memory_mib = min(max(memory_mib, ask.memory_on(card.usable_mib)), card.usable_mib)
            share = Share(card.uuid, card.index, memory_mib, min(max(cores, ask.cores), ALL))
            containers[ask.container] = (*containers.get(ask.container, ()), share)
        return Assignment(version=1, containers=containers) if containers else None


def read_inherited(pod: Pod, unit: GpushareUnit) -> Inherited | None:
    """None if the pod has our own assignment, or no mark of theirs.

    Marks that cannot be read give a placement that holds on no cards.
    """
    annotations = pod.annotations
    if ASSIGNMENT_ANNOTATION in annotations or not any(mark in annotations for mark in MARKS):
        return None
    try:
        if (request := read_request(pod, unit)) is None:
            return None
        if HAMI_ANNOTATION in annotations:
            return Inherited(tuple(_hami(annotations[HAMI_ANNOTATION], request.asks)))
        size = annotations.get(f"{gpushare.PREFIX}DEV")
        card_mib = None if size is None else decode(size, int) * gpushare.UNIT_MIB[unit]
        return Inherited(tuple(_gpushare(pod, request.asks, unit)), card_mib)
    except (MalformedError, RequestError):
        return Inherited(())


def _hami(text: str, asks: tuple[Ask, ...]) -> Iterator[_Part]:
    """`UUID,type,MiB,cores:` for each card, and `;` after each container.

    HAMi's releases differ on which containers without cards get an entry, and where. So only the
    order of the others counts.
    """
    entries = ([d for d in each.split(":") if d not in _HAMI_NO_DEVICE] for each in text.split(";"))
    groups = list(filter(None, entries))
    if [len(group) for group in groups] != [ask.count for ask in asks]:
        raise MalformedError("it does not have the cards that the containers ask for")
    for ask, group in zip(asks, groups, strict=True):
        for device in group:
            if not (match := _HAMI_DEVICE.fullmatch(device)):
                raise MalformedError("a card is not UUID,type,MiB,cores")
            yield _Part(ask, match[1], int(match[2]), int(match[3]))


def _gpushare(pod: Pod, asks: tuple[Ask, ...], unit: GpushareUnit) -> Iterator[_Part]:
    if any(ask.memory_mib is None or ask.count != 1 for ask in asks):
        raise MalformedError("gpushare places nothing but shares of one card")
    if (text := pod.annotations.get(gpushare.ALLOCATION_ANNOTATION)) is None:
        index = decode(pod.annotations[_GPUSHARE_INDEX], int)
        yield from (_Part(ask, index) for ask in asks)
        return
    allocation = decode(text, _Allocation)
    positions = {container.name: at for at, container in enumerate(pod.spec.containers)}
    for ask in asks:
        if ask.container not in positions or not allocation.get(positions[ask.container]):
            raise MalformedError(f"it has no card for container {ask.container}")
        for index, units in allocation[positions[ask.container]].items():
            yield _Part(ask, index, units * gpushare.UNIT_MIB[unit])
