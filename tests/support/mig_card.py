"""One simulated MIG card, and what an administrator could do to it by hand."""

import ctypes

import pynvml

from gpubus.inputs.mig_tables import mig_table
from gpubus.inputs.nodes import GpuSpec, NodeSpec
from gpubus.sim.mig_nvml import SimulatedMigNvml
from gpubus.sim.nvml import cards_of
from pipeline.assignment import ASSIGNMENT_ANNOTATION, Assignment, Load, Share
from pipeline.mig import MigSlot, compute_percent, profile_named
from tests.support.manifests import container, pod

H100 = "NVIDIA H100 80GB HBM3"
MODELS = ("NVIDIA A30", "NVIDIA A100-SXM4-40GB", "NVIDIA A100-SXM4-80GB", H100, "NVIDIA H200")


def slot(text):
    """From `3g.40gb@4`."""
    profile, start = text.split("@")
    return MigSlot(profile, int(start))


def asking(profile, count=1, name="main"):
    return container(name, gpu=count, **{f"nvidia.com/mig-{profile.replace('+', '.')}": count})


def booked(manifest, card, **containers):
    """Books each container the slots in its text, on an H100, as the server would."""
    table = mig_table(H100)

    def share(where):
        profile = profile_named(table, where.profile)
        memory_mib = min(profile.memory_mib, 81079)
        return Share(card.uuid, card.index, memory_mib, compute_percent(table, profile), where)

    shares = {
        name: tuple(share(slot(s)) for s in text.split()) for name, text in containers.items()
    }
    text = Assignment(version=1, containers=shares).to_json()
    manifest["metadata"]["annotations"][ASSIGNMENT_ANNOTATION] = text
    return manifest


def pod_on(card, name, text):
    """A pod that asks for just what it is booked."""
    slots = text.split()
    return booked(pod(name, asking(slot(slots[0]).profile, len(slots))), card, main=text)


class Bench:
    def __init__(self, model=H100):
        spec = GpuSpec(model=model, memory_mib=81559, reserved_mib=480, mig=True)
        self.nvml = SimulatedMigNvml(cards_of(NodeSpec(name="a", gpus=(spec,))))
        [self.card] = self.nvml.cards
        self.hardware = self.nvml.mig[self.card]

    @property
    def layout(self):
        return {instance.slot: instance for instance in self.hardware.instances.values()}

    def make(self, where, compute_profiles=()):
        """A GPU instance with these compute instances."""
        row = next(row for row in self.hardware.rows if row.profile.name == where.profile)
        placement = pynvml.c_nvmlGpuInstancePlacement_t(where.start, row.profile.memory_slices)
        create = self.nvml.nvmlDeviceCreateGpuInstanceWithPlacement
        handle = create(self.card, row.id, ctypes.byref(placement))
        for profile in compute_profiles:
            self.nvml.nvmlGpuInstanceCreateComputeInstance(handle, profile)
        return handle

    def reboot(self):
        """MIG mode outlasts a reboot. Processes and instances do not."""
        self.card.processes.clear()
        self.hardware.instances.clear()
        self.nvml._instances.clear()

    def run_on(self, where, pid=7):
        self.card.processes[pid] = 600
        next(iter(self.layout[where].computes.values())).pids.add(pid)

    def shares(self, *slots):
        return [Share(self.card.uuid, 0, 1, 1, where) for where in slots]

    def booked(self, *slots):
        return {self.card.uuid: Load(instances=frozenset(slots))}
