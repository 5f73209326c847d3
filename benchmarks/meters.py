"""What another process has used, from /proc."""

import os
import re
from pathlib import Path


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def peak_mib(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return round(int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024)


def family_cpu_seconds(pid: int | None = None) -> float:
    """Of a process, by default this one, and its living descendants."""
    pid = pid or os.getpid()
    try:
        listed = [path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")]
        own = cpu_seconds(pid)
    except OSError:  # It has just ended.
        return 0
    return own + sum(family_cpu_seconds(int(child)) for child in " ".join(listed).split())
