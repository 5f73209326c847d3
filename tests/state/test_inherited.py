"""Pods that gpushare or HAMi placed before we came."""

import pytest

from consumers.state.holdings import held_gpus
from consumers.state.refusals import Refusal
from tests.support.inherited import by_gpushare, by_hami
from tests.support.manifests import container, pod
from tests.support.world import World, card

OURS = '{"version":1,"containers":{"main":[{"uuid":"a-1","index":1,"memory_mib":2048,"cores":0}]}}'
ALLOCATION = "scheduler.framework.gpushare.allocation"
TWO = [container("one", gpu=1, mem=1000), container("cpu"), container("two", gpu=1, mem=500)]
TWO_SHARES = [container("cpu"), container("one", gpushare=2), container("two", gpushare=3)]


def placed(annotations, *containers, **options):
    return pod("old", *containers, annotations=annotations, spec={"nodeName": "a"}, **options)


@pytest.fixture
def world():
    world = World()
    world.add_node("a", *[card(16384, reserved_mib=384)] * 2)
    return world


COUNTED = {
    "gpushare's index": (placed(by_gpushare(1, 4), gpushare=4), [0, 4096]),
    "all its containers on that card": (placed(by_gpushare(0, 5), *TWO_SHARES), [5120, 0]),
    "its allocation before its index": (placed(by_gpushare(0, 5) | {ALLOCATION: '{"1":{"1":2},"2":{"0":3}}'}, *TWO_SHARES), [3072, 2048]),
    "no more than the card has": (placed(by_gpushare(0, 16), gpushare=16), [16000, 0]),
    "the request, if the annotation was edited down": (placed(by_hami("a-0,NVIDIA,1,0:;"), gpu=1, mem=9000), [9000, 0]),
    "the annotation, if it is more": (placed(by_hami("a-0,NVIDIA,8192,0:;"), gpu=1, percent=50), [8192, 0]),
    "HAMi's two cards": (placed(by_hami("a-0,NVIDIA,3000,30:a-1,NVIDIA,3000,30:;"), gpu=2, mem=3000, cores=30), [3000, 3000]),
    "its whole card": (placed(by_hami("a-1,NVIDIA,16384,100:;"), gpu=1), [0, 16000]),
    "an empty entry": (placed(by_hami("a-1,NVIDIA,1000,0:;;a-0,NVIDIA,500,0:;"), *TWO), [500, 1000]),
    "a dummy entry, out of place": (placed(by_hami("a-1,NVIDIA,1000,0:;a-0,NVIDIA,500,0:;,,0,0:;"), *TWO), [500, 1000]),
    "an init container at its peak": (placed(by_hami("a-0,NVIDIA,900,0:;a-0,NVIDIA,400,0:;"), init=[container("i", gpu=1, mem=900)], gpu=1, mem=400), [900, 0]),
    "ours before theirs": (placed(by_gpushare(0, 2) | {"gpubus.io/assignment": OURS}, gpushare=2), [0, 2048]),
}  # fmt: skip


@pytest.mark.parametrize(("manifest", "charged"), COUNTED.values(), ids=COUNTED)
def test_a_pod_is_charged_where_it_was_put(world, manifest, charged):
    world.offer(manifest)
    assert (world.charged("a"), world.view.node("a").refusal) == (charged, None)
    world.view.pod_gone("uid-old")
    assert world.charged("a") == [0, 0]


DOUBTED = {
    "no such index": placed(by_gpushare(2, 1), gpushare=1),
    "gpushare's mark of failure": placed(by_gpushare(-1, 1), gpushare=1),
    "not a number": placed(by_gpushare("first", 1), gpushare=1),
    "a garbled allocation": placed(by_gpushare(0, 1) | {ALLOCATION: "{"}, gpushare=1),
    "an allocation that lacks a container": placed({ALLOCATION: '{"1":{"1":2}}'}, *TWO_SHARES),
    "gpushare's marks on a whole card": placed(by_gpushare(0, 1), gpu=1),
    "another node's card": placed(by_hami("b-0,NVIDIA,1,0:;"), gpu=1, mem=1),
    "no sizes": placed(by_hami("a-0,NVIDIA:;"), gpu=1, mem=1),
    "a negative size": placed(by_hami("a-0,NVIDIA,-5,0:;"), gpu=1, mem=1),
    "too few cards": placed(by_hami("a-0,NVIDIA,1,0:;"), gpu=2, mem=1),
    "nothing": placed(by_hami(";"), gpu=1, mem=1),
    "a MIG instance": placed(by_hami("a-0[1-0],NVIDIA,10240,0:;"), gpu=1, mem=8000),
    "an ambiguous request": placed(by_hami("a-0,NVIDIA,1,0:;"), gpu=1, mem=1, percent=5),
    "ours is garbled": placed(by_gpushare(0, 1) | {"gpubus.io/assignment": "{"}, gpushare=1),
}


@pytest.mark.parametrize("manifest", DOUBTED.values(), ids=DOUBTED)
def test_what_cannot_be_believed_closes_the_node(world, manifest):
    world.offer(manifest)
    assert world.schedule(pod(mem=1)) == {Refusal.UNBOOKED_POD}


def test_the_wrong_unit_frees_no_room():
    world = World(gpushare_unit="MiB")
    world.add_node("a", 16384)
    world.offer(placed(by_gpushare(0, 12), gpushare=12))
    assert world.schedule(pod(mem=8000)) == {Refusal.UNBOOKED_POD}


def test_a_pod_seen_before_its_cards_is_counted_once_they_are_and_edits_move_nothing():
    world = World()
    world.offer(placed(by_gpushare(1, 12), gpushare=12))
    world.update("old", metadata={"annotations": by_gpushare(0, 1)})
    world.add_node("a", 16384, 16384)
    world.update("old", status={"startTime": "now"})
    assert world.charged("a") == [0, 12288]
    assert world.schedule(pod("first", mem=10000)) == {"main": [("a-0", 10000)]}
    assert world.schedule(pod("second", mem=10000)) == {Refusal.MEMORY}


def test_the_pods_of_an_over_sold_card_are_billed_one_card_together(world):
    for name, mib in {"x": 16000, "y": 8000, "z": 8000}.items():
        marks = by_hami(f"a-0,NVIDIA,{mib},0:;")
        world.offer(pod(name, annotations=marks, spec={"nodeName": "a"}, gpu=1, mem=mib))
    shares = [held_gpus(world.view, charge)[0].share for charge in world.view.ledger]
    assert shares == [0.5, 0.25, 0.25]
