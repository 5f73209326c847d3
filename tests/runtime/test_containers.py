"""What a real container finds, after the chart's webhook, scheduler, server and agent had their say.

The tests that change the agent's values come last, since each costs a restart of it.
"""

import asyncio
import contextlib
import os
import signal

import psutil
import pytest

from gpubus.client.discovery import Access
from gpubus.doctor import smoke
from pipeline.kube.client import ApiError
from tests.kubelet.pods import refusal
from tests.runtime import burst
from tests.runtime.rig import machine
from tests.runtime.rig.containerd import Setup
from tests.runtime.rig.machine import CDI_DIR, CONTROL_NODES, DRIVER, LIMITS, UUIDS, node_of
from tests.support.cluster import assignment
from tests.support.servers import background, until

OWN_SPEC = CDI_DIR / "gpubus.io-gpu.json"
NVIDIA_CLASS = {"runtimeClassName": "nvidia"}
NVIDIA_BY_DEFAULT = Setup(cdi=False, default="nvidia", mode="auto")
HARDENED = {"default": "nvidia", "mode": "auto", "reads_variable": False}


async def has_just_its_booking(cluster, name, start=0):
    """Returns what the container told."""
    told = await cluster.told(name, start)
    shares = assignment(await cluster.pod(name))["containers"]["main"]
    nodes = sorted([*CONTROL_NODES, *(node_of(share["uuid"]) for share in shares)])
    assert (told["nodes"], told["driver"]) == (nodes, True)
    limits = ",".join(f"{s['uuid']}={s['memory_mib']}M" for s in shares if s["cores"] < 100)
    assert told["env"].get("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", "") == limits
    return told


async def restart_container(cluster, name):
    stamp = (await cluster.told(name))["env"]["GPUBUS_CONTAINER"]
    for process in psutil.process_iter():  # Only the sandbox's own are to be seen.
        with contextlib.suppress(psutil.Error):
            if process.environ().get("GPUBUS_CONTAINER") == stamp:
                process.send_signal(signal.SIGTERM)


SETUPS = {
    "the GPU Operator's defaults": (Setup(), "cdi"),
    "CDI on and NVIDIA's runtime the default": (Setup(default="nvidia", mode="auto"), "cdi"),
    "CDI on and the variable ignored": (Setup(**HARDENED), "cdi"),
    "CDI off": (NVIDIA_BY_DEFAULT, "variable"),
    "CDI off and NVIDIA's runtime in cdi mode": (Setup(cdi=False, default="nvidia"), "variable"),
    "CDI off and only mounts read": (Setup(cdi=False, reads_mounts=True, **HARDENED), "variable"),
}


@pytest.mark.parametrize(("setup", "route"), SETUPS.values(), ids=list(SETUPS))
async def test_a_container_gets_just_its_cards_with_no_setting(cluster, setup, route):
    await cluster.configure(setup)
    await cluster.create("share", UUIDS[2], mem=4096, cores=25)
    await cluster.create("classed", UUIDS[0], NVIDIA_CLASS, mem=1024)
    await cluster.create("two", f"{UUIDS[1]},{UUIDS[3]}", gpu=2)
    for name in ("share", "classed", "two"):
        env = (await has_just_its_booking(cluster, name))["env"]
        assert "GPUBUS_TICKET" in env
        assert (env["GPUBUS_HANDOVER"], env.get("NVIDIA_GPU_MEMORY_LIMIT")) == (route, None)
    assert (await cluster.told("share"))["env"]["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"] == "25"


UNASKED = {
    "runc gives it none": (Setup(), 0),
    "NVIDIA's runtime gives it all": (NVIDIA_BY_DEFAULT, len(UUIDS)),
    "a hardened one gives it none": (Setup(**HARDENED), 0),
}


@pytest.mark.parametrize(("setup", "cards"), UNASKED.values(), ids=list(UNASKED))
async def test_a_cuda_image_that_asks_for_no_gpu(cluster, setup, cards):
    await cluster.configure(setup)
    await cluster.create("plain")
    assert len(set((await cluster.told("plain"))["nodes"]) - set(CONTROL_NODES)) == cards


CLOSED = {
    "runc with CDI off": (Setup(cdi=False), "NVIDIA's runtime is not the default one"),
    "the variable ignored and CDI off": (Setup(cdi=False, **HARDENED), "NVIDIA's runtime ignores"),
}


@pytest.mark.parametrize(("setup", "cause"), CLOSED.values(), ids=list(CLOSED))
async def test_a_node_that_cannot_hand_over_says_so_and_takes_no_pod(cluster, setup, cause):
    async def said():
        return any(f"Readiness probe failed: {cause}" in each for each in await cluster.events())

    async def turned_away():
        conditions = (await cluster.pod("patient"))["status"].get("conditions", ())
        return any("node cannot hand GPUs" in each.get("message", "") for each in conditions)

    await cluster.configure(setup)
    await until(said, every=0.3)
    await cluster.until_refusal("node cannot hand GPUs to containers")
    await cluster.create("patient", mem=1024)
    await until(turned_away)
    await cluster.configure(Setup())
    await has_just_its_booking(cluster, "patient")


async def smoke_test(cluster, monkeypatch):
    """What `gpubus doctor --smoke` finds, with its pod on the sandbox's one network."""
    manifest = smoke._manifest

    def on_the_nodes_network(*arguments):
        pod = manifest(*arguments)
        return pod | {"spec": pod["spec"] | {"hostNetwork": True}}

    async def ran():
        found = await smoke.smoke(Access(None, cluster.rig.plane.kubeconfig, cluster.logs), None)
        return "no share node" not in found.text and found

    monkeypatch.setattr(smoke, "_manifest", on_the_nodes_network)
    return await until(ran, timeout=180, every=1)


