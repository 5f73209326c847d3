"""What a real kubelet cannot be made to do on demand: the hand-over on scripted reads."""

import asyncio
import json

import pytest

from agents.errors import HandoverError, ReadError
from agents.mps import Mps
from agents.plugin import handover
from agents.plugin.answer import AnswerSettings
from agents.plugin.checkpoint import FILE_NAME
from agents.plugin.service import device_list
from agents.plugin.wire import wire
from pipeline.events import DEFAULT_SLOTS, MAX_CARDS, Card
from pipeline.kube.client import ApiError
from tests.support.manifests import container, pod
from tests.support.scripted_node import Node

CARDS = [
    Card(index=0, uuid="G0", model="T4", memory_mib=16384, reserved_mib=384),
    Card(index=1, uuid="G1", model="T4", memory_mib=16384, reserved_mib=384),
    Card(index=2, uuid="G2", model="T4", memory_mib=16384, fault="Xid 79"),
    Card(index=3, uuid="G3", model="A100", memory_mib=40960, mig=True),
]
WHOLE = ("G0", 16000, 100)


def booked(manifest, **containers):
    """Each container's (UUID, MiB, cores), or a list of them."""
    shares = {
        name: [
            {"uuid": uuid, "index": 0, "memory_mib": mib, "cores": cores}
            for uuid, mib, cores in (given if isinstance(given, list) else [given])
        ]
        for name, given in containers.items()
    }
    text = json.dumps({"version": 1, "containers": shares})
    manifest["metadata"]["annotations"]["gpubus.io/assignment"] = text
    return manifest


def share(name, mib, cores=0, card="G0"):
    return booked(pod(name, gpu=1, mem=mib, cores=cores), main=(card, mib, cores))


def slots(count):
    return [f"s{number}" for number in range(count)]


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path, CARDS)


REFUSED = {
    "no booking": ([], pod(gpu=1), "no GPU booking"),
    "a garbled booking": ([], pod(gpu=1, annotations={"gpubus.io/assignment": "{"}), "unreadable"),
    "another container's": ([], booked(pod(gpu=1), other=WHOLE), "not for the containers"),
    "another node's card": ([], share("p", 1, card="G9"), "G9 is not on this node"),
    "a failed card": ([], share("p", 1, card="G2"), r"no new pods \(Xid 79\)"),
    "a MIG card": ([], share("p", 1, card="G3"), "MIG mode"),
    "less than it asks": ([], booked(pod(gpu=1, mem=8000), main=("G0", 1, 0)), "asks for 8000 MiB"),
    "other compute": ([], booked(pod(gpu=1, mem=1), main=("G0", 1, 50)), "and 0% of compute"),
    "too few cards": ([], booked(pod(gpu=2), main=WHOLE), "2 different card"),
    "one card twice": ([], booked(pod(gpu=2), main=[WHOLE, WHOLE]), "2 different card"),
    "the driver's reserve": ([share("a", 8000)], share("p", 8001), "16001 of 16000 MiB"),
    "too much compute": ([share("a", 1, 60)], share("p", 1, 50), "110% of its compute"),
    "an exclusive card": ([share("a", 1, 100)], share("p", 1), "for itself"),
}  # fmt: skip


@pytest.mark.parametrize(("served", "manifest", "cause"), REFUSED.values(), ids=REFUSED)
async def test_a_booking_that_does_not_hold_is_refused(node, served, manifest, cause):
    for other in served:
        await node.admit(other)
    with pytest.raises(HandoverError, match=cause):
        await node.admit(manifest)


async def test_init_containers_count_at_their_peak_and_sidecars_throughout(node):
    first = [container("i", gpu=1, mem=10000), container("s", gpu=1, mem=4000, sidecar=True)]
    sizes = {"i": ("G0", 10000, 0), "s": ("G0", 4000, 0), "main": ("G0", 7000, 0)}
    await node.admit(booked(pod("a", init=first, gpu=1, mem=7000), **sizes))
    await node.admit(share("b", 5000))
    with pytest.raises(HandoverError, match="16001 of"):
        await node.admit(share("c", 1))


async def test_a_running_pod_counts_without_the_checkpoint_and_a_waiting_one_does_not(node):
    node.add(share("running", 9000), phase="Running", startTime="now")
    node.add(share("ended", 9000), phase="Failed", startTime="now")
    await node.admit(share("a", 7000))
    with pytest.raises(HandoverError, match="16001 of"):
        await node.admit(share("b", 1))


async def test_a_card_that_nvidias_plugin_gave_out_is_taken(node):
    node.add(pod("old", gpu=1), phase="Running", startTime="now")
    node.store("old", "main", ["G0"], wire.Answer())
    with pytest.raises(HandoverError, match="over-booked"):
        await node.admit(share("p", 1))


