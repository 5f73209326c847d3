"""The room that a job is owed, from the choice of its victims until its turn."""

from math import inf
from typing import NamedTuple

from msgspec.structs import replace

from consumers.scheduler.eviction.search import Choice
from consumers.scheduler.lines import Job
from consumers.scheduler.queue import Queue
from consumers.state.ledger import Charge, Reason, Stage
from consumers.state.pods import charge_for
from consumers.state.residents import Resident
from consumers.state.view import View
from pipeline.assignment import CLAIM_ANNOTATION

_STALLED_S = 30.0
_PASSED_OVER_S = 300.0
_MANY, _SELDOM_S = 64, 0.5
"""More claims than this are not gone through again at the end of each victim."""


def claim(view: View, job: Job, choice: Choice) -> None:
    """Charge the room to the job, on top of its victims. Lesser promises give way."""
    for charge in choice.leaving:
        if charge.stage.tentative:
            view.release(charge.uid, charge.stage)
    victims = tuple(c.uid for c in (*choice.victims, *choice.leaving) if not c.stage.tentative)
    charges = [replace(charge_for(*p, Stage.CLAIMED), victims=victims) for p in choice.placed]
    view.reserve(job.name, charges, Reason.PREEMPTION)
    for pod in job.pods:
        view.unwritten.get(pod.uid, {}).pop(CLAIM_ANNOTATION, None)


def claim_of(view: View, uid: str) -> Charge | None:
    charge = view.ledger.get(uid)
    return charge if charge and charge.stage is Stage.CLAIMED else None


def remaining_victims(view: View, own: Charge) -> dict[str, Resident]:
    return {uid: pod for uid in own.victims if (pod := view.resident(uid))}


class _Progress(NamedTuple):
    victims: tuple[str, ...]
    running: bool
    """Some have yet to be evicted. If not, all have gone."""
    since: float


class ClaimWatch:
    """Ends the claims on which nothing moves."""

    def __init__(self, view: View, queue: Queue) -> None:
        self._view = view
        self._queue = queue
        self._progress: dict[str, _Progress] = {}
        self._followed_at = -inf

    def follow(self, now: float) -> list[str]:
        """Returns the names of the jobs that have lost their claims."""
        view, before, ended = self._view, self._progress, []
        if len(view.ledger.claims) > _MANY and now < self._followed_at + _SELDOM_S:
            return []
        self._progress, self._followed_at = {}, now
        for reservation in {
            view.ledger.reservations[uid]: None for uid in sorted(view.ledger.claims)
        }:
            charges = [view.ledger.tentative[uid] for uid in sorted(reservation.uids)]
            victims = remaining_victims(view, charges[0])
            running = [uid for uid, pod in victims.items() if not pod.terminating]
            lost = not view.stopping.stuck.isdisjoint(victims)
            if running or not victims:
                fresh = _Progress(charges[0].victims, bool(running), now)
                known = before.get(reservation.owner, fresh)
                known = self._progress[reservation.owner] = (
                    known if known[:2] == fresh[:2] else fresh
                )
                if now - known.since > _STALLED_S:
                    lost = True
                    for uid in running:
                        view.stopping.pass_over(uid, now + _PASSED_OVER_S)
                    for charge in () if running else charges:
                        self._queue.let_down(charge.uid, charge.node)
            if lost or any(view.node(charge.node).refusal for charge in charges):
                view.release(charges[0].uid, Stage.CLAIMED)
                for charge in charges:
                    view.unwritten.setdefault(charge.uid, {})[CLAIM_ANNOTATION] = None
                ended.append(reservation.owner)
        return ended
