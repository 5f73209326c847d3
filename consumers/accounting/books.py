"""What a server has seen of pods' tenures, and has yet to see stored.

Every server keeps books, so a new leader has all that the old one had not written, and a standby
can add what the leader lost in a restart or saw late.
"""

import contextlib
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence

from cachetools import TTLCache
from msgspec import Raw, structs

from consumers.accounting._spans import SEEN_LATE_S
from consumers.state.holdings import held_gpus
from consumers.state.ledger import Charge, Stage
from consumers.state.use import Use
from consumers.state.view import View
from pipeline.accounts import HeldGpu, Tenure, Watched
from pipeline.events import decode, encode
from pipeline.kube.stamps import seconds

ENDS_KEPT = 20_000
_WATCHES_DIFFER_S = 600
"""Another server may see a pod's end so much later than we do, and have yet to store it."""
_CARDS_KNOWN_WITHIN_S = 10
"""The kubelet takes a moment to say which cards it chose."""
_SIZED_WITHIN_S = 1800
"""A reader takes no correction that is an hour behind the log."""


class Books:
    def __init__(
        self, view: View, label_keys: Sequence[str] = (), clock: Callable[[], float] = time.time
    ) -> None:
        self._view = view
        self._label_keys = tuple(label_keys)
        self.clock = clock
        self._starts: dict[str, float] = {}
        self._unwritten: dict[str, float] = {}
        """Running pods, each until a draft that was begun after this time has been stored."""
        self._sizes: dict[str, tuple[HeldGpu, ...]] = {}
        """What those had at their start, in case their cards are unknown when they are written."""
        self._ends: OrderedDict[str, tuple[float, Raw]] = OrderedDict()
        self._unsized: TTLCache[str, tuple[Charge, Tenure]] = TTLCache(
            ENDS_KEPT, _SIZED_WITHIN_S, clock
        )
        """Pods that ended while their cards were unknown, as after a restart in a bus outage."""
        self._since: float | None = None
        """From when on we hold every end, but for the gaps in our watch."""
        self._readers: dict[int, list[Raw | Watched]] = {}
        self.writing = False
        view.ledger.listeners["accounts"] = self._changed

    def open(self) -> None:
        """The view is ready, so from now on it misses no pod."""
        self._since = self._since or self.clock()

    def began_by(self, uid: str, at: float) -> bool:
        return self._starts.get(uid, at) <= at

    def size_ends(self) -> None:
        """Ends that lacked a size are news again once their cards are known."""
        for uid in list(self._unsized):
            if (kept := self._unsized.get(uid)) and (gpus := held_gpus(self._view, kept[0])):
                self._unsized.pop(uid, None)
                self._note_end(structs.replace(kept[1], gpus=gpus))

    def draft(self, *, closing: bool) -> Iterator[Tenure | Raw | Watched]:
        """What the bus lacks, ending with the spans that it then covers. It changes nothing.

        The view may change between two items.
        """
        until = self._seen_until()
        spans = self._spans(until, closing=closing)
        for uid in list(self._starts if closing else self._unwritten):
            if uid in self._starts and (charge := self._view.ledger.get(uid)):
                yield self._tenure(charge, ended=False)
        # These come last, so that a pod that ends meanwhile is in one part or the other.
        yield from (text for _, text in list(self._ends.values()))
        yield from spans

    @contextlib.contextmanager
    def stored_meanwhile(self) -> Iterator[list[Raw | Watched]]:
        """For one who reads the bus and then a draft: what the books let go of in between."""
        gone: list[Raw | Watched] = []
        self._readers[id(gone)] = gone
        try:
            yield gone
        finally:
            del self._readers[id(gone)]

    @property
    def has_news(self) -> bool:
        return bool(self._unwritten or self._ends)

    def written(self, watched: Watched) -> None:
        """A whole draft of ours has been stored."""
        self._drop_ends(watched.until)
        self._unwritten = {uid: due for uid, due in self._unwritten.items() if due >= watched.until}
        self._sizes = {uid: gpus for uid, gpus in self._sizes.items() if uid in self._unwritten}

    def written_by_another(self, watched: Watched) -> None:
        """Released. The keeper uses `found_stored`, which keeps what the other server missed."""
        self._drop_ends(watched.until - _WATCHES_DIFFER_S)

    def found_stored(self, tenure: Tenure) -> None:
        """Let go of what this says as well as we could."""
        if tenure.gpus:
            self._unwritten.pop(tenure.uid, None)
            self._sizes.pop(tenure.uid, None)
        if tenure.ended and tenure.uid in self._ends:
            until, text = self._ends[tenure.uid]
            adds_size = not tenure.gpus and decode(bytes(text), Tenure).gpus
            if tenure.until <= until + SEEN_LATE_S and not adds_size:
                del self._ends[tenure.uid]
                self._let_go([text])

    def restore(self, tenure: Tenure) -> None:
        """Go on from what is stored of a pod that still runs."""
        if tenure.uid not in self._starts:
            return
        self._starts[tenure.uid] = tenure.start
        if tenure.sampled_at is not None:
            streak_s = -1 if tenure.streak_s is None else tenure.streak_s
            peak_mib = -1 if tenure.peak_mib is None else tenure.peak_mib
            totals = tenure.measured_s, tenure.used_gpu_s, tenure.idle_s
            use = Use(tenure.sampled_at, *totals, streak_s, peak_mib, tenure.watched_s)
            self._view.use.restore(tenure.uid, use)

    def _seen_until(self) -> float:
        """Now, unless the watch is broken."""
        now, broken_at = self.clock(), self._view.pod_breaks.since
        return now if broken_at is None else min(now, max(broken_at, self._since or 0))

    def _spans(self, until: float, *, closing: bool) -> list[Watched]:
        """Those in which we missed no pod. The last ends at `until`, and may be empty."""
        edges = [min(self._since or until, until)]
        for broken_at, mended_at in self._view.pod_breaks.gaps:
            if edges[-1] < mended_at and broken_at < until:
                edges += max(edges[-1], broken_at), min(mended_at, until)
        edges = [round(at, 3) for at in (*edges, until)]
        return [
            Watched(edges[at], edges[at + 1], closing and at + 2 == len(edges), self._label_keys)
            for at in range(0, len(edges), 2)
        ]

    def _drop_ends(self, until: float) -> None:
        gone: list[Raw | Watched] = []
        while self._ends and next(iter(self._ends.values()))[0] < until:
            gone.append(self._ends.popitem(last=False)[1][1])
        if self._since is not None and self._since < until:
            gone += self._spans(until, closing=False)
            self._since = until
        self._let_go(gone)

    def _let_go(self, gone: list[Raw | Watched]) -> None:
        for reader in self._readers.values():
            reader += gone

    def _changed(self, old: Charge | None, new: Charge | None) -> None:
        if new is not None:
            if new.stage is Stage.BOOKED and new.uid not in self._starts:
                self._starts[new.uid] = self._start(new)
                if self.writing or self._since is not None:  # The first list is no news.
                    self._sizes[new.uid] = held_gpus(self._view, new)
                    wait_s = _CARDS_KNOWN_WITHIN_S if new.whole_cards else 0.001
                    self._unwritten[new.uid] = self.clock() + wait_s
        elif old is not None and old.uid in self._starts:
            tenure = self._tenure(old, ended=True)
            self._note_end(tenure)
            if old.assignment and not tenure.gpus:
                self._unsized[old.uid] = old, tenure
            del self._starts[old.uid]
            self._unwritten.pop(old.uid, None)
            self._sizes.pop(old.uid, None)

    def _note_end(self, tenure: Tenure) -> None:
        self._ends[tenure.uid] = tenure.until, Raw(encode(tenure))
        if len(self._ends) > ENDS_KEPT:
            self._since = max(self._since or 0, self._ends.popitem(last=False)[1][0])

    def _start(self, charge: Charge) -> float:
        """When it was bound: now, unless the API server, or else the kubelet, says earlier."""
        now, pod = round(self.clock(), 3), self._view.pods.get(charge.uid)
        if charge.bound_at is not None:
            # The end of that second if we are just past it, and else its middle.
            said = charge.bound_at + (1 if now < charge.bound_at + 1.5 else 0.5)
        else:
            said = seconds(charge.started_at) if charge.started_at else now
        # A node's clock may be behind, and no pod is older than its object.
        created = seconds(pod.created) if pod and pod.created else 0
        return max(0, min(now, max(said, created)))

    def _tenure(self, charge: Charge, *, ended: bool) -> Tenure:
        view, start = self._view, self._starts[charge.uid]
        pod, use = view.pods.get(charge.uid), view.use.of(charge.uid)
        labels = (pod and pod.labels) or {}
        known = use or Use(0)
        return Tenure(
            uid=charge.uid,
            pod=charge.pod,
            node=charge.node,
            start=start,
            until=max(start, round(self.clock() if ended else self._seen_until(), 3)),
            ended=ended,
            gpus=held_gpus(view, charge) or self._sizes.get(charge.uid, ()),
            labels={key: labels[key] for key in self._label_keys if key in labels} or None,
            measured_s=round(known.measured_s, 1),
            used_gpu_s=round(known.used_gpu_s, 1),
            idle_s=round(known.idle_s, 1),
            streak_s=round(known.streak_s, 1) if known.streak_s >= 0 else None,
            peak_mib=known.peak_mib if known.peak_mib >= 0 else None,
            watched_s=round(known.watched_s, 1),
            sampled_at=use.sampled_at if use else None,
        )
