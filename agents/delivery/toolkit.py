"""Finds NVIDIA's container toolkit on the node, and reads its settings. Every call blocks."""

import tomllib
from pathlib import PurePosixPath
from typing import NamedTuple

import msgspec
from msgspec import Struct, field

from agents.delivery.host import Host
from agents.delivery.runtime import CDI_DIRS, Runtime
from agents.errors import ReadError

# The GPU Operator's, the same on GKE, and those of packages.
_FOLDERS = (
    "/usr/local/nvidia/toolkit",
    "/home/kubernetes/bin/nvidia/toolkit",
    "/usr/bin",
    "/usr/local/bin",
)
_SETTINGS = "nvidia-container-runtime/config.toml"


class _Cli(Struct):
    root: str = ""


class _Cdi(Struct, rename="kebab"):
    spec_dirs: tuple[str, ...] = ()


class _EachMode(Struct):
    cdi: _Cdi = field(default_factory=_Cdi)


class _Modes(Struct):
    mode: str = "auto"
    modes: _EachMode = field(default_factory=_EachMode)


class _Settings(Struct):
    variable: bool = field(
        name="accept-nvidia-visible-devices-envvar-when-unprivileged", default=True
    )
    mounts: bool = field(name="accept-nvidia-visible-devices-as-volume-mounts", default=False)
    cli: _Cli = field(name="nvidia-container-cli", default_factory=_Cli)
    runtime: _Modes = field(name="nvidia-container-runtime", default_factory=_Modes)


class Toolkit(NamedTuple):
    folder: PurePosixPath | None
    """Holds `nvidia-ctk`."""
    driver_root: PurePosixPath
    dev_root: PurePosixPath
    reads_variable: bool
    reads_mounts: bool
    cdi_mode: bool
    """Its runtime takes a bare UUID for the name of a device in a CDI spec."""
    cdi_dirs: tuple[str, ...]
    """Where its runtime looks up a CDI name. It has none in a mode that takes no such names."""


def find_toolkit(host: Host, runtime: Runtime) -> Toolkit:
    named = (PurePosixPath(program) for program in runtime.nvidia_programs)
    folders = [*(p.parent for p in named if p.is_absolute()), *map(PurePosixPath, _FOLDERS)]
    folder = next((each for each in folders if (host / (each / "nvidia-ctk")).is_file()), None)
    settings = _Settings()
    for path in (f"{folder}/.config/{_SETTINGS}" if folder else "", f"/etc/{_SETTINGS}"):
        if (file := host / path).is_file():
            try:
                settings = msgspec.convert(tomllib.loads(file.read_text()), _Settings)
            except ValueError as error:
                raise ReadError(f"the node's {path} is unreadable ({error}); correct it") from error
            break
    root = PurePosixPath("/", settings.cli.root)
    mode, cdi_dirs = settings.runtime.mode, settings.runtime.modes.cdi.spec_dirs or CDI_DIRS
    return Toolkit(
        folder,
        root,
        root if (host / (root / "dev")).is_dir() else PurePosixPath("/"),
        settings.variable,
        settings.mounts,
        mode == "cdi",
        cdi_dirs if mode in ("auto", "cdi") else (),
    )
