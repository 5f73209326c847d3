"""Asks the node's container runtime how it is set up."""

import asyncio
import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Struct, field

from agents.delivery.host import Host
from agents.errors import ReadError
from agents.kubelet import KubeletChannel
from agents.protos import define
from pipeline.events import MalformedError, decode

# A distribution's own comes first, since Docker may run another containerd beside it.
SOCKETS = (
    "/run/k3s/containerd/containerd.sock",
    "/run/k0s/containerd.sock",
    "/var/snap/microk8s/common/run/containerd.sock",
    "/run/crio/crio.sock",
    "/run/cri-dockerd.sock",
    "/run/containerd/containerd.sock",
)
NVIDIA_PROGRAM = "nvidia-container-runtime"
_SERVICE = "/runtime.v1.RuntimeService"
CDI_DIRS = ("/etc/cdi", "/var/run/cdi")
"""Where runtimes look for CDI specs by default."""

cri = define(
    "runtime.v1",
    {
        "Version": {2: "string name", 3: "string release"},
        "StatusRequest": {1: "bool verbose"},
        "Pair": {1: "string key", 2: "string value"},
        "Status": {2: "repeated Pair info"},
    },
)


class Runtime(NamedTuple):
    name: str
    cdi_dirs: tuple[str, ...] = ()
    """Where it looks for CDI specs. Without any it drops CDI devices, and says nothing."""
    nvidia_by_default: bool = False
    nvidia_programs: tuple[str, ...] = ()


class _Handler(Struct):
    options: dict[str, Any] | None = None


class _Handlers(Struct, rename="camel"):
    default_runtime_name: str = ""
    runtimes: dict[str, _Handler] | None = None


class _Containerd(Struct):
    containerd: _Handlers
    cdi: bool | None = field(name="enableCDI", default=None)
    cdi_dirs: list[str] | None = field(name="cdiSpecDirs", default=None)


class _Docker(Struct, rename="kebab"):
    default_runtime: str = ""


async def read_runtime(host: Host, sockets: Sequence[str]) -> Runtime:
    """The settings of the runtime at the first socket that speaks CRI. Raises ReadError."""
    for path in await asyncio.to_thread(_existing, host, sockets):
        with contextlib.suppress(ReadError, MalformedError, OSError):
            async with contextlib.aclosing(KubeletChannel(path)) as channel:
                version = cri.Version.FromString(await channel.call(f"{_SERVICE}/Version", b""))
                if version.name == "containerd":
                    verbose = cri.StatusRequest(verbose=True).SerializeToString()
                    status = cri.Status.FromString(
                        await channel.call(f"{_SERVICE}/Status", verbose)
                    )
                    info = {pair.key: pair.value for pair in status.info}
                    return _containerd(version.release, decode(info.get("config", ""), _Containerd))
            if version.name == "docker":
                settings = await asyncio.to_thread((host / "/etc/docker/daemon.json").read_bytes)
                return Runtime("Docker", (), decode(settings, _Docker).default_runtime == "nvidia")
            return Runtime(version.name, CDI_DIRS if version.name == "cri-o" else ())
    raise ReadError(
        f"no container runtime tells its settings at {', '.join(sockets)}; name its socket with "
        "--runtime-socket (agent.runtimeSocket in the chart)"
    )


def writable(folders: Sequence[str]) -> str:
    """The one of a runtime's CDI folders to write to. The node's /etc may be read-only to us."""
    return CDI_DIRS[-1] if CDI_DIRS[-1] in folders else folders[-1]


def _existing(host: Host, sockets: Sequence[str]) -> list[Path]:
    return [path for path in (host / socket for socket in sockets) if path.is_socket()]


def _containerd(release: str, config: _Containerd) -> Runtime:
    programs = {
        name: program
        for name, handler in (config.containerd.runtimes or {}).items()
        if NVIDIA_PROGRAM in (program := str((handler.options or {}).get("BinaryName")))
    }
    # The switch came with 1.7, and is to go now that CDI is on by default.
    cdi = not release.removeprefix("v").startswith("1.") if config.cdi is None else config.cdi
    return Runtime(
        "containerd",
        tuple(config.cdi_dirs or CDI_DIRS) if cdi else (),
        config.containerd.default_runtime_name in programs,
        tuple(programs.values()),
    )
