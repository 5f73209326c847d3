"""The agent beside NVIDIA's DRA driver, against a real API server."""

import asyncio

import pytest

from agents import dra
from agents.agent import AgentSettings
from agents.node import NodeSettings, run_node
from gpubus.sim.mig_nvml import SimulatedMigNvml
from gpubus.sim.nvml import cards_of
from pipeline.bus.memory import MemoryBus
from pipeline.errors import GpubusError
from tests.support.service import node

SLICES = "/apis/resource.k8s.io/v1/resourceslices"


@pytest.fixture
async def publish(api):
    async def publish(node, driver, *devices):
        spec = {
            "nodeName": node,
            "driver": driver,
            "pool": {"name": node, "generation": 1, "resourceSliceCount": 1},
            "devices": [{"name": name} for name in devices],
        }
        await api.call("POST", SLICES, {"metadata": {"generateName": "s"}, "spec": spec})

    yield publish
    await api.call("DELETE", SLICES)


async def test_only_cards_of_this_node_stop_the_agent_also_if_they_come_later(
    api, publish, monkeypatch, caplog
):
    monkeypatch.setattr(dra, "_RECHECK_S", 0.05)
    monkeypatch.setattr(dra, "_TIMEOUT_S", 60)
    monkeypatch.setattr(dra, "_VERSIONS", ("v0", *dra._VERSIONS))
    await publish("b", "gpu.nvidia.com", "gpu-0")
    await publish("a", "compute-domain.nvidia.com", "channel-0")
    await publish("a", "gpu.nvidia.com")
    guard = dra.DraGuard(api, "a")
    await guard.check()
    assert not caplog.records
    await publish("a", "gpu.nvidia.com", "gpu-0")
    with pytest.raises(GpubusError, match=r"DRA driver .* publishes this node's GPUs"):
        await asyncio.wait_for(guard.run(), 60)


async def test_share_mode_is_refused(plane, publish, tmp_path, monkeypatch):
    monkeypatch.setattr(dra, "_RECHECK_S", 0.05)
    await publish("a", "gpu.nvidia.com", "gpu-0")
    (tmp_path / "device-plugins").mkdir()
    settings = NodeSettings(
        agent=AgentSettings(node="a"),
        kubelet_dir=tmp_path,
        state_dir=tmp_path,
        kubeconfig=plane.kubeconfig,
    )
    agent = run_node(settings, SimulatedMigNvml(cards_of(node("a", 100))), MemoryBus())
    with pytest.raises(GpubusError, match="DRA driver"):
        await asyncio.wait_for(agent, 60)
