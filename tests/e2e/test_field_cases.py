"""Field cases and everyday use, through `gpubus up` and the real kube-scheduler."""

import asyncio
import contextlib
import json

import pytest
import yaml

from pipeline.kube.client import ApiError
from tests.support.cluster import PODS, assignment
from tests.support.manifests import container, pod
from tests.support.servers import until


def cards(*sizes):
    return [{"model": "Test GPU", "memory_mib": size} for size in sizes]


NODES = [
    {"name": "n24", "gpus": cards(24576)},
    {"name": "n16", "gpus": cards(16384)},
    {"name": "t4", "gpus": [{"model": "Tesla T4"}]},
    {"name": "twins", "gpus": cards(10240, 10240)},
    {"name": "mixed", "gpus": cards(12288, 16384)},
    {"name": "big", "gpus": [{"model": "NVIDIA H100 80GB HBM3"}]},
    {"name": "faulty", "gpus": cards(100, 100)},
    {"name": "watched", "mode": "observe", "gpus": [{"model": "NVIDIA A10"}] * 2},
    {"name": "cpu-only"},
]


async def admitted(cluster, manifest):
    with contextlib.suppress(ApiError):
        return await cluster.create(manifest)


async def test_of_three_halves_two_bind_and_the_third_is_told_why(cluster):
    await cluster.create(*(pod(f"half-{n}", on="n24", mem=12288) for n in range(3)))
    assert (await cluster.settled(3)).bound == 2
    (third,) = [p["metadata"]["name"] for p in await cluster.items() if "nodeName" not in p["spec"]]
    await cluster.refused(third, "1 not enough free GPU memory")


async def test_the_drivers_reserve_is_not_for_sale(cluster):
    await cluster.create(*(pod(f"p{n}", on="t4", mem=7680) for n in range(2)))
    assert (await cluster.settled(2)).bound == 1


async def test_init_containers_sidecars_and_several_containers(cluster):
    inits = [container(f"i{n}", mem=10240) for n in range(3)]
    await cluster.create(
        pod("init", on="n16", init=inits, mem=4096),
        pod("side", on="n24", init=[container("side", mem=4096, sidecar=True)], mem=4096),
        pod("two", container("a", mem=10240), container("b"), container("c", mem=1024), on="twins"),
    )
    assert await cluster.bound("two") == {"a": [(0, 10240)], "c": [(1, 1024)]}
    await cluster.until_booked("n16", [10240])
    await cluster.until_booked("n24", [8192])


async def test_units_survive_the_api_servers_rewriting(cluster):
    sizes = {"a": "16Gi", "b": "5000", "c": "4096Mi"}
    await cluster.create(*(pod(name, on="big", mem=size) for name, size in sizes.items()))
    await cluster.create(pod("d", on="big", gpushare=2))
    assert [(await cluster.bound(name))["main"][0][1] for name in "abcd"] == [
        16384,
        5000,
        4096,
        2048,
    ]


async def test_the_larger_of_mixed_cards(cluster):
    await cluster.create(pod(on="mixed", mem=14336))
    assert await cluster.bound("p") == {"main": [(1, 14336)]}


async def test_a_waiter_binds_only_when_a_terminating_pod_has_stopped(cluster):
    await cluster.create(
        pod("old", on="n16", mem=12288, annotations={"sim.gpubus.io/stop-seconds": "60"})
    )
    await cluster.bound("old")
    await cluster.delete("old", gracePeriodSeconds=60)
    await cluster.create(pod("new", on="n16", mem=8192))
    await cluster.refused("new", "not enough free GPU memory")
    await cluster.delete("old", gracePeriodSeconds=0)
    assert await cluster.bound("new") == {"main": [(0, 8192)]}


@pytest.mark.parametrize("phase", ["Succeeded", "Failed"])
async def test_a_pod_that_ends_makes_room_though_its_object_stays(cluster, phase):
    await cluster.create(pod("old", on="n16", gpu=1))
    await cluster.bound("old")
    await cluster.create(pod("new", on="n16", mem=8192))
    await cluster.refused("new", "not enough free GPU memory")
    await cluster.api.call("PATCH", f"{PODS}/old/status", {"status": {"phase": phase}})
    assert await cluster.bound("new") == {"main": [(0, 8192)]}
    assert (await cluster.pod("old"))["status"]["phase"] == phase


