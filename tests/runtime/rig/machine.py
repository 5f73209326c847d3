"""Makes the sandbox a GPU node, laid out as the GPU Operator leaves one."""

import os
import shutil
from pathlib import Path

from tests.kubelet.rig import sandbox
from tests.runtime.rig import programs
from tests.support import mps_control

UUIDS = [f"GPU-00000000-0000-4000-8000-{index:012}" for index in range(4)]
DRIVER = Path("/run/nvidia/driver")
TOOLKIT = Path("/run/nvidia/toolkit")
TOOLKIT_SETTINGS = TOOLKIT / ".config/nvidia-container-runtime/config.toml"
CDI_DIR = Path("/var/run/cdi")
LIMITS = Path("/run/nvidia/limits")
"""Each limit that the driver was asked for, as the card's index and MiB."""
CONTROL_NODES = ["nvidia-uvm", "nvidiactl"]
_VERSION = "999.1.2"
_USUAL = ("null", "zero", "full", "random", "urandom", "tty")


def node_of(uuid):
    return f"nvidia{(UUIDS.index(uuid) + 1) % len(UUIDS)}"


async def set_up():
    if not sandbox.inside():
        raise RuntimeError("this would change the machine; run `make test-runtime`")
    _make_devices()
    # The toolkit's limit wants cgroup v2. Read-only, it leaves the machine's cgroups alone.
    if not Path("/sys/fs/cgroup/cgroup.controllers").exists():
        sandbox.mount("-t", "cgroup2", "-o", "ro", "cgroup2", "/sys/fs/cgroup")
    sandbox.mount("--make-rshared", "/")
    await _install_driver()
    shutil.copytree(await programs.toolkit(), TOOLKIT)
    wrapper, real = TOOLKIT / "nvidia-container-runtime", TOOLKIT / "nvidia-container-runtime.real"
    wrapper.rename(real)
    TOOLKIT_SETTINGS.parent.mkdir(parents=True)
    variable = f"NVIDIA_CTK_CONFIG_FILE_PATH={TOOLKIT_SETTINGS}"
    wrapper.write_text(f'#!/bin/sh\n{variable} exec {real} "$@"\n')
    wrapper.chmod(0o755)
    await generate_spec("management", "--mode=management", "--vendor=management.nvidia.com")


async def generate_spec(name, *flags):
    paths = (f"--driver-root={DRIVER}", f"--nvidia-cdi-hook-path={TOOLKIT}/nvidia-cdi-hook")
    output = f"--output={CDI_DIR}/{name}.json"
    await programs.run(TOOLKIT / "nvidia-ctk", "cdi", "generate", *paths, *flags, output)


def _make_devices():
    """Only the machine's root can make a device, so each card is the null device."""
    kept = {name: os.open(f"/dev/{name}", os.O_PATH) for name in _USUAL}
    sandbox.mount("-t", "tmpfs", "-o", "mode=755", "tmpfs", "/dev")
    for name in (*_USUAL, *CONTROL_NODES, *map(node_of, UUIDS)):
        source, node = kept.get(name, kept["null"]), Path("/dev", name)
        node.touch()
        sandbox.mount("--no-canonicalize", "--bind", f"/proc/self/fd/{source}", node, fds=[source])
    Path("/dev/shm").mkdir()
    Path("/dev/fd").symlink_to("/proc/self/fd")


async def _install_driver():
    libraries, control = DRIVER / "usr/lib64", DRIVER / "usr/bin/nvidia-cuda-mps-control"
    libraries.mkdir(parents=True)
    source = Path(__file__).with_name("driver.c")
    for name in ("libnvidia-ml", "libcuda"):
        file, soname = libraries / f"{name}.so.{_VERSION}", f"{name}.so.1"
        flags = (f"-Wl,-soname,{soname}", f'-DVERSION="{_VERSION}"', f'-DLIMITS="{LIMITS}"')
        await programs.run("gcc", "-shared", "-fPIC", *flags, source, "-o", file)
        (libraries / soname).symlink_to(file.name)
    control.parent.mkdir()
    control.write_text("#!/usr/bin/python3 -IS\n" + Path(mps_control.__file__).read_text())
    control.chmod(0o755)
    (DRIVER / "dev").symlink_to("/dev")
