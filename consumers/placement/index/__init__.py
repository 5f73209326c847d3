"""A fast copy of `fit`, for many nodes at once."""

from consumers.placement.index.arrays import (
    NO_ROW,
    SPOILT,
    Cards,
    Flags,
    Floats,
    Index,
    Ints,
    Kind,
    Kinds,
    Nodes,
)

__all__ = [
    "NO_ROW",
    "SPOILT",
    "Cards",
    "Flags",
    "Floats",
    "Index",
    "Ints",
    "Kind",
    "Kinds",
    "Nodes",
]
