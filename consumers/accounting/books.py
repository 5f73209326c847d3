"""What a server has seen of pods' tenures, and has yet to see stored.

Every server keeps books, so a new leader has all that the old one had not written, and a standby
can add what the leader lost in a restart or saw late.
"""

import contextlib
import itertools
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from cachetools import FIFOCache
from msgspec import Raw, structs

from consumers.accounting.catch_up import CatchUp
from consumers.accounting.finished import FinishedPod
from consumers.accounting.meters import Meters, team_of
from consumers.accounting.owners import owner_of
from consumers.accounting.spans import SEEN_LATE_S
from consumers.state.holdings import held_gpus
from consumers.state.inheritance import Inheritance
from consumers.state.ledger import Charge, Stage
from consumers.state.pods import GpuPod, booking_of, summarize, wants_gpu
from consumers.state.use import Use
from consumers.state.view import View
from pipeline.accounts import HeldGpu, Tenure, Watched
from pipeline.events import encode
from pipeline.kube.objects import Pod
from pipeline.kube.stamps import seconds
from pipeline.request import GpuRequest
from pipeline.slices import run_sliced, sliced

ENDS_KEPT = 50_000
_UNSIZED_KEPT = 20_000
_STORED_ENDS_KEPT = 2_000
_CARDS_KNOWN_WITHIN_S = 10
"""The kubelet takes a moment to say which cards it chose."""
_SIZED_WITHIN_S = 1800
"""A reader takes no correction that is an hour behind the log."""
_REPORTED_WITHIN_S = 5
"""A kubelet reports a pod's end so soon after its containers have stopped."""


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


