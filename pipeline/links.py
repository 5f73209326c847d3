"""How two cards of a node are joined, by what each of them reports."""

from collections.abc import Sequence
from typing import TypeVar

from pipeline.events import Links

_T = TypeVar("_T")

PCIE_NAMES = {0: "BOARD", 10: "PIX", 20: "PXB", 30: "PHB", 40: "NODE", 50: "SYS"}
"""NVML's distances, named as in `nvidia-smi topo -m`."""

End = tuple[int, Links | None]
"""A card's index and its links."""


def nvlinks_between(one: End, other: End) -> int:
    """Direct and through switches. If the two cards disagree, the lower count holds."""
    (i, ours), (j, theirs) = one, other
    if ours is None or theirs is None:
        return 0
    direct = min(_at(ours.nvlinks, j) or 0, _at(theirs.nvlinks, i) or 0)
    return direct + min(ours.switch_links, theirs.switch_links)


def pcie_between(one: End, other: End) -> int | None:
    """The longer of the distances that the two give, or None unless both give one."""
    (i, ours), (j, theirs) = one, other
    if ours is None or theirs is None:
        return None
    there, back = _at(ours.pcie, j), _at(theirs.pcie, i)
    return None if there is None or back is None else max(there, back)


def link_name(one: End, other: End) -> str | None:
    """Such as `NV2` or `SYS`, or None if it is not known."""
    if count := nvlinks_between(one, other):
        return f"NV{count}"
    distance = pcie_between(one, other)
    return None if distance is None else PCIE_NAMES.get(distance)


def _at(by_index: Sequence[_T], index: int) -> _T | None:
    return by_index[index] if index < len(by_index) else None
