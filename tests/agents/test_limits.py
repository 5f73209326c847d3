"""The driver's limit, through the hand-over. Plain folders stand for the node's cgroups."""

import pynvml
import pytest

from agents.delivery.limits import set_limit
from tests.agents.test_delivery import machine as machine
from tests.agents.test_handover import booked
from tests.support.limited_driver import LimitedNvml
from tests.support.manifests import container, pod

HOOK = "apply-cuda-memory-limits"
SYSTEMD = "kubepods.slice/kubepods-burstable.slice/kubepods-burstable-poda_1.slice"
BACKENDS = pytest.mark.parametrize("dmem", [True, False], ids=["dmem", "misc"])


@pytest.fixture
def limited(machine):
    machine.nvml = LimitedNvml(machine.nvml.cards)
    machine.toolkit_finds({machine.plain.uuid: ["/dev/nvidia1"]}, HOOK)
    machine.cgroups = machine.write("/sys/fs/cgroup/cgroup.controllers").parent
    (machine.cgroups / SYSTEMD).mkdir(parents=True)
    return machine


async def admit(machine, mib=4096):
    await machine.node.admit(booked(pod("a-1", gpu=1, mem=mib), main=(machine.plain.uuid, mib, 0)))


async def started(machine, position=-1, under=SYSTEMD, **own):
    """The container's cgroup, once the toolkit's hook has run. The pod's variables come first."""
    edits = await machine.node.start(position)
    cgroup, env = machine.cgroups / under / f"container{position}", edits["env"] | own
    cgroup.mkdir(exist_ok=True)
    hooked = any(HOOK in hook["args"] for hook in edits["hooks"])
    if hooked and {"NVIDIA_GPU_MEMORY_REQUEST", "NVIDIA_GPU_MEMORY_LIMIT"} <= env.keys():
        assert env["NVIDIA_GPU_MEMORY_REQUEST"] == "0"
        set_limit(machine.nvml, machine.plain.uuid, cgroup, int(env["NVIDIA_GPU_MEMORY_LIMIT"]))
    return cgroup


@BACKENDS
async def test_a_pod_sees_its_share_and_cannot_pass_it(limited, dmem):
    nvml, nvml.dmem = limited.nvml, dmem
    await limited.run()
    await admit(limited)
    cgroup = await started(limited)
    assert nvml.total_mib(limited.plain, cgroup) == nvml.take_all(limited.plain, cgroup) == 4096
    assert {soft for soft, _ in nvml.limits.values()} == {0}
    assert limited.node.delivery.no_limit is None
    assert not list(limited.cgroups.rglob("*probe*"))


@BACKENDS
async def test_its_own_variables_do_not_undo_that(limited, dmem):
    limited.nvml.dmem = dmem
    await limited.run()
    await admit(limited)
    cgroup = await started(limited, NVIDIA_GPU_MEMORY_REQUEST="0", NVIDIA_GPU_MEMORY_LIMIT="16000")
    assert limited.nvml.take_all(limited.plain, cgroup) == 4096


@BACKENDS
async def test_a_pod_of_several_containers_is_held_to_its_peak(limited, dmem):
    limited.nvml.dmem, uuid = dmem, limited.plain.uuid
    await limited.run()
    sizes = {"first": 2500, "x": 1000, "y": 2000}
    first, *others = (container(name, gpu=1, mem=mib) for name, mib in sizes.items())
    shares = {name: (uuid, mib, 0) for name, mib in sizes.items()}
    await limited.node.admit(booked(pod("a-1", *others, init=[first]), **shares))
    await started(limited, 0)
    cgroups = [await started(limited, position) for position in (1, 2)]
    assert sum(limited.nvml.take_all(limited.plain, each) for each in cgroups) == 3000


async def test_the_limit_is_set_again_before_a_restart(limited):
    await limited.run()
    await admit(limited)
    await started(limited)
    limited.nvml.limits.clear()  # As after a reboot.
    cgroup = await started(limited, NVIDIA_GPU_MEMORY_LIMIT="16000")
    assert limited.nvml.take_all(limited.plain, cgroup) == 4096


@pytest.mark.parametrize("under", ["kubepods/poda-1", "kubepods/besteffort/poda-1", "kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-poda_1.slice"])  # fmt: skip
async def test_the_pods_cgroup_is_found_in_other_layouts(limited, under):
    (limited.cgroups / "kubepods.slice").rename(limited.cgroups / "other")
    (limited.cgroups / under).mkdir(parents=True)
    await limited.run()
    await admit(limited)
    assert limited.nvml.take_all(limited.plain, await started(limited, under=under)) == 4096


async def test_a_whole_card_gets_none(limited):
    await limited.run()
    await admit(limited, 16384)
    await started(limited)
    assert [path.name for _, path in limited.nvml.limits] == ["gpubus-probe"]


def refuse(machine):
    machine.plain.errors["SetMemoryLimits"] = pynvml.NVML_ERROR_NOT_SUPPORTED


OBSTACLES = {
    "refuses a limit": (refuse, {}),
    "needs cgroup v2": (lambda m: (m.cgroups / "cgroup.controllers").unlink(), {}),
    "last pod was not found": (lambda m: (m.cgroups / SYSTEMD).rmdir(), {}),
    "turned off": (lambda m: None, {"driver_limits": False}),
}


@pytest.mark.parametrize("cause", OBSTACLES)
async def test_with_no_limit_to_be_had_the_pod_starts_and_the_node_says_why(limited, cause):
    spoil, settings = OBSTACLES[cause]
    spoil(limited)
    assert await limited.run(**settings) is None
    await admit(limited)
    assert "NVIDIA_GPU_MEMORY_LIMIT" not in (await limited.node.start())["env"]
    assert cause in limited.node.delivery.no_limit


async def test_an_old_driver_needs_no_cgroups_to_be_known(machine):
    await machine.run()
    assert machine.node.delivery.no_limit == "the driver is older than 615"
