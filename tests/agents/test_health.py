"""The faults of docs/operations.md, through the NVML reader and a state file on disk."""

import shutil
from pathlib import Path

import pynvml
import pytest

from agents.fault_file import FaultFile
from agents.health import APPLICATION_XIDS, QUIET_S, Health
from gpubus.sim.nvml import SimulatedNvml, cards_of
from tests.support.nvml import nvml_reader
from tests.support.service import node

LATER = 100 * QUIET_S
FIXTURE = Path(__file__).parent.parent / "fixtures/v1/faults.json"


class Machine:
    def __init__(self, folder):
        self.folder, self.nvml = folder, SimulatedNvml(cards_of(node("a", 16384, 16384)))
        self.gpu = self.nvml.cards[0]
        self.start_agent()

    def start_agent(self, boot_id="boot-1"):
        self.reader = nvml_reader(self.nvml, health=Health(FaultFile(self.folder), boot_id))
        return self.card()

    def cards(self, now=0, clear=None):
        cards = self.reader.inventory(now, {self.gpu.uuid: clear} if clear else {}).cards
        return {card.uuid: card for card in cards}

    def card(self, now=0, clear=None):
        return self.cards(now, clear)[self.gpu.uuid]


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path / "state")


FATAL = {
    "Xid 48": lambda machine: machine.nvml.log_xid(0, 48),
    "Xid 79": lambda machine: machine.nvml.log_xid(0, 79),
    "uncorrectable ECC error": lambda machine: setattr(machine.gpu, "ecc_errors", 1),
    "row remapping failed": lambda machine: setattr(machine.gpu, "remapping_failed", True),
}


def test_an_applications_xid_is_ignored_and_nothing_is_written(machine):
    for code in APPLICATION_XIDS:
        machine.nvml.log_xid(0, code)
    assert (machine.card().fault, machine.folder.exists()) == (None, False)


def test_a_single_xid_69_is_visible_and_clears_after_the_quiet_period(machine):
    machine.nvml.log_xid(0, 69)
    faults = [machine.card(now).fault for now in (10, 9 + QUIET_S, 10 + QUIET_S)]
    assert faults == ["Xid 69", "Xid 69", None]
    assert machine.start_agent().fault is None


def test_a_repeat_or_a_restart_begins_the_quiet_period_anew(machine):
    machine.nvml.log_xid(0, 69)
    first = machine.card()
    machine.nvml.log_xid(0, 69)
    assert machine.card(QUIET_S) == machine.card(2 * QUIET_S - 1) == first
    assert machine.start_agent() == first
    assert machine.card(QUIET_S).fault is None


@pytest.mark.parametrize(
    ("field", "bad", "good"),
    [("remapping_pending", True, False), ("errors", {"TotalEccErrors": pynvml.NVML_ERROR_UNKNOWN}, {})],
)  # fmt: skip
def test_quiet_is_not_enough_while_the_check_fails(machine, field, bad, good):
    machine.nvml.log_xid(0, 63)
    setattr(machine.gpu, field, bad)
    assert machine.card().fault == machine.card(LATER).fault == "Xid 63"
    setattr(machine.gpu, field, good)
    assert machine.card(LATER).fault is None


@pytest.mark.parametrize("cause", FATAL)
def test_a_fatal_fault_outlasts_time_and_restarts_until_it_is_cleared(machine, cause):
    FATAL[cause](machine)
    out = machine.card()
    assert [card.fault for card in machine.cards().values()] == [cause, None]
    assert machine.start_agent() == machine.card(LATER, clear="another") == out
    assert machine.card(clear=out.fault_id).fault is None
    assert machine.start_agent().fault is None


def test_a_double_bit_fault_outlasts_a_driver_reload_but_not_a_reboot(machine):
    machine.gpu.ecc_errors = 2
    machine.card()
    machine.gpu.ecc_errors = 0
    assert machine.start_agent().fault == "uncorrectable ECC error"
    assert machine.start_agent("boot-2").fault is None


def test_damage_that_a_reboot_did_not_mend_is_found_again(machine):
    machine.gpu.remapping_failed = True
    machine.card(clear=machine.card().fault_id)
    assert machine.start_agent("boot-2").fault == "row remapping failed"


def test_a_clearance_covers_no_later_fault(machine):
    machine.gpu.ecc_errors = 1
    first = machine.card().fault_id
    machine.card(clear=first)
    machine.gpu.ecc_errors = 2
    second = machine.card(clear=first).fault_id
    machine.nvml.log_xid(0, 79)
    machine.card()
    assert machine.card(clear=second).fault == "uncorrectable ECC error, Xid 79"


def test_a_storm_of_transient_xids_hides_no_fatal_one(machine):
    for code in (*range(1, 13), 79):
        machine.nvml.log_xid(0, code)
    machine.card()
    assert machine.card(LATER).fault.endswith("Xid 79")


def test_a_card_off_the_bus_keeps_its_xid_and_its_place_and_cannot_be_cleared(machine):
    machine.nvml.log_xid(0, 79)
    machine.gpu.errors = {"*": pynvml.NVML_ERROR_GPU_IS_LOST}
    out = machine.card()
    assert out.fault == "Xid 79, not responding"
    del machine.nvml.cards[0]
    assert machine.start_agent() == machine.card(clear=out.fault_id) == out


@pytest.mark.parametrize("content", [b"", b'{"version": 1, "faults"', b"\xff", b'{"version": 2}'])
def test_an_unreadable_file_takes_every_card_out_until_each_is_cleared(machine, content):
    machine.folder.mkdir()
    (machine.folder / "faults.json").write_bytes(content)
    machine.start_agent()
    machine.start_agent()
    assert {card.fault for card in machine.cards(LATER).values()} == {
        "stored faults were unreadable"
    }
    cards = machine.cards(clear=machine.card().fault_id)
    assert [card.fault is None for card in cards.values()] == [True, False]


def test_a_fault_that_cannot_be_stored_is_published_and_stored_later(machine, caplog):
    machine.folder.touch()
    machine.nvml.log_xid(0, 79)
    assert machine.card().fault == "Xid 79"
    assert "--state-dir" in caplog.text
    machine.folder.unlink()
    machine.card()
    assert machine.start_agent().fault == "Xid 79"


def test_the_file_of_version_1_opens_whole(machine):
    machine.folder.mkdir()
    shutil.copy(FIXTURE, machine.folder)
    machine.gpu.ecc_errors, machine.gpu.remapping_failed = 3, True
    assert machine.start_agent("5d3c1b7e-8a40-4f6b-b2d9-0c9e7a615f24").fault is None
    gone = machine.cards(LATER)["GPU-7e1d0a52-3c4b-4d8e-9f60-a1b2c3d4e5f6"]
    assert (gone.fault, gone.fault_id) == ("Xid 79, not responding", "9f2c4e6a8b0d1357")
    assert (gone.index, gone.model, gone.usable_mib) == (2, "Tesla T4", 14910)
