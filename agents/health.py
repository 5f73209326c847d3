"""Which cards are out of service, why, and when they return. docs/operations.md has the rule."""

import logging
import secrets
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from agents.fault_file import Damage, Fault, FaultFile, MemoryStorage, StoredFaults
from pipeline.errors import describe
from pipeline.events import Card, MalformedError, decode, encode
from pipeline.faults import (
    ECC,
    FATAL_XIDS,
    FORGOTTEN,
    NOT_RESPONDING,
    REMAPPING_FAILED,
    SEPARATOR,
    xid,
)
from pipeline.tasks import Outage

log = logging.getLogger(__name__)

APPLICATION_XIDS = frozenset({13, 31, 43, 45, 68, 109})
"""Faults of a program, not of the card. NVIDIA's device plugin ignores the same six."""
QUIET_S = 300.0

_MAX_CAUSES = 8


class Check(NamedTuple):
    """A responding card's health counters. None means a failed or unsupported query."""

    ecc_errors: int | None = None
    remapping_failed: bool | None = None
    passed: bool = True
    """No query failed, and no repair of its memory is waiting for a reset."""


class Health:
    """The faults of a node's cards. `review` writes them to the storage, and so blocks."""

    def __init__(
        self, storage: FaultFile | MemoryStorage, kernel_boot_id: str = "", quiet_s: float = QUIET_S
    ) -> None:
        self._storage = storage
        self._boot_id = kernel_boot_id
        self._quiet_s = quiet_s
        self._faults: dict[str, Fault] = {}
        self._reported: dict[str, Damage] = {}
        self._xids: dict[str, set[int]] = defaultdict(set)
        self._quiet_since: dict[str, float] = {}
        self._reviewed: set[str] = set()
        self._forgotten = False
        self._outage = Outage(log, "faults will not outlast this agent")
        self._load()
        self._saved = None if self._forgotten else self._encoded()

    @property
    def faulty_cards(self) -> dict[str, Card]:
        return {uuid: fault.card for uuid, fault in self._faults.items()}

    def record_xid(self, uuid: str, code: int) -> None:
        if code not in APPLICATION_XIDS:
            self._xids[uuid].add(code)

    def review(
        self,
        cards: Mapping[str, Card],
        checks: Mapping[str, Check],
        cleared: Mapping[str, str],
        now: float,
    ) -> list[Card]:
        """The cards with their faults. `cleared` has the fault ids that an operator named."""
        reviewed = []
        for uuid, card in cards.items():
            check = checks.get(uuid)
            if check and uuid in self._faults and self._faults[uuid].id == cleared.get(uuid):
                self._drop(uuid, "an operator cleared its fault")
            for cause, fatal in self._findings(uuid, check):
                self._raise(card, cause, fatal)
                self._quiet_since[uuid] = now
            if (fault := self._faults.get(uuid)) and not fault.fatal and check and check.passed:
                quiet_for = now - self._quiet_since.setdefault(uuid, now)
                if quiet_for >= self._quiet_s:
                    self._drop(uuid, "it has been quiet and passes its check")
            fault = self._faults.get(uuid)
            causes, fault_id = (SEPARATOR.join(fault.causes), fault.id) if fault else (None, None)
            reviewed.append(replace(card, fault=causes, fault_id=fault_id))
        self._save()
        return reviewed

    def _findings(self, uuid: str, check: Check | None) -> Iterator[tuple[str, bool]]:
        """What is wrong with the card now, and whether each is fatal."""
        if self._forgotten and uuid not in self._reviewed:
            yield FORGOTTEN, True
        self._reviewed.add(uuid)
        for code in sorted(self._xids.pop(uuid, ())):
            yield xid(code), code in FATAL_XIDS
        if check is None:
            yield NOT_RESPONDING, False
            return
        old = self._reported.pop(uuid, Damage())
        new = Damage(
            ecc_errors=old.ecc_errors if check.ecc_errors is None else check.ecc_errors,
            remapping_failed=old.remapping_failed or bool(check.remapping_failed),
        )
        if new != Damage():
            self._reported[uuid] = new
        # A reset zeroes the count, so one that has fallen but is not zero is new damage too.
        if new.ecc_errors not in (0, old.ecc_errors):
            yield ECC, True
        if new.remapping_failed and not old.remapping_failed:
            yield REMAPPING_FAILED, True

    def _raise(self, card: Card, cause: str, fatal: bool) -> None:
        old = self._faults.get(card.uuid)
        causes, was_fatal = (old.causes, old.fatal) if old else ((), False)
        if cause in causes or (len(causes) >= _MAX_CAUSES and (was_fatal or not fatal)):
            return
        # A new id, so that a clearance which was meant for the old causes does not cover this one.
        self._faults[card.uuid] = Fault(
            id=secrets.token_hex(8), causes=(*causes, cause), fatal=fatal or was_fatal, card=card
        )
        log.warning("GPU %d (%s) takes no new pods: %s", card.index, card.uuid, cause)

    def _drop(self, uuid: str, why: str) -> None:
        log.info("GPU %d (%s) is back: %s", self._faults.pop(uuid).card.index, uuid, why)

    def _load(self) -> None:
        try:
            data = self._storage.load()
            stored = None if data is None else decode(data, StoredFaults)
        except (OSError, MalformedError) as error:
            self._forgotten = True
            log.error(
                "the stored faults are unreadable (%s), so every card is out; check each, "
                "then return it with `gpubus uncordon`",
                describe(error),
            )
            return
        if stored is not None and stored.kernel_boot_id == self._boot_id:
            self._faults, self._reported = stored.faults, stored.reported

    def _encoded(self) -> bytes:
        return encode(
            StoredFaults(
                version=1,
                kernel_boot_id=self._boot_id,
                faults=self._faults,
                reported=self._reported,
            ),
        )

    def _save(self) -> None:
        if (data := self._encoded()) == self._saved:
            return
        try:
            self._storage.save(data)
        except OSError as error:
            self._outage.failed(f"{describe(error)}; give --state-dir a writable folder")
        else:
            self._saved = data
            self._outage.over()
