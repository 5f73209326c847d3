"""Who may hold room, and which gangs find an arrangement."""

import itertools

import pytest

from consumers.scheduler.order import RESUME_WITHIN_S
from gpubus.inputs.nodes import GpuSpec
from pipeline.assignment import UNGATED_ANNOTATION
from pipeline.gangs import PLAN_ANNOTATION
from tests.support.manifests import gang_labels
from tests.support.quotas import elastic
from tests.support.site import (
    CARD_MIB,
    DATA,
    NEVER,
    ZONE,
    Site,
    apart_from,
    job,
    near,
    singles,
    spread,
)

RDMA = "rdma/hca"


def relabel(site, manifest, gang, size, **notes):
    own = manifest["metadata"]
    own = own | {"labels": own["labels"] | gang_labels(gang, size), "annotations": notes}
    site.apply(manifest | {"metadata": own, "status": {"phase": "Running"}})


@pytest.mark.parametrize("plan", [{}, {PLAN_ANNOTATION: '{"tiny": "a", "new": "a"}'}])
def test_labels_on_a_running_pod_buy_no_place(plan):
    site = Site(2)
    site.submit(tiny := job("tiny", mem=1), job("x", gpu=1), job("older", gpu=1))
    relabel(site, tiny[0], "g", 2, **plan)
    site.submit(job("new", gpu=1, labels=gang_labels("g", 2)))
    site.end("x")
    assert (site.nodes_of("older"), site.nodes_of("new"), site.earmarks(from_equals=True)) == (
        "a",
        "",
        {},
    )


@pytest.mark.parametrize(("gpu", "first"), [(1, True), (2, False)])
def test_only_a_member_like_the_one_that_left_is_a_replacement(gpu, first):
    site = Site(2, 2)
    site.submit(job("g", 2, gpu=1), job("peer", gpu=2))
    site.cluster.delete("g1")
    site.submit(job("again", gpu=gpu, labels=gang_labels("g", 2)))
    assert list(site.earmarks(from_equals=True)) == ["again"] * first


def test_a_replacement_holds_room_for_a_bounded_time_and_never_its_own_gangs():
    site = Site(2, 2)
    site.submit(job("g", 2, gpu=2))
    site.stubborn.add("g1")
    site.cluster.delete("g1")
    site.submit(job("again", gpu=2, labels=gang_labels("g", 2)))
    assert site.earmarks(from_equals=True) == {"again": site.view.resident("g1").node}
    site.run(int(RESUME_WITHIN_S) + 60, every=60)
    assert site.earmarks(from_equals=True) == {}
    site.end("g1")
    assert site.nodes_of("again")


SCARCE = {
    "a device": ({RDMA: 4}, {"needs": {RDMA: 1}}, {"needs": {RDMA: 4}}),
    "storage": ({"ephemeral-storage": 4}, {"needs": {"ephemeral-storage": 1}}, {"needs": {"ephemeral-storage": 4}}),
    "anti-affinity": ({}, {}, {"spec": apart_from("small")}),
}  # fmt: skip


@pytest.mark.parametrize(("has", "small", "big"), SCARCE.values(), ids=list(SCARCE))
def test_small_pods_do_not_starve_one_that_never_preempts(has, small, big):
    site = Site(4, has=has)
    pods = singles("small", 12, gpu=1, **small)
    site.submit(pods[:4])
    site.submit(job("big", gpu=1, priority=1000, **big | {"spec": NEVER | big.get("spec", {})}))
    site.submit(pods[4:])
    for number in range(4):
        assert not site.nodes_of("big")
        site.end(f"small{number}")
    assert (site.nodes_of("big"), site.evicted) == ("a", [])


HOPELESS = {
    "storage": {"needs": {"ephemeral-storage": "1Ti", "cpu": 8}},
    "a device that no node has": {"needs": {RDMA: 1, "cpu": 8}},
    "a neighbour that does not exist": {"spec": near("absent")},
    "a port of a pod without GPUs": {"port": 9100},
}


@pytest.mark.parametrize("wants", HOPELESS.values(), ids=list(HOPELESS))
def test_no_room_is_held_for_a_pod_that_could_not_use_it(wants):
    site = Site(8, 8, has={"ephemeral-storage": "100Gi"})
    site.submit(
        singles("exporter", 2, port=9100, priority=2000), job("x", gpu=1, needs={"cpu": 64})
    )
    site.submit(job("big", gpu=8, priority=1000, **wants), singles("small", 15, gpu=1))
    assert (site.earmarks(), len(site.nodes_of("small")), site.evicted) == ({}, 15, [])


def unlike(asks):
    size = len(asks)
    labels = gang_labels("g", size) | {"app": "g"}
    return [job(f"g{n}", labels=labels, **each)[0] for n, each in enumerate(asks)]


