"""Runs a command where a real kubelet can touch nothing of the machine.

The command is pid 1 of new user, mount, network, PID, UTS and IPC namespaces, so its exit ends
everything. Root first becomes `nobody`: a mapped real root would still own the host's files.
"""

import asyncio
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from gpubus.local import install
from tests.chart.helm import helm_program

_INSIDE = "GPUBUS_TEST_SANDBOX"
REPOSITORY = Path(__file__).resolve().parents[3]
SELF = [sys.executable, "-B", "-m", "tests.kubelet.rig.sandbox"]
_NOBODY = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", "--pdeathsig=KILL"]
_UNSHARE = "unshare --user --map-root-user --mount --net --pid --uts --ipc --fork --kill-child"
_ISOLATE = [*_UNSHARE.split(), "--mount-proc", *SELF, "isolate"]


def inside() -> bool:
    return _INSIDE in os.environ


def start(
    command: Sequence[str], pass_fds: Sequence[int] = (), stdout: int | None = None
) -> "subprocess.Popen[bytes]":
    """Killing the process that this returns ends the whole sandbox."""
    for fetch in (install.kubernetes_bin, install.java, install.kafka_jars, helm_program):
        asyncio.run(fetch())  # There is no network inside.
    entry = ["unshare", "--mount", *SELF, "expose"] if os.getuid() == 0 else _ISOLATE
    return subprocess.Popen(
        ["setpriv", "--pdeathsig=KILL", *entry, *command],
        cwd=REPOSITORY,
        env=environment(),
        stdin=subprocess.DEVNULL,
        stdout=stdout,
        pass_fds=pass_fds,
    )


def environment() -> dict[str, str]:
    return {
        "PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin",
        "GPUBUS_CACHE_DIR": str(install.cache_dir()),
        "GPUBUS_KUBERNETES_VERSION": os.environ.get("GPUBUS_KUBERNETES_VERSION", ""),
        "GRPC_ENABLE_FORK_SUPPORT": "0",  # Its handlers can abort a child before the exec.
        "PYTHONDONTWRITEBYTECODE": "1",
    }


def _needed() -> list[Path]:
    python = (sys.base_prefix, sys.prefix)
    return sorted({REPOSITORY, install.cache_dir(), *(Path(path).resolve() for path in python)})


def mount(*arguments: str | Path, fds: Sequence[int] = ()) -> None:
    subprocess.run(["mount", "--no-mtab", *arguments], check=True, timeout=30, pass_fds=fds)


def cover(folder: Path) -> None:
    """Put an empty folder over this one, with only what the command needs showing through."""
    kept = {path: os.open(path, os.O_PATH) for path in _needed() if path.is_relative_to(folder)}
    mount("-t", "tmpfs", "-o", "mode=755", "tmpfs", folder)
    for path, descriptor in kept.items():
        path.mkdir(parents=True, exist_ok=True)
        source = f"/proc/self/fd/{descriptor}"
        mount("--no-canonicalize", "--bind", source, path, fds=[descriptor])
        os.close(descriptor)


def expose() -> None:
    """As root, in a mount namespace of our own: let `nobody` reach a Python or cache at home."""
    for path in _needed():
        closed = (folder for folder in reversed(path.parents) if not folder.stat().st_mode & 0o001)
        if folder := next(closed, None):
            cover(folder)
    os.chdir(REPOSITORY)


def _expose(command: list[str]) -> None:
    expose()
    os.execvp(_NOBODY[0], [*_NOBODY, *_ISOLATE, *command])


def _guarded_mounts() -> dict[str, bool]:
    """Whether each mount through which a kubelet could change the machine is writable."""
    rows = (line.split() for line in Path("/proc/self/mountinfo").read_text().splitlines())
    return {
        row[4]: "ro" not in row[5].split(",")
        for row in rows
        if row[4] in ("/", "/proc/sys") or Path(row[4]).is_relative_to("/sys")
    }


def _isolate(command: list[str]) -> None:
    if os.getpid() != 1:
        sys.exit("this is not a new PID namespace; enter the sandbox through start()")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True, timeout=30)
    for name in ("/var/lib", "/var/lib/kubelet", "/run", "/var/log"):
        Path(name).mkdir(exist_ok=True)
        cover(Path(name))
    mount("--bind", "/proc/sys", "/proc/sys")
    for point in _guarded_mounts():
        mount("-o", "remount,bind,ro", point)
    if writable := [point for point, can_write in _guarded_mounts().items() if can_write]:
        sys.exit(f"{', '.join(writable)} stayed writable, so no kubelet may run here")
    cache = Path("/run/cache")  # The installer takes a lock beside each program.
    cache.mkdir()
    for marker in install.cache_dir().glob("*/.complete"):
        (cache / marker.parent.name).symlink_to(marker.parent)
    own = {_INSIDE: "1", "TMPDIR": "/run", "HOME": "/run", "GPUBUS_CACHE_DIR": str(cache)}
    os.chdir(REPOSITORY)
    os.execvpe(command[0], command, dict(os.environ) | own)


if __name__ == "__main__":
    os.umask(0o022)
    {"expose": _expose, "isolate": _isolate}[sys.argv[1]](sys.argv[2:])
