"""Links as the agent reads them from a simulated driver."""

import threading

import pynvml
import pytest

from agents import links as link_reading
from gpubus.inputs.nodes import GpuSpec, NodeSpec
from gpubus.sim.nvml import SimulatedNvml, cards_of
from pipeline.events import Links
from pipeline.links import link_name
from tests.support.matrices import MACHINES
from tests.support.nvml import nvml_reader
from tests.support.servers import until
from tests.support.service import node

DGX_1 = MACHINES["DGX-1"]


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(link_reading, "_PATIENCE_S", 60)


def driver(machine):
    nvml = SimulatedNvml(cards_of(node("a", *[100] * len(machine))))
    for card, links in zip(nvml.cards, machine, strict=True):
        card.links = links
    return nvml, nvml_reader(nvml, read_sysfs=nvml.read_sysfs)


def read(reader, now=0):
    return [card.links for card in reader.inventory(now, {}).cards]


@pytest.mark.parametrize("machine", MACHINES.values(), ids=list(MACHINES))
def test_each_machine_is_read_as_it_is(machine):
    assert read(driver(machine)[1]) == machine


def test_a_machine_that_tells_nothing_is_healthy():
    cards = driver([Links()] * 2)[1].inventory(0, {}).cards
    assert [(card.links, card.fault) for card in cards] == [(None, None)] * 2


def test_a_link_whose_far_end_is_hidden_counts_as_switched():
    nvml, reader = driver(MACHINES["HGX H100"])
    for card in nvml.cards:
        hidden = ("NvLinkRemotePciInfo", "NvLinkRemoteDeviceType")
        card.errors = dict.fromkeys(hidden, pynvml.NVML_ERROR_NOT_SUPPORTED)
    assert read(reader) == MACHINES["HGX H100"]


def test_a_link_to_a_card_of_another_virtual_machine_counts_for_nothing():
    nvml, reader = driver(DGX_1)
    del nvml.cards[2:]
    assert read(reader)[0] == Links(numa=0, nvlinks=(0, 1), pcie=(None, 10))


def test_an_error_is_no_fault_and_is_tried_again_later():
    nvml, reader = driver(DGX_1)
    nvml.cards[2].errors = {"NvLinkState": pynvml.NVML_ERROR_UNKNOWN}
    cards = reader.inventory(0, {}).cards
    assert not any(card.fault for card in cards)
    assert link_name((2, cards[2].links), (3, cards[3].links)) == "PIX"
    nvml.cards[2].errors = {}
    assert read(reader, 299) != DGX_1 == read(reader, 300)


def test_links_are_read_again_only_when_the_cards_change():
    nvml, reader = driver(DGX_1)
    last = nvml.cards.pop()
    assert len(read(reader)[0].pcie) == 7
    nvml.cards[0].links = Links()
    assert read(reader, 10**6)[0].numa == 0
    nvml.cards[0].links = DGX_1[0]
    nvml.cards.append(last)
    assert read(reader, 10**6) == DGX_1


async def test_a_slow_answer_holds_up_no_inventory(monkeypatch):
    monkeypatch.setattr(link_reading, "_PATIENCE_S", 0)
    (nvml, reader), answered = driver(DGX_1), threading.Event()
    ask = nvml.nvmlDeviceGetTopologyCommonAncestor
    nvml.nvmlDeviceGetTopologyCommonAncestor = lambda *cards: answered.wait() and ask(*cards)
    assert read(reader) == read(reader) == [None] * 8
    answered.set()

    async def known():
        return read(reader) == DGX_1

    await until(known)


EXCLUDED = {
    "a word of the name": (["t400"], [0, 1]),
    "never a part of a word": (["A10"], [0, 2]),
    "several": (["NVIDIA A100", "NVIDIA T400 4GB"], [1]),
    "nothing": ([" "], [0, 1, 2]),
    "all": (["NVIDIA"], []),
}


@pytest.mark.parametrize(("models", "want"), EXCLUDED.values(), ids=list(EXCLUDED))
def test_a_card_of_an_excluded_model_is_neither_listed_nor_measured(models, want):
    names = ("NVIDIA A100-SXM4-80GB", "NVIDIA A10", "NVIDIA T400 4GB")
    spec = NodeSpec(name="a", gpus=tuple(GpuSpec(model=name, memory_mib=100) for name in names))
    reader = nvml_reader(SimulatedNvml(cards_of(spec)), excluded_models=models)
    for now in (0, 2):
        cards = reader.inventory(now, {}).cards
        assert [card.index for card in cards] == want
        assert [each.uuid for each in reader.usage()] == [card.uuid for card in cards]
