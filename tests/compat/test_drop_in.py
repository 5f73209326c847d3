"""The replaced systems' scheduler entries, in the real kube-scheduler."""

import asyncio
import json

import pytest

from consumers.compat.gpu_scheduler_reads import FIRST, SECOND
from consumers.compat.gpu_scheduler_verbs import NEEDS_BIND
from consumers.state.refusals import Refusal
from gpubus.inputs.nodes import GpuSpec, NodeSpec
from gpubus.scheduler_config import stock_config
from tests.support.cluster import assignment
from tests.support.manifests import container, pod
from tests.support.servers import until
from tests.support.service import node, service

UNITS, CARDS = "aliyun.com/gpu-mem", "aliyun.com/gpu-count"
MODEL = "nvidia-gpu-scheduler/gpu.model"


def scheduler(plane, entry):
    config = stock_config(str(plane.kubeconfig)) | {"extenders": [entry]}
    return plane.scheduler_from("drop-in-scheduler", config)


def observed(name, model):
    return NodeSpec(
        name=name, gpus=(GpuSpec(model=model, memory_mib=8192, reserved_mib=0),), mode="observe"
    )


async def test_gpushares_entry_schedules_through_us_and_its_clients_find_their_marks(plane, api):
    nodes = [node("a", 16384, 16384), observed("o", "T4")]
    async with service(plane, api, nodes, gpushare_compat=True) as cluster:
        entry = {
            "urlPrefix": f"{cluster.server}/gpushare-scheduler",
            "filterVerb": "filter",
            "bindVerb": "bind",
            "enableHTTPS": False,
            "nodeCacheCapable": True,
            "managedResources": [{"name": UNITS, "ignoredByScheduler": False}],
            "ignorable": False,
        }

        async def advertised():
            statuses = [each["status"] for each in await cluster.items("/api/v1/nodes")]
            found = [
                (s[kind].get(UNITS), s[kind].get(CARDS))
                for s in statuses
                for kind in ("capacity", "allocatable")
            ]
            return found == [("32", "2")] * 2 + [(None, None)] * 2

        with scheduler(plane, entry):
            await until(advertised)
            await cluster.create(pod("pair", container("cpu"), container("x", gpushare=10), container("y", gpushare=9)))  # fmt: skip
            pair = await cluster.bound("pair")
            (x, _), (y, _) = *pair["x"], *pair["y"]
            # The node's total has room for it, which is all that the scheduler knows.
            await cluster.create(pod("late", gpushare=8))
            await cluster.refused("late", "not enough free GPU memory")

            marks = (await cluster.pod("pair"))["metadata"]["annotations"]
            assert [marks[f"ALIYUN_COM_GPU_MEM_{key}"] for key in ("IDX", "POD", "DEV", "ASSIGNED")] == [str(x), "10", "16", "true"]  # fmt: skip
            assert json.loads(marks["scheduler.framework.gpushare.allocation"]) == {"1": {str(x): 10}, "2": {str(y): 9}}  # fmt: skip
            devs = [
                {"id": index, "totalGPU": 16, "usedGPU": used, "pods": [{"name": "pair", "namespace": "default", "usedGPU": used}]}
                for index, used in sorted([(x, 10), (y, 9)])
            ]  # fmt: skip
            a = {"name": "a", "totalGPU": 32, "usedGPU": 19, "devs": devs}
            paths = [f"/gpushare-scheduler/inspect{tail}" for tail in ("", "/a", "/nowhere")]
            every, one, unknown = [json.loads((await cluster.http(path))[1]) for path in paths]
            assert (every["nodes"][0], len(every["nodes"]), one) == (a, 2, {"nodes": [a]})
            assert "no GPU agent has reported for node nowhere" in unknown["error"]

            await cluster.delete("pair", gracePeriodSeconds=0)
            assert (await cluster.bound("late"))["main"][0][1] == 8192

        # The kubelet would count a size in bytes against the 32 units, and fail the pod for good.
        (sized,) = await cluster.create(pod("sized", gpushare="2Gi"))
        reply = await cluster.verb("filter", {"Pod": sized, "NodeNames": ["a"]})
        assert (reply["NodeNames"], reply["FailedAndUnresolvableNodes"]) == (
            [],
            {"a": Refusal.UNITS},
        )

        gone = {"PodName": "pair", "PodNamespace": "default", "PodUID": "old", "Node": "a"}
        assert await cluster.http("/gpushare-scheduler/bind", gone) == (500, '{"Error":"the pod is gone"}')  # fmt: skip
        for verb, status in (("filter", 200), ("bind", 500)):
            answered, text = await cluster.http(f"/gpushare-scheduler/{verb}", b"{")
            assert (answered, f"malformed {verb} call" in json.loads(text)["Error"]) == (
                status,
                True,
            )


