"""Nodes that tests/runtime cannot make: other runtimes, MIG cards, and a toolkit that goes wrong."""

import asyncio
import json
import os
import stat
import tempfile
from pathlib import Path

import grpc
import pytest

from agents.delivery import spec
from agents.delivery.host import Host
from agents.delivery.routes import Delivery, DeliverySettings
from agents.delivery.runtime import cri
from agents.errors import HandoverError
from agents.mig import Partitioner
from agents.mps import Mps
from agents.plugin.answer import AnswerSettings
from gpubus.inputs.nodes import GpuSpec, NodeSpec
from gpubus.sim.mig_nvml import SimulatedMigNvml
from gpubus.sim.nvml import cards_of
from tests.agents.test_handover import booked
from tests.support.manifests import container, pod
from tests.support.mig_card import H100, pod_on
from tests.support.scripted_node import Node

NVIDIA = {"nvidia": {"options": {"BinaryName": "/usr/bin/nvidia-container-runtime"}}}
RUNC = {"containerd": {"defaultRuntimeName": "runc", "runtimes": NVIDIA | {"runc": {}}}}
BY_DEFAULT = {"containerd": {"defaultRuntimeName": "nvidia", "runtimes": NVIDIA}}
LEGACY = "/etc/nvidia-container-runtime/config.toml", '[nvidia-container-runtime]\nmode = "legacy"'
CONTROL = ["/dev/nvidiactl", "/dev/nvidia-uvm"]
CAPS = ["/dev/nvidia-caps/nvidia-cap21", "/dev/nvidia-caps/nvidia-cap22"]
LIBRARY = "/usr/lib/libcuda.so.1"


class Machine:
    """A plain card at /dev/nvidia1 and a MIG card at /dev/nvidia0."""

    def __init__(self, root):
        self.root, self.servers = root, []
        specs = (GpuSpec(model="T4", memory_mib=16384), GpuSpec(model=H100, memory_mib=81559, reserved_mib=480, mig=True))  # fmt: skip
        self.nvml = SimulatedMigNvml(cards_of(NodeSpec(name="a", gpus=specs)))
        self.plain, self.mig = self.nvml.cards
        self.node = Node(root, [card.facts for card in self.nvml.cards], Partitioner(self.nvml))
        for path in (*CONTROL, "/dev/nvidia0", "/dev/nvidia1", "/usr/bin/nvidia-ctk", LIBRARY):
            self.write(path)
        self.write("/var/empty")
        (root / "var/run").symlink_to("/run")
        self.write("/chroot", '#!/bin/sh\necho "$@" > "$1/command"\n/bin/cat "$1/generated"').chmod(0o755)  # fmt: skip
        self.toolkit_finds({self.plain.uuid: ["/dev/nvidia1"]})

    def write(self, path, text=""):
        file = self.root / path.lstrip("/")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        return file

    def toolkit_finds(self, devices, hook="update-ldcache", kind="gpubus.io/gpu"):
        def edits(nodes):
            return {"deviceNodes": [{"path": node} for node in nodes], "hooks": [{"args": [hook]}]}

        listed = [{"name": uuid, "containerEdits": edits(nodes)} for uuid, nodes in devices.items()]
        common = edits(CONTROL) | {"mounts": [{"hostPath": LIBRARY}]}
        self.write(
            "/generated",
            json.dumps(
                {"devices": listed, "containerEdits": common, "kind": kind, "cdiVersion": "0.6.0"}
            ),
        )

    async def run(self, name="cri-o", release="1.34", config=None, at=None, **settings):
        """Starts a runtime and an agent. Returns why the node is closed, if it is."""
        info = [{"key": "config", "value": json.dumps(config)}]
        replies = {"Version": cri.Version(name=name, release=release), "Status": cri.Status(info=info)}  # fmt: skip

        def handler(reply):
            async def answer(request, context):
                return reply.SerializeToString()

            return grpc.unary_unary_rpc_method_handler(answer)

        handlers = {method: handler(reply) for method, reply in replies.items()}
        service = grpc.method_handlers_generic_handler("runtime.v1.RuntimeService", handlers)
        self.servers.append(server := grpc.aio.server(handlers=[service]))
        socket = self.write(at or "/run/containerd/containerd.sock")
        socket.unlink()
        server.add_insecure_port(f"unix:{socket}")
        await server.start()
        own = DeliverySettings(host_root=self.root, **settings)
        self.node.delivery = Delivery(own, self.nvml, lambda: self.node.cards)
        await self.node.delivery.review()
        return self.node.delivery.trouble

    async def share(self, name="p"):
        manifest = booked(pod(name, gpu=1, mem=1024), main=(self.plain.uuid, 1024, 0))
        answered = (await self.node.admit(manifest))["main"]
        return answered | ((await self.start()) or {"env": {}})["env"]

    async def start(self):
        return await self.node.start()