async def test_a_booking_that_is_edited_between_two_containers_is_refused(node):
    both = pod("p", container("a", gpu=1), container("b", gpu=1))
    other = ("G1", 16000, 100)
    node.before_list = lambda: node.entries and booked(both, a=other, b=WHOLE) and None
    with pytest.raises(HandoverError, match="edited during admission"):
        await node.admit(booked(both, a=WHOLE, b=other))


async def test_it_waits_out_a_second_candidate_and_a_failed_read(node):
    stale, reads = node.add(share("rejected", 1, card="G1")), []

    def third_time_lucky():
        reads.append(None)
        if len(reads) == 1:
            raise ApiError("the API server answered 500")
        if len(reads) == 3:
            stale["status"] = {"phase": "Failed"}

    node.before_list = third_time_lucky
    assert (await node.admit(share("p", 1)))["main"]["NVIDIA_VISIBLE_DEVICES"] == "G0"


DOUBTS = {
    "two candidates": (lambda node: node.add(share("q", 1)), "any of 2 pods"),
    "none": (lambda node: node.pods.clear(), "no pod on this node is waiting"),
    "another size": (lambda node: node.pods.clear() or node.add(pod("q", gpu=2)), "asks for 2"),
    "a new checkpoint format": (lambda node: (node.folder / FILE_NAME).write_text('{"Data": {}}'), "cannot read"),
    "a hung API server": (lambda node: setattr(node, "before_list", asyncio.Event().wait), "too slow"),
}  # fmt: skip


@pytest.mark.parametrize(("disturb", "cause"), DOUBTS.values(), ids=DOUBTS)
async def test_it_never_picks(node, monkeypatch, disturb, cause):
    monkeypatch.setattr(handover, "IDENTIFY_WITHIN_S", 1)
    node.add(share("p", 1))
    disturb(node)
    with pytest.raises(HandoverError, match=cause):
        await node.plugin.allocate(1)


async def test_prestart_needs_every_entry_with_those_ids_to_be_its_owners(node):
    await node.admit(share("p", 1))
    await node.plugin.verify(["0"])
    with pytest.raises(HandoverError, match="no record"):
        await node.plugin.verify(["0", "1"])
    node.add(share("q", 1))
    node.store("someone-else", "main", ["0"], await node.plugin.allocate(1))
    with pytest.raises(HandoverError, match="not booked for this container"):
        await node.plugin.verify(["0"])
    (node.folder / FILE_NAME).write_text("{")
    with pytest.raises(ReadError, match="cannot read"):
        await node.plugin.verify(["0"])


async def test_limits_name_each_card_and_do_not_lapse_when_mps_is_switched_off(node):
    node.settings = AnswerSettings(mps=Mps(node.folder))
    slices = pod(gpu=2, **{"nvidia.com/gpu-4gb": 1})
    env = (await node.admit(booked(slices, main=[("G0", 4096, 0), ("G1", 4096, 0)])))["main"]
    assert env["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"] == "G0=4096M,G1=4096M"
    assert not env.keys() & {"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "ALIYUN_COM_GPU_MEM_IDX"}
    node.settings = AnswerSettings()
    with pytest.raises(HandoverError, match="needs MPS"):
        await node.plugin.verify(["0"])


@pytest.mark.parametrize(
    ("size", "mib", "expected"),
    [(2, 2048, ["16", "4", "2"]), (2048, 2048, ["16384", "4096", "2048"]), (8, 8, ["16384", "16", "8"]), ("512Mi", 512, ["16384", "1024", "512"])],
)  # fmt: skip
@pytest.mark.parametrize("own_unit", ["GiB", "MiB"])
async def test_gpushares_variables_are_in_the_servers_unit(node, own_unit, size, mib, expected):
    node.settings = AnswerSettings(gpushare_unit=own_unit)
    both = pod("p", *(container(name, gpu=1, gpushare=size) for name in "ab"))
    env = (await node.admit(booked(both, a=("G0", mib, 0), b=("G1", mib, 0))))["b"]
    names = ("IDX", "DEV", "POD", "CONTAINER")
    assert [env[f"ALIYUN_COM_GPU_MEM_{name}"] for name in names] == ["1", *expected]


async def test_eight_cards_of_143771_are_all_usable_and_any_device_list_fits_the_kubelet(node):
    cards = [Card(index=n, uuid=f"G{n}", model="H200", memory_mib=143771) for n in range(8)]
    node.add(booked(pod(gpu=8, mem=143771), main=[(card.uuid, 143771, 0) for card in cards]))
    node.cards = cards
    await node.plugin.allocate(8)
    assert len(wire.DeviceList.FromString(device_list(slots(8 * DEFAULT_SLOTS))).devices) == 384
    assert len(device_list(slots(MAX_CARDS * 1024))) < 4_194_304
