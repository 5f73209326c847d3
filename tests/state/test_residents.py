"""What is kept up to date about neighbours equals a count from scratch."""

import random

import pytest
from msgspec.structs import replace

from consumers.placement.neighbours import Census
from consumers.state.residents import Residents
from consumers.state.snapshot import ClusterSnapshot
from pipeline.assignment import Assignment
from tests.support.generated import case_of, world_of

each_seed = pytest.mark.parametrize("seed", range(8))


def begin(seed):
    case = case_of(seed, probes=20)
    world = world_of(case)
    return world.view, [world.offer(each) for each in case.probes], random.Random(seed)


def change(chance, view, pods):
    """A pod that comes, goes, moves, stops or is relabelled."""
    uid, node = chance.choice(sorted(view.residents.all)), chance.choice(view.kube_names())
    pod = pods.get(uid) or view.residents.all[uid]
    edits = [{"node": node}] * 3 + [{"node": ""}, {"terminating": True}, {"labels": {"app": "db"}}]
    return uid, replace(pod, **chance.choice(edits)) if chance.random() < 0.8 else None


def recounted(residents, pods):
    fresh = Residents(dict(residents.nodes))
    fresh.namespaces = residents.namespaces
    for uid, pod in pods.items():
        fresh.put(uid, pod)
    return fresh


def verdicts(census, probes):
    nodes = sorted(census.residents.nodes)
    return [(census.refusal(p, n), census.in_the_way(p, n)) for p in probes for n in nodes]


def contents(residents, probes):
    by_node = {n: (residents.used(n), set(residents.on(n))) for n in residents.nodes}
    return dict(residents.all), by_node, +residents.priorities, verdicts(Census(residents), probes)


@each_seed
def test_tallies_follow_every_change_and_a_copy_is_its_own(seed):
    view, probes, chance = begin(seed)
    original, before = view.residents, contents(view.residents, probes)
    copied = original.copy(original.nodes)
    assert contents(copied, probes) == before
    for _ in range(5):
        for _ in range(8):
            copied.put(*change(chance, view, copied.all))
        assert contents(copied, probes) == contents(recounted(copied, copied.all), probes)
    assert contents(original, probes) == before != contents(copied, probes)


@each_seed
def test_a_what_if_equals_the_cluster_that_it_supposes(seed):
    view, probes, chance = begin(seed)
    residents, census = view.residents, Census(view.residents)
    before, supposed = verdicts(census, probes), dict(residents.all)
    for _ in range(5):
        for uid, pod in (change(chance, view, supposed) for _ in range(8)):
            census.put(uid, pod)
            supposed[uid] = pod
        assert verdicts(census, probes) == verdicts(Census(recounted(residents, supposed)), probes)
    assert verdicts(Census(residents), probes) == before != verdicts(census, probes)
    for uid in supposed:
        census.restore(uid)
    assert verdicts(census, probes) == before


@each_seed
def test_a_snapshots_fork_counts_its_pods_and_a_revert_forgets_them(seed):
    view, probes, chance = begin(seed)
    snapshot = ClusterSnapshot.of(view)

    def add(pods):
        for pod in pods:
            snapshot.add_pod(
                pod, chance.choice(snapshot.names()), Assignment(version=1, containers={})
            )

    add(probes[:6])
    residents, before = snapshot.residents, contents(snapshot.residents, probes)
    snapshot.fork()
    add(probes[6:])
    for pod in probes[3:9]:
        snapshot.remove_pod(pod.uid)
    forked = contents(residents, probes)
    assert before != forked == contents(recounted(residents, residents.all), probes)
    snapshot.revert()
    assert contents(residents, probes) == before
