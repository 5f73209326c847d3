"""Finds the pod of a process from its cgroup."""

import re
from pathlib import Path
from typing import NamedTuple, Protocol

# The kernel gives its first PID namespace a fixed number.
_HOST_PID_NAMESPACE = "pid:[4026531836]"
# The kernel cuts a name to 15 characters.
_MPS_NAME = "nvidia-cuda-mps"
# systemd writes `kubepods-burstable-pod<UID with underscores>.slice` and cgroupfs `pod<UID>`.
# A cgroup namespace hides `kubepods` behind `..`, and a static pod's UID is a plain hash.
_POD = re.compile(
    r"[/-]pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12}|[0-9a-f]{32})(?:\.slice|/|$)", re.M
)


class Proc(Protocol):
    @property
    def sees_host(self) -> bool:
        """Whether the process ids that NVML reports mean anything here."""

    def read(self, pid: int, name: str, /) -> str:
        """A file of `/proc/<pid>`. Raises OSError."""


class ProcFs:
    def __init__(self, root: Path = Path("/proc")) -> None:
        self._root = root
        try:
            self.sees_host = str((root / "self/ns/pid").readlink()) == _HOST_PID_NAMESPACE
        except OSError:
            self.sees_host = False

    def read(self, pid: int, name: str) -> str:
        return (self._root / f"{pid}/{name}").read_bytes().decode(errors="replace")


class Owner(NamedTuple):
    pod_uid: str | None
    is_mps: bool = False


def owner_of(proc: Proc, pid: int) -> Owner | None:
    """None if the process has gone."""
    try:
        cgroups, name = proc.read(pid, "cgroup"), proc.read(pid, "comm")
    except OSError:
        return None
    # The first match is the outermost, which counts when a pod runs a cluster of its own.
    match = _POD.search(cgroups)
    return Owner(match[1].replace("_", "-") if match else None, name.strip() == _MPS_NAME)
