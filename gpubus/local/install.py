"""Installs the programs of the local stack into the user's cache, once."""

import asyncio
import contextlib
import fcntl
import hashlib
import os
import shutil
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path

import platformdirs
import rattler
from jgo.maven import MavenContext
from rich.console import Console
from rich.progress import track

from agents.blocking import BlockingCalls
from pipeline.errors import GpubusError, describe

KAFKA_VERSION = "4.4.0"

_KUBERNETES_VERSION = "1.34"
_JAVA = ("openjdk=21",)
_KAFKA = (f"org.apache.kafka:kafka_2.13:{KAFKA_VERSION}",)
_LOG_BINDING = "org.apache.logging.log4j:log4j-slf4j-impl"
_TIMEOUT_S = 1800
_CONDA = "conda-forge"

_Fetch = Callable[[Sequence[str], Path], Awaitable[None]]

console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)


def cache_dir() -> Path:
    return Path(
        os.environ.get("GPUBUS_CACHE_DIR") or platformdirs.user_cache_dir("gpubus")
    ).resolve()


async def kubernetes_bin() -> Path:
    """The folder that holds etcd, kubectl, the kubelet and the control plane."""
    version = os.environ.get("GPUBUS_KUBERNETES_VERSION") or _KUBERNETES_VERSION
    specs = (f"kubernetes-server={version}", f"kubernetes-client={version}", "etcd")
    return await installed("kubernetes", specs, _CONDA, _from_conda) / "bin"


async def program(name: str, *specs: str) -> Path:
    """A program from these conda-forge packages, in a folder of their own."""
    return await installed(specs[0].partition("=")[0], specs, _CONDA, _from_conda) / "bin" / name


async def java() -> Path:
    return await installed("java", _JAVA, _CONDA, _from_conda) / "bin" / "java"


async def kafka_jars() -> Path:
    return await installed("kafka", _KAFKA, "Maven Central", _from_maven)


async def installed(name: str, specs: Sequence[str], source: str, fetch: _Fetch) -> Path:
    """The folder into which `fetch` has put these packages from `source`, now or earlier."""
    if sys.platform != "linux":
        raise GpubusError("the local stack runs on Linux only; use a Linux machine or VM")
    target = cache_dir() / f"{name}-{hashlib.sha256(repr(specs).encode()).hexdigest()[:8]}"
    done = target / ".complete"
    try:
        async with asyncio.timeout(_TIMEOUT_S), _locked(target.with_suffix(".lock")):
            if not done.exists():
                console.print(f"Installing {name} from {source} into {target} (first run only)")
                shutil.rmtree(target, ignore_errors=True)
                target.mkdir()
                await fetch(specs, target)
                done.touch()
    except Exception as error:  # Neither installer has a common base for its errors.
        raise GpubusError(
            f"could not install {name} from {source} ({describe(error)}); check the network "
            f"and the room in {cache_dir()}, which GPUBUS_CACHE_DIR moves, and try again"
        ) from error
    return target


@contextlib.asynccontextmanager
async def _locked(path: Path) -> AsyncIterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        while not try_lock(file.fileno()):
            await asyncio.sleep(0.5)
        yield


def try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


async def _from_conda(specs: Sequence[str], target: Path) -> None:
    with console.status("Reading conda-forge's index"):
        records = await rattler.solve(
            ["conda-forge"],
            specs,
            gateway=rattler.Gateway(cache_dir=cache_dir() / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
    await rattler.install(records, target, cache_dir=cache_dir() / "packages", show_progress=True)


async def _from_maven(specs: Sequence[str], target: Path) -> None:
    maven = MavenContext(repo_cache=cache_dir() / "maven", local_repos=[], timeout=60)
    with contextlib.closing(BlockingCalls("Maven Central", _TIMEOUT_S)) as calls:
        with console.status("Resolving Kafka's dependencies"):
            wanted = [maven.create_dependency(spec) for spec in specs]
            roots, needed = await calls.run(partial(maven.resolver.resolve, wanted))
        # Without the binding the broker logs nothing. It is left out of the resolution,
        # where its parent's version pins would downgrade Kafka's own jars.
        log4j = next(d.version for d in needed if d.artifactId == "log4j-api")
        binding = maven.create_dependency(f"{_LOG_BINDING}:{log4j}")
        for dependency in track([*roots, *needed, binding], "Fetching jars", console=console):
            shutil.copy(await calls.run(dependency.artifact.resolve), target)
