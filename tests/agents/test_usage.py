"""Whose a card's memory is: NVML's process lists joined with files shaped like /proc."""

from types import SimpleNamespace

import pynvml
import pytest

from agents.processes import ProcFs, owner_of
from agents.usage import Meter
from gpubus.inputs.nodes import GpuSpec, NodeSpec
from gpubus.sim.nvml import SimulatedNvml, cards_of
from pipeline.events import ForeignProcess, PodUsage
from tests.support.nvml import nvml_reader
from tests.support.service import node

UID = "0f8e6c1a-52b7-4d0e-9a41-7c3d2b6e90ff"
OTHER = "9d1c07be-1111-4222-8333-5a5a5a5a5a5a"
UNDERSCORED = UID.replace("-", "_")
HASH = "6b1f0c9d2e3a47588c7d6e5f4a3b2c1d"


class Host:
    """One card, and a /proc on disk."""

    def __init__(self, root, namespace="pid:[4026531836]"):
        self.root = root
        (root / "self/ns").mkdir(parents=True)
        (root / "self/ns/pid").symlink_to(namespace)
        self.nvml = SimulatedNvml(cards_of(node("a", 16384)))
        self.card = self.nvml.cards[0]
        self.reader = nvml_reader(self.nvml, proc=ProcFs(root))
        self.reader.inventory(0, {})

    def run(self, pid, mib, cgroup=f"0::/kubepods/pod{UID}/c1", name="python3"):
        (self.root / str(pid)).mkdir()
        (self.root / f"{pid}/cgroup").write_text(cgroup + "\n")
        (self.root / f"{pid}/comm").write_text(name + "\n")
        self.card.processes[pid] = mib

    def usage(self):
        return self.reader.usage()[0]

    def around_listing(self, before=lambda: None, after=lambda: None):
        listing = self.nvml.nvmlDeviceGetComputeRunningProcesses

        def disturbed(card):
            before()
            listed = listing(card)
            after()
            return listed

        self.nvml.nvmlDeviceGetComputeRunningProcesses = disturbed


@pytest.fixture
def host(tmp_path):
    return Host(tmp_path)


CGROUPS = {
    "v2 systemd": (f"0::/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{UNDERSCORED}.slice/cri-containerd-ab12.scope", UID),
    "v2 systemd, guaranteed": (f"0::/kubepods.slice/kubepods-pod{UNDERSCORED}.slice/crio-ab12.scope/container", UID),
    "v2 cgroupfs": (f"0::/kubepods/besteffort/pod{UID}/ab12", UID),
    "v1 cgroupfs": (f"12:rdma:/\n11:memory:/kubepods/burstable/pod{UID}/ab12\n0::/system.slice/containerd.service", UID),
    "v1, drivers mixed": (f"4:pids:/system.slice/containerd.service/kubepods-burstable-pod{UNDERSCORED}.slice:cri-containerd:ab12", UID),
    "cgroup namespace, systemd": (f"0::/../../kubepods-besteffort-pod{UNDERSCORED}.slice/cri-containerd-ab12.scope", UID),
    "cgroup namespace, cgroupfs": (f"0::/../../pod{UID}/ab12", UID),
    "static pod": (f"0::/kubepods.slice/kubepods-pod{HASH}.slice/cri-containerd-ab12.scope", HASH),
    "a cluster inside a pod": (f"0::/kubepods/pod{UID}/ab12/kubepods/pod{OTHER}/cd34", UID),
    "login shell": ("0::/user.slice/user-1000.slice/session-4.scope", None),
    "docker": (f"0::/system.slice/docker-{HASH}{HASH}.scope", None),
    "podman": (f"0::/machine.slice/libpod-{HASH}{HASH}.scope", None),
}  # fmt: skip


@pytest.mark.parametrize(("cgroup", "uid"), CGROUPS.values(), ids=CGROUPS)
def test_a_cgroup_names_its_pod(host, cgroup, uid):
    host.run(7, 1, cgroup)
    assert owner_of(ProcFs(host.root), 7).pod_uid == uid


def test_memory_is_split_between_pods_outsiders_and_the_mps_server(host):
    host.run(10, 1000)
    host.run(11, 500)
    host.run(12, 700, f"0::/kubepods/pod{OTHER}/c1")
    host.run(13, 300, "0::/system.slice/miner.service")
    host.run(14, 66, f"0::/kubepods/pod{HASH}/c1", name="nvidia-cuda-mps")
    usage = host.usage()
    assert usage.pods == (
        PodUsage(uid=UID, memory_mib=1500, processes=2),
        PodUsage(uid=OTHER, memory_mib=700),
    )
    assert usage.foreign == (ForeignProcess(pid=13, memory_mib=300),)
    assert (usage.mps_mib, usage.memory_used_mib) == (66, 2566)


def test_a_large_process_cannot_hide_under_the_mps_servers_name(host):
    host.run(10, 9000, name="nvidia-cuda-mps")
    assert (host.usage().mps_mib, host.usage().pods[0].memory_mib) == (0, 9000)


def test_a_process_that_computes_and_draws_counts_once(host):
    host.run(10, 1000)
    host.nvml.nvmlDeviceGetGraphicsRunningProcesses = host.nvml.nvmlDeviceGetComputeRunningProcesses
    assert host.usage().pods == (PodUsage(uid=UID, memory_mib=1000),)


def test_nothing_is_attributed_from_inside_a_pid_namespace(tmp_path):
    host = Host(tmp_path, "pid:[4026532901]")
    host.run(10, 1000)
    assert (host.usage().pods, host.usage().memory_used_mib) == (None, 1000)


def test_nothing_is_attributed_if_the_list_or_a_size_is_withheld(host):
    host.run(10, 1000)
    host.card.errors = {"ComputeRunningProcesses": pynvml.NVML_ERROR_NO_PERMISSION}
    assert host.usage().pods is None
    sizeless = SimpleNamespace(pid=10, usedGpuMemory=None, gpuInstanceId=0)
    host.nvml.nvmlDeviceGetComputeRunningProcesses = lambda card: [sizeless]
    assert (host.usage().pods, host.usage().memory_used_mib) == (None, 1000)


@pytest.mark.parametrize("moment", ["before", "after"])
@pytest.mark.parametrize("mib", [100, 9000])
def test_memory_that_changes_during_a_sample_never_looks_ownerless(host, moment, mib):
    host.run(10, 4000)
    host.around_listing(**{moment: lambda: host.card.processes.update({10: mib})})
    usage = host.usage()
    assert usage.memory_used_mib <= usage.pods[0].memory_mib


def test_a_process_that_exits_during_a_sample_is_no_outsider(host):
    host.card.processes[10] = 4000
    host.around_listing(after=host.card.processes.clear)
    usage = host.usage()
    assert (usage.pods, usage.foreign, usage.memory_used_mib) == ((), (), 0)


def test_memory_that_outlives_its_process_is_an_outsiders(host):
    host.card.processes[10] = 4000
    assert host.usage().foreign == (ForeignProcess(pid=10, memory_mib=4000),)


def test_a_driver_too_old_to_list_processes_still_gives_its_totals():
    def too_old(card):
        raise pynvml.NVMLLibraryMismatchError

    nvml = SimulatedNvml(
        cards_of(NodeSpec(name="a", gpus=(GpuSpec(model="T4", memory_mib=16384),)))
    )
    nvml.nvmlDeviceGetComputeRunningProcesses = too_old
    usage = Meter(nvml, SimpleNamespace(sees_host=True)).measure("G0", nvml.cards[0])
    assert (usage.pods, usage.memory_used_mib) == (None, 0)
