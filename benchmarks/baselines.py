"""BestFit and FGD as Weng et al. define them ("Beware of Fragmentation", USENIX ATC 2023).

They share no code with gpubus's placement, and know only what the openb trace can say.
"""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from consumers.placement.index import Flags, Floats, Ints
from gpubus.inputs.nodes import NodeSpec
from gpubus.inputs.pods import ListedPod
from gpubus.replay.cluster import Placement
from pipeline.host import host_need, read_host
from pipeline.manifests import read_request

_WHOLE = 1000
_TYPICAL_PODS = 0.95


class Shape(NamedTuple):
    cpu_milli: int
    memory_mib: int
    cards: int
    milli: int
    models: tuple[str, ...]


def shape_of(listed: ListedPod) -> Shape:
    host, request = host_need(listed.pod), read_request(listed.pod)
    count, milli = (request.asks[0].count, request.asks[0].cores * 10) if request else (0, 0)
    return Shape(host.cpu_milli, math.ceil(host.memory_mib), count, milli, listed.models)


class Baseline:
    """The highest score wins, and the earlier node among equals."""

    def __init__(self, nodes: Sequence[NodeSpec]) -> None:
        hosts = [read_host({"cpu": node.cpu, "memory": node.memory}) for node in nodes]
        self._names = [node.name for node in nodes]
        self._positions = {name: at for at, name in enumerate(self._names)}
        self._models = np.array([node.gpus[0].model.lower() if node.gpus else "" for node in nodes])
        self._cpu: Ints = np.array([host.cpu_milli for host in hosts])
        self._memory: Ints = np.array([host.memory_mib for host in hosts])
        counts = np.array([len(node.gpus) for node in nodes])
        self._free: Ints = _WHOLE * (np.arange(counts.max()) < counts[:, None])
        self._stamps = np.zeros(len(nodes), np.int64)
        self._scored: dict[Shape, tuple[Ints, Ints, Ints]] = {}
        self._running: dict[str, tuple[int, Shape]] = {}
        self._count = 0

    def place(self, listed: ListedPod) -> Placement:
        shape = shape_of(listed)
        self._count += 1
        uid = str(self._count)
        scores, cards = self._scores(shape)
        node = int(scores.argmax())
        if scores[node] < 0:
            return Placement(uid)
        taken = [int(cards[node])]
        if shape.cards != 1:
            taken = np.flatnonzero(self._free[node] >= shape.milli)[: shape.cards].tolist()
        self._running[uid] = node, shape
        self._charge(node, shape, taken, 1)
        return Placement(uid, self._names[node], tuple(taken), shape.cards * shape.milli / _WHOLE)

    def remove(self, placement: Placement) -> None:
        self._charge(*self._running.pop(placement.uid), list(placement.cards), -1)

    def has_room(self, node: str, shapes: Collection[Shape]) -> list[Shape]:
        """Those that fit this node."""
        at = self._positions[node]
        free, model = sorted(self._free[at].tolist(), reverse=True), str(self._models[at])
        cpu, memory = int(self._cpu[at]), int(self._memory[at])
        return [
            shape
            for shape in shapes
            if shape.cpu_milli <= cpu
            and shape.memory_mib <= memory
            and (not shape.cards or [*free[shape.cards - 1 :], 0][0] >= shape.milli)
            and (not shape.models or model in shape.models)
        ]

    def _charge(self, node: int, shape: Shape, cards: list[int], sign: int) -> None:
        self._cpu[node] -= sign * shape.cpu_milli
        self._memory[node] -= sign * shape.memory_mib
        self._free[node, cards] -= sign * shape.milli
        self._stamps[node] += 1

    def _scores(self, shape: Shape) -> tuple[Ints, Ints]:
        """Each node's score, or -1, and its best card. Only nodes that changed are scored again."""
        if shape not in self._scored:
            unknown = np.full_like(self._stamps, -1)
            self._scored[shape] = unknown, unknown.copy(), unknown.copy()
        stamps, scores, cards = self._scored[shape]
        rows = np.flatnonzero(stamps != self._stamps)
        stamps[rows], scores[rows] = self._stamps[rows], -1
        rows = rows[
            (self._cpu[rows] >= shape.cpu_milli)
            & (self._memory[rows] >= shape.memory_mib)
            & ((self._free[rows] >= shape.milli).sum(axis=1) >= shape.cards)
            & _allows(shape, self._models[rows])
        ]
        if len(rows):
            scores[rows], cards[rows] = self._score(shape, rows)
        return scores, cards

    def _score(self, shape: Shape, rows: Ints) -> tuple[Floats, Ints]:
        raise NotImplementedError


