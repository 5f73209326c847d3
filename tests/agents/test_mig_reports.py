"""A simulated MIG node, from admission to the bus."""

import pynvml
import pytest

from agents.agent import AgentSettings
from gpubus.inputs.nodes import NodeSpec
from gpubus.sim import node as simulated
from gpubus.sim.devices import AdmissionError
from pipeline.bus.memory import MemoryBus
from pipeline.errors import UsageError
from pipeline.topics import Topic
from tests.support.bus import events
from tests.support.manifests import decoded
from tests.support.mig_card import Bench, pod_on
from tests.support.nvml import nvml_reader
from tests.support.servers import until

UID = "0f8e6c1a-52b7-4d0e-9a41-7c3d2b6e90ff"
CARD = Bench().card
SPEC = NodeSpec(name="a", gpus=(CARD.spec,))


def booked_pod(text, uid=UID):
    pod = decoded(pod_on(CARD, "p", text))
    pod.metadata.uid = uid
    return pod


async def test_a_change_is_published_without_waiting_for_the_heartbeat(monkeypatch):
    monkeypatch.setattr(
        simulated, "AgentSettings", lambda **given: AgentSettings(heartbeat_s=3600, **given)
    )
    bus = MemoryBus()
    node = simulated.SimulatedNode(SPEC, bus)
    node.start_agent()
    await until(lambda: events(bus, Topic.HEARTBEATS))
    await node.admit(booked_pod("3g.40gb@4"))

    async def published():
        [card] = (await events(bus, Topic.GPUS))[-1]["cards"]
        return "mig_instances" in card and card

    card = await until(published)
    node.stop_agent()
    [device] = node.nvml.mig[node.nvml.cards[0]].devices
    assert card["mig_instances"] == [{"profile": "3g.40gb", "start": 4, "uuid": device.uuid}]
    assert len(card["mig_profiles"]) == 7


async def test_memory_is_attributed_and_utilization_stays_absent():
    node = simulated.SimulatedNode(SPEC, MemoryBus())
    with pytest.raises(UsageError, match="no MIG instance"):
        node.use(0, 100)
    await node.admit(booked_pod("1g.10gb@0", uid="ended"))
    await node.admit(booked_pod("1g.10gb@1", uid="idle"))
    await node.admit(booked_pod("3g.40gb@4"))
    node.end_pod("ended")
    node.use(0, 30000, UID)
    node.use(0, 100)
    reader = nvml_reader(node.nvml, proc=node.processes)
    [card], [usage] = reader.inventory(0, {}).cards, reader.usage()
    assert {i.start: i.in_use for i in card.mig_instances} == {0: True, 1: False, 4: True}
    assert [(p.uid, p.memory_mib, p.utilization_percent) for p in usage.pods] == [
        (UID, 30000, None)
    ]
    assert ([f.memory_mib for f in usage.foreign], usage.utilization_percent) == ([100], None)


async def test_a_driver_failure_fails_the_pod_and_frees_its_booking():
    node = simulated.SimulatedNode(SPEC, MemoryBus())
    errors = node.nvml.cards[0].errors
    errors["CreateComputeInstance"] = pynvml.NVML_ERROR_UNKNOWN
    with pytest.raises(AdmissionError, match=r"NVML cannot create 7g\.80gb"):
        await node.admit(booked_pod("7g.80gb@0", uid="first"))
    errors.clear()
    await node.admit(booked_pod("7g.80gb@0"))


def test_without_privileges_the_card_is_listed_but_offers_nothing():
    bench = Bench()
    denied = ("MemoryInfo", "GpuInstances", "ComputeRunningProcesses")
    bench.card.errors = dict.fromkeys(denied, pynvml.NVML_ERROR_NO_PERMISSION)
    [card] = nvml_reader(bench.nvml).inventory(0, {}).cards
    assert (card.mig, card.mig_profiles, card.fault) == (True, (), None)
