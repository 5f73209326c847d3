"""The NVML reader, on the simulated driver."""

import json

import pynvml
import pytest
from msgspec.structs import replace

from agents.errors import ReadError
from agents.health import QUIET_S
from agents.nvml import FACTS_TTL_S
from gpubus.inputs.nodes import GpuSpec, NodeSpec
from gpubus.sim.nvml import SimulatedNvml, cards_of
from gpubus.sim.processes import SimulatedProcesses
from pipeline.events import Card, encode
from tests.support.nvml import nvml_reader

H100 = GpuSpec(model="NVIDIA H100 80GB HBM3", memory_mib=81559, reserved_mib=480)
UNSUPPORTED = pynvml.NVML_ERROR_NOT_SUPPORTED


@pytest.fixture
def nvml():
    return SimulatedNvml(cards_of(NodeSpec(name="a", gpus=(H100, H100))))


def faults(reader, now=0):
    return [card.fault for card in reader.inventory(now, {}).cards]


def test_the_simulator_has_only_functions_that_pynvml_has():
    assert [n for n in dir(SimulatedNvml) if n.startswith("nvml") and not hasattr(pynvml, n)] == []


def test_the_reserve_is_neither_for_sale_nor_in_use(nvml):
    reader = nvml_reader(nvml)
    card = reader.inventory(0, {}).cards[1]
    assert replace(card, links=None) == Card(
        index=1,
        uuid=nvml.cards[1].uuid,
        model="NVIDIA H100 80GB HBM3",
        memory_mib=81559,
        reserved_mib=480,
        bus_id="00000000:02:00.0",
    )
    assert card.usable_mib == 81079
    assert reader.usage()[1].memory_used_mib == 0


def test_an_unsupported_reading_is_absent_and_the_card_is_healthy(nvml):
    nvml.cards[0].errors = dict.fromkeys(
        ["Temperature", "PowerUsage", "UtilizationRates"], UNSUPPORTED
    )
    reader = nvml_reader(nvml, proc=SimulatedProcesses(nvml.cards))
    assert faults(reader) == [None, None]
    limited, full = json.loads(encode(reader.usage()))
    assert limited == {"uuid": nvml.cards[0].uuid, "memory_used_mib": 0, "pods": []}
    assert (full["utilization_percent"], full["temperature_c"], full["power_w"]) == (0, 38, 70)


@pytest.mark.parametrize("assumed", [None, 100_000])
def test_a_card_without_a_memory_query_has_the_configured_size_or_none(nvml, assumed):
    nvml.cards[0].errors = {"MemoryInfo": UNSUPPORTED}
    cards = nvml_reader(nvml, assumed_memory_mib=assumed).inventory(0, {}).cards
    assert [(card.memory_mib, card.fault) for card in cards] == [(assumed, None), (81559, None)]


def test_facts_are_read_again_only_after_their_ttl(nvml):
    reader = nvml_reader(nvml)
    reader.inventory(0, {})
    nvml.cards[0].spec = GpuSpec(model="renamed", memory_mib=1)
    assert reader.inventory(FACTS_TTL_S - 1, {}).cards[0].model == H100.model
    assert reader.inventory(FACTS_TTL_S, {}).cards[0].model == "renamed"


@pytest.mark.parametrize("query", ["Name", "MemoryInfo", "MigMode"])
def test_the_last_facts_serve_when_a_read_fails(nvml, query):
    reader = nvml_reader(nvml)
    before = reader.inventory(0, {})
    nvml.cards[0].errors = {query: pynvml.NVML_ERROR_UNKNOWN}
    assert reader.inventory(10 * FACTS_TTL_S, {}) == before


@pytest.mark.parametrize("query", ["*", "MemoryInfo"])
def test_a_lost_card_stays_listed_until_it_returns(nvml, query):
    reader = nvml_reader(nvml)
    reader.inventory(0, {})
    nvml.cards[0].errors = {query: pynvml.NVML_ERROR_GPU_IS_LOST}
    assert faults(reader) == ["not responding", None]
    nvml.cards[0].errors = {}
    assert faults(reader, QUIET_S - 1) == ["not responding", None]
    assert faults(reader, QUIET_S) == [None, None]


def test_a_driver_that_was_unloaded_is_opened_again(nvml):
    reader = nvml_reader(nvml)
    reader.inventory(0, {})
    nvml.nvmlShutdown()
    with pytest.raises(ReadError, match="nvidia-smi"):
        reader.inventory(1, {})
    assert faults(reader) == [None, None]


def test_a_fatal_xid_takes_its_card_out_and_an_applications_does_not(nvml):
    reader = nvml_reader(nvml)
    reader.inventory(0, {})
    nvml.log_xid(0, 31)
    nvml.log_xid(1, 79)
    assert faults(reader) == [None, "Xid 79"]
