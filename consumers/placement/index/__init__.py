"""The view's GPU nodes as arrays, so that a request costs no Python loop over nodes."""

import copy
from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from consumers.placement.fit.card import FITS, RANK, gap
from consumers.placement.wiring import Wiring, wiring_of
from consumers.state.nodes import CardState, NodeSource, NodeState
from consumers.state.refusals import Refusal
from pipeline.assignment import Load
from pipeline.host import Host, Others
from pipeline.request import ALL

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]

NO_ROW = 0
"""Stands for every name that is not a GPU node of the cluster."""
SPOILT = 2
"""In `Cards.pickable`: the kubelet takes the card for free, but part of it is in use."""
_NOTHING = Load()
_UNCOUNTED = 2**32
_RESOURCES_KEPT = 64


class Kind(NamedTuple):
    """Cards of one kind are interchangeable while they are empty."""

    model: str
    usable_mib: int


Kinds = tuple[Kind, ...]


class Cards(NamedTuple):
    """Each field is indexed by card, then node: NumPy reduces fastest along the first axis."""

    kind: Ints
    """A position in `Index.kinds`, or 0 where the node has no such card."""
    gap: Ints
    usable_mib: Ints
    free_mib: Ints
    unbooked_mib: Ints
    cores_left: Ints
    slots_left: Ints
    shares: Ints
    closed: Ints
    """The rank of the refusal that every request would meet here, or FITS."""
    pickable: Ints
    layout: Ints
    """Not 0 where the arrays cannot judge, as with MIG: a hash of all that `fit` looks at."""
    uuid_hash: Ints


class Nodes(NamedTuple):
    """A copy of some rows of the index."""

    cards: Cards
    cpu_milli: Floats
    memory_mib: Floats
    observed: Floats
    unplaced: Floats


_NO_CARD = (0, 0, 0, 0, 0, 0, 0, 0, RANK[Refusal.TOO_FEW], 0, 0, 0)


