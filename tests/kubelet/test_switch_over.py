"""The agent takes over a node whose pods another plugin served: an older agent, HAMi or gpushare.

The kubelet remembers gpushare's resource afterwards, so this file's name puts it last.
"""

import asyncio
import contextlib

from agents.plugin.checkpoint import read_checkpoint
from agents.plugin.registration import Registration
from agents.plugin.service import DevicePlugin
from agents.plugin.wire import wire
from tests.kubelet.pods import UUIDS, booking
from tests.kubelet.rig.agent import NODE
from tests.kubelet.rig.node import PLUGINS, TICKETS
from tests.support.inherited import by_gpushare, by_hami
from tests.support.manifests import container, pod
from tests.support.servers import background, until

UNITS = "aliyun.com/gpu-mem"


def earlier_plugin(resource, socket_name, counts):
    async def allocate(_):
        return wire.Answer(envs=[{"key": "SERVED_BY", "value": socket_name}])

    ids = [f"{prefix}{n}" for prefix, count in counts.items() for n in range(count)]
    return DevicePlugin(resource, socket_name, lambda: ids, allocate)


async def test_no_ticket_gets_a_slot_of_7810f79_which_would_refuse_it_after_a_roll_back(rig, pods):
    await rig.until_offered(0)
    async with background(Registration(PLUGINS, earlier_plugin("nvidia.com/gpu", "old", {"": 47})).run()):  # fmt: skip
        await rig.until_offered(47)
        assert await pods.run(pod("old", gpu=47, spec={"nodeName": NODE})) is None
    await rig.start_agent(1, *TICKETS)
    # Its slots are free now, and still offered, as the checkpoint has them until the next admission.
    await pods.delete_all()
    shares = {f"c{number}": (0, 1024) for number in range(12)}
    new = pod("new", *(container(name, gpu=1, mem=1024) for name in shares))
    assert await pods.run(new, booking(**shares)) is None
    assert [slot[0] for entry in read_checkpoint(PLUGINS) for slot in entry.device_ids] == [
        "s"
    ] * 12


async def test_old_pods_keep_their_shares_and_restart_and_new_ones_fit_around_them(rig, pods):
    async def offers(units):
        (node,) = await pods.items("/api/v1/nodes")
        return node["status"]["allocatable"].get(UNITS) == str(units)

    plugins = [
        earlier_plugin("nvidia.com/gpu", "hami", {f"{uuid}-": 10 for uuid in UUIDS[:2]}),
        earlier_plugin(UNITS, "gpushare", {f"{uuid}-_-": 32 for uuid in UUIDS[:2]}),
    ]  # fmt: skip
    await rig.until_offered(0)
    async with contextlib.AsyncExitStack() as stack:
        for plugin in plugins:
            await stack.enter_async_context(background(Registration(PLUGINS, plugin).run()))
        await asyncio.gather(rig.until_offered(20), until(lambda: offers(64)))
        here = {"nodeName": NODE}
        await pods.create(
            pod("hami", gpu=1, mem=20000, annotations=by_hami(f"{UUIDS[0]},NVIDIA,20000,0:;"), spec=here),
            pod("gpushare", gpushare=20, annotations=by_gpushare(1, 20, 32), spec=here),
        )  # fmt: skip
        assert {p["status"]["phase"] for p in (await pods.decided()).values()} == {"Running"}
    await until(lambda: offers(0))
    await rig.start_agent(2)
    await until(lambda: offers(64))

    for name in ("hami", "gpushare"):
        rig.runtime.exit((await pods.starts(name))[0].id)
    for index in (0, 1):
        late = pod(f"late-{index}", gpu=1, mem=20000)
        assert f"GPU {index} is over-booked" in await pods.run(late, booking(main=(index, 20000)))
    assert "would get no card" in await pods.run(pod("bare", gpushare=1), booking(main=(1, 1024)))
    await pods.delete("bare", gracePeriodSeconds=0)  # As a server would.
    assert await pods.run(pod("fits", gpu=1, gpushare=12), booking(main=(1, 12288))) is None
    assert (await pods.starts("fits"))[0].env["NVIDIA_VISIBLE_DEVICES"] == UUIDS[1]
    for name in ("hami", "gpushare"):

        async def started_again(name=name):
            return (await pods.starts(name))[1:]

        assert (await until(started_again))[0].env["SERVED_BY"] == name
