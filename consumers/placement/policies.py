"""The built-in policies by name, and a user's own."""

from collections.abc import Callable, Sequence
from copy import deepcopy

import numpy as np

from consumers.placement.guarded import Guarded
from consumers.placement.index import Floats, Index, Ints
from consumers.placement.policy import Binpack, Move, Policy, Spread
from consumers.placement.priced.policy import Priced
from consumers.state.pods import Arrival
from pipeline.errors import UsageError
from pipeline.request import PolicyName

PolicyChoice = PolicyName | Policy | Callable[[], Policy]

_POLICIES: dict[str, Callable[[], Policy]] = {
    "priced": Priced,
    "binpack": Binpack,
    "spread": Spread,
}


def make_policy(choice: PolicyChoice) -> Policy:
    """A new one each time, since a plan must not teach the policy of the live scheduler."""
    if isinstance(choice, str) and choice in _POLICIES:
        return _POLICIES[choice]()
    own = choice() if callable(choice) else deepcopy(choice)
    if not isinstance(own, Policy):
        raise UsageError(
            f"{choice!r} is no policy; give {', '.join(_POLICIES)}, or a subclass of gpubus.Policy"
        )
    return Guarded(_Checked(own))


class _Checked:
    """Raises for costs that would break the ranking, so that `Guarded` sees the fault."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.edition = policy.edition

    def card_cost(self, kind: Ints | int, before: Ints | int, after: Ints | int) -> Floats | float:
        return _costs(self._policy.card_cost(kind, before, after), np.shape(after))

    def node_cost(self, move: Move) -> Floats:
        return _costs(self._policy.node_cost(move), move.gaps.shape[1:])

    def study(self, arrivals: Sequence[Arrival], index: Index) -> bool:
        more, self.edition = self._policy.study(arrivals, index), self._policy.edition
        return more


def _costs(given: object, shape: tuple[int, ...]) -> Floats:
    return np.broadcast_to(np.asarray_chkfinite(given, np.float64), shape)
