"""The faults that outlast the agent. A stored format: see tests/fixtures/v1/faults.json."""

import os
from pathlib import Path
from typing import Literal

from msgspec import Struct

from pipeline.events import Card, Count

BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class Fault(Struct, frozen=True, kw_only=True):
    id: str
    causes: tuple[str, ...]
    fatal: bool
    card: Card
    """The card's facts, kept so that it can still be listed if it vanishes."""


class Damage(Struct, frozen=True, kw_only=True):
    """What a card's own counters say of its memory."""

    ecc_errors: Count = 0
    remapping_failed: bool = False


class StoredFaults(Struct, frozen=True, kw_only=True):
    version: Literal[1]
    kernel_boot_id: str
    faults: dict[str, Fault]
    reported: dict[str, Damage]
    """Damage that has caused a fault already. Once that is cleared, only more causes another."""


class MemoryStorage:
    def __init__(self) -> None:
        self._data: bytes | None = None

    def load(self) -> bytes | None:
        return self._data

    def save(self, data: bytes) -> None:
        self._data = data


class FaultFile:
    """Both calls raise OSError."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "faults.json"

    def load(self) -> bytes | None:
        try:
            return self._path.read_bytes()
        except FileNotFoundError:
            return None

    def save(self, data: bytes) -> None:
        draft = self._path.with_suffix(".new")
        draft.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self._path)
