"""NVIDIA's Multi-Process Service: a container's limits, and questions to the daemon."""

import asyncio
import os
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pipeline.assignment import Share
from pipeline.errors import describe
from pipeline.request import ALL

PIPE_VARIABLE = "CUDA_MPS_PIPE_DIRECTORY"
_PIPES_IN_CONTAINER = "/run/gpubus-mps"
DEV_SHM = "/dev/shm"
_ANONYMOUS_MEMORY_FROM = 580
"""The oldest driver whose MPS server was seen to need no file in /dev/shm."""


@dataclass(frozen=True)
class Mps:
    folder: Path
    """Has the same path on the host, in the agent and in `gpubus mps`."""
    control: str = "nvidia-cuda-mps-control"
    timeout_s: float = 5.0

    @property
    def pipes(self) -> Path:
        return self.folder / "pipe"

    @property
    def shared_memory(self) -> Path:
        return self.folder / "shm"

    @property
    def logs(self) -> Path:
        return self.folder / "log"

    def environment(self) -> dict[str, str]:
        """The environment of the daemon and of its control program."""
        own = {PIPE_VARIABLE: str(self.pipes), "CUDA_MPS_LOG_DIRECTORY": str(self.logs)}
        return dict(os.environ) | own

    def client_mounts(self, driver: str | None) -> dict[str, str]:
        """Host paths, by their path in the container."""
        shared = {DEV_SHM: str(self.shared_memory)} if uses_dev_shm(driver) else {}
        return {_PIPES_IN_CONTAINER: str(self.pipes)} | shared

    def client_variables(self, shares: Sequence[Share]) -> dict[str, str]:
        limits = ",".join(f"{share.uuid}={share.memory_mib}M" for share in shares)
        variables = {PIPE_VARIABLE: _PIPES_IN_CONTAINER, "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": limits}
        if 0 < (cores := shares[0].cores) < ALL:  # A container has the same part of each card.
            variables["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"] = str(cores)
        return variables

    async def trouble(self) -> str | None:
        """Why the daemon cannot be counted on, or None if it answers."""
        reply = await self.command("get_default_active_thread_percentage")
        return None if re.fullmatch(r"\d+(\.\d+)?", reply) else reply or "it gave no answer"

    async def multi_user_option(self) -> str | None:
        """The option by which one server takes all users' clients, as this driver spells it."""
        try:
            result = await self._run("", "-h")
        except (subprocess.TimeoutExpired, OSError):
            return None
        found = re.search(rb"--?multiuser-server", result.stdout + result.stderr)
        return found[0].decode() if found else None

    async def _run(self, text: str, *options: str) -> subprocess.CompletedProcess[bytes]:
        return await asyncio.to_thread(
            subprocess.run,
            [self.control, *options],
            input=text.encode(),
            capture_output=True,
            env=self.environment(),
            timeout=self.timeout_s,
        )

    async def command(self, line: str) -> str:
        """The daemon's reply, or what went wrong."""
        try:
            result = await self._run(f"{line}\n")
        except subprocess.TimeoutExpired:
            return f"it has not answered in {self.timeout_s:g} s"
        except OSError as error:
            return describe(error)
        if result.returncode:
            return f"status {result.returncode}: {_one_line(result.stdout + result.stderr)}"
        return _one_line(result.stdout)


def uses_dev_shm(driver: str | None) -> bool:
    branch = (driver or "").partition(".")[0]
    return not (branch.isdecimal() and int(branch) >= _ANONYMOUS_MEMORY_FROM)


def _one_line(output: bytes) -> str:
    return " ".join(output.decode(errors="replace").split())[:200]
