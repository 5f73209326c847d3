"""Allocate and PreStart on a MIG card, with a scripted kubelet."""

import pynvml
import pytest
from msgspec.structs import replace

from agents.errors import HandoverError
from agents.mig import Partitioner
from agents.mps import Mps
from agents.plugin.answer import AnswerSettings
from pipeline.kube.client import ApiError
from tests.support.manifests import container, pod
from tests.support.mig_card import Bench, asking, booked, pod_on, slot
from tests.support.scripted_node import Node

CARD = Bench().card


@pytest.fixture
def bench():
    return Bench()


@pytest.fixture
def node(tmp_path, bench, monkeypatch):
    monkeypatch.setattr("agents.mig.LINGER_S", 0)
    return Node(tmp_path, [bench.card.facts], Partitioner(bench.nvml))


def devices(bench):
    return {device.parent.slot: device.uuid for device in bench.hardware.devices}


async def test_a_container_gets_its_devices_in_order_and_no_mps_limit(node, bench):
    node.settings = AnswerSettings(mps=Mps(node.folder, "none"))
    env = (await node.admit(pod_on(CARD, "p", "1g.10gb@6 1g.10gb@1")))["main"]
    uuids = [devices(bench)[slot(text)] for text in ("1g.10gb@6", "1g.10gb@1")]
    assert env["NVIDIA_VISIBLE_DEVICES"] == ",".join(uuids)
    assert [name for name in env if "MPS" in name] == []


async def test_a_memory_request_sees_its_instance_as_the_device(node):
    given = await node.admit(booked(pod(gpu=1, gpushare=9), CARD, main="1g.10gb@0"))
    sizes = [given["main"][f"ALIYUN_COM_GPU_MEM_{part}"] for part in ("CONTAINER", "DEV")]
    assert sizes == ["9216", "9984"]


async def test_an_init_container_passes_its_instance_on(node):
    manifest = pod("p", asking("7g.80gb"), init=[asking("7g.80gb", name="init")])
    given = await node.admit(booked(manifest, CARD, init="7g.80gb@0", main="7g.80gb@0"))
    assert given["init"]["NVIDIA_VISIBLE_DEVICES"] == given["main"]["NVIDIA_VISIBLE_DEVICES"]


def pair(first, second, *, init):
    one, other = asking(slot(first).profile, name="one"), asking(slot(second).profile)
    manifest = pod("p", other, init=[one]) if init else pod("p", one, other)
    return booked(manifest, CARD, one=first, main=second)


REFUSED = {
    "another pod's instance": (pod_on(CARD, "p", "1g.10gb+me@5"), "no room for 1g.10gb.me at slice 5"),
    "an overlap": (pod_on(CARD, "p", "3g.40gb@4"), "no room for 3g.40gb at slice 4"),
    "the profile's limit": (pod_on(CARD, "p", "1g.10gb+me@0"), "no room for 1g.10gb.me at slice 0"),
    "an illegal start": (pod_on(CARD, "p", "2g.20gb@1"), "no room for 2g.20gb at slice 1"),
    "one instance twice": (pod_on(CARD, "p", "1g.10gb@0 1g.10gb@0"), "2 different instance"),
    "containers that run together": (pair("1g.10gb@0", "1g.10gb@0", init=False), "booked twice"),
    "an overlap with its own init container": (pair("1g.10gb@0", "2g.20gb@0", init=True), "no room"),
    "a larger profile than it names": (booked(pod("p", asking("1g.10gb")), CARD, main="4g.40gb@0"), "needs 1g.10gb"),
    "a larger profile than it needs": (booked(pod(gpu=1, mem=2000), CARD, main="4g.40gb@0"), "needs 1g.10gb"),
    "a whole card": (booked(pod("p", container(gpu=1)), CARD, main="4g.40gb@0"), "no instance that fits"),
}  # fmt: skip


@pytest.mark.parametrize(("manifest", "cause"), REFUSED.values(), ids=REFUSED)
async def test_a_wrong_booking_is_refused_before_the_card_is_touched(node, bench, manifest, cause):
    await node.admit(pod_on(CARD, "first", "1g.10gb+me@5"))
    before = bench.layout
    with pytest.raises(HandoverError, match=cause):
        await node.admit(manifest)
    assert bench.layout == before


async def test_mig_mode_is_never_switched_on(node):
    node.cards = [replace(CARD.facts, mig=False, mig_profiles=())]
    with pytest.raises(HandoverError, match="GPU 0 is not in MIG mode"):
        await node.admit(pod_on(CARD, "p", "1g.10gb@0"))


async def test_a_pod_with_no_process_owns_its_instance_until_it_has_ended(node, bench):
    await node.admit(crashing := pod_on(CARD, "crashing", "1g.10gb@3"))
    with pytest.raises(HandoverError, match="over-booked"):
        await node.admit(early := pod_on(CARD, "early", "7g.80gb@0"))
    crashing["status"]["phase"] = early["status"]["phase"] = "Failed"
    await node.admit(pod_on(CARD, "late", "7g.80gb@0"))
    assert list(bench.layout) == [slot("7g.80gb@0")]


async def test_prestart_recreates_the_instances_of_live_pods_only(node, bench):
    await node.admit(pod_on(CARD, "a", "3g.40gb@4"))
    await node.admit(pod_on(CARD, "b", "2g.20gb@0"))
    expected = devices(bench)
    await node.admit(ended := pod_on(CARD, "c", "1g.10gb@2"))
    ended["status"]["phase"] = "Succeeded"
    bench.reboot()
    await node.plugin.verify(["1"])
    with pytest.raises(HandoverError, match="the pod has ended"):
        await node.plugin.verify(["2"])
    assert devices(bench) == expected


async def test_prestart_needs_the_api_server_only_to_recreate(node, bench):
    await node.admit(pod_on(CARD, "a", "3g.40gb@4"))
    bench.run_on(slot("3g.40gb@4"))

    def down():
        raise ApiError(503, "down")

    node.before_list = down
    await node.plugin.verify(["0"])
    bench.reboot()
    with pytest.raises(HandoverError, match="once the API server answers"):
        await node.plugin.verify(["0"])
    node.before_list = lambda: None
    bench.card.errors["CreateComputeInstance"] = pynvml.NVML_ERROR_UNKNOWN
    with pytest.raises(HandoverError, match=r"cannot create 3g\.40gb at slice 4"):
        await node.plugin.verify(["0"])
