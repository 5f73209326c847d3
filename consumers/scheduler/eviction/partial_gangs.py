"""Evicts what is left of a gang whose start, or whose eviction, was cut short."""

from collections.abc import Iterator

from consumers.scheduler.actions import Evict
from consumers.scheduler.eviction.victims import Victims
from consumers.scheduler.queue import Queue
from consumers.state.view import View
from pipeline.evictions import Cause
from pipeline.gangs import EVICTION_ANNOTATION

ROLL_BACK_S = 60.0
"""A gang that is partial for so long is evicted."""
_AGAIN_S = 5.0


class PartialGangs:
    def __init__(self, view: View, queue: Queue) -> None:
        self._view = view
        self._queue = queue
        self._roll_back_at: dict[str, float] = {}
        self._finish_at: dict[str, float] = {}

    def evictions(self, now: float) -> list[Evict]:
        gangs = self._view.gangs
        marked = gangs.evictions.keys() - gangs.being_evicted
        partial = self._queue.partial.difference(gangs.being_evicted)
        self._roll_back_at = {
            name: self._roll_back_at.get(name, now + ROLL_BACK_S) for name in self._queue.partial
        }
        self._finish_at = {name: self._finish_at.get(name, now + _AGAIN_S) for name in marked}
        return [
            *(self._roll_back(name) for name in _due(self._roll_back_at, now) if name in partial),
            *(each for name in _due(self._finish_at, now) for each in self._finish(name)),
        ]

    def _roll_back(self, name: str) -> Evict:
        gangs = self._view.gangs
        gang = gangs.get(name)
        text = (
            f"Evicted because the gang {name} still lacked {len(gang.unfinished)} of its "
            f"members {ROLL_BACK_S:g} s after the first was bound"
        )
        # The member that carries the plan goes last, or a failure would hide what is left.
        victims = Victims(self._view, heads_stay=True).whole(
            sorted(
                (u for u in gang.bound if u in self._view.pods),
                key=lambda u: bool(gang.members[u].plan),
            )
        )
        return Evict(
            victims, Cause.ROLL_BACK, text, needed=lambda: bool(gangs.get(name).unfinished)
        )

    def _finish(self, name: str) -> Iterator[Evict]:
        """Go on with an eviction that has begun, and unmark one that never did."""
        view, marks = self._view, self._view.gangs.evictions[name]
        if rest := view.gangs.unevicted(name):
            mark = next(iter(marks.values()))
            cause = next((each for each in Cause if each == mark.event), Cause.ROLL_BACK)
            yield Evict(rest, cause, mark.text[:1000])
            return
        for uid in list(marks):
            view.gangs.note_eviction(name, uid, None)
            if (pod := view.resident(uid)) and not pod.terminating:
                view.unwritten.setdefault(uid, {})[EVICTION_ANNOTATION] = None


def _due(times: dict[str, float], now: float) -> list[str]:
    """Each is due again a little later."""
    due = sorted(name for name, at in times.items() if at <= now)
    times.update(dict.fromkeys(due, now + _AGAIN_S))
    return due
