"""What other processes have used."""

import asyncio
import re
import time
from collections.abc import Iterable
from pathlib import Path

from gpubus.local.process import Child
from pipeline.errors import GpubusError

_QUIET_CORES, _QUIET_FOR_S, _QUIET_WITHIN_S = 0.25, 1.0, 600


def cpu_seconds(pid: int) -> float:
    """By the clock of clock_getcpuclockid(3), since /proc counts only in steps of 10 ms."""
    return time.clock_gettime(~pid << 3 | 2)


def peak_mib(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return round(int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024)


class Meter:
    """The CPU time that these processes use from now on."""

    def __init__(self, children: Iterable[Child]) -> None:
        self._before = {child: cpu_seconds(child.pid) for child in children}
        self.started = time.monotonic()

    def ms(self, per: int = 1) -> dict[str, float]:
        """By name, and their sum under `all`."""
        used = {
            child.name: 1000 * (cpu_seconds(child.pid) - before) / per
            for child, before in self._before.items()
        }
        return used | {"all": sum(used.values())}


async def quiet(children: Iterable[Child]) -> None:
    """Waits for a second in which they do little more than follow the bus."""
    deadline, children = time.monotonic() + _QUIET_WITHIN_S, list(children)
    while True:
        meter = Meter(children)
        await asyncio.sleep(_QUIET_FOR_S)
        if (used := meter.ms())["all"] < 1000 * _QUIET_CORES * _QUIET_FOR_S:
            return
        if time.monotonic() > deadline:
            raise GpubusError(f"the processes never came to rest; their last second's ms: {used}")