def _allows(shape: Shape, models: np.ndarray) -> Flags:
    return np.isin(models, shape.models) if shape.models else np.ones(len(models), np.bool_)


class BestFit(Baseline):
    """The node with the least CPU and GPU left, and on it the tightest card."""

    def _score(self, shape: Shape, rows: Ints) -> tuple[Floats, Ints]:
        free = self._free[rows]
        cpu_left = self._cpu[rows] - shape.cpu_milli
        gpu_left = free.sum(axis=1) - shape.cards * shape.milli
        scores = np.floor(100 * (1 - cpu_left / 256_000 - gpu_left / 16_000))
        return np.maximum(scores, 0), np.where(free >= shape.milli, free, 2 * _WHOLE).argmin(axis=1)


class Fgd(Baseline):
    """Fragmentation gradient descent. It is told the mix of the whole pod list beforehand."""

    def __init__(self, nodes: Sequence[NodeSpec], pods: Sequence[ListedPod]) -> None:
        super().__init__(nodes)
        typical: dict[Shape, int] = {}
        for shape, count in Counter(shape_of(p)._replace(memory_mib=0) for p in pods).most_common():
            if sum(typical.values()) < _TYPICAL_PODS * len(pods):
                typical[shape] = count
        self._weights = np.array(list(typical.values())) / sum(typical.values())
        self._cpus, _, self._counts, millis = np.array([shape[:4] for shape in typical]).T
        # By a card's free thousandths, then shape: whether the shape fits, and what it can use.
        free = np.arange(_WHOLE + 1, dtype=np.int32)[:, None]
        self._card = np.stack([free >= millis, free * (free >= millis)], axis=1)
        self._welcome = np.array([_allows(s, self._models) & (s.cards > 0) for s in typical]).T

    def _score(self, shape: Shape, rows: Ints) -> tuple[Floats, Ints]:
        free = self._free[rows]
        fitting = free >= shape.milli
        if shape.cards == 1 and shape.milli < _WHOLE:
            fitting[:, 1:] &= free[:, 1:] != free[:, :-1]  # It would tie with its neighbour.
            tried, cards = np.nonzero(fitting)
            taken = np.arange(free.shape[1]) == cards[:, None]
        else:
            tried, cards = np.arange(len(rows)), fitting.argmax(axis=1)
            taken = fitting & (fitting.cumsum(axis=1) <= shape.cards)
        before = self._fragmentation(rows, free, 0)[tried]
        after = self._fragmentation(rows[tried], free[tried] - shape.milli * taken, shape.cpu_milli)
        scores = np.full(free.shape, -1.0)
        scores[tried, cards] = np.floor(100 / (1 + np.exp((after - before) / _WHOLE)))
        return scores.max(axis=1), scores.argmax(axis=1)

    def _fragmentation(self, rows: Ints, free: Ints, cpu_taken: int) -> Floats:
        """The free thousandths of a GPU that the typical pod could not use."""
        roomy, usable = self._card.take(free.T, axis=0).sum(axis=0, dtype=np.int32).swapaxes(0, 1)
        runs = (
            self._welcome[rows]
            & (self._cpu[rows, None] - cpu_taken >= self._cpus)
            & (roomy >= self._counts)
        )
        unusable: Floats = ((free.sum(axis=1)[:, None] - usable * runs) * self._weights).sum(axis=1)
        return unusable
