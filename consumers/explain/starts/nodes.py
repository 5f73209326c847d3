"""The nodes of a sketch: how much each has free, and nothing else."""

from collections.abc import Iterable, Mapping, Sequence

from consumers.explain.starts.scene import Room, Seat, Work
from pipeline.quotas import CARD


class Nodes:
    def __init__(self, rooms: Sequence[Room]) -> None:
        self.sizes = [room.cards for room in rooms]
        self.empty = list(self.sizes)
        """How many cards of each have no pod."""
        self.all_empty = sum(self.empty)
        self.open = {node for node, empty in enumerate(self.empty) if empty}
        """Those with an empty card."""
        self.gaps: dict[int, dict[int, int]] = {}
        """By node, what is left of each shared card."""
        self._cpu = [room.cpu_milli for room in rooms]
        self._memory = [room.memory_mib for room in rooms]
        self._pods, self._starts_s = [0] * len(rooms), [0.0] * len(rooms)
        self._numbered = 0

    def change(self, seat: Seat, sign: int) -> None:
        """1 gives a seat back, and -1 takes it."""
        node, whole, shares, cpu, memory, since_s = seat
        if shares:
            gaps = self.gaps.setdefault(node, {})
            before = len(gaps)
            for card, part in shares:
                if (gap := gaps.pop(card, CARD) + sign * part) < CARD:
                    gaps[card] = gap
            whole += sign * (before - len(gaps))
            if not gaps:
                del self.gaps[node]
        self._cpu[node] += sign * cpu
        self._memory[node] += sign * memory
        self._pods[node] -= sign
        self._starts_s[node] -= sign * since_s
        self.empty[node] += sign * whole
        self.all_empty += sign * whole
        (self.open.add if self.empty[node] > 0 else self.open.discard)(node)

    def place(
        self, work: Work, among: Iterable[int], held: Mapping[int, int], now: float = 0
    ) -> list[Seat] | None:
        """Take seats for all of its pods, on the fullest nodes, or for none.

        `held` has the cards of each node that are kept for others.
        """
        seats: list[Seat] = []
        among = among if work.nodes is None else work.nodes.intersection(among)
        for node in sorted(among, key=self.empty.__getitem__):
            while seat := self._seat(work, node, self.empty[node] - held.get(node, 0), now):
                self.change(seat, -1)
                seats.append(seat)
                if len(seats) == work.pods:
                    return seats
        for seat in seats:
            self.change(seat, 1)
        return None

    def nearest(self, work: Work, now: float) -> list[int]:
        """First where the fewest and youngest pods have to end, as in `EarmarkFinder`."""

        def cost(node: int) -> tuple[bool, float]:
            pods, empty = self._pods[node], self.empty[node]
            age_s = (pods * (now + 60) - self._starts_s[node]) / max(1, self.sizes[node] - empty)
            return work.pods == pods == 1 and not empty, max(0, work.devices - empty) * age_s

        return sorted(range(len(self.sizes)) if work.nodes is None else work.nodes, key=cost)

    def _seat(self, work: Work, node: int, empty: int, now: float) -> Seat | None:
        _, _, devices, part, cpu, memory, _, _ = work
        if (cpu and cpu > self._cpu[node]) or (memory and memory > self._memory[node]):
            return None
        if part == CARD:
            return Seat(node, devices, (), cpu, memory, now) if devices <= empty else None
        gaps = self.gaps.get(node, {}) if empty >= 0 else {}
        cards = sorted((card for card in gaps if gaps[card] >= part), key=gaps.__getitem__)
        if devices - len(cards) > empty:
            return None
        while len(cards) < devices:
            self._numbered -= 1
            cards.append(self._numbered)
        return Seat(node, 0, tuple((card, part) for card in cards[:devices]), cpu, memory, now)