async def test_forty_pods_at_once_all_bind_at_the_first_try(cluster):
    before = await cluster.metric("binds_total")
    await cluster.create(*(pod(f"p{n}", on="big", mem=1024) for n in range(40)))
    assert (await cluster.settled(40)).bound == 40
    assert await cluster.metric("binds_total") - before == 40
    assert "FailedScheduling" not in {e["reason"] for e in await cluster.items("/api/v1/events")}


async def test_an_ambiguous_request_gets_its_reason_and_causes_no_hot_loop(stack, cluster):
    stack.kubectl("label", "namespace", "default", "gpubus.io/webhook=ignore")
    await until(
        lambda: admitted(cluster, pod(mem=100, percent=50, spec={"schedulerName": "gpubus"}))
    )
    stack.kubectl("label", "namespace", "default", "gpubus.io/webhook-")
    await cluster.refused("p", "nvidia.com/gpumem-percentage each give the memory size; keep one")
    calls = await cluster.metric('verb_seconds_count{verb="filter"')
    await asyncio.sleep(2)
    assert await cluster.metric('verb_seconds_count{verb="filter"') - calls <= 2


async def test_whole_cards_by_model_on_an_observed_node(cluster):
    a10 = {"nvidia-gpu-scheduler/gpu.model": "nvidia a10"}
    await cluster.create(pod("x", gpu=2, annotations=a10))
    await cluster.bound("x")
    booked = assignment(await cluster.pod("x"))
    assert (booked["containers"], booked["whole_cards"]) == ({}, 2)
    await cluster.until_booked("watched", [23028, 23028])
    await cluster.create(pod("y", gpu=1, annotations=a10))
    await cluster.refused("y", "1 not enough unused GPUs")
    await cluster.delete("x")
    await cluster.bound("y")
    assert await cluster.node_of("y") == "watched"


async def test_deployments_and_jobs_work_with_plain_kubectl(stack, cluster):
    def workload(api, kind, fields, **options):
        template = {"metadata": {"labels": {"app": kind}}, "spec": pod(mem=1024, **options)["spec"]}
        return {
            "apiVersion": api,
            "kind": kind,
            "metadata": {"name": "w"},
            "spec": fields | {"template": template},
        }

    selector = {"matchLabels": {"app": "Deployment"}}
    deployment = workload("apps/v1", "Deployment", {"replicas": 3, "selector": selector})
    job = workload("batch/v1", "Job", {}, spec={"restartPolicy": "Never"})
    stack.kubectl("apply", "-f-", stdin=yaml.safe_dump_all([deployment, job]))
    stack.kubectl("rollout", "status", "deployment/w", "--timeout=60s")
    stack.kubectl("wait", "job/w", "--for=condition=Complete", "--timeout=60s")
    assert stack.kubectl("get", "pods").split().count("Running") == 3
    stack.kubectl("delete", "deployment/w", "job/w", "--cascade=foreground")
    assert await cluster.items() == []


async def test_top_node_shows_pods_faults_and_reasons(cluster, gpubus):
    gpubus("fault", "faulty", "xid", "--gpu=0", "--code=79")

    async def card_is_out():
        return not (await cluster.nodes())["faulty"]["gpus"][0]["healthy"]

    await until(card_is_out)
    await cluster.create(pod("web", on="faulty", mem=60))
    assert await cluster.bound("web") == {"main": [(1, 60)]}
    await cluster.create(pod("late", on="faulty", gpu=2))
    await cluster.refused("late", "GPU is unhealthy")
    table = gpubus("top", "node")
    words = " ".join(table.split())
    assert "1 Test GPU 60/100 0% default/web" in words
    assert "faulty GPU 0 takes no pods: Xid 79" in words
    assert "default/late 0/9 nodes are available: 1 GPU is unhealthy" in words
    assert max(map(len, table.splitlines())) <= 80
    one = json.loads(gpubus("top", "node", "faulty", "-o", "json"))
    assert one == yaml.safe_load(gpubus("top", "node", "faulty", "-o", "yaml"))
    assert [node["name"] for node in one["items"]] == ["faulty"]


def test_wrong_uses_of_a_running_stack(gpubus):
    assert "no simulated node 'nope'" in gpubus("fault", "nope", "stop", status=2)
    assert "give an index below 1" in gpubus("fault", "t4", "xid", "--gpu=1", "--code=79", status=2)
    assert "--gpu 0 --code 79" in gpubus("fault", "t4", "xid", status=2)
    assert "no GPU node is named" in gpubus("top", "node", "nope", status=1)
    assert "a stack is running" in gpubus("up", status=1)
    assert "t4" in gpubus("top", "node")
