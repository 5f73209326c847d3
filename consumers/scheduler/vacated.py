"""Keeps the cards of a gang that a fault or a drain has evicted, until it is back in the queue.

Many operators make the new pods only once the old ones have gone. Those cards would go to a later
job in the moment between, and the gang's age would count for nothing.
"""

import sys
from collections.abc import Container

from msgspec.structs import replace

from consumers.state.ledger import Stage
from consumers.state.replacements import ExpectedReplacement, stand_in_for
from consumers.state.view import View

BACK_WITHIN_S = 10.0
"""After the grace period of its pods."""
_LONGEST_GRACE_S = 50


class Vacated:
    def __init__(self, view: View) -> None:
        self._view = view
        self._held: dict[str, list[str]] = {}
        """By gang, the UIDs of the stand-ins."""

    def follow(self, waiting: Container[str], now: float) -> None:
        """`waiting` has the names of the jobs in the queue. Call it before room is given out."""
        view = self._view
        for pod, charge in view.vacated.take(sys.maxsize):
            assert pod.gang is not None
            # Its controller is not given, so that no single pod takes this room over.
            stand_in = replace(stand_in_for(pod), controller="", terminating=False)
            until = now + min(pod.grace_s, _LONGEST_GRACE_S) + BACK_WITHIN_S
            claimed = any(charge.uid in each.victims for each in view.ledger.on(charge.node))
            if not claimed and pod.gang.gang not in waiting:
                room = replace(
                    charge, uid=stand_in.uid, pod=stand_in.key, stage=Stage.HELD, running=False
                )
                view.expect_replacement(ExpectedReplacement(stand_in, "moved", until), room)
                self._held.setdefault(pod.gang.gang, []).append(stand_in.uid)
        for name, uids in list(self._held.items()):
            if name in waiting or not any(map(view.replacements.expected.get, uids)):
                for uid in self._held.pop(name):
                    view.forget_replacement(uid)
