"""Measures a card, and attributes its memory to pods. Every call blocks."""

from collections import defaultdict
from statistics import fmean
from typing import Any, NamedTuple

import pynvml
from msgspec.structs import replace

from agents.nvml_calls import memory_info, mib_up, reading, running_processes
from agents.processes import Owner, Proc, owner_of
from pipeline.events import CardUsage, ForeignProcess, PodUsage

MPS_SERVER_MAX_MIB = 512
"""The server took 66 MiB on an H100. A far larger process of that name counts like any other."""
_ATTEMPTS = 3


class _Process(NamedTuple):
    pid: int
    size: int
    owner: Owner | None


class Meter:
    def __init__(self, nvml: Any, proc: Proc) -> None:
        self._nvml = nvml
        self._proc = proc
        self._sampled_until: dict[str, int] = {}

    def measure(self, uuid: str, handle: Any) -> CardUsage:
        nvml = self._nvml
        used, processes = self._memory(handle)
        rates = reading(nvml.nvmlDeviceGetUtilizationRates, handle)
        power_mw = reading(nvml.nvmlDeviceGetPowerUsage, handle)
        usage = CardUsage(
            uuid=uuid,
            memory_used_mib=None if used is None else mib_up(used),
            utilization_percent=rates.gpu if rates else None,
            temperature_c=reading(
                nvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU
            ),
            power_w=None if power_mw is None else round(power_mw / 1000),
        )
        if processes is None:
            return usage
        return _attribute(usage, processes, self._load(uuid, handle) if processes else {})

    def _memory(self, handle: Any) -> tuple[int | None, list[_Process] | None]:
        """The card's use and its processes, which NVML cannot give for one and the same moment.

        So the use is read before and after the list, and the smaller counts: memory that was
        allocated or freed meanwhile must not look like memory that nobody owns.
        """
        for _ in range(_ATTEMPTS):
            before = reading(memory_info, self._nvml, handle)
            sizes = self._sizes(handle)
            after = reading(memory_info, self._nvml, handle)
            used = min((memory.used for memory in (before, after) if memory), default=None)
            if sizes is None:
                return used, None
            found = [_Process(pid, size, owner_of(self._proc, pid)) for pid, size in sizes.items()]
            # A process without an owner has just exited, so read again. If it stays, it leaked.
            if all(process.owner is not None for process in found):
                break
        return used, found

    def _sizes(self, handle: Any) -> dict[int, int] | None:
        """Bytes by process id, or None unless all are known."""
        if not self._proc.sees_host:
            return None
        try:
            listed = running_processes(self._nvml, handle)
        except (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError):  # An old driver's lists.
            return None
        if any(entry.usedGpuMemory is None for entry in listed):
            return None
        # Each list that has a process gives its whole memory, once for each MIG instance.
        distinct = {(entry.pid, entry.gpuInstanceId): entry.usedGpuMemory for entry in listed}
        sizes: dict[int, int] = defaultdict(int)
        for (pid, _), size in sorted(distinct.items()):
            sizes[pid] += size
        return sizes

    def _load(self, uuid: str, handle: Any) -> dict[int, float]:
        """Percent of compute by process id, since the last call. An idle process has no sample."""
        since = self._sampled_until.get(uuid, 0)
        samples = reading(self._nvml.nvmlDeviceGetProcessUtilization, handle, since) or ()
        self._sampled_until[uuid] = max((sample.timeStamp for sample in samples), default=since)
        by_pid = defaultdict(list)
        for sample in samples:
            by_pid[sample.pid].append(sample.smUtil)
        return {pid: fmean(values) for pid, values in by_pid.items()}


def _attribute(usage: CardUsage, processes: list[_Process], load: dict[int, float]) -> CardUsage:
    by_pod = defaultdict(list)
    foreign, mps_mib = [], 0
    for process in processes:
        owner, mib = process.owner or Owner(None), mib_up(process.size)
        if owner.is_mps and mib <= MPS_SERVER_MAX_MIB:
            mps_mib += mib
        elif owner.pod_uid:
            by_pod[owner.pod_uid].append(process)
        else:
            foreign.append(ForeignProcess(pid=process.pid, memory_mib=mib))
    pods = []
    for uid, own in sorted(by_pod.items()):
        loads = [load[process.pid] for process in own if process.pid in load]
        pods.append(
            PodUsage(
                uid=uid,
                memory_mib=mib_up(sum(process.size for process in own)),
                processes=len(own),
                utilization_percent=min(100, round(sum(loads))) if loads else None,
            )
        )
    return replace(usage, pods=tuple(pods), foreign=tuple(foreign), mps_mib=mps_mib)
