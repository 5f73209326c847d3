"""Every node's series and their totals, made anew only for the nodes that changed."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache

from consumers.exporter.node_series import (
    BOOKING_FAMILIES,
    READING_FAMILIES,
    Series,
    Totals,
    bookings,
    card_labels,
    quoted,
    readings,
)
from consumers.state.nodes import NodeState
from consumers.state.view import View
from pipeline.events import UsageSnapshot
from pipeline.slices import batches

_LEASE = "node_lease_seconds"
FAMILIES = BOOKING_FAMILIES | READING_FAMILIES | {_LEASE: "What is left of the node's lease"}
_NODES_A_PIECE = 100
_NOTHING = Series({}, Totals())


@dataclass(slots=True)
class _Entry:
    """The cards' labels are most of the text, so it is kept with `%(0)b` and so on instead."""

    state: NodeState | None = None
    usage: UsageSnapshot | None = None
    labels: dict[bytes, bytes] = field(default_factory=dict)
    bookings: Series = _NOTHING
    readings: Series = _NOTHING

    def text(self, family: str) -> bytes:
        series = self.bookings if family in BOOKING_FAMILIES else self.readings
        return series.text.get(family, b"") % self.labels


class Fleet:
    def __init__(self, view: View) -> None:
        self._view = view
        self._entries: dict[str, _Entry] = {}
        self.totals = Totals()

    def refresh(self) -> Iterator[None]:
        """Catch up, pausing after each node that took work. The view may change in a pause."""
        view = self._view
        # Half a view would show as a dip, or as a cluster of dead nodes.
        names = view.names() if view.ready else []
        for name in self._entries.keys() - names:
            entry = self._entries.pop(name)
            self._swap(entry.bookings, _NOTHING)
            self._swap(entry.readings, _NOTHING)
        for name in names:
            if self._update(name):
                yield

    def pieces(self, family: str) -> Iterator[bytes]:
        """The family's exposition as of the last refresh. Another may come between two pieces."""
        yield f"# HELP gpubus_{family} {FAMILIES[family]}\n# TYPE gpubus_{family} gauge\n".encode()
        for names in batches(list(self._entries), _NODES_A_PIECE):
            if family == _LEASE:
                left = self._view.agents.lease_left
                lines = [f"gpubus_{family}{{node={quoted(n)}}} {left(n):.1f}\n" for n in names]
                yield "".join(lines).encode()
            else:
                entries = filter(None, map(self._entries.get, names))
                yield b"".join([entry.text(family) for entry in entries])

    def _update(self, name: str) -> bool:
        view = self._view
        state, reports = view.node(name), view.agents.reports.get(name)
        # A silent node's last sample says nothing of the present.
        usage = reports.usage.of(reports.run) if reports and state.alive else None
        entry = self._entries.get(name) or self._entries.setdefault(name, _Entry())
        if entry.state is state and entry.usage is usage:
            return False
        labels = entry.labels
        marks = {each.card.uuid: f"\n({place})b" for place, each in enumerate(state.cards)}
        if entry.state is not state:
            texts = enumerate(card_labels(state).values())
            labels = {b"%d" % place: text.encode() for place, text in texts}
            fresh = _templates(bookings(state, marks, view.ledger.on(name)))
            entry.bookings = self._swap(entry.bookings, fresh)
        if entry.usage is not usage or entry.labels != labels:
            entry.readings = self._swap(entry.readings, _templates(readings(view, usage, marks)))
        entry.state, entry.usage, entry.labels = state, usage, labels
        return True

    def _swap(self, old: Series, new: Series) -> Series:
        totals = self.totals
        totals.update(new.totals)
        totals.subtract(old.totals)
        for key in old.totals:
            if not totals[key]:
                del totals[key]  # Or every namespace that ever had a pod would stay.
        return new


def _templates(series: Series) -> Series:
    return Series({family: _template(text) for family, text in series.text.items()}, series.totals)


@lru_cache(maxsize=4096)
def _template(text: bytes) -> bytes:
    """Alike nodes share one. A mark starts with a line break, which no quoted value has."""
    return text.replace(b"%", b"%%").replace(b"\n(", b"%(")
