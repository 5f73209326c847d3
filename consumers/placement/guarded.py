"""A policy only ranks fits, so a fault in one must stop no pod."""

import logging
from collections.abc import Sequence

from consumers.placement.index import Floats, Index, Ints
from consumers.placement.policy import Binpack, Move, Policy
from consumers.state.pods import Arrival

log = logging.getLogger(__name__)

_STAND_IN = Binpack()


class Guarded:
    """Binpack answers for each call that fails."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._failed: set[tuple[str, type]] = set()
        self.edition = policy.edition

    def card_cost(self, kind: Ints | int, before: Ints | int, after: Ints | int) -> Floats | float:
        try:
            return self._policy.card_cost(kind, before, after)
        except Exception as error:  # noqa: BLE001
            self._report("card_cost", error)
            return _STAND_IN.card_cost(kind, before, after)

    def node_cost(self, move: Move) -> Floats:
        try:
            return self._policy.node_cost(move)
        except Exception as error:  # noqa: BLE001
            self._report("node_cost", error)
            return _STAND_IN.node_cost(move)

    def study(self, arrivals: Sequence[Arrival], index: Index) -> bool:
        try:
            return self._policy.study(arrivals, index)
        except Exception as error:  # noqa: BLE001
            self._report("study", error)
            return False
        finally:
            self.edition = self._policy.edition

    def _report(self, method: str, error: Exception) -> None:
        if (method, type(error)) not in self._failed:
            self._failed.add((method, type(error)))
            log.error("the policy's %s failed; binpack stands in", method, exc_info=error)
