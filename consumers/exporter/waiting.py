"""One reason for each waiting pod, out of a fixed set."""

import re
from functools import lru_cache

from consumers.state.pods import GpuPod
from consumers.state.refusals import Refusal

_INVALID, _HOST, _OTHER = "invalid_request", "host", "other"
REASONS = (*(refusal.name.lower() for refusal in Refusal), _INVALID, _HOST, _OTHER)

_ALL = list(Refusal)
_SERVICE = _ALL[: _ALL.index(Refusal.NO_AGENT)]
_BUSY = _ALL[_ALL.index(Refusal.CORDONED) : _ALL.index(Refusal.WHOLE_ONLY)]
_OUT = [Refusal.AGENT_SILENT, Refusal.NOT_READY, Refusal.NO_PLUGIN, Refusal.UNBOOKED_POD]
_OUT += [Refusal.AGENT_STOPPING, Refusal.NO_HANDOVER]
_UNSUITABLE = _ALL[_ALL.index(Refusal.TOO_FEW) : _ALL.index(Refusal.CORDONED)]
# Nodes give different reasons. A temporary one says more than a permanent one. Every node
# without GPUs gives one of those that come last.
_MOST_TELLING_FIRST = [*_SERVICE, *_BUSY[::-1], Refusal.KUBELET_PICKS, *_OUT]
_THEN = list(dict.fromkeys([*_UNSUITABLE[::-1], Refusal.WHOLE_ONLY, *_ALL]))
_SHORT_OF_HOST = re.compile(r"Insufficient (?!nvidia\.com/gpu\b)|Too many pods")


def reason_for(pod: GpuPod) -> str:
    """The pod's reason. It prefers the scheduler's message, which a standby sees too."""
    if pod.problem:
        return _INVALID
    return _reason_in(pod.message or "; ".join(pod.refusals or ()))


@lru_cache(maxsize=4096)
def _reason_in(text: str) -> str:
    for refusal in _MOST_TELLING_FIRST:
        if refusal in text:
            return refusal.name.lower()
    if _SHORT_OF_HOST.search(text):
        return _HOST
    return next((refusal.name.lower() for refusal in _THEN if refusal in text), _OTHER)
