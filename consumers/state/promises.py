"""The view's layer that promises room to pods which are not bound yet, and takes it back."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from consumers.state.joined import JoinedNodes, ViewSettings
from consumers.state.ledger import Charge, Reason, Reservation, Stage
from consumers.state.pods import GpuPod, charge_for
from consumers.state.replacements import ExpectedReplacement, Pods, Replacements
from pipeline.assignment import Assignment


class Promises(JoinedNodes):
    def __init__(self, settings: ViewSettings) -> None:
        super().__init__(settings)
        self.replacements = Replacements()
        self.pods: dict[str, GpuPod] = Pods(self.replacements, self.unbound)
        """Live pods that want or hold a GPU, by UID."""
        self.now = 0.0
        """The latest time that the view has been given."""
        self._wall_offset = 0.0
        self._expected: dict[str, float] = {}
        """Until when each pod without GPUs counts on the node that it is heading for."""

    def set_time(self, now: float, wall_ms: int) -> None:
        self.now, self._wall_offset = now, wall_ms / 1000 - now

    def wall_s(self, now: float) -> float:
        """The time of day at this moment of the monotonic clock, in seconds since 1970."""
        return now + self._wall_offset

    @property
    def time_s(self) -> float:
        """`now`, in seconds since 1970."""
        return self.wall_s(self.now)

    def promise(
        self, pod: GpuPod, node: str, assignment: Assignment, stage: Stage, *, now: float
    ) -> None:
        """Charge a hold, or a bind that is about to be sent."""
        until = now + self.settings.hold_s if stage is Stage.HELD else None
        self._charge(charge_for(pod, node, assignment, stage), until)

    def reserve(
        self, owner: str, charges: Sequence[Charge], reason: Reason, until: float | None = None
    ) -> None:
        """Charge holds or claims, all in one step. If one of them is taken back, all are."""
        reservation = Reservation(owner, frozenset(c.uid for c in charges), reason, until)
        for charge in charges:
            self._end_reservation(charge.uid)
        for charge in charges:
            self._charge(charge, until)
            self.ledger.reservations[charge.uid] = reservation

    def revise(self, charge: Charge) -> None:
        """Move one charge of a reservation, which goes on."""
        reservation = self.ledger.reservations[charge.uid]
        self._charge(charge, reservation.until)
        self.ledger.reservations[charge.uid] = reservation

    def nominate(self, charge: Charge) -> None:
        """Charge one pod's claim. It stays until it is released or turns into a hold."""
        self.reserve(charge.uid, [charge], Reason.PREEMPTION)

    def expect(self, uid: str, node: str) -> None:
        """Count an unbound pod's CPU and memory on the node that it is heading for, or on none."""
        if (resident := self.residents.all.get(uid)) and not resident.bound:
            self._move(uid, replace(resident, node=node))
            if self._expected.pop(uid, None) and resident.node != node:
                self._changed(resident.node, roomier=True)
            if node and not (uid in self.pods or uid in self.unbound):  # No charge would end this.
                self._expected[uid] = self.now + self.settings.hold_s

    def release(self, uid: str, stage: Stage) -> Charge | None:
        """Take back the pod's charge if it is still at this stage, and its reservation with it."""
        charge = self.ledger.get(uid)
        if charge is None or charge.stage is not stage:
            return None
        self._end_reservation(uid)
        self._take_back(uid)
        return charge

    def expect_replacement(
        self, replacement: ExpectedReplacement, room: Charge | None = None
    ) -> None:
        """Expect a replacement, and perhaps hold room for it."""
        pod = replacement.stand_in
        self.forget_replacement(pod.uid)
        self.replacements.expected[pod.uid] = replacement
        if room:
            self._move(pod.uid, replace(pod.resident, node=room.node, known_since=math.inf))
            self.reserve(pod.uid, [room], Reason.MOVE, replacement.until)
            self._expected.pop(pod.uid, None)

    def forget_replacement(self, stand_in: str) -> Charge | None:
        """Returns the room that was held."""
        room = self.release(stand_in, Stage.HELD)
        self.replacements.expected.pop(stand_in, None)
        self._move(stand_in, None)
        return room

    def _expire_promises(self, now: float) -> None:
        for uid in self.ledger.expired_holds(now):
            self.release(uid, Stage.HELD)
        for uid in [uid for uid, each in self.replacements.expected.items() if each.until <= now]:
            self.forget_replacement(uid)
        for uid in [uid for uid, end in self._expected.items() if end <= now]:
            self.expect(uid, "")

    def _end_reservation(self, uid: str) -> None:
        if reservation := self.ledger.reservations.get(uid):
            for other in sorted(reservation.uids):
                if self.ledger.reservations.get(other) is reservation:
                    self._take_back(other)

    def _take_back(self, uid: str) -> None:
        if charge := self.ledger.remove(uid):
            self._pod_changed(uid)
            self.expect(uid, "")
            self._changed(charge.node, roomier=False)
            for reader in self._readers:
                reader.released[uid] = charge

    def _charge(self, charge: Charge, until: float | None = None) -> None:
        self.expect(charge.uid, charge.node)
        old = self.ledger.put(charge, until=until)
        self._pod_changed(charge.uid)
        for reader in self._readers:
            reader.charged(charge.uid, charge)
        if old is not None and not old.takes_same_room(charge):
            self._changed(old.node, roomier=True)
        # A pod that settles on its cards narrows the kubelet's choice, which may suit a waiter.
        self._changed(charge.node, roomier=bool(charge.whole_cards) and charge.running)
