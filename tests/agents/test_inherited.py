"""The hand-over beside containers that an earlier plugin served."""

import json

import pytest

from agents.errors import HandoverError
from agents.plugin.checkpoint import FILE_NAME, gpushare_unit
from agents.plugin.wire import wire
from pipeline.assignment import ASSIGNMENT_ANNOTATION, Assignment, Share
from pipeline.events import Card
from tests.support.inherited import by_gpushare, by_hami
from tests.support.manifests import pod
from tests.support.scripted_node import Node


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path, [Card(index=0, uuid="G0", model="T4", memory_mib=16384)])


def share(name, mib):
    assignment = Assignment(version=1, containers={"main": (Share("G0", 0, mib, 0),)})
    return pod(name, gpu=1, mem=mib, annotations={ASSIGNMENT_ANNOTATION: assignment.to_json()})


def inherit(node, annotations, ids, **limits):
    node.add(pod("old", annotations=annotations, **limits), phase="Running", startTime="now")
    if ids:
        node.store("old", "main", ids, wire.Answer())


@pytest.mark.parametrize(
    ("annotations", "ids", "limits"),
    [(by_hami("G0,NVIDIA,12288,0:;"), ["G0-7"], {"gpu": 1, "mem": 12288}), (by_gpushare(0, 12), [], {"gpushare": 12})],
    ids=["HAMi", "gpushare"],
)  # fmt: skip
async def test_its_share_is_kept_from_newcomers(node, annotations, ids, limits):
    inherit(node, annotations, ids, **limits)
    await node.admit(share("fits", 4096))
    with pytest.raises(HandoverError, match="16385 of 16384"):
        await node.admit(share("p", 1))


@pytest.mark.parametrize(
    ("annotations", "ids"),
    [(by_hami("G0,NVIDIA:;"), ["G0-7"]), ({}, ["G0::3"]), (by_gpushare(5, 1), [])],
    ids=["garbled", "time slices", "no such card"],
)
async def test_nobody_is_admitted_beside_a_pod_whose_cards_are_unknown(node, annotations, ids):
    inherit(node, annotations, ids, gpu=1, mem=1)
    with pytest.raises(HandoverError, match="default/old got its GPUs from an earlier plugin"):
        await node.admit(share("p", 1))


async def test_its_containers_restart_but_an_unstamped_slot_of_ours_does_not(node):
    inherit(node, by_hami("G0,NVIDIA,1,0:;"), ["G0-7"], gpu=1, mem=1)
    await node.plugin.verify(["G0-7"])
    node.store("other", "main", ["3"], wire.Answer())
    with pytest.raises(HandoverError, match="not booked for this container"):
        await node.plugin.verify(["3"])


async def test_gpushares_pod_is_read_in_the_unit_that_it_was_placed_in(node):
    inherit(node, by_gpushare(0, 12288, 16384), [], gpushare=12288)
    await node.admit(share("fits", 4096))
    with pytest.raises(HandoverError, match="16385 of 16384"):
        await node.admit(share("p", 1))


@pytest.mark.parametrize(("units", "unit"), [(0, "GiB"), (288, "GiB"), (2048, "MiB")])
def test_the_stand_in_counts_as_gpushares_plugin_did(tmp_path, units, unit):
    ids = [f"G{card}-_-{number}" for card in range(8) for number in range(units)]
    data = {"PodDeviceEntries": None, "RegisteredDevices": {"aliyun.com/gpu-mem": ids or None}}
    (tmp_path / FILE_NAME).write_text(json.dumps({"Data": data}))
    assert gpushare_unit(tmp_path) == unit


async def test_a_refusal_does_not_name_another_namespaces_pod(node, caplog):
    inherit(node, {}, ["G0::3"], gpu=1, mem=1)
    newcomer = share("p", 1)
    newcomer["metadata"]["namespace"] = "zebra"
    with pytest.raises(HandoverError, match=r"^another team's pod"):
        await node.admit(newcomer)
    assert "default/old" in caplog.text
