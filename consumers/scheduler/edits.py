"""The pods to wake, tell or annotate, a few at a time, with failed edits tried again."""

from collections.abc import Iterable
from itertools import islice

from consumers.scheduler.actions import Annotate, Tell, Wake
from consumers.scheduler.gate import Notices
from consumers.scheduler.queue import Queue
from consumers.scheduler.readiness import obstacle
from consumers.scheduler.shortlist import Shortlist, needs_no_scores
from consumers.state.gangs import is_expected
from consumers.state.ledger import Stage
from consumers.state.pods import GpuPod
from consumers.state.view import View

_AT_ONCE, _NOTICES_AT_ONCE = 16, 4
_RETRY_S, _LONGEST_RETRY_S = 1.0, 30.0

Edit = Wake | Tell | Annotate


class Edits:
    def __init__(self, view: View, queue: Queue, notices: Notices, shortlist: Shortlist) -> None:
        self._view = view
        self._queue = queue
        self._notices = notices
        self._shortlist = shortlist
        self._sent: dict[Edit, dict[str, int] | None] = {}
        """Those without an answer yet, each with the refusals that its pod had."""
        self._failures: dict[str, tuple[float, float]] = {}
        """By UID: when to try again, and the pause after that."""

    def take(self, now: float) -> list[Edit]:
        view, queue = self._view, self._queue
        for uid in queue.in_passing:
            if uid in view.unbound and obstacle(view, view.unbound[uid]) is None:
                queue.due.setdefault(uid, now)
        edits: list[Edit] = []
        if queue.due or view.unwritten or view.strays:
            self._failures = {u: each for u, each in self._failures.items() if view.resident(u)}
            woken = self._ready((uid for uid, at in queue.due.items() if at <= now), now)
            edits += filter(None, map(self._wake, woken))
            edits += map(self._free_stray, self._ready(view.strays, now))
            for uid in list(filter(is_expected, view.unwritten)):
                del view.unwritten[uid]
            edits += map(self._annotate, self._ready(view.unwritten, now))
        # Notices can wait, so they leave most places to the pods that have their turn.
        for notice in islice(self._notices.due(now), max(0, _NOTICES_AT_ONCE - len(self._sent))):
            self._sent[notice] = None
            edits.append(notice)
        return edits

    def done(self, edit: Edit, now: float, *, failed: bool) -> None:
        refusals = self._sent.pop(edit, None)
        if isinstance(edit, Tell):  # The next look at the pod shows whether it has landed.
            return
        if not failed:
            self._failures.pop(edit.uid, None)
        elif self._view.resident(edit.uid):
            _, pause_s = self._failures.get(edit.uid, (now, _RETRY_S))
            self._failures[edit.uid] = now + pause_s, min(2 * pause_s, _LONGEST_RETRY_S)
            if isinstance(edit, Wake) and edit.uid not in self._queue.entries:
                self._view.strays.update([edit.uid] * edit.gated)
            elif isinstance(edit, Wake):
                self._queue.requeued(edit.uid, refusals or {})
                self._queue.due[edit.uid] = now
            else:
                newer = self._view.unwritten.get(edit.uid, {})
                self._view.unwritten[edit.uid] = {**edit.annotations, **newer}

    def unanswered(self) -> list[Edit]:
        return list(self._sent)

    def _ready(self, uids: Iterable[str], now: float) -> list[str]:
        telling = {edit.uid for edit in self._sent if isinstance(edit, Tell)}
        ready = (u for u in uids if u not in telling and self._failures.get(u, (now,))[0] <= now)
        return list(islice(ready, max(0, _AT_ONCE - len(self._sent))))

    def _wake(self, uid: str) -> Wake | None:
        del self._queue.due[uid]
        if (pod := self._view.unbound.get(uid)) is None or is_expected(uid):
            return None
        wake = Wake(uid, pod.key, uid in self._failures, pod.behind_gate, self._nominee(pod))
        self._sent[wake] = pod.refusals
        self._queue.requeued(uid)  # Now, since the pod's next try can overtake the answer.
        return wake

    def _nominee(self, pod: GpuPod) -> str | None:
        """None if the pod's status needs no write."""
        view, entry = self._view, self._queue.entries.get(pod.uid)
        own, node = view.ledger.get(pod.uid), ""
        if own and own.stage is Stage.HELD and (pod.behind_gate or pod.nominated):
            many = self._shortlist.decides(self._queue.evaluation.index.node_count)
            # kube-scheduler counts the nominees of one node only, which would upset a spread.
            plain = needs_no_scores(view, pod, own.node) and not pod.constraints.order_matters
            node = own.node if many and plain else ""
        told = pod.behind_gate and (pod.told or (entry and entry.told))
        return node if told or node != pod.nominated else None

    def _free_stray(self, uid: str) -> Wake:
        self._view.strays.discard(uid)
        wake = Wake(uid, self._view.residents.all[uid].key, uid in self._failures, gated=True)
        self._sent[wake] = None
        return wake

    def _annotate(self, uid: str) -> Annotate:
        edit = Annotate(uid, self._view.residents.all[uid].key, self._view.unwritten.pop(uid))
        self._sent[edit] = None
        return edit
