"""Whether the driver itself can hold a container to a memory limit."""

from typing import Any

import pynvml

from agents.delivery.host import Host

VARIABLES = ("NVIDIA_GPU_MEMORY_REQUEST", "NVIDIA_GPU_MEMORY_LIMIT")
"""In MiB. A hook of NVIDIA's toolkit passes them to the driver, and fails if that refuses."""
_CGROUPS = "/sys/fs/cgroup"


def driver_obstacle(nvml: Any, host: Host, uuid: str) -> str | None:
    """Why the card can take no limit. It only reads one, and blocks."""
    if not hasattr(pynvml, "c_nvmlGetMemoryLimits_v1_t"):
        return "nvidia-ml-py is older than 13.620"
    limits = pynvml.c_nvmlGetMemoryLimits_v1_t(nameSpace=_CGROUPS.encode())
    try:
        nvml.nvmlDeviceGetMemoryLimits_v1(nvml.nvmlDeviceGetHandleByUUID(uuid), limits)
    except (pynvml.NVMLError_FunctionNotFound, pynvml.NVMLError_NotSupported):
        return "the driver does not offer it"
    except pynvml.NVMLError_NotFound:  # No limit is set for this cgroup.
        pass
    except pynvml.NVMLError as error:
        return f"the driver answers {error}"
    return None if (host / f"{_CGROUPS}/cgroup.controllers").exists() else "it needs cgroup v2"
