"""Use over time: each pod's peak memory, its load, and how long it has been idle.

Samples are dated by the broker, so every server comes to the same figures, live or in a replay.
"""

import math
import struct
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from consumers.state.ledger import Charge, Ledger
from consumers.state.nodes import NodeState
from pipeline.events import CardUsage, PodUsage, UsageSnapshot

GAP_S = 60.0
"""Samples come every 10 s. Of a longer time between two, nothing is known."""
_FRESH_S = 30.0
_UNKNOWN = -1
_ROW = struct.Struct("<ddddfid")
"""A row of boxed numbers would take four times the memory."""


class Use(NamedTuple):
    """One pod, from its first sample to its last. Times are in seconds."""

    sampled_at: float
    """By the broker's clock, since 1970."""
    measured_s: float = 0.0
    """For how long its load was known."""
    used_gpu_s: float = 0.0
    """Its load over that time. A card at 50% for a minute gives 30."""
    idle_s: float = 0.0
    """The part of that time in which it had no load at all."""
    streak_s: float = _UNKNOWN
    """How long it has now been idle: 0 if it is busy, and less if its load is unknown."""
    peak_mib: int = _UNKNOWN
    """The most that it has had of any one card, or less than 0 if that was never known."""
    watched_s: float = 0.0
    """For how long its memory was known."""


_NEW = Use(-math.inf)
_Processes = dict[str, dict[str, PodUsage]]
"""By the pod's UID, and then by the card's UUID."""
_NOWHERE: dict[str, PodUsage] = {}


class UseLog:
    def __init__(self, ledger: Ledger, node: Callable[[str], NodeState]) -> None:
        self._ledger = ledger
        self._node = node
        self._rows: dict[str, bytes] = {}
        self._heard_at: dict[str, float] = {}
        self._put_off: dict[str, tuple[UsageSnapshot, float, float | None]] = {}
        self.replaying = False
        """Older samples are being folded, so live ones are left to that replay."""

    def of(self, uid: str) -> Use | None:
        row = self._rows.get(uid)
        return Use._make(_ROW.unpack(row)) if row else None

    def idle_for(self, uid: str, now: float) -> float | None:
        """For how many seconds every sample has shown the pod with no load.

        It is 0 for a busy pod. It is None unless a recent sample shows the pod's load, and the
        count starts again after any time in which that was unknown.
        """
        use, charge = self.of(uid), self._ledger.get(uid)
        if use is None or charge is None or use.streak_s < 0:
            return None
        fresh = now - self._heard_at.get(charge.node, -math.inf) <= _FRESH_S
        return use.streak_s if fresh else None

    def heard(self, sample: UsageSnapshot, at: float, *, now: float | None) -> None:
        """Fold a live sample. `now` is None if newer ones may be waiting on the bus."""
        if self.replaying:
            self._put_off[sample.node] = sample, at, now
        else:
            self._hear(sample, at, now)

    def fold(
        self, sample: UsageSnapshot, at: float, was_there: Callable[[str], bool] | None = None
    ) -> None:
        """Folding a sample again, or an older one, changes nothing."""
        charges = self._ledger.on(sample.node)
        if not charges:
            return
        node = self._node(sample.node)
        cards = {card.uuid: card for card in sample.cards}
        for state in node.cards:
            if state.card.mig and (card := cards.get(state.card.uuid)):
                cards[card.uuid] = replace(card, utilization_percent=None)
        found: _Processes = {}
        for card in sample.cards:
            for pod in card.pods or ():
                found.setdefault(pod.uid, {})[card.uuid] = pod
        for charge in charges:
            if charge.started_at and (was_there is None or was_there(charge.uid)):
                self._advance(charge.uid, at, *_reading(charge, node, cards, found))

    def restore(self, uid: str, use: Use) -> None:
        """Go on from what an earlier server knew of a pod."""
        if self._ledger.get(uid):
            self._rows[uid] = _ROW.pack(*use)

    def rewind(self) -> None:
        """Forget all, for a replay."""
        self._rows.clear()
        self._heard_at.clear()
        self.replaying = True

    def resume(self) -> Iterator[None]:
        """End a replay, in steps. It may lack each node's newest sample."""
        while self._put_off:
            self._hear(*self._put_off.popitem()[1])
            yield
        self.replaying = False

    def forget(self, uid: str, node: str) -> None:
        self._rows.pop(uid, None)
        if not self._ledger.on(node):
            self._heard_at.pop(node, None)

    def _hear(self, sample: UsageSnapshot, at: float, now: float | None) -> None:
        self.fold(sample, at)
        if now is not None and self._ledger.on(sample.node):
            self._heard_at[sample.node] = now
        else:
            self._heard_at.pop(sample.node, None)

    def _advance(self, uid: str, at: float, percent: int | None, mib: int) -> None:
        row = self._rows.get(uid)
        last, measured, used, idle, streak, peak, watched = _ROW.unpack(row) if row else _NEW
        if at < last:
            return
        span = at - last if at - last <= GAP_S else 0.0
        if percent is None:
            streak = _UNKNOWN
        else:
            measured += span
            used += span * percent / 100
            idle += 0 if percent else span
            unbroken = not percent and streak >= 0 and at - last <= GAP_S
            streak = streak + span if unbroken else 0
        watched += 0 if mib < 0 else span
        if mib > peak:
            peak = min(mib, 2**31 - 1)
        self._rows[uid] = _ROW.pack(at, measured, used, idle, streak, peak, watched)


def _reading(
    charge: Charge, node: NodeState, cards: Mapping[str, CardUsage], found: _Processes
) -> tuple[int | None, int]:
    """The pod's load, added up over its cards, and its MiB on the fullest."""
    whole = kubelets_choice(charge, node) if charge.whole_cards else ()
    held: Collection[str] = whole or charge.loads
    own = found.get(charge.uid, _NOWHERE)
    for uuid in own:
        if uuid not in held:  # Work on a card that the pod has not booked is work all the same.
            held = [*held, uuid]
    total: int | None = 0 if held else None
    mib = _UNKNOWN
    for uuid in held:
        if (card := cards.get(uuid)) is None:
            total = None
            continue
        pod, load = own.get(uuid), charge.loads.get(uuid)
        alone = load.exclusive if load else uuid in whole
        percent = _percent(card, pod, alone)
        total = None if total is None or percent is None else total + min(percent, 100)
        if card.pods is not None:
            mib = max(mib, pod.memory_mib if pod else 0)
        elif alone and card.memory_used_mib is not None:
            mib = max(mib, card.memory_used_mib)
    return total, mib


def _percent(card: CardUsage, own: PodUsage | None, whole: bool) -> int | None:
    if card.utilization_percent is None:
        return None
    if own and own.utilization_percent:
        return own.utilization_percent
    if not card.utilization_percent:
        return 0
    # The card is busy. An idle process has no sample, but nor has any on some drivers.
    if whole:
        return card.utilization_percent
    if card.pods is None:
        return None
    if own and len(card.pods) == 1 and not card.foreign:
        return card.utilization_percent
    explained = any(pod.utilization_percent for pod in card.pods)
    if own is None:
        return None if card.foreign and not explained else 0
    # MPS may give its clients' work as its server's.
    return 0 if explained and not card.mps_mib else None


def kubelets_choice(charge: Charge, node: NodeState) -> Collection[str]:
    """The UUIDs of the whole cards that the kubelet says it gave the pod."""
    return [state.card.uuid for state in node.cards if charge.pod in state.pods]
