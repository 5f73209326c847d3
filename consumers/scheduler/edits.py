"""The pods that are to be woken or annotated, a few at a time, with failed edits tried again."""

from collections.abc import Iterable
from itertools import islice

from consumers.scheduler.actions import Annotate, Wake
from consumers.scheduler.gates import obstacle
from consumers.scheduler.queue import Queue
from consumers.state.view import View

_AT_ONCE = 16
_RETRY_S, _LONGEST_RETRY_S = 1.0, 30.0

Edit = Wake | Annotate


class Edits:
    def __init__(self, view: View, queue: Queue) -> None:
        self._view = view
        self._queue = queue
        self._sent: dict[Edit, dict[str, int] | None] = {}
        """Those without an answer yet, each with the refusals that its pod had."""
        self._failures: dict[str, tuple[float, float]] = {}
        """By UID: when to try again, and the pause after that."""

    def take(self, now: float) -> list[Edit]:
        view, queue = self._view, self._queue
        for uid in queue.in_passing:
            if uid in view.unbound and obstacle(view, view.unbound[uid]) is None:
                queue.due.setdefault(uid, now)
        if not (queue.due or view.unwritten):
            return []
        for uid in queue.due.keys() - view.unbound.keys():
            del queue.due[uid]
        self._failures = {uid: each for uid, each in self._failures.items() if view.resident(uid)}
        woken = self._ready((uid for uid, at in queue.due.items() if at <= now), now)
        edits: list[Edit] = [self._wake(uid) for uid in woken]
        return edits + [self._annotate(uid) for uid in self._ready(view.unwritten, now)]

    def done(self, edit: Edit, now: float, *, failed: bool) -> None:
        refusals = self._sent.pop(edit, None)
        if not failed:
            self._failures.pop(edit.uid, None)
        elif self._view.resident(edit.uid):
            _, pause_s = self._failures.get(edit.uid, (now, _RETRY_S))
            self._failures[edit.uid] = now + pause_s, min(2 * pause_s, _LONGEST_RETRY_S)
            if isinstance(edit, Wake):
                self._queue.requeued(edit.uid, refusals or {})
                self._queue.due[edit.uid] = now
            else:
                newer = self._view.unwritten.get(edit.uid, {})
                self._view.unwritten[edit.uid] = {**edit.annotations, **newer}

    def unanswered(self) -> list[Edit]:
        return list(self._sent)

    def _ready(self, uids: Iterable[str], now: float) -> list[str]:
        ready = (uid for uid in uids if self._failures.get(uid, (now,))[0] <= now)
        return list(islice(ready, max(0, _AT_ONCE - len(self._sent))))

    def _wake(self, uid: str) -> Wake:
        pod = self._view.unbound[uid]
        del self._queue.due[uid]
        self._sent[wake := Wake(uid, pod.key, uid in self._failures)] = pod.refusals
        self._queue.requeued(uid)  # Now, since the pod's next try can overtake the answer.
        return wake

    def _annotate(self, uid: str) -> Annotate:
        edit = Annotate(uid, self._view.residents.all[uid].key, self._view.unwritten.pop(uid))
        self._sent[edit] = None
        return edit