@pytest.fixture
async def mixed(plane, api):
    nodes = [node("shared", 8192), observed("t4", "Tesla T4"), observed("v100", "V100")]
    async with service(plane, api, nodes) as cluster:
        yield cluster


async def test_an_entry_with_no_bind_verb_gets_whole_cards_by_model_and_no_share_node(plane, mixed):
    verbs = {f"{verb}Verb": verb for verb in ("filter", "prioritize", "preempt")}
    entry = {"urlPrefix": f"{mixed.server}{SECOND}/schedule", "weight": 1, "nodeCacheCapable": True, "ignorable": True}  # fmt: skip
    with scheduler(plane, entry | verbs):
        wanting = (pod(name, gpu=1, annotations={MODEL: "tesla t4"}) for name in "abc")
        await mixed.create(*wanting, pod("plain", on="shared"))

        async def decided():
            pods = await mixed.items()
            return all(p["spec"].get("nodeName") or p["status"].get("conditions") for p in pods)

        await until(decided)
        homes = await asyncio.gather(*map(mixed.node_of, ("a", "b", "c", "plain")))
        assert sorted(filter(None, homes)) == ["shared", "t4"]
        await mixed.refused("abc"[homes.index(None)], NEEDS_BIND)
    await mixed.until_booked("t4", [8192])
    with pytest.raises(KeyError):
        assignment(await mixed.pod("abc"[homes.index("t4")]))


async def test_each_verb_of_both_releases(mixed):
    names = ["v100", "shared", "new", "t4"]
    typed, untyped, plain = await mixed.create(
        pod("typed", gpu=1, annotations={"nvidia.com/gpu.model": "V100"}),
        pod("any", gpu=1),
        pod("plain"),
    )
    for prefix in (FIRST, SECOND):

        async def call(verb, created, prefix=prefix, **fields):
            return await mixed.verb(f"{prefix[1:]}/schedule/{verb}", {"Pod": created} | fields)

        assert (await call("filter", plain, NodeNames=names))["NodeNames"] == names
        assert (await call("filter", typed, NodeNames=names))["NodeNames"] == ["v100"]
        # The only V100 is held for the other pod now.
        # After the preempt call below it counts as having waited, and keeps the node that it has.
        want = ["t4", "new"] if prefix == FIRST else ["t4"]
        assert (await call("filter", untyped, NodeNames=names))["NodeNames"] == want
        scores = await call("prioritize", typed, NodeNames=names)
        assert scores == [{"Host": name, "Score": 10 * (name == "v100")} for name in names]
        assert {each["Score"] for each in await call("prioritize", plain, NodeNames=names)} == {0}
        victims = {"shared": {"Pods": [{"UID": "u"}], "NumPDBViolations": 0}}
        for created, kept in ((plain, victims), (untyped, {})):
            reply = await call("preempt", created, NodeNameToMetaVictims=victims)
            assert reply == {"NodeNameToMetaVictims": kept}
        assert (await mixed.http(f"{prefix}/schedule/filter", b"{"))[0] == 400
    assert await mixed.http("/health?node=t4") == (200, "")
