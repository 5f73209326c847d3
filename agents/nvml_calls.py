"""How NVML's answers and errors are taken."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import pynvml

from pipeline.quantity import MIB

_UNSUPPORTED = (pynvml.NVMLError_NotSupported, pynvml.NVMLError_FunctionNotFound)


def supported(call: Callable[..., Any], *args: Any) -> Any:
    """None if the card or driver lacks the query. Other errors are raised."""
    try:
        return call(*args)
    except _UNSUPPORTED:
        return None


def reading(call: Callable[..., Any], *args: Any) -> Any:
    """None if there is no answer, for whatever reason."""
    try:
        return call(*args)
    except pynvml.NVMLError:
        return None


def memory_info(nvml: Any, handle: Any) -> Any:
    # Version 1 counts the driver's reserve as used, so every idle card would look occupied.
    return nvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)


def running_processes(nvml: Any, card: Any) -> list[Any]:
    return [
        *nvml.nvmlDeviceGetComputeRunningProcesses(card),
        *(supported(nvml.nvmlDeviceGetGraphicsRunningProcesses, card) or ()),
        *(supported(nvml.nvmlDeviceGetMPSComputeRunningProcesses, card) or ()),
    ]


def mig_handles(nvml: Any, card: Any) -> Iterator[Any]:
    """The handle of each MIG device on the card."""
    for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(card)):
        with contextlib.suppress(pynvml.NVMLError_NotFound):
            yield nvml.nvmlDeviceGetMigDeviceHandleByIndex(card, index)


def mib_up(size: int) -> int:
    return -(-size // MIB)
