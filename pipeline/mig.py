"""MIG shapes and positions.

An instance is a run of memory slices from a legal start. A layout is valid when no two runs
overlap and no profile has more instances than it allows.
"""

from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import Annotated

from msgspec import Meta, Struct

MAX_SLICES = 16

ProfileName = Annotated[str, Meta(min_length=1, max_length=63)]
Start = Annotated[int, Meta(ge=0, lt=MAX_SLICES)]
_Slices = Annotated[int, Meta(ge=1, le=MAX_SLICES)]


class MigProfile(Struct, frozen=True, kw_only=True, cache_hash=True):
    """A row of a card's own table. A name does not fix a shape: it differs between models."""

    name: ProfileName
    """Such as `1g.10gb` or `1g.10gb+me`."""
    memory_mib: Annotated[int, Meta(ge=1, le=2**53)]
    compute_slices: _Slices
    memory_slices: _Slices
    starts: Annotated[tuple[Start, ...], Meta(max_length=MAX_SLICES)]
    max_instances: _Slices

    @property
    def plain(self) -> bool:
        """False for a variant, such as `+me`, that differs only in its media engines."""
        return self.name.endswith("gb")

    def mask(self, start: int) -> int:
        """The memory slices of an instance at this start, as bits."""
        return ((1 << self.memory_slices) - 1) << start


class MigSlot(Struct, frozen=True, order=True, gc=False):
    """The shape and position of an instance, whether or not it exists yet."""

    profile: ProfileName
    start: Start


class MigInstance(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """An instance that exists on a card."""

    profile: ProfileName
    start: Start
    uuid: str | None = None
    """Of its MIG device; absent while it has no compute instance."""
    in_use: bool = False
    """A process runs on it."""

    @property
    def slot(self) -> MigSlot:
        return MigSlot(self.profile, self.start)


MigTable = tuple[MigProfile, ...]


def profile_named(table: MigTable, name: str) -> MigProfile | None:
    return next((profile for profile in table if profile.name == name), None)


def compute_percent(table: MigTable, profile: MigProfile) -> int:
    return 100 * profile.compute_slices // max(each.compute_slices for each in table)


def taken_slices(table: MigTable, slots: Iterable[MigSlot]) -> int:
    """The memory slices in use, as bits. An instance of an unknown profile takes all."""
    taken = 0
    for slot in slots:
        profile = profile_named(table, slot.profile)
        taken |= profile.mask(slot.start) if profile else (1 << MAX_SLICES) - 1
    return taken


def open_starts(table: MigTable, slots: Collection[MigSlot], profile: MigProfile) -> list[int]:
    """Where one more instance of the profile can go beside these."""
    return list(_open_starts(table, frozenset(slots), profile))


@lru_cache(maxsize=16384)
def _open_starts(
    table: MigTable, slots: frozenset[MigSlot], profile: MigProfile
) -> tuple[int, ...]:
    if sum(slot.profile == profile.name for slot in slots) >= profile.max_instances:
        return ()
    taken = taken_slices(table, slots)
    return tuple(start for start in profile.starts if not profile.mask(start) & taken)


def describe_layout(slots: Iterable[MigSlot]) -> str:
    """Such as `3g.40gb@0 1g.10gb@6`."""
    ordered = sorted(slots, key=lambda slot: slot.start)
    return " ".join(f"{slot.profile}@{slot.start}" for slot in ordered) or "empty"