class Books:
    def __init__(
        self, view: View, label_keys: Sequence[str] = (), clock: Callable[[], float] = time.time
    ) -> None:
        self._view = view
        self._label_keys = tuple(label_keys)
        self.clock = clock
        self._starts: dict[str, float] = {}
        self._unwritten: dict[str, float] = {}
        """Running pods to be written. Each stays until a draft begun after its time is stored."""
        self._sizes: dict[str, tuple[HeldGpu, ...]] = {}
        """Their cards at their start, in case those are unknown when they are written."""
        self._awaiting_cards: set[str] = set()
        """Running pods that began on cards that we did not know."""
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        """Unstored entries in the order of their serials. An end's key is its pod's UID."""
        self._serial = 0
        self._last_sight: tuple[str, float, bool] | None = None
        """The UID of the pod that is ending, when it last ran, and whether it ended then."""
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
        self._meters = Meters(view.quotas)
        self._followed: tuple[int, int] | None = None
        """The editions of the teams and the cards that the meters have. None until they run."""
        self._catch_up: CatchUp | None = None
        """From when the meters begin to run, until they have the time before that too."""
        self.counted: set[str] | None = set()
        """The pods from before `opened_at` that the view has had, until the rest are recalled."""
        view.ledger.listeners["accounts"] = self._changed
        view.bookkeeper = self

    def open(self) -> None:
        """Begin the watched span. Call it once the pods have been listed."""
        if self.opened_at is None:
            self.opened_at = self._since = self.clock()

    def began_by(self, uid: str, at: float) -> bool:
        return self._starts.get(uid, at) <= at

    # Teams.

    async def begin_metering(self) -> None:
        """Call it once the teams have been listed, and before `restore`."""
        if self._followed is None:
            self._followed, self._catch_up = (-1, -1), CatchUp(self._view, round(self.clock(), 3))
        await run_sliced(self.follow_teams())

    def follow_teams(self) -> Iterator[None]:
        """Take in the edits of teams, their windows, and the sizes of cards."""
        editions = self._view.quotas.edition, self._view.quotas.fleet_edition
        if self._followed not in (None, editions):
            for uid in list(self._starts):
                if uid in self._starts and (charge := self._view.ledger.get(uid)):
                    self._meter(charge)
                yield
            self._followed = editions

    async def catch_up(self, closed_at: float, stored_until: float) -> None:
        """Add the guaranteed time from before the meters ran. Call it after `restore`."""
        if (past := self._catch_up) is None:
            return
        starts = {uid: start for uid, start in self._starts.items() if start < past.until}
        totals = await past.totals(starts, closed_at, stored_until)
        async for uid, total_s in sliced(totals.items()):
            if pod := self._meters.pods.get(uid):
                pod.offset_s += total_s
        self._catch_up = None
        async for uid, stored in sliced(past.running.items()):
            pod, charge = self._meters.pods.get(uid), self._view.ledger.get(uid)
            if pod and charge and stored.owner and stored.owner.team != pod.team:
                # The tree was edited while no server ran.
                last = self._running(charge, min(stored_until, past.until))
                self._turn(charge, structs.replace(last, owner=stored.owner, guaranteed_s=0.0))

    def _meter(self, charge: Charge) -> None:
        if self._followed is None:
            return
        quotas, now = self._view.quotas, self.clock()
        old, since = self._meters.pods.get(charge.uid), self._starts[charge.uid]
        if old and old.team != team_of(quotas, charge.payer):
            self._turn(charge, self._running(charge, self._seen_until()))
        elif old and old.guaranteed != quotas.team(charge.payer).min:
            self._due(charge)  # Then no reader has to spread an hour's total across the change.
        since = max(since, self._catch_up.until) if self._catch_up else since
        self._meters.put(charge.uid, charge.payer, quotas.cost(charge), now, since)

    def _guaranteed_s(self, uid: str, start: float, until: float) -> float:
        """0 if it is not known."""
        pod = self._meters.pods.get(uid)
        if pod is None or (self._catch_up and start < self._catch_up.until):
            return 0.0
        return round(max(0.0, min(pod.seconds(until), until - start)), 3)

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

    def draft(self, *, closing: bool) -> Iterator[Tenure | Raw | Watched]:
        """What the bus lacks, ending with the spans that it then covers. It changes nothing.

        The view may change between two items.
        """
        spans, serial = self._spans(self._seen_until(), closing=closing), 0
        for uid in (*(self._starts if closing else self._unwritten), ""):
            # A pod's entries come before its present state, also those that are made meanwhile.
            while serial < self._serial:
                newer, serial = self._entries_after(serial), self._serial
                yield from newer
            if uid in self._starts and (charge := self._view.ledger.get(uid)):
                yield self._running(charge, self._seen_until())
        yield from spans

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

    def restore(self, tenure: Tenure) -> None:
        """Go on from what is stored of a pod that still runs."""
        if self._catch_up:
            self._catch_up.note(tenure, runs=tenure.uid in self._starts)
        if tenure.uid not in self._starts:
            return
        self._starts[tenure.uid] = tenure.start
        if tenure.sampled_at is not None:
            streak_s = -1 if tenure.streak_s is None else tenure.streak_s
            peak_mib = -1 if tenure.peak_mib is None else tenure.peak_mib
            totals = tenure.measured_s, tenure.used_gpu_s, tenure.idle_s
            use = Use(tenure.sampled_at, *totals, streak_s, peak_mib, tenure.watched_s)
            self._view.use.restore(tenure.uid, use)

    # What happens to pods.

    def relabelling(self, uid: str, labels: Mapping[str, str]) -> None:
        if uid in self._starts and (charge := self._view.ledger.get(uid)):
            tenure = self._running(charge, self.clock())
            if tenure.labels != self._kept(labels):
                self._turn(charge, tenure)

    def ending(self, uid: str, last: Pod | None) -> None:
        """Date the pod's end earlier if a broken watch has delayed the news of it."""
        breaks, now = self._view.pod_breaks, self.clock()
        broken_at = breaks.since
        if broken_at is None and last and breaks.last and now - breaks.last[1] < _REPORTED_WITHIN_S:
            broken_at = breaks.last[0]  # The watch has resumed, and is catching up.
        if broken_at is None:
            return
        if last is None:  # Another server, or the list of finished pods, may know better.
            self._last_sight = uid, broken_at, False
        elif (stamp := last.metadata.deletion_timestamp) and broken_at < seconds(stamp) + 1:
            self._last_sight = uid, min(now, seconds(stamp) + 1), True

    def found_finished(self, pod: FinishedPod, since: float, *, ours_only: bool) -> None:
        """Note its end if that is after `since`, and earlier than what we have of it."""
        view, uid, until = self._view, pod.metadata.uid, min(pod.ended_at, self.clock())
        own = self._entries.get(uid)
        known = own.until if own and own.ended else self._stored_ends.get(uid)
        if until < since or (known and known <= until + _REPORTED_WITHIN_S) or not wants_gpu(pod):
            return
        summary, unit = summarize(pod, view.settings.gpushare_unit), view.settings.gpushare_unit
        charge = booking_of(pod, summary)
        if ours_only and not charge.assignment:
            return
        charge = Inheritance(unit).adopt(pod, charge, view.cards(charge.node))
        tenure = self._tenure(charge, summary, self._start(charge, summary), until, ended=True)
        if tenure.start >= since and self._followed and uid not in self._starts:
            # No total of it may be stored, so it gets the part that it would have now.
            now = self.clock()
            metered = self._meters.put(uid, charge.payer, view.quotas.cost(charge), now, now)
            part = metered.seconds(now + 1)
            self._meters.remove(uid, now)
            guaranteed_s = round(max(0.0, part) * (tenure.until - tenure.start), 3)
            tenure = structs.replace(tenure, guaranteed_s=guaranteed_s)
        self._note_last(charge, summary, tenure)

    def _changed(self, old: Charge | None, new: Charge | None) -> None:
        if new is not None:
            if new.stage is Stage.BOOKED and new.uid not in self._starts:
                start = self._starts[new.uid] = self._start(new, self._view.pods.get(new.uid))
                self._meter(new)
                if self.counted is not None and start <= (self.opened_at or start):
                    self.counted.add(new.uid)
                if self.opened_at is not None:  # Pods of the first list are not new.
                    self._due(new)
                    if not self._view.cards(new.node):
                        self._awaiting_cards.add(new.uid)
            elif (
                old and new.uid in self._starts and (old.payer, old.loads) != (new.payer, new.loads)
            ):
                self._meter(new)
        elif old is not None and old.uid in self._starts:
            uid, until, ended = self._last_sight or ("", 0, True)
            if uid != old.uid:
                until, ended = self.clock(), True
            pod, start = self._view.pods.get(old.uid), self._starts.pop(old.uid)
            self._note_last(old, pod, self._tenure(old, pod, start, until, ended=ended))
            self._meters.remove(old.uid, self.clock())
            self._unwritten.pop(old.uid, None)
            self._sizes.pop(old.uid, None)
            self._awaiting_cards.discard(old.uid)

    def _turn(self, charge: Charge, last: Tenure) -> None:
        """Keep a pod's last tenure with its old labels or team, and then write its new ones."""
        self._note(f"{charge.uid} {self._serial}", last)
        self._due(charge)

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

    def _start(self, charge: Charge, pod: GpuPod | None) -> float:
        """When it was bound: now, unless the API server, or else the kubelet, says earlier."""
        now = round(self.clock(), 3)
        if charge.bound_at is not None:
            # The end of that second if we are just past it, and else its middle.
            said = charge.bound_at + (1 if now < charge.bound_at + 1.5 else 0.5)
        else:
            said = seconds(charge.started_at) if charge.started_at else now
        # A node's clock may be behind, and no pod is older than its object.
        created = seconds(pod.created) if pod and pod.created else 0
        return max(0, min(now, max(said, created)))

    def _kept(self, labels: Mapping[str, str]) -> dict[str, str] | None:
        return {key: labels[key] for key in self._label_keys if key in labels} or None

    def _running(self, charge: Charge, until: float) -> Tenure:
        pod = self._view.pods.get(charge.uid)
        return self._tenure(charge, pod, self._starts[charge.uid], until, ended=False)

    def _tenure(
        self, charge: Charge, pod: GpuPod | None, start: float, until: float, *, ended: bool
    ) -> Tenure:
        use = self._view.use.of(charge.uid)
        known = use or Use(0)
        gpus = held_gpus(self._view, charge, pod.request if pod else None)
        metered = self._meters.pods.get(charge.uid)
        team = metered.team if metered else team_of(self._view.quotas, charge.payer)
        return Tenure(
            uid=charge.uid,
            pod=charge.pod,
            node=charge.node,
            start=start,
            until=max(start, round(until, 3)),
            ended=ended,
            gpus=gpus or self._sizes.get(charge.uid, ()),
            labels=self._kept((pod and pod.labels) or {}),
            measured_s=round(known.measured_s, 1),
            used_gpu_s=round(known.used_gpu_s, 1),
            idle_s=round(known.idle_s, 1),
            streak_s=round(known.streak_s, 1) if known.streak_s >= 0 else None,
            peak_mib=known.peak_mib if known.peak_mib >= 0 else None,
            watched_s=round(known.watched_s, 1),
            sampled_at=use.sampled_at if use else None,
            owner=owner_of(charge, pod, team),
            guaranteed_s=self._guaranteed_s(charge.uid, start, until),
        )
