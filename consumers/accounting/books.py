"""What a server has seen of pods' tenures, and has yet to see stored.

Every server keeps books, so a new leader has all that the old one had not written.
"""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from msgspec import Raw

from consumers.state.holdings import held_gpus
from consumers.state.ledger import Charge, Stage
from consumers.state.use import Use
from consumers.state.view import View
from pipeline.accounts import Tenure, Watched
from pipeline.events import encode
from pipeline.kube.stamps import seconds

ENDS_KEPT = 20_000
_WATCHES_DIFFER_S = 600
"""Another server may see a pod's end so much later than we do, and have yet to store it."""
_CARDS_KNOWN_WITHIN_S = 10
"""The kubelet takes a moment to say which cards it chose."""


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
        self._ends: deque[tuple[float, Raw]] = deque()
        self._since: float | None = None
        """From when on we hold every end."""
        self._readers: dict[int, list[Raw | Watched]] = {}
        self.writing = False
        view.ledger.listeners["accounts"] = self._changed

    def open(self) -> None:
        """The view is ready, so from now on it misses no pod."""
        self._since = self._since or self.clock()

    def began_by(self, uid: str, at: float) -> bool:
        return self._starts.get(uid, at) <= at

    def draft(self, *, closing: bool) -> Iterator[Tenure | Raw | Watched]:
        """What the bus lacks, ending with the span that it then covers. It changes nothing.

        The view may change between two items.
        """
        until = self.clock()
        for uid in list(self._starts if closing else self._unwritten):
            if uid in self._starts and (charge := self._view.ledger.get(uid)):
                yield self._tenure(charge, ended=False)
        since = min(self._since or until, until)
        # These come last, so that a pod that ends meanwhile is in one part or the other.
        yield from (text for _, text in list(self._ends))
        yield Watched(round(since, 3), round(until, 3), closing, self._label_keys)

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

    def written_by_another(self, watched: Watched) -> None:
        self._drop_ends(watched.until - _WATCHES_DIFFER_S)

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

    def _drop_ends(self, until: float) -> None:
        gone: list[Raw | Watched] = []
        while self._ends and self._ends[0][0] < until:
            gone.append(self._ends.popleft()[1])
        if self._since is not None and self._since < until:
            gone.append(Watched(round(self._since, 3), until, False, self._label_keys))
            self._since = until
        for reader in self._readers.values():
            reader += gone

    def _changed(self, old: Charge | None, new: Charge | None) -> None:
        if new is not None:
            if new.stage is Stage.BOOKED and new.uid not in self._starts:
                self._starts[new.uid] = self._start(new)
                if self.writing:  # A new leader begins by listing every pod.
                    wait_s = _CARDS_KNOWN_WITHIN_S if new.whole_cards else 0.001
                    self._unwritten[new.uid] = self.clock() + wait_s
        elif old is not None and old.uid in self._starts:
            tenure = self._tenure(old, ended=True)
            self._ends.append((tenure.until, Raw(encode(tenure))))
            del self._starts[old.uid]
            self._unwritten.pop(old.uid, None)
            if len(self._ends) > ENDS_KEPT:
                self._since = max(self._since or 0, self._ends.popleft()[0])

    def _start(self, charge: Charge) -> float:
        """When it was bound. If we did not see that, the kubelet's word has to do."""
        now, pod = round(self.clock(), 3), self._view.pods.get(charge.uid)
        if charge.started_at is None:
            return now
        # A node's clock may be behind, and no pod is older than its object.
        created = seconds(pod.created) if pod and pod.created else 0
        return max(0, min(now, max(seconds(charge.started_at), created)))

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
            until=max(start, round(self.clock(), 3)),
            ended=ended,
            gpus=held_gpus(view, charge),
            labels={key: labels[key] for key in self._label_keys if key in labels} or None,
            measured_s=round(known.measured_s, 1),
            used_gpu_s=round(known.used_gpu_s, 1),
            idle_s=round(known.idle_s, 1),
            streak_s=round(known.streak_s, 1) if known.streak_s >= 0 else None,
            peak_mib=known.peak_mib if known.peak_mib >= 0 else None,
            watched_s=round(known.watched_s, 1),
            sampled_at=use.sampled_at if use else None,
        )
