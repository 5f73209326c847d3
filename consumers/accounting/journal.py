"""What a server has seen of pods' tenures, and has yet to see stored.

Every server keeps one, so a new leader has all that the old one had not written, and a standby
can add what the leader lost in a restart or saw late.
"""

import contextlib
import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from cachetools import FIFOCache
from msgspec import Raw, structs

from consumers.accounting.spans import SEEN_LATE_S
from consumers.state.holdings import held_gpus
from consumers.state.ledger import Charge
from consumers.state.pods import GpuPod
from consumers.state.view import View
from pipeline.accounts import HeldGpu, Tenure, Watched
from pipeline.events import encode
from pipeline.request import GpuRequest

ENDS_KEPT = 50_000
_UNSIZED_KEPT = 20_000
_STORED_ENDS_KEPT = 2_000
_CARDS_KNOWN_WITHIN_S = 10
"""The kubelet takes a moment to say which cards it chose."""
_SIZED_WITHIN_S = 1800
"""A reader takes no correction that is an hour behind the log."""


class _Entry(NamedTuple):
    """A tenure that cannot be made again from the view: an end, or the last before a change."""

    serial: int
    noted_at: float
    until: float
    ended: bool
    sized: bool
    text: Raw


class Mark(NamedTuple):
    """The state of the books when a draft begins."""

    serial: int
    at: float


