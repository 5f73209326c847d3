"""Which nodes are asked for. The test plays the API server; tests/e2e has the real one."""

import pytest

from pipeline.errors import UsageError
from tests.support.growing import Rig, pools_in
from tests.support.manifests import waiter
from tests.support.quotas import capped, typed
from tests.support.site import apart_from

POOLS = [
    {"name": "big", "labels": {"pool": "big"}, "gpus": [{"model": "X", "memory_mib": 800}] * 8},
    {"name": "small", "cpu": 8, "gpus": [{"model": "Y", "memory_mib": 100}]},
    {"name": "kept", "labels": {"pool": "kept"}, "taints": [{"key": "team"}], "gpus": [{"model": "Z", "memory_mib": 900}]},
]  # fmt: skip
REFUSED = {"status": {"conditions": [{"type": "PodScheduled", "status": "False", "message": "no"}]}}


@pytest.fixture
def rig(tmp_path):
    return Rig(pools_in(tmp_path, POOLS))


def many(count, **options):
    return [waiter(f"p{n}", **options) for n in range(count)]


def needing(manifest, requests):
    manifest["spec"]["containers"][0]["resources"]["requests"] |= requests
    return manifest


CASES = {
    "shares are packed": (many(17, mem=400), {"big": 2}),
    "the smallest node that will do": (many(1, mem=90), {"small": 1}),
    "CPU counts": (many(3, mem=400, cpu=40), {"big": 3}),
    "a selector counts": (many(1, mem=1, spec={"nodeSelector": {"pool": "big"}}), {"big": 1}),
    "a taint keeps others off": (many(1, mem=900), {}),
    "and a toleration lets one on": (many(1, mem=900, spec={"tolerations": [{"operator": "Exists"}]}), {"kept": 1}),
    "no pool could host it": (many(1, gpu=9), {}),
    "a gang gets all of its nodes": (many(3, gang="g", size=3, gpu=8), {"big": 3}),
    "a node for each member that keeps apart": ([p | {"metadata": p["metadata"] | {"labels": p["metadata"]["labels"] | {"app": "g"}}} for p in many(3, gang="g", size=3, mem=400, spec=apart_from("g"))], {"big": 3}),
    "a pool with no node is taken to have any disk and device": ([needing(p, {"rdma/hca": "1", "ephemeral-storage": "9Ti"}) for p in many(2, mem=400)], {"big": 1}),
    "or none while it lacks a member": (many(2, gang="g", size=3, gpu=8), {}),
    "or one of them could never run": ([*many(2, gang="g", size=3, gpu=8), waiter("x", gang="g", size=3, gpu=9)], {}),
}  # fmt: skip


@pytest.mark.parametrize(("pods", "want"), CASES.values(), ids=list(CASES))
async def test_what_is_asked_for(rig, pods, want):
    rig.wait(*pods)
    assert await rig.asked() == want


@pytest.mark.parametrize(("limit", "want"), [(0, {}), (12 * 800, {"big": 2}), (40 * 800, {"big": 5})])  # fmt: skip
async def test_no_more_is_asked_for_than_the_quota_would_let_run(rig, limit, want):
    rig.world.view.quota_seen(*typed(capped("default", mem=limit)))
    rig.wait(*many(40, mem=800))
    assert await rig.asked() == want


async def test_nothing_is_asked_for_twice_across_a_failover_or_while_nodes_start(rig):
    rig.wait(*many(2, gang="g", size=2, gpu=8))
    assert await rig.asked() == {"big": 2}
    rig.writes.clear()
    rig.lead()
    assert await rig.asked() == {"big": 2}
    rig.join("a", started=True)
    assert (await rig.asked(), rig.writes) == ({"big": 2}, [])
    rig.join("b", started=False)
    assert await rig.asked() == {}


async def test_a_node_that_never_starts_is_reported_and_another_is_asked_for(rig, caplog):
    rig.join("a", started=False)
    rig.wait(*many(1, gpu=8))
    assert [await rig.asked(now) for now in (0, 901)] == [{}, {"big": 2}]
    assert "a takes no GPU pod (no GPU agent has reported)" in caplog.text


async def test_a_node_in_use_is_marked_so_that_no_placeholder_seems_to_fit_there(rig):
    rig.join("a", started=True)
    rig.world.schedule(waiter("x", gpu=1))
    assert (await rig.asked(), rig.writes) == ({}, [])
    rig.wait(*many(1, gpu=8))
    assert await rig.asked() == {"big": 1}
    assert rig.writes[0] == ("PATCH", "x", {"metadata": {"uid": "uid-x", "labels": {"gpubus.io/occupies-node": "true"}}})  # fmt: skip


BAD = {
    "labels of the pool big also match other": [POOLS[0], POOLS[0] | {"name": "other"}],
    "has no GPUs": [{"name": "cpu"}],
    "write NoSchedule": [POOLS[0] | {"taints": [{"key": "a", "effect": "Never"}]}],
    "write a list, such as": [POOLS[0] | {"taints": ["a=b:NoSchedule"]}],
}


@pytest.mark.parametrize(("words", "pools"), BAD.items(), ids=list(BAD))
def test_a_wrong_pool_file_gets_its_cure(tmp_path, words, pools):
    with pytest.raises(UsageError, match=words):
        pools_in(tmp_path, pools)


@pytest.mark.parametrize(("devices", "want"), [("1", {"big": 2}), ("0", {})])
async def test_a_pool_has_the_devices_of_its_nodes(tmp_path, devices, want):
    rig = Rig(pools_in(tmp_path, POOLS[:1]))
    rig.world.add_node("a", 1, host={"rdma/hca": devices}, labels={"pool": "big"})
    rig.world.schedule(waiter("tenant", gpu=1))
    for manifest in many(2, mem=400):
        rig.world.offer(needing(manifest, {"rdma/hca": "1", "ephemeral-storage": "9Ti"}) | REFUSED)
    assert await rig.asked() == want


async def test_a_new_node_is_asked_for_beside_no_pod_that_repels_it(tmp_path):
    rig = Rig(pools_in(tmp_path, POOLS[:1]))
    rig.world.add_node("a", 800, labels={"kubernetes.io/hostname": "a"})
    rig.world.offer(waiter("db", spec={"nodeName": "a"} | apart_from("web")))
    (web,) = many(1, mem=400)
    web["metadata"]["labels"] = {"app": "web"}
    rig.world.offer(web | REFUSED)
    assert await rig.asked() == {"big": 1}


async def test_empty_nodes_count_towards_the_most_that_is_asked_for(rig):
    for number in range(3):
        rig.join(f"n{number}", started=False)
    rig.wait(*many(110, gpu=8))
    assert await rig.asked() == {"big": 100}
