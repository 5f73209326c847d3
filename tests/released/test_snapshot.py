"""`ClusterSnapshot` and `Policy`, through the names that docs/python.md lists."""

import contextlib
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from examples import own_policy
from examples.own_policy import LargeCardsFirst
from gpubus import ClusterSnapshot, GpubusError, KafkaBus, PartitioningState, Policy, ServerClient
from gpubus.local.process import HOST, free_port
from gpubus.sim.fleet import run_fleet
from tests.support.cluster import Cluster, args
from tests.support.manifests import gang_labels, pod
from tests.support.servers import background
from tests.support.service import node

ROOT = Path(__file__).parents[2]
NODES = """nodes:
- {name: large, cpu: 8, gpus: [{model: L, memory_mib: 40000}]}
- {name: small, cpu: 4, gpus: [{model: S, memory_mib: 10000}, {model: S, memory_mib: 10000}]}
"""


@pytest.fixture
def snapshot(tmp_path):
    (tmp_path / "nodes.yaml").write_text(NODES)
    return ClusterSnapshot.from_file(tmp_path / "nodes.yaml")


def nodes_of(planned):
    return [each.node for each in planned]


def labelled(manifest, labels):
    return manifest | {"metadata": manifest["metadata"] | {"labels": labels}}


def test_bookings_last_until_they_are_reverted_or_removed(snapshot):
    assert nodes_of(snapshot.place(pod("a", mem=20000))) == ["large"]
    snapshot.fork()
    second, third = snapshot.place(pod("b", mem=20000), pod("c", mem=20000))
    assert (second.node, third.node, third.lacking) == ("large", None, {"nvidia.com/gpumem": 20000})
    snapshot.revert()
    snapshot.fork()
    assert nodes_of(snapshot.place(pod("b", mem=20000))) == ["large"]
    snapshot.commit()
    assert nodes_of(snapshot.place(pod("c", mem=20000))) == [None]
    snapshot.remove_pod("default/a")
    assert nodes_of(snapshot.place(pod("c", mem=20000))) == ["large"]


def test_limits_count_as_requests_and_selectors_hold(snapshot):
    pods = pod("a", mem=1, cpu=6), pod("b", mem=1, cpu=6), pod("c", mem=1, on="small")
    assert nodes_of(snapshot.place(*pods)) == ["large", None, "small"]


def test_anti_affinity_sees_the_pods_of_earlier_calls(snapshot):
    term = {"labelSelector": {"matchLabels": {"app": "x"}}, "topologyKey": "kubernetes.io/hostname"}
    apart = {"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}}  # fmt: skip
    pods = (labelled(pod(name, mem=1, spec=apart), {"app": "x"}) for name in "abc")
    first, second, third = (snapshot.place(each)[0].node for each in pods)
    assert ({first, second}, third) == ({"large", "small"}, None)


@pytest.mark.parametrize(("size", "placed"), [(3, 3), (4, 0)])
def test_a_gang_is_placed_whole_or_not_at_all(snapshot, size, placed):
    members = (labelled(pod(f"m{n}", gpu=1), gang_labels("g", size)) for n in range(size))
    assert sum(map(bool, nodes_of(snapshot.place(*members)))) == placed


def test_a_volume_that_cannot_be_judged_is_warned_of(snapshot):
    volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]
    [planned] = snapshot.place(pod(mem=1, spec={"volumes": volumes}))
    assert "volumes" in planned.warnings[0]


def test_a_mig_pod_changes_the_layout():
    snapshot = ClusterSnapshot.from_file(str(ROOT / "examples/nodes/mig.yaml"))
    before = PartitioningState.desired(snapshot.nodes())
    snapshot.place(pod(**{"nvidia.com/mig-1g.10gb": 1}))
    assert PartitioningState.desired(snapshot.nodes()) != before


REFUSED = {
    "two pods named default/good": pod("good", mem=1),
    "asks for no GPU": pod(cpu=1),
    "the webhook would deny it": pod(mem=1, percent=1),
    "a Deployment is no Pod": {"kind": "Deployment"},
    "it has no 'spec'": {"metadata": {"name": "p"}},
    "this is no Pod": "a text",
}


@pytest.mark.parametrize(("cause", "manifest"), REFUSED.items())
def test_a_bad_pod_is_refused_before_any_is_booked(snapshot, cause, manifest):
    with pytest.raises(GpubusError, match=cause):
        snapshot.place(pod("good", mem=40000), manifest)
    assert nodes_of(snapshot.place(pod("good", mem=40000))) == ["large"]


class EmptiestCard(Policy):
    def card_cost(self, kind, before, after):
        return -before


@pytest.mark.parametrize(
    ("policy", "want"),
    [("priced", "small"), (LargeCardsFirst(), "large"), (LargeCardsFirst, "large")],
)
def test_a_policy_chooses_the_node(snapshot, policy, want):
    assert nodes_of(snapshot.place(pod(mem=1000), policy=policy)) == [want]


@pytest.mark.parametrize(("policy", "want"), [(EmptiestCard, [0, 1]), ("binpack", [0, 0])])
def test_a_policy_chooses_the_card(snapshot, policy, want):
    planned = snapshot.place(*(pod(name, mem=1000, on="small") for name in "ab"), policy=policy)
    assert [each.containers["main"][0].index for each in planned] == want


@pytest.mark.parametrize("costs", [None, "text", np.zeros(7), np.nan])
def test_binpack_stands_in_for_costs_that_are_no_costs(snapshot, caplog, costs):
    class Broken(Policy):
        def card_cost(self, *_):
            return costs

        node_cost = card_cost

    assert nodes_of(snapshot.place(pod(mem=9000), policy=Broken)) == ["small"]
    assert "node_cost failed" in caplog.text


@pytest.mark.parametrize("policy", ["tightest", object(), dict])
def test_what_is_no_policy_is_refused(snapshot, policy):
    with pytest.raises(GpubusError, match="is no policy; give priced"):
        snapshot.place(pod(mem=1), policy=policy)


def test_the_example_counts_what_fits():
    command = [sys.executable, "examples/what_fits.py", "gpubus/local/nodes.yaml"]
    assert subprocess.check_output(command, cwd=ROOT, text=True, timeout=120).splitlines() == [
        "The notebook goes to t4.",
        "12 of 8192 MiB fit. The next lacks {'nvidia.com/gpumem': 841}.",
        "4 of 20480 MiB fit. The next lacks {'nvidia.com/gpumem': 841}.",
    ]


async def test_the_example_serves_with_its_policy(plane, api, kafka_settings, monkeypatch):
    monkeypatch.setattr(own_policy, "KafkaSettings", lambda address: kafka_settings)
    port, nodes = free_port(), [node("large", 40000), node("small", 10000)]
    cluster = Cluster(api, f"http://{HOST}:{port}")
    async with (
        contextlib.aclosing(KafkaBus(kafka_settings)) as bus,
        background(run_fleet(nodes, plane.kubeconfig, bus, free_port())),
        background(own_policy.main(str(plane.kubeconfig), kafka_settings.address, str(port))),
    ):
        await cluster.until_alive({"large", "small"})
        [created] = await cluster.create(pod(mem=1000))
        # The default policy would choose the small card.
        await cluster.verb("filter", args(created, "small", "large"))
        scores = await cluster.verb("prioritize", args(created, "small", "large"))
        assert max(scores, key=lambda each: each["Score"])["Host"] == "large"
        plan = await ServerClient(cluster.server).fetch(
            "/v1/plan", dict, {"pods": [pod("c", mem=1000)]}
        )
        assert plan["pods"][0]["node"] == "large"