@pytest.fixture
async def machine(monkeypatch):
    with tempfile.TemporaryDirectory() as folder:  # A socket's path must be short.
        monkeypatch.setattr(spec, "_PATH", folder)
        machine = Machine(Path(folder))
        yield machine
        await asyncio.gather(*(server.stop(None) for server in machine.servers))


RUNTIMES = {
    "CRI-O always has CDI": (("cri-o", "1.34", None, "/run/crio/crio.sock"), "cdi"),
    "so has a containerd without the switch": (("containerd", "v2.3.0", RUNC), "cdi"),
    "unless it is older than CDI": (("containerd", "1.6.20", BY_DEFAULT), "variable"),
    "k3s has a socket of its own": (("containerd", "v2.1.4-k3s1", RUNC | {"enableCDI": True}, "/run/k3s/containerd/containerd.sock"), "cdi"),
    "Docker is asked for its default": (("docker", "28", None, "/run/cri-dockerd.sock"), "variable"),
}  # fmt: skip


@pytest.mark.parametrize(("runtime", "route"), RUNTIMES.values(), ids=list(RUNTIMES))
async def test_the_route_suits_the_runtime(machine, runtime, route):
    machine.write("/etc/docker/daemon.json", '{"default-runtime": "nvidia"}')
    assert await machine.run(*runtime) is None
    assert (await machine.share())["GPUBUS_HANDOVER"] == route
    answer, given = machine.node.answers[-1], await machine.start()
    name = f"gpubus.io/ticket={given['env']['GPUBUS_TICKET']}"
    visible = {variable.key: variable.value for variable in answer.envs}["NVIDIA_VISIBLE_DEVICES"]
    carried = [each.name for each in answer.cdi_devices], visible
    assert carried == (([name], "void") if route == "cdi" else ([], name))
    assert [node["path"] for node in given["deviceNodes"]] == [*CONTROL, "/dev/nvidia1"]


CLOSED = {
    "no toolkit": ("/usr/bin/nvidia-ctk", "the node has no nvidia-ctk"),
    "a toolkit that fails": ("/generated", "nvidia-ctk failed .*No such file"),
    "no node for the card": ("/dev/nvidia1", "the node has no /dev/nvidia1"),
    "no node for CUDA": ("/dev/nvidia-uvm", "nvidia-modprobe -u"),
    "no driver": (LIBRARY, "libcuda.so.1, which is gone"),
}


@pytest.mark.parametrize(("missing", "cause"), CLOSED.values(), ids=list(CLOSED))
async def test_a_node_is_closed_and_serves_nobody_until_it_is_mended(machine, missing, cause):
    file = machine.root / missing.lstrip("/")
    file.rename(machine.root / "aside")
    trouble = await machine.run()
    with pytest.raises(HandoverError, match=cause) as refusal:
        await machine.share()
    assert trouble == str(refusal.value)
    (machine.root / "aside").rename(file)
    await machine.node.delivery.review()
    assert machine.node.delivery.trouble is None


async def test_a_spec_that_lacks_a_cards_node_is_not_used(machine):
    machine.toolkit_finds({machine.plain.uuid: []})
    assert "its /dev/nvidia1" in await machine.run()
    assert await machine.run("containerd", "2.1", BY_DEFAULT, "/run/k0s/containerd.sock") is None
    assert (await machine.share())["NVIDIA_VISIBLE_DEVICES"] == machine.plain.uuid


async def test_a_socket_in_an_unusual_place_must_be_named(machine):
    assert "--runtime-socket" in await machine.run(at="/a.sock")
    assert await machine.run(at="/b.sock", runtime_socket="/b.sock") is None


