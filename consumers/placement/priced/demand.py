"""The mix as arrays: what each shape of pod would take of each kind of card."""

from collections.abc import Generator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from consumers.placement.index import Flags, Floats, Ints, Kind
from consumers.placement.index.verdicts import kind_obstacle
from consumers.placement.priced.mix import Shape
from pipeline.request import ALL, Ask, GpuRequest

T = TypeVar("T")
Sliced = Generator[None, None, T]
"""Work that pauses after each short slice, and returns its result at the end."""

_LEAST_MEAN_FOOTPRINT = 0.1
_SHAPES_A_SLICE, _PAIRS_A_SLICE = 512, 128


class Demand(NamedTuple):
    """Indexed by shape, then by kind of card."""

    frequency: Floats
    cpu_milli: Floats
    memory_mib: Floats
    allowed: Flags
    footprint: Floats
    """The cards that a pod uses up when it is packed with its like. 0 without GPUs."""
    whole_cards: Ints
    shares: Floats
    """By kind, then percent: how many such shares the mean pod asks for."""

    @property
    def mean_footprint(self) -> float:
        each = self.footprint.sum(axis=1) / np.maximum(self.allowed.sum(axis=1), 1)
        return max(_LEAST_MEAN_FOOTPRINT, float((self.frequency * each).sum()))


def share_of(ask: Ask, usable_mib: int) -> int:
    """In percent. Shares and gaps both round down, so whatever really fits also fits here."""
    memory = ask.memory_percent
    if ask.memory_mib is not None:
        memory = ask.memory_mib * ALL // max(usable_mib, 1)
    return min(ALL, max(1, memory, ask.cores))


def tabulate(counts: Mapping[Shape, int], kinds: Sequence[Kind]) -> Sliced[Demand]:
    requests: dict[GpuRequest | None, int] = {}
    shapes = []
    for (request, host), count in counts.items():
        number = requests.setdefault(request, len(requests))
        shapes.append((number, count, host.cpu_milli, host.memory_mib))
        if not len(shapes) % _SHAPES_A_SLICE:
            yield
    numbers, weights, cpu, memory = np.array(shapes, np.float64).T
    of_shape, frequency = numbers.astype(np.int64), weights / weights.sum()
    popularity = np.bincount(of_shape, frequency).tolist()
    footprint = np.zeros((len(requests), len(kinds)))
    whole_cards = np.zeros(footprint.shape, np.int64)
    shares = np.zeros((len(kinds), ALL + 1))
    pairs = 0
    for request, number in requests.items():
        for position, kind in enumerate(kinds if request else ()):
            assert request is not None
            allowed = position > 0 and _suits(kind, request)
            for share, count in _lasting_shares(request, kind):
                shares[position, share] += popularity[number] * count
                if allowed:
                    footprint[number, position] += count / (ALL // share)
                    whole_cards[number, position] += count * (share == ALL)
            pairs += len(request.asks)
            if pairs >= _PAIRS_A_SLICE:
                pairs = 0
                yield
    footprint = footprint[of_shape]
    # A pod that wants GPUs of which the cluster has none says nothing about its future.
    plain = of_shape == requests.get(None, -1)
    frequency *= plain | footprint.any(axis=1)
    return Demand(frequency, cpu, memory, footprint > 0, footprint, whole_cards[of_shape], shares)


def _suits(kind: Kind, request: GpuRequest) -> bool:
    return not any(kind_obstacle(kind, ask, request.cards) for ask in request.asks)


def _lasting_shares(request: GpuRequest, kind: Kind) -> list[tuple[int, int]]:
    """Of the containers that run to the end. Init containers mostly reuse their cards."""
    last = max(ask.span.last for ask in request.asks)
    return [
        (share_of(ask, kind.usable_mib), ask.count) for ask in request.asks if ask.span.last == last
    ]


def pressure(demand: Demand, supply: Floats) -> Floats:
    """By shape and kind: its frequency, raised by how little of the free supply it can use."""
    usable = 1 + (demand.allowed * supply).sum(axis=1)
    weights: Floats = demand.allowed * (demand.frequency * (1 + supply.sum()) / usable)[:, None]
    return weights


def surcharge(demand: Demand, weights: Floats) -> Floats:
    """By kind, from 0 to 1: the part of it that pods which cannot go everywhere will want."""
    choosy = ~demand.allowed[:, 1:].all(axis=1)
    wanted: Floats = (weights * demand.footprint)[choosy].sum(axis=0)
    return np.minimum(1, wanted / demand.mean_footprint)
