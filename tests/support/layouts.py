"""MIG layouts by enumeration."""

from collections.abc import Iterator

from pipeline.mig import MigSlot, MigTable, open_starts


def full_layouts(table: MigTable) -> Iterator[frozenset[MigSlot]]:
    """Every valid layout to which no instance can be added."""

    def grow(slots: frozenset[MigSlot], least: int) -> Iterator[frozenset[MigSlot]]:
        options = [MigSlot(p.name, start) for p in table for start in open_starts(table, slots, p)]
        if not options:
            yield slots
        for option in options:
            if option.start >= least:  # Left to right, so that each layout is built once.
                yield from grow(slots | {option}, option.start)

    return grow(frozenset(), 0)
