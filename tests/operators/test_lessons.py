"""Cases that only the real controllers brought to light."""

import pytest

from pipeline.routing import review
from tests.support.operators import (
    Operators,
    job_set,
    leader_worker_set,
    ray_cluster,
    replicated,
    template,
)
from tests.support.site import job


class Admitted(Operators):
    """Its pods pass the webhook, so they differ from the templates in their operator's object."""

    def _make(self, name, made, owner):
        super()._make(name, review(made).pod, owner)


def as_written(**options):
    written = template(**options)
    del written["spec"]["schedulerName"]
    return written


HALF_CARDS = {
    "gpu-fraction": as_written(annotations={"gpu-fraction": "0.5"}),
    "gpu-memory": as_written(annotations={"gpu-memory": "8192"}),
    "gpumem": as_written(mem=8192),
    "gpushare": as_written(gpushare=8),
}
GROUPS_OF_THREE = {
    "a Ray cluster": lambda each: ray_cluster("x", 3, each),
    "a leader that comes first": lambda each: leader_worker_set("x", 1, 3, each, ready=True),
}


def placed(site):
    return sum(bool(pod.node) for pod in site.view.pods.values() if pod.labels["app"] == "x")


@pytest.mark.parametrize("share", HALF_CARDS.values(), ids=list(HALF_CARDS))
@pytest.mark.parametrize("make", GROUPS_OF_THREE.values(), ids=list(GROUPS_OF_THREE))
def test_a_template_makes_a_gang_in_whichever_way_it_asks_for_a_share(make, share):
    site = Admitted(2)
    site.submit(job("busy", gpu=1))
    site.create(make(share))
    assert placed(site) == 0
    site.end("busy")
    site.run(4)
    assert placed(site) == 3


@pytest.mark.parametrize("ready", [False, True])
def test_a_new_leader_does_not_count_on_the_workers_of_the_one_before(ready):
    site = Operators(4, 2)
    site.create(leader_worker_set("x", 2, 4, template(gpu=1), ready=ready))
    # Its StatefulSet makes it again before the garbage collector has removed those workers.
    site.lose("x-0")
    site.run(2)
    assert site.node_of("x-0") == ""
    site.lose("x-0-1", "x-0-2", "x-0-3")
    site.run(4)
    gangs = site.view.gangs
    assert sorted(len(gangs.get(name).bound) for name in gangs.members) == [0, 4]


def test_a_ray_head_outlives_its_workers_also_under_kuberays_pod_group():
    """KubeRay's Volcano mode puts every head in the group, and a RayJob fails with its head."""
    site, notes = Operators(2), {"scheduling.k8s.io/group-name": "ray-x-pg"}
    owners = [{"kind": "RayJob", "name": "x", "uid": "x"}]
    metadata = {"name": "ray-x-pg", "namespace": "default", "ownerReferences": owners}
    group = {"apiVersion": "scheduling.volcano.sh/v1beta1", "kind": "PodGroup"}
    site.apply(group | {"metadata": metadata, "spec": {"minMember": 3}})
    site.create(
        ray_cluster("x", 2, template(annotations=notes, gpu=1), template(annotations=notes))
    )
    site.submit(job("urgent", priority=9, gpu=1))
    site.run(3)
    assert sorted(uid.partition(".")[0] for uid in site.evicted) == ["x-gpu-0", "x-gpu-1"]


def test_a_gang_keeps_its_turn_if_its_later_members_come_before_the_first_is_bound():
    """After an eviction all Jobs of a JobSet exist, and make their pods at about the same time."""
    site, card = Operators(3), template(gpu=1)
    jobs = replicated("d", 1, card), replicated("w", 2, card)
    site.cluster.apply(ordered := job_set("x", *jobs, in_order=True))
    driver, *workers = site._JobSet(job_set("x", *jobs), "x")
    site._make(*driver, ordered)
    site.scheduler.step(site.view.now)
    assert site.held() == "aaa"
    for worker in workers:
        site._make(*worker, ordered)
    site.cluster.advance(site.view.now + 1)
    site.submit(job("later", 3, gpu=1))
    assert (placed(site), site.nodes_of("later")) == (3, "")
