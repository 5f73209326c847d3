"""Until a planned drain begins, its cards take the jobs that it would not hurt."""

import msgspec
import pytest

from consumers.explain.diagnosis import Diagnoser
from consumers.explain.planner import Candidate, Planner
from consumers.placement.policy import Binpack
from consumers.state.refusals import Refusal
from consumers.state.snapshot import ClusterSnapshot
from pipeline.cordon import DRAIN_AT_PREFIX
from pipeline.routing.kin import read_owner
from tests.support.site import ZONE, Site, job

HOUR = 3600
KEPT = {"volcano.sh/preemptable": "false"}


def plan_drain(site, node, cards=slice(None), in_s=HOUR):
    manifest = msgspec.to_builtins(site.cluster.nodes[node].manifest())
    uuids = [card.uuid for card in site.cluster.nodes[node].cards[cards]]
    at = str(int(site.view.time_s + in_s))
    manifest["metadata"]["annotations"] = {DRAIN_AT_PREFIX + uuid: at for uuid in uuids}
    site.apply(manifest | {"kind": "Node"})
    site.run(1)


def owned(manifests):
    for each in manifests:
        each["metadata"]["ownerReferences"] = [{"kind": "Job", "uid": "j", "controller": True}]
    return manifests


def handed_down(**spec):
    owner = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "j"}, "spec": spec}
    return {"annotations": dict(read_owner(owner).ancestor.notes)}


def lasting(seconds):
    return {"spec": {"activeDeadlineSeconds": seconds}}


CASES = {
    "a pod that ends before": (lambda **ask: job("x", **lasting(HOUR - 100), **ask), "a", "a"),
    "a Job that ends before": (lambda **ask: owned(job("x", **handed_down(activeDeadlineSeconds=60, backoffLimit=0), **ask)), "a", "a"),
    "a pod whose grace period ends after": (lambda **ask: job("x", **lasting(HOUR - 20), **ask), "b", ""),
    "a pod that declares nothing": (lambda **ask: job("x", **ask), "b", ""),
    "one that may be evicted": (lambda **ask: owned(job("x", **ask)), "b", "a"),
    "a Job without retries": (lambda **ask: owned(job("x", **handed_down(backoffLimit=0), **ask)), "b", ""),
    "one that may not": (lambda **ask: owned(job("x", annotations=KEPT, **ask)), "b", ""),
}  # fmt: skip


@pytest.mark.parametrize("ask", [{"gpu": 1}, {"mem": 4000}], ids=["card", "share"])
@pytest.mark.parametrize("gate_over", [0, 1])
@pytest.mark.parametrize(("make", "with_room", "without"), CASES.values(), ids=list(CASES))
def test_who_starts_on_a_node_that_is_due(make, with_room, without, gate_over, ask):
    for widths, want in (((2, 2), with_room), ((2,), without)):
        site = Site(*widths, gate_over=gate_over)
        site.submit(job("busy", mem=4000))  # Packing would choose this node.
        plan_drain(site, "a")
        site.apply(*make(**ask))
        traits = {name: site.view.kube_node(name).traits for name in site.cluster.nodes}
        planner = Planner(ClusterSnapshot.of(site.view), traits, Binpack())
        (planned,) = planner.plan([Candidate(site.view.pods["x"])], []).pods
        site.run(2)
        assert (site.nodes_of("x"), planned.node or "") == (want, want)


@pytest.mark.parametrize("made", [owned, list])
def test_the_other_cards_of_the_node_come_first(made):
    site = Site(2)
    plan_drain(site, "a", slice(0, 1))
    site.submit(made(job("x", gpu=1)), made(job("y", gpu=1)))
    assert list(site.view.ledger.get("x").loads) == [site.cluster.nodes["a"].cards[1].uuid]
    assert site.nodes_of("y") == ("a" if made is owned else "")


def test_a_pod_that_has_to_wait_is_told_why_holds_nobody_up_and_starts_when_the_drain_is_off():
    site = Site(1)
    site.submit(job("busy", gpu=1), job("long", gpu=1), job("short", gpu=1, **lasting(60)))
    plan_drain(site, "a")
    site.end("busy")
    assert (site.nodes_of("long"), site.nodes_of("short")) == ("", "a")
    site.end("short")
    found = Diagnoser(site.scheduler, site.view.pods["long"]).diagnose(1)
    assert found.cause.startswith(f"on a, the nearest node: {Refusal.DRAIN_AHEAD} (its drain begins in 3597 s")  # fmt: skip
    plan_drain(site, "a", slice(0))
    assert site.nodes_of("long") == "a"


@pytest.mark.parametrize(("cards", "evicted"), [(slice(None), []), (slice(0, 1), ["second"])])
def test_nobody_is_evicted_from_a_card_that_the_job_may_not_take(cards, evicted):
    site = Site(2)
    site.submit(job("first", gpu=1), job("second", priority=1, gpu=1))
    plan_drain(site, "a", cards)
    site.submit(job("x", priority=5, gpu=1))
    site.run(3)
    assert (site.evicted, site.nodes_of("x")) == (evicted, "a" * len(evicted))


def test_a_gang_takes_a_roomier_zone_before_one_that_is_due():
    site = Site(2, 4, zones="xy")
    plan_drain(site, "a")
    site.submit(owned(job("g", 2, gpu=1, annotations={"kueue.x-k8s.io/podset-required-topology": ZONE})))  # fmt: skip
    assert site.nodes_of("g") == "bb"
