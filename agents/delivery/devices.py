"""The device nodes behind a card or a MIG instance. Every call blocks."""

import os
import re
import stat
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath
from typing import Any

from agents.delivery.host import Host
from agents.errors import ReadError
from agents.nvml_calls import mig_handles

_CONTROL = ("/dev/nvidiactl", "/dev/nvidia-uvm")
_OPTIONAL = ("/dev/nvidia-uvm-tools", "/dev/nvidia-modeset")
_CAPABILITIES = "/proc/driver/nvidia/capabilities"


class DeviceNodes:
    """Paths are those in a container. On the node they lie under `dev_root`."""

    def __init__(self, nvml: Any, host: Host, dev_root: PurePosixPath) -> None:
        self._nvml = nvml
        self._host = host
        self._dev_root = dev_root

    def on_host(self, node: str) -> PurePosixPath:
        return self._dev_root / node.lstrip("/")

    def common(self) -> list[str]:
        return [*map(self._required, _CONTROL), *filter(self._exists, _OPTIONAL)]

    def own(self, devices: Mapping[str, str]) -> list[str]:
        """`devices` has the card of each device, by UUID. A MIG instance's nodes are made."""
        nodes = []
        for uuid, card_uuid in devices.items():
            card = self._nvml.nvmlDeviceGetHandleByUUID(card_uuid)
            minor = self._nvml.nvmlDeviceGetMinorNumber(card)
            nodes.append(self._required(f"/dev/nvidia{minor}"))
            if uuid != card_uuid:
                nodes += map(self._make, self._capabilities(card, minor, uuid))
        return list(dict.fromkeys(nodes))

    def _exists(self, node: str) -> bool:
        return (self._host / self.on_host(node)).exists()

    def _required(self, node: str) -> str:
        if not self._exists(node):
            raise ReadError(
                f"the node has no {self.on_host(node)}; run `nvidia-smi` and "
                "`nvidia-modprobe -u -c 0` there"
            )
        return node

    def _capabilities(self, card: Any, minor: int, uuid: str) -> Iterator[str]:
        """The files that describe the nodes of a GPU instance and of its compute instance."""
        nvml = self._nvml
        for device in mig_handles(nvml, card):
            if nvml.nvmlDeviceGetUUID(device) == uuid:
                folder = (
                    f"{_CAPABILITIES}/gpu{minor}/mig/gi{nvml.nvmlDeviceGetGpuInstanceId(device)}"
                )
                yield f"{folder}/access"
                yield f"{folder}/ci{nvml.nvmlDeviceGetComputeInstanceId(device)}/access"
                return
        raise ReadError(f"the MIG instance {uuid} is gone; delete the pod")

    def _make(self, capability: str) -> str:
        """NVML makes a new instance's nodes in its caller's /dev, which is not the node's."""
        minor = self._number(capability, r"^DeviceFileMinor: (\d+)")
        node = f"/dev/nvidia-caps/nvidia-cap{minor}"
        if not self._exists(node):
            major = self._number("/proc/devices", r"^ *(\d+) nvidia-caps$")
            mode = self._number(capability, r"^DeviceFileMode: (\d+)")
            path = self._host / self.on_host(node)
            path.parent.mkdir(mode=0o755, exist_ok=True)
            os.mknod(path, stat.S_IFCHR, os.makedev(major, minor))
            path.chmod(mode)
        return node

    def _number(self, path: str, pattern: str) -> int:
        if not (found := re.search(pattern, (self._host / path).read_text(), re.M)):
            raise ReadError(f"the node's {path} lacks a MIG device's number; check the driver")
        return int(found[1])
