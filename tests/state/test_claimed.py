"""Claims on NVIDIA's DRA driver: what is counted, in any order of events, and what is queued."""

from itertools import permutations

import msgspec
import pytest

from consumers.state.refusals import Refusal
from pipeline.claims import DRIVER, ResourceClaim, ResourceSlice
from pipeline.device_classes import DeviceClass
from pipeline.manifests import read_request
from pipeline.request import CLAIMED_GPUS, RequestError
from pipeline.routing.claimed import ClaimSpec, marked, read_claimed
from tests.support.manifests import decoded, pod, waiter
from tests.support.world import World, kube_node

MINE = {"resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": "t"}]}


def device(name, memory="100Mi", **attributes):
    texts = {key: {"string": text} for key, text in attributes.items()}
    return {"name": name, "attributes": texts, "capacity": {"memory": {"value": memory}}}


def dra_node(world):
    """The node a, with three cards of 100 MiB and no plugin."""
    world.add_node("a", 100, 100, 100, mode="observe")
    node = kube_node("a")
    node.status.allocatable.pop("nvidia.com/gpu")
    world.view.node_seen(node)


def publish(world):
    devices = [device(f"d{n}", uuid=f"a-{n}") for n in range(2)]
    devices.append(device("mig", "25Mi", uuid="MIG-1", parentUUID="a-2"))
    spec = {"nodeName": "a", "pool": {"name": "a"}, "devices": devices}
    item = msgspec.convert({"metadata": {}, "spec": spec}, ResourceSlice)
    world.view.dra_changed(world.view.dra.slice_seen("s", item))


def allocate(world, users, *results):
    given = [{"driver": DRIVER, "pool": "a"} | each for each in results]
    reserved = [{"uid": f"uid-{name}", "name": name} for name in users]
    status = {"allocation": {"devices": {"results": given}}, "reservedFor": reserved}
    item = msgspec.convert({"metadata": {"name": "c"}, "status": status}, ResourceClaim)
    world.view.dra_changed(world.view.dra.claim_seen("default/c", item))


def run(world, name):
    world.offer(waiter(name, spec=MINE | {"nodeName": "a"}))


def booked(world):
    return {c.pod: sorted(load.memory_mib for load in c.loads.values()) for c in world.view.ledger}


RESULTS = {
    "two cards": ([{"device": "d0"}, {"device": "d1"}], [100, 100]),
    "an instance": ([{"device": "mig"}], [25]),
    "part of a card": ([{"device": "d0", "consumedCapacity": {"memory": "40Mi"}}], [40]),
    "a monitor": ([{"device": "d0", "adminAccess": True}], None),
    "another driver's device": ([{"device": "d0", "driver": "nic.example.com"}], None),
}


@pytest.mark.parametrize(("results", "mib"), RESULTS.values(), ids=list(RESULTS))
def test_a_claim_is_charged_whichever_watch_is_first(results, mib):
    steps = dra_node, publish, lambda w: allocate(w, ["p"], *results), lambda w: run(w, "p")
    for order in permutations(steps):
        world = World()
        for step in order:
            step(world)
        assert booked(world) == ({"default/p": mib} if mib else {})


def test_a_shared_claim_counts_once_and_its_card_is_free_only_when_the_claim_is():
    world = World()
    for step in (dra_node, publish, lambda w: run(w, "p"), lambda w: run(w, "q")):
        step(world)
    allocate(world, ["p", "q"], {"device": "d0"}, {"device": "d1"})
    assert list(booked(world)) == ["default/p"]
    world.end("p")
    allocate(world, ["q"], {"device": "d0"}, {"device": "d1"})
    assert list(booked(world)) == ["default/q"]
    world.end("q")
    wanting = waiter("next", spec=MINE, **{CLAIMED_GPUS: 1})
    assert world.filter(wanting).passed == []
    allocate(world, [])
    assert world.filter(wanting).passed == ["a"]


@pytest.mark.parametrize("stands_for", ["", "nvidia.com/gpu"])
def test_each_pod_goes_only_where_its_way_of_asking_is_served(stands_for):
    world = World()
    world.add_node("plugin", 100)
    dra_node(world)
    publish(world)
    spec = {"selectors": [{"cel": {"expression": f"device.driver == '{DRIVER}'"}}]}
    item = {"metadata": {}, "spec": spec | {"extendedResourceName": stands_for}}
    world.view.dra_changed(world.view.dra.class_seen(DRIVER, msgspec.convert(item, DeviceClass)))
    refused = world.filter(waiter("by-limit", gpu=1)).refused
    assert refused == ({} if stands_for else {"a": Refusal.CLAIMS_ONLY})
    world.end("by-limit")
    by_claim = waiter("by-claim", spec=MINE, **{CLAIMED_GPUS: 2})
    assert world.filter(by_claim).refused == {"plugin": Refusal.NO_DRA}


CLASSES = {DRIVER: True, "h100": True, "mig.nvidia.com": False}
ONE = {"deviceClassName": DRIVER}
ASKED = {
    "two requests": ([{"exactly": ONE}, {"exactly": ONE | {"count": 2}}], 3, False, ""),
    "a selector": ([{"exactly": ONE | {"selectors": [{}]}}], 1, True, ""),
    "a site's class": ([{"exactly": {"deviceClassName": "h100"}}], 1, True, ""),
    "a network card": ([{"exactly": {"deviceClassName": "nic"}}], 0, False, ""),
    "a monitor": ([{"exactly": ONE | {"adminAccess": True}}], 0, False, ""),
    "all": ([{"exactly": ONE | {"allocationMode": "All"}}], 0, False, "number is open"),
    "alternatives": ([{"firstAvailable": [ONE]}], 0, False, "number is open"),
    "an instance": ([{"exactly": {"deviceClassName": "mig.nvidia.com"}}], 0, False, "part of a"),
    "capacity": ([{"exactly": ONE | {"capacity": {"requests": {}}}}], 0, False, "part of a"),
    "no template": (None, 0, False, "t could not be read"),
}  # fmt: skip


@pytest.mark.parametrize(("requests", "cards", "selects", "told"), ASKED.values(), ids=list(ASKED))
def test_what_is_queued_and_what_is_told(requests, cards, selects, told):
    spec = requests and msgspec.convert({"devices": {"requests": requests}}, ClaimSpec)
    manifest = pod(spec=MINE)
    found = read_claimed(decoded(manifest), {"gpu": spec}, CLASSES, served=True)
    assert (found.cards, found.selects, bool(found.warning)) == (cards, selects, bool(told))
    assert told in found.warning
    if cards:
        summary = World().offer(marked(manifest, found))
        assert (summary.request.peak_count, summary.may_preempt) == (cards, not selects)
        assert "no agent" in read_claimed(decoded(manifest), {"gpu": spec}, CLASSES, False).warning


@pytest.mark.parametrize("options", [{}, {"spec": MINE, "mem": 10}])
def test_nobody_else_writes_the_resource(options):
    with pytest.raises(RequestError, match="gpubus itself writes"):
        read_request(decoded(pod(**options, **{CLAIMED_GPUS: 1})))
