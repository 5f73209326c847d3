"""Field cases of the hand-over, on a real kubelet."""

import json
import os
import signal

from agents.plugin.checkpoint import FILE_NAME, read_checkpoint
from tests.kubelet.pods import UUIDS, booking
from tests.kubelet.rig.agent import NODE
from tests.kubelet.rig.cri import EXITS_AT_ONCE
from tests.kubelet.rig.node import PLUGINS, TICKETS
from tests.support.cluster import PODS
from tests.support.manifests import container, pod
from tests.support.servers import until


async def test_pods_admitted_in_either_order_get_their_own_card_and_limit(rig, pods):
    await rig.start_agent(2, "--mps")
    cases = {"big": (0, 24576), "small": (1, 600), "a": (0, 2048), "b": (1, 2048), "c": (0, 2048), "d": (1, 2048)}  # fmt: skip
    for name, (_, mib) in cases.items():
        await pods.create(pod(name, gpu=1, mem=mib))
    for name in ("small", "big", "a", "b", "d", "c"):
        await pods.bind(name, booking(main=cases[name]))
    assert pods.audit(await pods.decided()) == ({(name, "main") for name in cases}, set())


async def test_a_full_card_refuses_through_edits_and_restarts_until_its_pod_ends(rig, pods):
    agent = await rig.start_agent(2)

    async def refusal_of(name):
        return await pods.run(pod(name, gpu=1, mem=20000), booking(main=(0, 20000)))

    brief = container(gpu=1, mem=20000) | {"command": [EXITS_AT_ONCE]}
    job = pod("job", brief, spec={"restartPolicy": "Never"})
    assert await pods.run(job, booking(main=(0, 20000))) is None

    async def succeeded():
        return (await pods.pod("job"))["status"]["phase"] == "Succeeded"

    await until(succeeded)
    assert await refusal_of("first") is None
    edit = {"metadata": {"annotations": booking(main=(1, 20000))}}
    await pods.api.call("PATCH", f"{PODS}/first", edit)
    os.kill(agent.pid, signal.SIGTERM)
    await agent.finish()
    await rig.until_offered(0)
    agent.start()
    await rig.until_offered(96)
    assert "GPU 0 is over-booked (40000 of 32768 MiB)" in await refusal_of("second")
    await pods.delete("first", gracePeriodSeconds=0)
    assert await refusal_of("third") is None
    assert "Traceback" not in agent.log.read_text()


async def test_a_preset_node_name_is_refused_and_takes_nobodys_booking(rig, pods):
    await rig.start_agent(1)
    await pods.create(pod("booked", gpu=1, mem=4096, annotations=booking(main=(0, 4096))))
    preset = pod("preset", gpu=1, mem=4096, spec={"nodeName": NODE})
    assert "no GPU booking; leave nodeName unset" in await pods.run(preset)
    assert await pods.starts("preset") == []


async def test_after_a_kubelet_restart_the_held_ids_and_the_shares_are_the_same(rig, pods):
    agent = await rig.start_agent(2, *TICKETS)
    for index, name in enumerate("ab"):
        assert await pods.run(pod(name, gpu=1, mem=20000), booking(main=(index, 20000))) is None

    def devices():
        data = json.loads((PLUGINS / FILE_NAME).read_bytes())["Data"]
        return sorted(data["RegisteredDevices"]["nvidia.com/gpu"])

    def held():
        return {each for entry in read_checkpoint(PLUGINS) for each in entry.device_ids}

    edit = {"metadata": {"annotations": booking(main=(1, 20000))}}
    await pods.api.call("PATCH", f"{PODS}/a", edit)
    rig.kubelet.stop()
    rig.kubelet.start()
    await until(lambda: rig.holder.log.read_text().count("registered nvidia.com/gpu") > 1)
    assert "over-booked" in await pods.run(pod("c", gpu=1, mem=20000), booking(main=(0, 20000)))
    assert held() <= set(devices())
    (first,) = await pods.starts("a")
    rig.runtime.exit(first.id)

    async def started_again():
        return (await pods.starts("a"))[1:]

    (second,) = await until(started_again)
    assert second.devices == UUIDS[0]
    assert len(await pods.starts("b")) == 1
    assert "Traceback" not in agent.log.read_text()


async def test_no_share_starts_while_the_mps_daemon_is_down(rig, pods):
    await rig.start_agent(2, "--mps", *TICKETS)
    rig.mps_supervisor.stop()
    try:
        await rig.mps.command("quit")
        share = pod("share", gpu=1, mem=4096, cores=25)
        assert "MPS daemon is down" in await pods.run(share, booking(main=(0, 4096, 25)))
        assert await pods.starts("share") == []
        assert await pods.run(pod("whole", gpu=1), booking(main=(1, 32768, 100))) is None
    finally:
        rig.mps_supervisor.start()
    (started,) = await until(lambda: pods.starts("share"))
    assert started.env["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"] == "25"
    assert started.mounts[started.env["CUDA_MPS_PIPE_DIRECTORY"]] == str(rig.mps.pipes)


async def test_cdi_names_and_gpushares_variables_reach_the_runtime(rig, pods):
    await rig.start_agent(2, "--cdi-kind=nvidia.com/gpu")
    assert await pods.run(pod(gpu=1, gpushare=3), booking(main=(1, 3072))) is None
    (started,) = await pods.starts("p")
    assert started.cdi_devices == [f"nvidia.com/gpu={UUIDS[1]}"]
    assert started.env["NVIDIA_VISIBLE_DEVICES"] == "void"
    names = ("IDX", "DEV", "POD", "CONTAINER")
    assert [started.env[f"ALIYUN_COM_GPU_MEM_{name}"] for name in names] == ["1", "32", "3", "3"]