ARRANGEMENTS = {
    "whole cards": ((8, 8), [{"gpu": n} for n in (4, 3, 3, 2, 2, 2)]),
    "three nodes": ((8, 8, 8), [{"gpu": n} for n in (5, 4, 4, 3, 3, 3, 2)]),
    "shares of one node's cards": ((2,), [{"mem": CARD_MIB * n // 8} for n in (4, 3, 3, 2, 2, 2)]),
    "cpu": ((8, 8), [{"gpu": 1, "needs": {"cpu": 8 * n}} for n in (4, 3, 3, 2, 2, 2)]),
    "a small member that is tied to one node": ((2, 2), [{"gpu": 2}, {"gpu": 1, "on": "a"}]),
    "or to the other": ((2, 2), [{"gpu": 2}, {"gpu": 1, "on": "b"}]),
}


@pytest.mark.parametrize("full", [False, True], ids=["on free room", "by preemption"])
@pytest.mark.parametrize(("widths", "asks"), ARRANGEMENTS.values(), ids=list(ARRANGEMENTS))
def test_a_gang_of_unlike_members_starts_if_it_can(widths, asks, full):
    site = Site(*widths)
    site.submit(singles("low", sum(widths) * full, gpu=1, priority=-1), unlike(asks))
    site.run(2)
    assert len(site.nodes_of("g")) == len(asks)
    assert len(site.evicted) == full * sum(ask.get("gpu") or ask["mem"] / CARD_MIB for ask in asks)


def test_every_small_gang_starts_exactly_if_some_arrangement_exists():
    for sizes in itertools.combinations_with_replacement((2, 3, 4, 5), 4):
        site, widths = Site(6, 5, 3), (6, 5, 3)
        site.submit(unlike([{"gpu": n} for n in sizes]))
        exists = any(
            all(sum(n for n, at in zip(sizes, homes, strict=True) if at == node) <= width for node, width in enumerate(widths))
            for homes in itertools.product(range(3), repeat=4)
        )  # fmt: skip
        assert len(site.nodes_of("g")) == 4 * exists, sizes


@pytest.mark.parametrize(
    ("rule", "want"), [(near("g", ZONE), "bbcc"), (spread("g", ZONE), "aabb")], ids=["together", "spread"]
)  # fmt: skip
def test_a_gangs_members_count_as_each_others_neighbours(rule, want):
    site = Site(2, 2, 2, zones="xyy")
    site.submit(job("g", 4, gpu=1, spec=rule))
    assert site.nodes_of("g").replace("c", "b") == want.replace("c", "b")


def test_a_pod_starts_once_its_neighbour_has_come_or_gone():
    site = Site(2, 2, zones="xx")
    site.submit(job("cache", gpu=1, on="a", spec={"schedulingGates": [{}]}), job("noisy", on="a"))
    site.submit(job("x", gpu=1, on="b", spec=near("cache", ZONE)))
    site.submit(job("y", gpu=1, on="b", spec=apart_from("noisy", ZONE)))
    assert site.nodes_of("x") + site.nodes_of("y") == ""
    site.submit(job("cache", gpu=1, on="a"))
    site.end("noisy")
    assert site.nodes_of("x") + site.nodes_of("y") == "bb"


def test_a_waiting_pod_follows_its_claim_once_that_is_bound():
    site = Site(1, 1)
    site.submit(singles("x", 2, gpu=1), job("p", gpu=1, spec=DATA), job("q", gpu=1))
    site.volume_on(site.view.resident("x1").node)
    site.end("x0")
    assert (site.nodes_of("p"), len(site.nodes_of("q"))) == ("", 1)
    site.end("x1")
    assert site.nodes_of("p")


def test_a_wait_begins_when_the_last_gate_is_removed_and_the_next_leader_is_told():
    site = Site(1)
    site.submit(job("x", gpu=1), job("parked", gpu=1, spec={"schedulingGates": [{}]}))
    site.run(13 * 3600, every=3600)
    site.submit(job("older", gpu=1))
    released = site.view.now
    site.submit(job("parked", gpu=1))
    assert site.cluster.pods["parked"].annotations == {UNGATED_ANNOTATION: f"{released:.0f}"}
    site.end("x")
    assert (site.nodes_of("older"), site.nodes_of("parked")) == ("a", "")


@pytest.mark.parametrize(("stamp", "first"), [("1", "older"), ("soon", "older"), ("1900000000", "later")])  # fmt: skip
def test_the_annotation_of_a_release_can_only_send_a_pod_back(stamp, first):
    site, forged = Site(1), {UNGATED_ANNOTATION: stamp}
    notes = [forged, {}] if first == "later" else [{}, forged]
    site.submit(job("x", gpu=1), job("older", gpu=1, annotations=notes[0]))
    site.submit(job("later", gpu=1, annotations=notes[1]))
    site.end("x")
    assert site.nodes_of(first) == "a"


def test_the_free_card_is_held_though_two_busy_ones_have_better_links():
    links = [{1: 12}, {0: 12}, None, None]
    site = Site([GpuSpec(model="Tesla T4", memory_mib=CARD_MIB, nvlinks=each) for each in links])
    site.submit(singles("old", 4, gpu=1))
    site.end(*[each.uid for each in site.view.ledger if "GPU-a-3" in each.loads])
    site.submit(job("big", priority=10, gpu=2, spec=NEVER), job("small", gpu=1))
    assert (site.earmarks()["big"], site.nodes_of("small")) == ("a", "")


def test_a_pod_that_selects_dear_cards_is_not_owed_the_price_of_cheap_ones():
    site = Site(1, [GpuSpec(model="NVIDIA A100", memory_mib=4 * CARD_MIB, reserved_mib=0)])
    site.apply(elastic("a", 16), elastic("b", 0))
    site.submit(job("a/dear", gpu=1, on="b"), job("b/borrower", gpu=1))
    site.run(3)
    assert (site.nodes_of("dear"), site.nodes_of("borrower")) == ("", "a")
