"""Reads and changes one card's MIG layout, under the card's lock. Every method blocks."""

import contextlib
import logging
import threading
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import pynvml

from agents.errors import HandoverError
from agents.mig_driver import Existing, MigDriver
from agents.mig_plan import InUseError, describe_slot, plan
from pipeline.mig import MigInstance, MigSlot, MigTable
from pipeline.tasks import Outage

log = logging.getLogger(__name__)

_LOCK_POLL_S = 0.05
_PRIVILEGES = "run the agent privileged, with NVIDIA_MIG_CONFIG_DEVICES=all"
# pynvml has no words of its own for the last two.
_EXPLAINED = {
    pynvml.NVML_ERROR_NO_PERMISSION: ("permission denied", _PRIVILEGES),
    pynvml.NVML_ERROR_NOT_SUPPORTED: ("not supported", "check that MIG mode is on"),
    pynvml.NVML_ERROR_IN_USE: ("it is in use", "find the process with nvidia-smi and end it"),
    pynvml.NVML_ERROR_INSUFFICIENT_RESOURCES: (
        "the card has no room",
        "check with `nvidia-smi mig -lgi` that nothing else partitions it",
    ),
}


class Layout(NamedTuple):
    profiles: MigTable = ()
    instances: tuple[MigInstance, ...] = ()


class MigCard:
    """Creates and removes one card's instances. It never switches MIG mode.

    The lock is a thread's, so a call that has outlived its caller's deadline still keeps the next
    one out. `abandoned` tells such a call to start nothing more: its bookings are out of date.
    """

    def __init__(self, nvml: Any, uuid: str) -> None:
        self._nvml = nvml
        self._uuid = uuid
        self._lock = threading.RLock()
        self._driver: MigDriver | None = None
        self._layout = Layout()
        self._outage = Outage(log, f"reading the MIG layout of {uuid}")

    def layout(self) -> Layout:
        """The layout, or during a change the previous one. It is empty if it cannot be read."""
        if self._lock.acquire(timeout=_LOCK_POLL_S):
            try:
                with self._doing("read the layout") as driver:
                    instances = tuple(one.facts for one in driver.instances().values())
                    self._layout = Layout(driver.table, instances)
                self._outage.over()
            except HandoverError as error:
                self._layout = Layout()
                self._outage.failed(str(error))
            finally:
                self._lock.release()
        return self._layout

    def devices(self, abandoned: threading.Event) -> dict[MigSlot, str]:
        """The UUID of each whole instance, once no change is under way."""
        with self._locked(abandoned), self._doing("read the layout") as driver:
            return _whole(driver.instances())

    def provide(
        self, wanted: Collection[MigSlot], booked: Collection[MigSlot], abandoned: threading.Event
    ) -> dict[MigSlot, str]:
        """Reuse or create each wanted instance, and return the UUIDs of their devices."""
        with self._locked(abandoned):
            with self._doing("read the layout") as driver:
                existing = driver.instances()
            steps = plan(driver.table, (one.facts for one in existing.values()), wanted, booked)
            uuids = _whole(existing)
            for slot in steps.remove:
                _raise_if(abandoned)
                with self._doing(f"remove {describe_slot(slot)}") as driver:
                    driver.destroy(existing[slot])
                log.info("removed the idle %s from %s", describe_slot(slot), self._uuid)
            for slot in steps.create:
                _raise_if(abandoned)
                with self._doing(f"create {describe_slot(slot)}") as driver:
                    uuids[slot] = driver.create(slot)
                log.info("created %s on %s as %s", describe_slot(slot), self._uuid, uuids[slot])
            return {slot: uuids[slot] for slot in wanted}

    def restore(
        self, given: Mapping[MigSlot, str], booked: Collection[MigSlot], abandoned: threading.Event
    ) -> dict[MigSlot, HandoverError]:
        """Bring back vanished devices under the UUIDs that were given out. Returns the failures.

        The driver derives a UUID from the card, the instance's position and the compute engine
        that it happened to get, which depends on what was made before it. So a device that comes
        back under another name is removed, and tried again after each one that succeeds.
        """
        with self._locked(abandoned):
            present, held = self.devices(abandoned), {*booked, *given}
            missing = [slot for slot in sorted(given) if present.get(slot) != given[slot]]
            while True:
                failures = {}
                for slot in missing:
                    try:
                        self._recreate(slot, given[slot], held, abandoned)
                    except HandoverError as error:
                        failures[slot] = error
                if len(failures) in (0, len(missing)):
                    return failures
                missing = list(failures)

    def _recreate(
        self, slot: MigSlot, uuid: str, booked: Collection[MigSlot], abandoned: threading.Event
    ) -> None:
        found = self.provide([slot], booked, abandoned)[slot]
        if found != uuid:
            with self._doing(f"remove {describe_slot(slot)}") as driver:
                if stranger := driver.instances().get(slot):
                    driver.destroy(stranger)
            raise HandoverError(
                f"the driver recreates {describe_slot(slot)} as {found}, but the kubelet will only "
                f"ever give the container {uuid}; delete the pod"
            )

    @contextlib.contextmanager
    def _locked(self, abandoned: threading.Event) -> Iterator[None]:
        while not self._lock.acquire(timeout=_LOCK_POLL_S):
            _raise_if(abandoned)
        try:
            yield
        finally:
            self._lock.release()

    @contextlib.contextmanager
    def _doing(self, what: str) -> Iterator[MigDriver]:
        try:
            driver = self._driver or MigDriver(self._nvml, self._uuid)
            self._driver = driver if driver.table else None
            yield driver
        except pynvml.NVMLError as error:
            self._driver = None  # A reloaded driver has new handles, and maybe a new table.
            cause, cure = _EXPLAINED.get(error.value, (error, "look for driver errors in dmesg"))
            kind = InUseError if isinstance(error, pynvml.NVMLError_InUse) else HandoverError
            raise kind(f"NVML cannot {what} on {self._uuid} ({cause}); {cure}") from error


def _whole(existing: Mapping[MigSlot, Existing]) -> dict[MigSlot, str]:
    return {slot: one.facts.uuid for slot, one in existing.items() if one.facts.uuid}


def _raise_if(abandoned: threading.Event) -> None:
    if abandoned.is_set():
        raise HandoverError("the deadline for changing the card has passed; create the pod again")
