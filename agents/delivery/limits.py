"""The driver's own memory limit, set on a pod's cgroup. Every call blocks."""

import contextlib
import logging
import re
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import pynvml

from agents.delivery.host import Host
from pipeline.errors import describe
from pipeline.quantity import MIB
from pipeline.tasks import Outage

log = logging.getLogger(__name__)

_HOOK = "apply-cuda-memory-limits"
_CGROUPS = "/sys/fs/cgroup"
_PROBE, _PROBE_MIB = "gpubus-probe", 1024
_RETRY_S = 60.0


class LimitError(Exception):
    """Why the driver holds a cgroup to no limit."""


class DriverLimits:
    def __init__(self, nvml: Any, host: Host) -> None:
        self._nvml = nvml
        self._host = host
        self._able: set[str] = set()
        self._retry_at = 0.0
        self._probes = Outage(log, "the driver limits no share")
        self._pods = Outage(log, "a pod has started without the driver's limit")
        self._nested = False

    @property
    def obstacle(self) -> str | None:
        """Why a new pod might get no limit."""
        return self._probes.cause or self._pods.cause

    def covers(self, uuids: Iterable[str]) -> bool:
        return not self._able.isdisjoint(uuids)

    def review(self, uuids: Iterable[str]) -> None:
        """Probes each card that is not yet known to take a limit."""
        if time.monotonic() < self._retry_at:
            return
        causes = []
        for uuid in sorted(set(uuids) - self._able):
            try:
                probe(self._nvml, uuid, lambda: self._pods_folder() / _PROBE)
                self._able.add(uuid)
            except LimitError as error:
                causes.append(str(error))
        if causes:
            self._retry_at = time.monotonic() + _RETRY_S
            self._probes.failed(causes[0])
        else:
            self._probes.over()

    def hold(self, pod_uid: str, sizes: Mapping[str, int]) -> None:
        """`sizes` is MiB by UUID. After a failure the pod starts, and only eviction guards it."""
        if not (sizes := {uuid: mib for uuid, mib in sizes.items() if uuid in self._able}):
            return
        try:
            cgroup = self._cgroup_of(pod_uid)
            for uuid, mib in sizes.items():
                set_limit(self._nvml, uuid, cgroup, mib)
        except LimitError as error:
            self._pods.failed(str(error))
            return
        self._pods.over()
        self._nested = _kernel_enforces(cgroup)

    def for_container(self, edits: list[Any], mib: int) -> list[Any]:
        """A container's CDI edits, with or without the toolkit's hook, once its pod is held.

        The hook limits the container's own cgroup by two variables, which the pod can override.
        The kernel keeps that within the pod's limit, and shows the container only its own. The
        driver's own accounts do neither: there the nearest limit is shown, and is the only one.
        """
        if self._nested:
            # A soft limit would stay reserved in the parent cgroups after the container's end.
            env = ["NVIDIA_GPU_MEMORY_REQUEST=0", f"NVIDIA_GPU_MEMORY_LIMIT={mib}"]
            return [*edits, {"env": env}]
        return [
            each | {"hooks": [h for h in each.get("hooks") or () if _HOOK not in h.get("args", ())]}
            for each in edits
        ]

    def _pods_folder(self) -> Path:
        root = self._host / _CGROUPS
        if not (root / "cgroup.controllers").exists():
            raise LimitError("the driver's limit needs cgroup v2")
        for pattern in ("*kubepods*", "*/*kubepods*"):  # The second is under a --cgroup-root.
            if found := min(root.glob(pattern), default=None):
                return found
        raise LimitError("the kubelet gives pods no cgroups")

    def _cgroup_of(self, pod_uid: str) -> Path:
        """It is right under the pods' folder, or under that of its class of service."""
        top = self._pods_folder()
        folders = [top, *top.glob("*burstable*"), *top.glob("*besteffort*")]
        for pattern in (f"*-pod{pod_uid.replace('-', '_')}.slice", f"pod{pod_uid}"):
            for folder in folders:
                if found := next(folder.glob(pattern), None):
                    return found
        raise LimitError("the cgroup of the last pod was not found")


def probe(nvml: Any, uuid: str, cgroup: Callable[[], Path]) -> None:
    """Raises unless the card keeps a limit on a new cgroup. An old driver causes no write."""
    if not hasattr(pynvml, "c_nvmlGetMemoryLimits_v1_t"):
        raise LimitError("nvidia-ml-py is older than 13.620")
    try:
        _read_limit(nvml, uuid, Path(_CGROUPS))
    except pynvml.NVMLError_FunctionNotFound:
        raise LimitError("the driver is older than 615") from None
    except pynvml.NVMLError:
        pass  # Any driver may answer NotSupported for a cgroup that has no limit.
    folder = cgroup()
    try:
        folder.mkdir(exist_ok=True)
    except OSError as error:
        raise LimitError(
            f"the driver's limit needs a privileged agent ({describe(error)})"
        ) from error
    try:
        set_limit(nvml, uuid, folder, _PROBE_MIB)
    finally:
        with contextlib.suppress(OSError):
            folder.rmdir()  # That clears the limit.


def set_limit(nvml: Any, uuid: str, cgroup: Path, mib: int) -> None:
    """Sets the hard limit, with a soft one of 0, and reads it back."""
    limits = pynvml.c_nvmlSetMemoryLimits_v1_t(bytes(cgroup), 0, mib * MIB)
    try:
        nvml.nvmlDeviceSetMemoryLimits_v1(nvml.nvmlDeviceGetHandleByUUID(uuid), limits)
        kept = _read_limit(nvml, uuid, cgroup)
    except pynvml.NVMLError as error:
        raise LimitError(f"the driver refuses a limit ({error})") from error
    if not 0 < kept <= mib * MIB:
        raise LimitError("the driver does not keep a limit")


def _read_limit(nvml: Any, uuid: str, cgroup: Path) -> int:
    limits = pynvml.c_nvmlGetMemoryLimits_v1_t(nameSpace=bytes(cgroup))
    nvml.nvmlDeviceGetMemoryLimits_v1(nvml.nvmlDeviceGetHandleByUUID(uuid), limits)
    return int(limits.hardLimit)


def _kernel_enforces(cgroup: Path) -> bool:
    """Whether the limit went to the `dmem` controller, which Linux has from 6.14."""
    try:
        return bool(re.search(r" \d+$", (cgroup / "dmem.max").read_text(), re.M))
    except OSError:
        return False
