"""Fetches and builds what the tests run, into the user's cache. Nothing is installed elsewhere."""

import asyncio
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from gpubus.local import install
from tests.kubelet.rig.sandbox import REPOSITORY

_TOOLKIT = tuple(
    f"github.com/NVIDIA/nvidia-container-toolkit/cmd/{name}@v1.20.2"
    for name in ("nvidia-container-runtime", "nvidia-ctk", "nvidia-cdi-hook")
)
# What the Dockerfile and the chart use of python:3.11-slim, which is Debian too.
_BASE = "base-files base-passwd coreutils dash findutils grep libc-bin libstdc++6 mount passwd python3-venv util-linux"


async def run(*command, **options):
    done = await asyncio.to_thread(
        subprocess.run, command, capture_output=True, text=True, timeout=1200, **options
    )
    if done.returncode:
        raise RuntimeError(f"{command} failed: {done.stdout[-2000:]}{done.stderr[-3000:]}")
    return done.stdout


async def containerd():
    """Debian 13's, since Debian 12's is older than CDI."""
    specs = ("trixie", "containerd")
    return await install.installed("containerd", specs, "Debian", _debian_alone) / "usr/bin"


async def netavark():
    """buildah wants it even with no network."""
    specs = ("bookworm", "netavark")
    return await install.installed("netavark", specs, "Debian", _debian_alone) / "usr/lib/podman"


async def buildah():
    return await install.program("buildah", "buildah=1.43", "runc=1.4")


async def runc():
    return (await buildah()).with_name("runc")


async def toolkit():
    return await install.installed("toolkit", _TOOLKIT, "its Go module", _go)


async def base_files():
    specs = ("bookworm", *_BASE.split())
    return await install.installed("base", specs, "Debian", _debian_system) / "root"


async def wheels():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())
    specs = (*project["build-system"]["requires"], *project["project"]["dependencies"])
    return await install.installed("wheels", specs, "pip's index", _pip)


async def _go(specs, target):
    await run("go", "install", *specs, env=os.environ | {"GOBIN": str(target)})


async def _pip(specs, target):
    wanted = ("--only-binary=:all:", "--python-version=3.11", f"--dest={target}")
    await run(sys.executable, "-m", "pip", "download", *wanted, *specs)


async def _debian_alone(specs, target):
    await _unpack(specs, target, "download")


async def _debian_system(specs, target):
    """The packages with all that they need, and the little that their scripts would have made."""
    root = target / "root"
    await _unpack(specs, root, "install", "--download-only", "--no-install-recommends", "--yes")
    for name in ("passwd", "group"):
        shutil.copy(root / f"usr/share/base-passwd/{name}.master", root / "etc" / name)
    (root / "usr/bin/python").symlink_to("python3")
    for name in ("usr/share/doc", "usr/share/locale", "usr/share/man"):
        shutil.rmtree(root / name)
    await run("chmod", "-R", "a+rX", root)


async def _unpack(specs, target, *verb):
    """Runs apt with sources and state of its own, so that the machine's stay as they are."""
    suite, *packages = specs
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "lists/partial").mkdir(parents=True)
        (folder / "status").touch()
        keys = "signed-by=/usr/share/keyrings/debian-archive-keyring.gpg"
        (folder / "sources.list").write_text(f"deb [{keys}] {await _mirror()} {suite} main\n")
        settings = {
            "Dir::Etc::SourceList": folder / "sources.list",
            "Dir::Etc::SourceParts": os.devnull,
            "Dir::State::Lists": folder / "lists",
            "Dir::State::Status": folder / "status",
            "Dir::State::Extended_States": folder / "extended",
            "Dir::Cache": folder,
            "Dir::Cache::Archives": folder,
            "Acquire::Languages": "none",
            "Acquire::Retries": 5,
            "APT::Update::Error-Mode": "any",
        }
        apt = ("apt-get", *(f"-o{key}={value}" for key, value in settings.items()))
        await run(*apt, "update")
        await run(*apt, *verb, *packages, cwd=folder)
        for package in folder.glob("*.deb"):
            await run("dpkg-deb", "--extract", package, target)


async def _mirror():
    if mirror := os.environ.get("DEBIAN_MIRROR"):
        return mirror
    system = platform.freedesktop_os_release()
    if system["ID"] == "debian":
        wanted = (
            "--no-release-info",
            "--format=$(REPO_URI)",
            f"Release: {system['VERSION_CODENAME']}",
        )
        if found := (await run("apt-get", "indextargets", *wanted)).split():
            return found[0]
    raise RuntimeError("apt knows no mirror of Debian; name one in DEBIAN_MIRROR")
