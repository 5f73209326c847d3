"""The mix of requests, learnt from the pods that came last."""

from collections import Counter, deque
from collections.abc import Iterable, Sequence

from consumers.state.pods import Arrival
from pipeline.host import Host
from pipeline.request import GpuRequest

Shape = tuple[GpuRequest | None, Host]

WINDOW = 4096


def sampled(arrivals: Sequence[Arrival]) -> list[Arrival]:
    """After a restart the pods come sorted by name, so their tail would be one team's."""
    ours = [arrival for arrival in arrivals if arrival.ours]
    kept = min(len(ours), WINDOW)
    return [ours[step * len(ours) // kept] for step in range(kept)]


def sizable(arrivals: Iterable[Arrival]) -> list[Arrival]:
    """Those that a policy should learn from: a MIG profile competes for no plain card."""
    return [each for each in arrivals if not (each.request and each.request.names_profile)]


class Mix:
    """A window both follows a drifting mix and bounds memory, however many shapes there are."""

    def __init__(self) -> None:
        self._window: deque[Shape] = deque()
        self.counts: Counter[Shape] = Counter()
        self.seen = 0
        self.cards_seen = 0
        """The cards that those pods wanted all or part of. One without GPUs counts as one."""
        self.names_models = False
        self.has_sizes = False
        """Some pod has asked for memory in MiB."""

    def learn(self, arrivals: Sequence[Arrival]) -> None:
        self.seen += sum(arrival.ours for arrival in arrivals)
        for arrival in sampled(arrivals):
            shape = (arrival.request, arrival.host)
            self.cards_seen += arrival.request.peak_count if arrival.request else 1
            if request := arrival.request:
                self.names_models |= bool(request.cards.models or request.cards.model_parts)
                self.has_sizes |= any(ask.memory_mib for ask in request.asks)
            self._window.append(shape)
            self.counts[shape] += 1
            if len(self._window) > WINDOW:
                oldest = self._window.popleft()
                self.counts[oldest] -= 1
                if not self.counts[oldest]:
                    del self.counts[oldest]
