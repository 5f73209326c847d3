"""A simulated driver that has the memory limit, with the two backends that NVIDIA describes."""

from pathlib import Path

import pynvml

from gpubus.sim.mig_nvml import SimulatedMigNvml
from pipeline.quantity import MIB


class LimitedNvml(SimulatedMigNvml):
    """With `dmem` every limit above a process holds. Without it only the nearest does."""

    dmem = True

    def __init__(self, cards):
        super().__init__(cards)
        self.limits, self.taken = {}, []

    def nvmlDeviceSetMemoryLimits_v1(self, card, limits):
        cgroup = Path(card.answer("SetMemoryLimits", limits.nameSpace))
        if not cgroup.is_dir():
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        self.limits[card, cgroup] = limits.softLimit, limits.hardLimit
        if (
            self.dmem and "probe" not in cgroup.name
        ):  # A plain folder with a file cannot be removed.
            (cgroup / "dmem.max").write_text(f"nvidia/0000:01:00.0/vidmem {limits.hardLimit}\n")

    def nvmlDeviceGetMemoryLimits_v1(self, card, limits):
        if (key := (card, Path(limits.nameSpace))) not in self.limits:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        limits.softLimit, limits.hardLimit = self.limits[key]

    def _above(self, card, cgroup):
        found = (each for each in (cgroup, *cgroup.parents) if (card, each) in self.limits)
        return [(each, self.limits[card, each][1] // MIB) for each in found]

    def total_mib(self, card, cgroup):
        """What CUDA tells a process in that cgroup."""
        seen = [mib for at, mib in self._above(card, cgroup) if at == cgroup or not self.dmem]
        return seen[0] if seen else card.facts.usable_mib

    def take_all(self, card, cgroup):
        """Allocates until that fails, and returns the MiB."""
        bounds = self._above(card, cgroup)[: None if self.dmem else 1]
        mib = min(
            limit - sum(n for on, at, n in self.taken if on is card and at.is_relative_to(top))
            for top, limit in (*bounds, (Path("/"), card.facts.usable_mib))
        )
        self.taken.append((card, cgroup, mib))
        return mib
