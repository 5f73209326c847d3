"""CPU and memory, as kube-scheduler counts them."""

import pytest

from consumers.state.ledger import Stage
from pipeline.host import Host, host_need
from tests.support.manifests import container, decoded, pod
from tests.support.world import World


def asking(name, cpu, **options):
    made = container(name, **options)
    made["resources"]["requests"] = {"cpu": cpu, "memory": "1Mi"}
    return made


NEEDS = {
    "containers add up": (pod("p", asking("a", "1"), asking("b", "250m")), Host(1250, 2)),
    "an init container is a peak": (pod("p", asking("a", "1"), init=[asking("i", "3")]), Host(3000, 1)),
    "a sidecar adds": (pod("p", asking("a", "1"), init=[asking("s", "3", sidecar=True)]), Host(4000, 2)),
    "overhead adds": (pod("p", asking("a", "1"), spec={"overhead": {"cpu": "10m"}}), Host(1010, 1)),
    "the pod's own figure wins": (pod("p", asking("a", "1"), spec={"resources": {"requests": {"cpu": "2"}}}), Host(2000, 1)),
}  # fmt: skip


@pytest.mark.parametrize(("manifest", "want"), NEEDS.values(), ids=list(NEEDS))
def test_needs(manifest, want):
    assert host_need(decoded(manifest)) == want + Host(pods=1)


def test_held_bound_and_plain_pods_count_once_and_leave_nothing_behind():
    world = World()
    world.add_node("a", 100)

    def used():
        node = world.view.node("a")
        return (node.host_total - node.host_free).cpu_milli

    world.offer(pod("plain", asking("main", "1"), spec={"nodeName": "a"}))
    world.filter(pod("gpu", asking("main", "2", mem=1)))
    assert used() == 3000
    world.view.release("uid-gpu", Stage.HELD)
    assert used() == 1000
    world.bind("gpu", "a")
    assert used() == 3000
    world.view.pods_listed(set(), started_at=1)
    assert used() == 0