async def test_the_doctors_pod_opens_its_card(cluster, monkeypatch):
    await cluster.configure(Setup())
    found = await smoke_test(cluster, monkeypatch)
    assert found.level == "ok", found


async def test_a_container_starts_again_after_a_reboot_has_taken_the_spec(cluster):
    await cluster.configure(Setup())
    await cluster.create("again", mem=1024)
    await has_just_its_booking(cluster, "again")
    for spec in CDI_DIR.glob("gpubus.io-*.json"):
        spec.unlink(missing_ok=True)
    await restart_container(cluster, "again")
    await has_just_its_booking(cluster, "again", start=1)


async def test_a_container_does_not_restart_without_its_card_once_the_runtime_has_changed(cluster):
    await cluster.configure(NVIDIA_BY_DEFAULT)
    await cluster.create("older", mem=1024)
    await has_just_its_booking(cluster, "older")
    await cluster.configure(Setup())
    await restart_container(cluster, "older")

    async def refused():
        return refusal(await cluster.pod("older"))

    assert "the container would get no GPU" in await until(refused)


async def test_a_limited_container_keeps_its_own_dev_shm_and_reaches_mps(cluster):
    await cluster.configure(Setup())
    shm = {"volumes": [{"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "96Mi"}}]}
    await cluster.create("vllm", None, shm, [{"name": "shm", "mountPath": "/dev/shm"}], mem=8192)
    told = await has_just_its_booking(cluster, "vllm")
    assert (told["shm_mib"], "control" in told["pipes"]) == (96, True)
    assert os.path.ismount("/run/gpubus/mps/shm")


@pytest.mark.parametrize("name", ["NVIDIA_VISIBLE_DEVICES", "NVIDIA_GPU_MEMORY_LIMIT", "NVIDIA_GPU_MEMORY_REQUEST"])  # fmt: skip
async def test_a_pod_cannot_set_its_own_cards_or_limit(cluster, name):
    with pytest.raises(ApiError, match=f"sets {name}"):
        await cluster.create("greedy", env={name: "1"}, mem=1024)


async def test_an_agent_that_is_killed_fails_none_of_30_pods(cluster):
    async def keep_it_down():
        while True:
            burst.signal_the_agent(signal.SIGKILL)
            await asyncio.sleep(0.3)

    await cluster.configure(Setup())
    await cluster.create("first", mem=512)  # Once it runs, the server knows the node as open.
    await has_just_its_booking(cluster, "first")
    async with background(keep_it_down()):
        await burst.create(cluster)
        await burst.assert_all_are_admitted_and_wait(cluster)
    await burst.assert_each_has_just_its_card(cluster)


async def test_an_unprivileged_agent_serves_shares_and_sets_no_limit(cluster):
    await cluster.rig.runtime.configure(Setup())
    await cluster.apply(privileged=False)
    await cluster.create("small", UUIDS[1], mem=1500)
    await cluster.create("whole", UUIDS[2], gpu=1)
    for name in ("small", "whole"):
        await has_just_its_booking(cluster, name)
    assert not (LIMITS.exists() and LIMITS.read_text())


async def test_a_spec_of_the_operators_own(cluster):
    await cluster.configure(Setup())
    await machine.generate_spec("nvidia")
    await cluster.apply(cdiKind="nvidia.com/gpu")
    OWN_SPEC.unlink()
    await cluster.create("plain", mem=1024)
    await cluster.create("classed", None, NVIDIA_CLASS, mem=1024)
    for name in ("plain", "classed"):
        await has_just_its_booking(cluster, name)


async def test_with_no_toolkit_the_drivers_folder_is_mounted(cluster):
    await cluster.configure(Setup(cdi=False))
    await cluster.apply(driverRoot=str(DRIVER / "usr"), runtimeClassName="")
    await cluster.create("gke", env={"LD_LIBRARY_PATH": "/usr/local/nvidia/lib64"}, mem=1024)
    assert "GPUBUS_TICKET" not in (await has_just_its_booking(cluster, "gke"))["env"]
    await cluster.configure(Setup())
    await cluster.create("cdi", env={"LD_LIBRARY_PATH": "/usr/local/nvidia/lib64"}, mem=1024)
    assert "GPUBUS_TICKET" in (await has_just_its_booking(cluster, "cdi"))["env"]


async def test_the_control_with_the_variable_alone_runs_with_no_card(cluster):
    """This is the whole hand-over of 0.1.0, which works only where NVIDIA's runtime reads it."""
    await cluster.configure(Setup())
    await cluster.apply(handover="unchecked")
    for name, setup in {"defaults": Setup(), "hardened": Setup(**HARDENED)}.items():
        await cluster.configure(setup)
        await cluster.create(name, mem=1024)
        with pytest.raises(AssertionError):
            await has_just_its_booking(cluster, name)
        assert (await cluster.told(name))["nodes"] == []
    await cluster.configure(NVIDIA_BY_DEFAULT)
    await cluster.create("read", mem=1024)
    await has_just_its_booking(cluster, "read")


async def test_the_doctor_notices_a_pod_with_no_card(cluster, monkeypatch):
    await cluster.configure(Setup())
    await cluster.apply(handover="unchecked")
    found = await smoke_test(cluster, monkeypatch)
    assert (found.level, "sees no card" in found.text) == ("problem", True), found
