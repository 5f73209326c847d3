"""The agent beside another plugin, which gives out whole cards as NVIDIA's does."""

import asyncio
import contextlib
import json

import grpc
import pytest

from agents.kubelet import KubeletChannel
from agents.plugin.wire import REGISTER, SERVICE, VERSION, wire
from gpubus.local.process import HOST, free_port
from gpubus.server import ServerSettings, serve
from pipeline.bus.kafka import KafkaBus
from tests.kubelet.pods import UUIDS
from tests.kubelet.rig.agent import NODE
from tests.kubelet.rig.node import PLUGINS
from tests.support.cluster import PODS, Cluster, args
from tests.support.manifests import container, pod
from tests.support.servers import background, until

CARDS = 8


@pytest.fixture
async def other_plugin(rig, request):
    offered = getattr(request, "param", UUIDS[:CARDS])

    async def options(request, context):
        return b""

    async def devices(request, context):
        healthy = [{"id": uuid, "health": "Healthy"} for uuid in offered]
        yield wire.DeviceList(devices=healthy).SerializeToString()
        await asyncio.Event().wait()

    async def allocate(request, context):
        (ids,) = (each.ids for each in wire.AllocateRequest.FromString(request).containers)
        envs = [{"key": "NVIDIA_VISIBLE_DEVICES", "value": ",".join(ids)}]
        return wire.AllocateResponse(containers=[{"envs": envs}]).SerializeToString()

    methods = {
        "GetDevicePluginOptions": grpc.unary_unary_rpc_method_handler(options),
        "ListAndWatch": grpc.unary_stream_rpc_method_handler(devices),
        "Allocate": grpc.unary_unary_rpc_method_handler(allocate),
    }
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler(SERVICE, methods)])
    server.add_insecure_port(f"unix:{PLUGINS}/nvidia-gpu.sock")
    await server.start()
    request = wire.RegisterRequest(
        version=VERSION, endpoint="nvidia-gpu.sock", resource_name="nvidia.com/gpu"
    )
    await rig.until_offered(0)
    async with contextlib.aclosing(KubeletChannel(PLUGINS / "kubelet.sock")) as kubelet:
        await kubelet.call(REGISTER, request.SerializeToString())
    await rig.until_offered(len(offered))
    yield
    await server.stop(None)


async def test_the_view_shows_exactly_the_cards_that_the_kubelet_gave_out(rig, other_plugin, pods):
    rig.new_agent(CARDS, "--mode=observe").start()
    settings = ServerSettings(kubeconfig=rig.plane.kubeconfig, port=free_port())
    cluster = Cluster(pods.api, f"http://{HOST}:{settings.port}")
    here = {"nodeName": NODE}
    await pods.create(
        pod("one", gpu=1, spec=here),
        pod("three", gpu=3, spec=here),
        pod("pair", container("a", gpu=1), container("b", gpu=1), spec=here),
        pod("none", spec=here),
    )
    names = {p["metadata"]["uid"]: name for name, p in (await pods.decided()).items()}
    given = {
        uuid: [f"default/{names[created.pod_uid]}"]
        for created in rig.runtime.created
        for uuid in filter(None, created.env.get("NVIDIA_VISIBLE_DEVICES", "").split(","))
    }
    assert len(given) == 6

    async def view_agrees():
        gpus = (await cluster.nodes()).get(NODE, {}).get("gpus", ())
        return len(gpus) == CARDS and {g["uuid"]: g["pods"] for g in gpus if g["pods"]} == given

    async with contextlib.aclosing(KafkaBus(rig.kafka)) as bus, background(serve(settings, bus)):
        await until(view_agrees)
        await pods.delete("three", gracePeriodSeconds=1)
        given = {uuid: holders for uuid, holders in given.items() if holders != ["default/three"]}
        await until(view_agrees)
        assert sorted(await cluster.booked(NODE)) == [0] * 5 + [32768] * 3


@pytest.mark.parametrize("other_plugin", [[f"{UUIDS[0]}::{n}" for n in range(3)]], indirect=True)
async def test_time_slices_are_counted_as_the_kubelet_counts_them(rig, other_plugin, pods):
    rig.new_agent(1, "--mode=observe").start()
    settings = ServerSettings(kubeconfig=rig.plane.kubeconfig, port=free_port())
    cluster = Cluster(pods.api, f"http://{HOST}:{settings.port}")
    await pods.create(pod("two", gpu=2, spec={"nodeName": NODE}))
    await pods.decided()

    async def verdict(count):
        made = await pods.api.call("POST", PODS, pod(gpu=count), params={"dryRun": "All"})
        return await cluster.verb("filter", args(json.loads(made), NODE))

    async def sees_the_pod():
        return "not enough unused GPUs" in str(await verdict(2))

    async with contextlib.aclosing(KafkaBus(rig.kafka)) as bus, background(serve(settings, bus)):
        await cluster.until_alive([NODE])
        await until(sees_the_pod)
        assert (await verdict(1))["NodeNames"] == [NODE]


async def test_share_mode_refuses_to_start_beside_it(rig, other_plugin, pods):
    agent = rig.new_agent(CARDS)
    agent.start()
    assert await until(lambda: agent.exit_code) == 1
    (line,) = agent.log.read_text().splitlines()
    assert (
        "nvidia-gpu.sock; remove it from this node, or start the agent with --mode observe" in line
    )