class Index:
    """It takes the changes of its source, so give each index its own: see `View.reader`."""

    def __init__(self, view: NodeSource) -> None:
        self._view = view
        self._behind: list[str] = []
        self._rows: dict[str, int] = {}
        self._vacant: list[int] = []
        self._kind_numbers: dict[tuple[str, int], int] = {}
        self._cards: Ints = np.array(_NO_CARD).reshape(-1, 1, 1)
        self._facts: Floats = np.zeros((4, 1))
        self._spare: Floats = np.full((3, 1), np.inf)
        self._others: list[Others] = [()]
        self._spare_others: dict[str, Floats] = {}
        """By resource, from the first time that a pod asks for it."""
        self._widths: Ints = np.zeros(1, np.int64)
        self._digests = [0]
        self._room = [0]
        self._wirings = [wiring_of(())]
        self._looked_up: tuple[Sequence[str], Ints] = ([], np.zeros(0, np.int64))
        self.names = [""]
        self.roster = 0
        """Rises whenever a row gains or loses its node."""
        self.repairs = 0
        """Rises whenever a node has more cards in service than it had."""
        self._in_service: dict[int, int] = {}
        self.kinds: Kinds = (Kind("", 0),)
        self.largest_host = Host()
        self.card_count = 0
        self.changes = 0
        self.stamps: Ints = np.zeros(1, np.int64)
        """For each row, the value of `changes` when it was last written."""
        self.likeness: Ints = np.zeros(1, np.int64)
        """Equal for rows that differ in nothing but their cards' UUIDs."""
        self.whole: Ints = np.zeros(1, np.int64)
        """For each row, no more whole cards than this can be had."""
        self.taken = self.freed = 0
        """The percents of a card by which nodes' gaps have ever shrunk, and grown."""

    def catch_up(self, most: int | None = None) -> bool:
        """Copy the nodes that have changed, or `most` of them. Says whether more are left."""
        if most is None or not self._behind:
            self._behind[:0] = sorted(self._view.take_changed(), reverse=True)
        for _ in range(min(len(self._behind), most or len(self._behind))):
            name = self._behind.pop()
            self._update(name, self._view.node(name))
        return bool(self._behind)

    def start_from(self, other: "Index", differing: Iterable[str]) -> None:
        """Take the rows of another index, so that only the nodes that differ have to be read."""
        other.catch_up()
        self._view.take_changed()
        vars(self).update({k: copy.copy(v) for k, v in vars(other).items() if v is not other._view})
        self._behind, self._spare_others = sorted(differing), {}

    def rows(self, names: Sequence[str]) -> Ints:
        if names != self._looked_up[0]:
            found = map(self._rows.get, names, repeat(NO_ROW))
            self.remember(names, np.fromiter(found, np.int64, len(names)))
        return self._looked_up[1]

    def rows_of(self, names: Iterable[str]) -> Ints:
        """Of those that have one."""
        return np.fromiter(filter(None, map(self._rows.get, names)), np.int64)

    @property
    def node_count(self) -> int:
        return len(self._rows)

    @property
    def free_cards(self) -> float:
        """All gaps together."""
        return sum(self._room) / ALL

    def occupied(self) -> Ints:
        return np.sort(self.rows_of(self._rows))

    def spare(self, rows: Ints) -> tuple[Floats, Floats]:
        """`NodeState.spare`: CPU and memory."""
        return self._spare[0].take(rows), self._spare[1].take(rows)

    def host_ranks(self, need: Host, rows: Ints) -> Ints:
        """`host_refusal` for many nodes: FITS, or the rank of the refusal."""
        ranks = np.full(len(rows), FITS)
        for name, amount in need.others:
            ranks[self._spare_of(name).take(rows) < amount] = RANK[Refusal.RESOURCE]
        cpu, memory = need.short_of(*self.spare(rows))
        ranks[self._spare[2].take(rows) < need.pods] = RANK[Refusal.PODS]
        ranks[memory] = RANK[Refusal.HOST_MEMORY]
        ranks[cpu] = RANK[Refusal.CPU]
        return ranks

    def _spare_of(self, resource: str) -> Floats:
        spare = self._spare_others.get(resource)
        if spare is None:
            if len(self._spare_others) >= _RESOURCES_KEPT:
                self._spare_others.clear()
            amounts = [dict(others).get(resource, 0) for others in self._others]
            spare = self._spare_others[resource] = np.array(amounts, np.float64)
        return spare

    def remember(self, names: Sequence[str], rows: Ints) -> None:
        """Spare the look-up of names that are likely to be asked for next."""
        self._looked_up = (list(names), rows)

    def take(self, rows: Ints) -> Nodes:
        width = self._widths.take(rows).max(initial=1)
        if width == self._cards.shape[1]:
            cards = self._cards.take(rows, axis=2)
        else:  # One node with many cards must not slow the others down.
            cards = np.ascontiguousarray(self._cards[:, :width, rows])
        return Nodes(Cards(*cards), *self._facts.take(rows, axis=1))

    def wirings(self, rows: Ints) -> list[Wiring]:
        return [self._wirings[row] for row in rows.tolist()]

    def everything(self) -> Nodes:
        return self.take(np.arange(len(self.names)))

    def kind_of(self, card: CardState) -> int:
        return self._kind_numbers.get((card.card.model, card.usable_mib), 0)

    def _update(self, name: str, node: NodeState) -> None:
        row = self._rows.get(name)
        # A node that has left the cluster is refused, and has no CPU or memory.
        if node.cards and (node.refusal is None or node.host_total != Host()):
            self._write(row or self._add(name), node)
        elif row is not None:
            self._write(row, NodeState(name=name))
            self._vacant.append(self._rows.pop(name))
            self._new_roster()

    def _add(self, name: str) -> int:
        if not self._vacant:
            self._vacant.append(len(self.names))
            self.names.append(name)
            self._digests.append(0)
            self._room.append(0)
            self._others.append(())
            self._spare_others.clear()
            self._wirings.append(wiring_of(()))
        row = self._rows[name] = self._vacant.pop()
        self.names[row] = name
        self._new_roster()
        if row == len(self.stamps):
            self._grow(self._cards.shape[1], row + row // 2 + 1)
        return row

    def _new_roster(self) -> None:
        self.roster += 1
        self.remember([], np.zeros(0, np.int64))

    def _grow(self, width: int, length: int) -> None:
        _, old_width, old_length = self._cards.shape
        cards = np.tile(np.array(_NO_CARD).reshape(-1, 1, 1), (1, width, length))
        cards[:, :old_width, :old_length] = self._cards
        added = (0, length - old_length)
        self._cards, self._facts = cards, np.pad(self._facts, ((0, 0), added))
        self._widths, self.stamps = np.pad(self._widths, added), np.pad(self.stamps, added)
        self.likeness, self.whole = np.pad(self.likeness, added), np.pad(self.whole, added)
        self._spare = np.pad(self._spare, ((0, 0), added))

    def _write(self, row: int, node: NodeState) -> None:
        room = _gaps(node)
        cells = [self._cell(node, *each) for each in zip(node.cards, room, strict=True)]
        free, total = node.host_free, node.host_total
        facts = (free.cpu_milli, free.memory_mib, node.mode == "observe", node.unplaced)
        spare = node.spare
        self._spare[:, row] = spare.cpu_milli, spare.memory_mib, spare.pods
        self._others[row] = spare.others
        for resource, amounts in self._spare_others.items():
            amounts[row] = dict(spare.others).get(resource, 0)
        wiring = self._wirings[row] = wiring_of(node.cards)
        # A hold that turns into a bind, and then a booking, changes nothing here.
        digest = hash((*cells, facts, wiring))
        if digest == self._digests[row]:
            return
        if len(cells) > self._cards.shape[1]:
            self._grow(len(cells), len(self.stamps))
        if len(cells) == self._widths[row]:  # A node that comes or goes is no pod's doing.
            grown = sum(room) - self._room[row]
            self.taken, self.freed = self.taken + max(0, -grown), self.freed + max(0, grown)
        self._room[row] = sum(room)
        in_service = 0 if node.refusal else sum(card.in_service for card in node.cards)
        self.repairs += in_service > self._in_service.get(row, 0)
        self._in_service[row] = in_service
        divided = node.units is not None or any(card.card.mig for card in node.cards)
        self.whole[row] = _UNCOUNTED if divided else room.count(ALL)
        self.likeness[row] = hash((*[cell[:-1] for cell in cells], facts, wiring))
        self.card_count += len(cells) - int(self._widths[row])
        self._widths[row] = len(cells)
        cells += [_NO_CARD] * (self._cards.shape[1] - len(cells))
        self._cards[:, :, row].T[:] = cells
        self._facts[:, row] = facts
        self.changes += 1
        self.stamps[row], self._digests[row] = self.changes, digest
        self.largest_host = Host(
            max(total.cpu_milli, self.largest_host.cpu_milli),
            max(total.memory_mib, self.largest_host.memory_mib),
        )

    def _cell(self, node: NodeState, card: CardState, free: int) -> tuple[int, ...]:
        if not (kind := self.kind_of(card)):
            self.kinds += (Kind(card.card.model, card.usable_mib),)
            kind = self._kind_numbers[self.kinds[-1]] = len(self.kinds) - 1
        load, closed = card.load, node.refusal or _closed(card)
        return (
            kind,
            free,
            card.usable_mib,
            card.free_mib,
            max(0, card.usable_mib - load.memory_mib),
            ALL - load.cores,
            card.slots - load.shares,
            load.shares,
            RANK[closed] if closed else FITS,
            _pickable(card),
            _layout(node, card),
            hash(card.card.uuid),
        )


def _gaps(node: NodeState) -> list[int]:
    found = [gap(card, _NOTHING) for card in node.cards]
    if node.mode == "observe" and node.units is None:
        # Which cards the kubelet will pick is not known, only how many.
        empty = [i for i, card in enumerate(node.cards) if card.pickable and found[i] == ALL]
        left = empty[node.unplaced :]
        return [ALL if i in left else 0 for i in range(len(found))]
    return found


def _closed(card: CardState) -> Refusal | None:
    if card.card.mig:
        return Refusal.MIG
    if card.cordon is not None:
        return Refusal.CORDONED
    if card.card.fault:
        return Refusal.UNHEALTHY
    return Refusal.EXCLUSIVE if card.load.exclusive else None


def _layout(node: NodeState, card: CardState) -> int:
    if node.units is not None and not node.refusal:
        return hash((node.units, card.card.fault, card.cordon)) or 1
    if not card.card.mig or node.refusal or node.mode == "observe":
        return 0
    facts = card.card
    state = (card.instances, card.load.instances, facts.fault, card.cordon)
    return hash((facts.mig_profiles, *state)) or 1


def _pickable(card: CardState) -> int:
    if card.pickable and (card.load.shares or card.extra_mib) and not card.load.exclusive:
        return SPOILT
    return int(card.pickable)
