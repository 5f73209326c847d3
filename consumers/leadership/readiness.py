"""Whether the Service should send a server calls. The webhook needs no bus, and fails closed."""

import time
from collections.abc import Callable

from consumers.state.view import View

SILENCE_S = 5.0
"""A bus that gives nothing for so long is taken to be down."""


def reads_bus(view: View) -> bool:
    return view.ready and view.agents.blind_for < SILENCE_S


class WebhookReadiness:
    """A server without a view takes calls only if the bus is down for the leader too.

    So a rolling update waits for each new server's view, and halts at one that cannot log in.
    """

    def __init__(self, view: View, leader_reads_bus: Callable[[], bool]) -> None:
        self._view = view
        self._leader_reads_bus = leader_reads_bus
        self._started_at = time.monotonic()
        self._ready = False

    def __call__(self) -> bool:
        view = self._view
        lacks_only_the_bus = not view.agents.replayed and len(view.waiting_for) == 1
        # It stays ready through the replay that follows an outage, as every server has one then.
        self._ready = view.ready or (
            lacks_only_the_bus and not self._leader_reads_bus() and (self._ready or self._silent())
        )
        return self._ready

    def _silent(self) -> bool:
        heard = (reports.heard_at for reports in self._view.agents.reports.values())
        return time.monotonic() - max(heard, default=self._started_at) >= SILENCE_S
