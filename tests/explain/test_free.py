"""`gpubus free` counts what a new pod could really have."""

import msgspec

from consumers.explain.free import FreeCards
from consumers.placement.trial import finish
from gpubus.render.free import draw_free
from pipeline.cordon import CORDON_PREFIX
from tests.placement.test_mig import h100
from tests.render.test_tables import drawn
from tests.support.manifests import pod
from tests.support.site import CARD_MIB, HOST, Site, job, singles
from tests.support.world import World, card

STATES = ("whole", "partly_free", "mig", "full", "held", "faulty", "cordoned", "closed")


def free(world):
    kept = vars(world).setdefault("free_cards", FreeCards(world.scheduler))
    rows = finish(kept.by_model(world.view.now))
    assert rows == finish(FreeCards(world.scheduler).by_model(world.view.now))
    assert all(sum(getattr(row, state) for state in STATES) == row.cards for row in rows)
    return rows


def states(row):
    return {state: getattr(row, state) for state in STATES if getattr(row, state)}


def edit(site, node, **sections):
    manifest = msgspec.to_builtins(site.cluster.nodes[node].manifest()) | {"kind": "Node"}
    site.cluster.apply(manifest | {key: manifest[key] | new for key, new in sections.items()})


def test_each_model_has_its_whole_cards_and_its_largest_share():
    world = World()
    world.add_node("a", 100, 100, card(100, fault="Xid 79"))
    world.add_node("b", 100, card(500, "H100"))
    world.schedule(pod("big", mem=200))
    large, t4 = free(world)
    assert (states(large), large.largest_share_mib) == ({"partly_free": 1}, 300)
    assert (states(t4), t4.most_on_one_node) == ({"whole": 3, "faulty": 1}, 2)
    assert "Tesla T4 3 of 4 2 100 MiB 1 faulty" in drawn(draw_free, [large, t4])
    world.wait(20, beating=["b"])
    assert states(free(world)[1]) == {"whole": 1, "faulty": 1, "closed": 2}


def test_cards_that_are_held_for_a_waiting_job_are_not_free():
    site = Site(4)
    site.submit(singles("low", 2, gpu=1))
    assert states(*free(site)) == {"whole": 2, "full": 2}
    site.submit(job("big", gpu=4, priority=9, spec={"preemptionPolicy": "Never"}))
    [row] = free(site)
    assert (states(row), row.largest_share_mib) == ({"held": 2, "full": 2}, 0)
    assert row.held_on == {"a": [0, 1, 2, 3]}


def test_cordons_taints_and_a_node_without_cpu():
    site = Site(2, 2, 2, 2)
    site.submit(job("hog", gpu=1, needs={"cpu": 64}, spec={"nodeSelector": {HOST: "d"}}))
    uuid = site.view.node("a").cards[0].card.uuid
    edit(site, "a", metadata={"annotations": {CORDON_PREFIX + uuid: ""}})
    edit(site, "b", spec={"unschedulable": True})
    edit(site, "c", spec={"taints": [{"key": "dedicated", "effect": "NoSchedule"}]})
    [row] = free(site)
    assert states(row) == {"whole": 3, "cordoned": 3, "full": 1, "closed": 1}
    assert (row.tainted, row.largest_share_mib) == (2, CARD_MIB)


def test_a_card_in_mig_mode_is_never_a_whole_card():
    world = World()
    world.add_node("a", h100(), h100())
    [row] = free(world)
    assert (states(row), row.largest_share_mib) == ({"mig": 2}, 0)
    assert (row.mig_room["1g.10gb"], row.mig_room["7g.80gb"]) == (14, 2)
    world.schedule(pod(mem=5000))
    [row] = free(world)
    assert (row.mig_room["1g.10gb"], row.mig_room["7g.80gb"]) == (13, 1)


def test_another_plugin_gives_whole_cards_or_its_own_devices():
    world = World()
    world.add_node("a", 100, 100, 100, mode="observe")
    world.schedule(pod(gpu=1))
    [row] = free(world)
    assert (states(row), row.largest_share_mib) == ({"whole": 2, "full": 1}, 0)
    sliced = world.add_node("b", card(100, "V100"), mode="observe")
    sliced.offered = [f"b-0::{number}" for number in range(4)]
    world.tick(*sliced.everything(world.wall_ms))
    assert (states(free(world)[1]), free(world)[1].plugin_devices) == ({"partly_free": 1}, 4)