async def test_a_runtime_that_is_restarting_fails_no_pod(machine):
    await machine.run()
    await machine.servers[0].stop(None)
    assert (await machine.share())["GPUBUS_HANDOVER"] == "cdi"


async def test_a_container_of_an_earlier_agent_restarts_even_on_a_closed_node(machine):
    await machine.share()
    assert await machine.run("containerd", "1.6.20", RUNC)
    await machine.start()


async def test_no_container_starts_with_the_node_that_is_now_another_cards(machine):
    machine.write(*LEGACY)
    await machine.run("containerd", "1.6.20", BY_DEFAULT)
    await machine.share()
    given = {node.container_path for node in machine.node.answers[-1].devices}
    assert given == {*CONTROL, "/dev/nvidia1"}
    machine.nvml.nvmlDeviceGetMinorNumber = lambda card: 0
    with pytest.raises(HandoverError, match="renumbered"):
        await machine.start()


async def test_a_new_mig_instance_gets_its_nodes_and_its_place_in_the_spec(machine, monkeypatch):
    made = {}

    def mknod(path, mode, device):  # Only the machine's root may.
        made[path.name] = stat.S_IFMT(mode), os.major(device), os.minor(device)
        path.touch()

    monkeypatch.setattr(os, "mknod", mknod)
    await machine.run()
    await machine.node.admit(pod_on(machine.mig, "p", "1g.10gb@6"))
    with pytest.raises(HandoverError, match="No such file"):
        await machine.start()
    (device,) = machine.nvml.mig[machine.mig].devices
    folder = f"/proc/driver/nvidia/capabilities/gpu0/mig/gi{device.parent.id}"
    machine.write("/proc/devices", "195 nvidia\n237 nvidia-caps-imex-channels\n238 nvidia-caps\n")
    machine.write(f"{folder}/access", "DeviceFileMinor: 21\nDeviceFileMode: 292\n")
    machine.write(f"{folder}/ci{device.id}/access", "DeviceFileMinor: 22\nDeviceFileMode: 292\n")
    found = {machine.plain.uuid: ["/dev/nvidia1"], device.uuid: ["/dev/nvidia0"]}
    machine.toolkit_finds(found)
    with pytest.raises(HandoverError, match="nvidia-cap21"):
        await machine.start()
    assert made == {f"nvidia-cap{minor}": (stat.S_IFCHR, 238, minor) for minor in (21, 22)}
    machine.toolkit_finds(found | {device.uuid: ["/dev/nvidia0", *CAPS]})
    given = await machine.start()
    assert [node["path"] for node in given["deviceNodes"]] == [*CONTROL, "/dev/nvidia0", *CAPS]
    assert given["env"]["GPUBUS_MIG_DEVICES"] == device.uuid


SHM = {
    "a new driver needs none": ("580.65.06", "/dev/shm", False, "MPS daemon is down"),
    "an old one shares its own": ("550.90.07", "/data", True, "MPS daemon is down"),
    "which the pod's would hide": ("550.90.07", "/dev/shm/", True, "own /dev/shm would hide"),
}


@pytest.mark.parametrize(("driver", "path", "shared", "refusal"), SHM.values(), ids=list(SHM))
async def test_dev_shm_under_mps(machine, driver, path, shared, refusal):
    node = machine.node
    node.driver, node.settings = driver, AnswerSettings(mps=Mps(node.folder, "false"))
    own = container(gpu=1, mem=1024) | {"volumeMounts": [{"name": "v", "mountPath": path}]}
    await node.admit(booked(pod("p", own), main=(machine.plain.uuid, 1024, 0)))
    assert ("/dev/shm" in [mount.container_path for mount in node.answers[-1].mounts]) == shared
    with pytest.raises(HandoverError, match=refusal):
        await machine.start()


def test_no_link_leads_out_of_the_nodes_root(tmp_path):
    for name, target in {"absolute": "/etc", "up": "../../..", "loop": "loop"}.items():
        (tmp_path / name).symlink_to(target)
    host = Host(tmp_path)
    assert [host / "/absolute/x", host / "/up/etc/x"] == [tmp_path / "etc/x"] * 2
    with pytest.raises(OSError, match="symbolic links"):
        host / "/loop"