class Journal:
    def __init__(self, view: View, label_keys: Sequence[str], clock: Callable[[], float]) -> None:
        self._view = view
        self._label_keys = tuple(label_keys)
        self.clock = clock
        self._unwritten: dict[str, float] = {}
        """Running pods to be written. Each stays until a draft begun after its time is stored."""
        self._sizes: dict[str, tuple[HeldGpu, ...]] = {}
        """Their cards at their start, in case those are unknown when they are written."""
        self._awaiting_cards: set[str] = set()
        """Running pods that began on cards that we did not know."""
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        """Unstored entries in the order of their serials. An end's key is its pod's UID."""
        self._serial = 0
        self._unsized: FIFOCache[str, tuple[Charge, GpuRequest | None, Tenure]] = FIFOCache(
            _UNSIZED_KEPT
        )
        """Pods that ended while their cards were unknown, as after a restart in a bus outage."""
        self._stored_ends: FIFOCache[str, float] = FIFOCache(_STORED_ENDS_KEPT)
        self.opened_at: float | None = None
        self._since: float | None = None
        """From when on we hold every end that is not stored, but for the gaps in our watch."""
        self._passed_over = False
        """Whether the topic has skipped a span of time that we watched."""
        self._readers: dict[int, list[Raw | Watched]] = {}

    def open(self) -> None:
        """Begin the watched span. Call it once the pods have been listed."""
        if self.opened_at is None:
            self.opened_at = self._since = self.clock()

    # What is to be stored.

    def find_sizes(self) -> None:
        """Mark tenures that lacked a size for writing again, if their cards are now known."""
        view, now = self._view, self.clock()
        for uid, (charge, request, tenure) in list(self._unsized.items()):
            if gpus := held_gpus(view, charge, request):
                del self._unsized[uid]
                self._note(uid, structs.replace(tenure, gpus=gpus))
            elif uid not in self._entries and now - tenure.until > _SIZED_WITHIN_S:
                del self._unsized[uid]
        for uid in list(self._awaiting_cards):
            if (running := view.ledger.get(uid)) and view.cards(running.node):
                self._awaiting_cards.remove(uid)
                self._due(running)

    def mark(self) -> Mark:
        return Mark(self._serial, self.clock())

    @contextlib.contextmanager
    def stored_meanwhile(self) -> Iterator[list[Raw | Watched]]:
        """Collect what is dropped as stored, for a caller that reads the bus and then a draft."""
        gone: list[Raw | Watched] = []
        self._readers[id(gone)] = gone
        try:
            yield gone
        finally:
            del self._readers[id(gone)]

    @property
    def has_news(self) -> bool:
        return bool(self._unwritten or self._entries)

    @property
    def half_full(self) -> bool:
        return 2 * len(self._entries) >= ENDS_KEPT

    def overdue(self, news_s: float, quiet_s: float) -> bool:
        """Whether a change has waited over `news_s` to be stored, or a span over `quiet_s`."""
        now = self.clock()
        noted = (each.noted_at for each in itertools.islice(self._entries.values(), 1))
        oldest = min((*noted, *self._unwritten.values()), default=now)
        silent_s = self._seen_until() - (self._since or now)
        return self._passed_over or now - oldest > news_s or silent_s > quiet_s

    # What is stored.

    def written(self, mark: Mark, watched: Watched | None) -> None:
        """Drop what a stored draft of ours covers. `watched` is its last span."""
        gone: list[Raw | Watched] = []
        while self._entries and next(iter(self._entries.values())).serial <= mark.serial:
            gone.append(self._entries.popitem(last=False)[1].text)
        self._let_go(gone)
        self._unwritten = {uid: due for uid, due in self._unwritten.items() if due >= mark.at}
        self._sizes = {uid: gpus for uid, gpus in self._sizes.items() if uid in self._unwritten}
        if watched:
            self._passed_over = False
            self._move_on(watched.until)

    def found_stored(self, tenure: Tenure) -> None:
        """Drop our own copy of a tenure that is on the topic, unless ours is more exact."""
        if tenure.gpus:
            self._unwritten.pop(tenure.uid, None)
            self._sizes.pop(tenure.uid, None)
        if not tenure.ended:
            return
        if tenure.gpus:
            known = self._stored_ends.get(tenure.uid, tenure.until)
            self._stored_ends[tenure.uid] = min(known, tenure.until)
            self._unsized.pop(tenure.uid, None)
        if (own := self._entries.get(tenure.uid)) and (tenure.gpus or not own.sized):
            earlier = own.ended and own.until + SEEN_LATE_S < tenure.until
            if not earlier:
                self._let_go([self._entries.pop(tenure.uid).text])

    def found_watched(self, watched: Watched) -> None:
        if self._since is None:
            return
        if watched.since <= round(self._since, 3):
            self._move_on(watched.until)
        elif self._view.pod_breaks.since is None:
            self._passed_over = True

    def forget_what_is_stored(self) -> None:
        """Call this when the topic has been replaced."""
        self._stored_ends.clear()

    def _due(self, charge: Charge) -> None:
        self._sizes[charge.uid] = held_gpus(self._view, charge)
        wait_s = _CARDS_KNOWN_WITHIN_S if charge.whole_cards else 0.001
        self._unwritten[charge.uid] = self.clock() + wait_s

    def _note_last(self, charge: Charge, pod: GpuPod | None, tenure: Tenure) -> None:
        own, stored = self._entries.get(tenure.uid), self._stored_ends.get(tenure.uid)
        if stored is not None and (stored <= tenure.until + SEEN_LATE_S or not tenure.ended):
            self._let_go([Raw(encode(tenure))])
        elif not (own and own.ended and (own.until <= tenure.until or not tenure.ended)):
            self._note(tenure.uid, tenure)
            self._unsized.pop(tenure.uid, None)
            if not tenure.gpus and (charge.loads or not self._view.cards(charge.node)):
                self._unsized[tenure.uid] = charge, pod.request if pod else None, tenure

    def _note(self, key: str, tenure: Tenure) -> None:
        self._serial += 1
        self._entries.pop(key, None)
        facts = tenure.until, tenure.ended, bool(tenure.gpus)
        self._entries[key] = _Entry(self._serial, self.clock(), *facts, Raw(encode(tenure)))
        if len(self._entries) > ENDS_KEPT:
            dropped = self._entries.popitem(last=False)[1]
            self._since = max(self._since or 0, dropped.noted_at)
            self._view.pod_breaks.doubt(dropped.until)

    def _entries_after(self, serial: int) -> list[Raw]:
        newer = itertools.takewhile(lambda e: e.serial > serial, reversed(self._entries.values()))
        return [each.text for each in newer][::-1]

    def _seen_until(self) -> float:
        """The time up to which pods were watched: now, unless the watch is broken."""
        now, broken_at = self.clock(), self._view.pod_breaks.since
        return now if broken_at is None else min(now, max(broken_at, self.opened_at or 0))

    def _spans(self, until: float, *, closing: bool) -> list[Watched]:
        """The spans with no pod missed. The last ends at `until`, and may be empty."""
        edges = [min(self._since or until, until)]
        for broken_at, mended_at in self._view.pod_breaks.gaps:
            if edges[-1] < mended_at and broken_at < until:
                edges += max(edges[-1], broken_at), min(mended_at, until)
        edges = [round(at, 3) for at in (*edges, until)]
        keys, last = self._label_keys, len(edges) - 2
        return [
            Watched(edges[at], edges[at + 1], closing and at == last, keys, owners=True)
            for at in range(0, len(edges), 2)
        ]

    def _move_on(self, until: float) -> None:
        if self._since is not None and self._since < until:
            if self._readers:
                self._let_go(self._spans(min(until, self._seen_until()), closing=False))
            self._since = until

    def _let_go(self, gone: Sequence[Raw | Watched]) -> None:
        for reader in self._readers.values():
            reader += gone
