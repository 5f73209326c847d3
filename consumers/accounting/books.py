"""Makes tenures of what happens to the view's pods."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from msgspec import Raw, structs

from consumers.accounting.catch_up import CatchUp
from consumers.accounting.finished import FinishedPod
from consumers.accounting.journal import Journal
from consumers.accounting.meters import Meters, team_of
from consumers.accounting.owners import owner_of, team_cards
from consumers.state.holdings import held_gpus
from consumers.state.inheritance import Inheritance
from consumers.state.ledger import Charge, Stage
from consumers.state.past_runs import long_wait_s
from consumers.state.pods import GpuPod, booking_of, summarize, wants_gpu
from consumers.state.use import Use
from consumers.state.view import View
from pipeline.accounts import HeldGpu, Tenure, Watched
from pipeline.faults import needs_repair
from pipeline.kube.objects import Pod
from pipeline.kube.stamps import seconds
from pipeline.slices import run_sliced, sliced

_REPORTED_WITHIN_S = 5
"""A kubelet reports a pod's end so soon after its containers have stopped."""


class Books(Journal):
    def __init__(
        self, view: View, label_keys: Sequence[str] = (), clock: Callable[[], float] = time.time
    ) -> None:
        super().__init__(view, label_keys, clock)
        self._starts: dict[str, float] = {}
        self._last_sight: tuple[str, float, bool] | None = None
        """The UID of the pod that is ending, when it last ran, and whether it ended then."""
        self._failed: dict[str, set[int | None]] = {}
        """By node, the indexes of the cards that need a repair, with None if all of them do."""
        self._meters = Meters(view.quotas)
        self._followed: tuple[int, int] | None = None
        """The editions of the teams and the cards that the meters have. None until they run."""
        self._catch_up: CatchUp | None = None
        """From when the meters begin to run, until they have the time before that too."""
        self.counted: set[str] | None = set()
        """The pods from before `opened_at` that the view has had, until the rest are recalled."""
        view.ledger.listeners["accounts"] = self._changed
        view.bookkeeper = self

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

    # To and from the bus.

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

    def reported(self, node: str) -> None:
        """Nobody pays for a card from the moment that it is seen to fail, until it is repaired."""
        cards = self._view.cards(node)
        failed: set[int | None] = {card.index for card in cards if needs_repair(card.fault)}
        if failed and len(failed) == len(cards):
            failed.add(None)
        if not cards or failed == self._failed.get(node, set()):
            return
        # Until the books are restored a tenure may have the wrong team. The next closing serves.
        restored, now = self._followed and not self._catch_up, self._seen_until()
        charges = [c for c in self._view.ledger.on(node) if restored and c.uid in self._starts]
        before = [self._running(charge, now) for charge in charges]
        self._failed[node] = failed
        for charge, last in zip(charges, before, strict=True):
            if (first := self._running(charge, now + 0.001)).gpus != last.gpus:
                self._turn(charge, last)
                self._turn(charge, first)
        known = self._view.agents.reports
        self._failed = {name: own for name, own in self._failed.items() if own and name in known}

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
        """Keep a tenure from the moment of a change, and then write the pod's present state."""
        self._note(f"{charge.uid} {self._serial}", last)
        self._due(charge)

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
        tenure = self._tenure(charge, pod, self._starts[charge.uid], until, ended=False)
        if failed := self._failed.get(charge.node):
            gpus = (_unbilled(gpu) if gpu.index in failed else gpu for gpu in tenure.gpus)
            return structs.replace(tenure, gpus=tuple(gpus))
        return tenure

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
            waited_s=long_wait_s(pod, start),
        )


def _unbilled(gpu: HeldGpu) -> HeldGpu:
    return structs.replace(gpu, share=0.0, counts=team_cards(gpu))
