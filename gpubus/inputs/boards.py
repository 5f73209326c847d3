"""How the cards of a node file are joined: as written, or else as is usual for their model."""

from collections.abc import Sequence
from itertools import combinations
from typing import TYPE_CHECKING

from gpubus.inputs.models import CUBE_MESH, known_size
from pipeline.errors import UsageError
from pipeline.events import Links

if TYPE_CHECKING:
    from gpubus.inputs.nodes import GpuSpec

_MOST_LINKS = 36
"""As many as NVML can tell of one card."""
_PIX, _PHB, _NODE, _SYS = 10, 30, 40, 50
_MESH = {
    1: ((0, 1), (0, 2), (1, 3), (2, 6), (3, 7), (4, 5), (4, 6), (5, 7)),
    2: ((0, 3), (0, 4), (1, 2), (1, 5), (2, 3), (4, 7), (5, 6), (6, 7)),
}
"""The pairs of a DGX-1 with V100s, by their number of NVLinks."""

_Pairs = dict[tuple[int, int], int]


def links_of(gpus: Sequence["GpuSpec"]) -> list[Links | None]:
    """For each card. Raises UsageError if the links that are written cannot be."""
    if any(gpu.numa is not None or gpu.nvlinks is not None for gpu in gpus):
        return _as_written(gpus)
    count, boards = len(gpus), {m.board if (m := known_size(gpu.model)) else None for gpu in gpus}
    if len(boards) != 1 or (board := boards.pop()) is None:
        return [None] * count
    if board == CUBE_MESH and count <= 8:
        pairs = {pair: links for links, each in _MESH.items() for pair in each}
        return _joined([index // 4 for index in range(count)], pairs, 0, paired=True)
    numa = [index * 2 // count if count > 2 else 0 for index in range(count)]
    return _joined(numa, {}, max(0, board) if count > 1 else 0)


def _as_written(gpus: Sequence["GpuSpec"]) -> list[Links | None]:
    pairs: _Pairs = {}
    for index, gpu in enumerate(gpus):
        for peer, links in (gpu.nvlinks or {}).items():
            if peer == index or peer >= len(gpus):
                raise UsageError(
                    f"gpus[{index}]: nvlinks names card {peer}; name another card of the node, "
                    f"counting from 0 to {len(gpus) - 1}"
                )
            if (other := pairs.setdefault((min(index, peer), max(index, peer)), links)) != links:
                raise UsageError(
                    f"gpus[{index}]: nvlinks has {links} to card {peer}, which has {other} back; "
                    "write the link on one side only"
                )
    # What every pair has in common is what switches would give.
    every = (pairs.get(pair, 0) for pair in combinations(range(len(gpus)), 2))
    switched = min(every, default=0)
    direct = {pair: links - switched for pair, links in pairs.items()}
    joined = _joined([gpu.numa for gpu in gpus], direct, switched)
    for index, card in enumerate(joined):
        if card and (total := switched + sum(card.nvlinks)) > _MOST_LINKS:
            raise UsageError(
                f"gpus[{index}]: its nvlinks come to {total}, and a card has at most "
                f"{_MOST_LINKS}; write fewer, or for NVSwitches the same number for every pair"
            )
    return joined


def _joined(
    numa: Sequence[int | None], pairs: _Pairs, switched: int, *, paired: bool = False
) -> list[Links | None]:
    """`paired` cards share a PCIe switch with their neighbour, and a host bridge with the rest."""

    def distance(one: int, other: int) -> int | None:
        if one == other or numa[one] is None or numa[other] is None:
            return None
        if numa[one] != numa[other]:
            return _SYS
        return (_PIX if one // 2 == other // 2 else _PHB) if paired else _NODE

    cards: list[Links | None] = []
    for index, node in enumerate(numa):
        peers = range(len(numa))
        nvlinks = tuple(pairs.get((min(index, peer), max(index, peer)), 0) for peer in peers)
        pcie = tuple(distance(index, peer) for peer in peers)
        links = Links(
            numa=node,
            switch_links=switched,
            nvlinks=nvlinks if any(nvlinks) else (),
            pcie=pcie if any(pcie) else (),
        )
        cards.append(None if links == Links() else links)
    return cards
